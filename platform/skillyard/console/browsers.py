"""The browser behind a request: its cookie, and whether a form really came from one of our pages."""

import hmac
from dataclasses import dataclass
from functools import partial
from urllib.parse import parse_qsl

from fastapi import Request, Response

from skillyard.calls.submissions import Digests
from skillyard.common import large, offload
from skillyard.errors import Forbidden, Invalid, TooLarge
from skillyard.protocols.http.bodies import read_bytes
from skillyard.store.sign_ins import new_token

MAX_FIELDS = 2000


@dataclass
class Browser:
    """Before sign-in the token is not stored, and serves only to protect the sign-in form from CSRF."""

    http: Request
    digests: Digests
    token: str

    @classmethod
    def of(cls, http: Request) -> "Browser":
        digests: Digests = http.app.state.engine.digests
        return cls(http, digests, http.cookies.get(_cookie_name(digests)) or new_token())

    @property
    def is_new(self) -> bool:
        return self.http.cookies.get(_cookie_name(self.digests)) != self.token

    @property
    def csrf_token(self) -> str:
        return self.digests.of(["console form", self.token]).hex()

    async def read_form(self, max_bytes: int) -> dict[str, str]:
        # A SameSite cookie is also sent from another port or subdomain. This header tells those apart.
        if self.http.headers.get("sec-fetch-site", "same-origin") != "same-origin":
            raise _forged()
        body = await read_bytes(self.http, max_bytes)
        try:
            parse = partial(parse_qsl, keep_blank_values=True, errors="strict", max_num_fields=MAX_FIELDS)
            form = dict(await large.run(parse, body.decode(), owner=self.csrf_token, size=len(body)))
        except offload.Stopped as stop:
            raise TooLarge(f"The form could not be read: {stop}.") from None
        except ValueError:
            raise Invalid(f"A form must be in UTF-8, with at most {MAX_FIELDS:,} fields.") from None
        if not hmac.compare_digest(form.pop("csrf", "").encode(), self.csrf_token.encode()):
            raise _forged()
        return form

    def set_cookie(self, response: Response, seconds: int | None = None) -> Response:
        # Behind a proxy that ends TLS, only headers show it. A forged one can only make the cookie stricter.
        headers = self.http.headers
        schemes = (self.http.url.scheme, headers.get("x-forwarded-proto", ""), headers.get("origin", ""))
        secure = any(scheme.startswith("https") for scheme in schemes)
        name = _cookie_name(self.digests)
        # Lax, so that a link in an alert opens its page. No GET changes anything.
        response.set_cookie(name, self.token, seconds, httponly=True, samesite="lax", secure=secure)
        return response


def _cookie_name(digests: Digests) -> str:
    """Cookies ignore ports, so two stacks on one machine would otherwise sign each other out."""
    return f"skillyard_{digests.of('console cookie').hex()[:8]}"


def _forged() -> Forbidden:
    return Forbidden(
        "Nothing was done, because this form is not from a page of your present sign-in. "
        "Go back, reload the page and try again. The console needs cookies."
    )
