"""Sends a request, and says of each failure whether it may have had an effect."""

import time
from collections.abc import Collection
from contextlib import closing
from typing import NamedTuple

import httpx2

from skillyard.errors import Retry, SkillError
from skillyard.manifest.placeholders import Values
from skillyard.sdk.retry_after import seconds_to_wait
from skillyard_worker.isolation.sandbox.refusals import BLOCKED_ADDRESS, is_blocked_address
from skillyard_worker.runtimes import BadOutput, ToolFailed
from skillyard_worker.runtimes.tools import quote

_MOST_REDIRECTS = 5
_CONNECT_SECONDS = 10
_KEEP_ALIVE_SECONDS = 30
_ERROR_BYTES = 64 * 1024


class Reply(NamedTuple):
    media_type: str
    charset: str
    body: bytes


class Sender:
    """Keeps its connections between calls. It has no cookie jar, since those calls are different users'."""

    def __init__(self) -> None:
        self._transport = httpx2.HTTPTransport(limits=httpx2.Limits(keepalive_expiry=_KEEP_ALIVE_SECONDS))

    def send(
        self,
        request: httpx2.Request,
        values: Values,
        *,
        deadline: float,
        max_bytes: int,
        has_effects: bool,
        hosts: Collection[str] | None = None,
    ) -> Reply:
        """A 2xx reply, or `SkillError`, `Retry`, `ToolFailed` or `BadOutput`.

        With `hosts` it reaches only those, and a redirect may go to any of them. Without, it keeps to its own.
        """
        if hosts is not None and request.url.host not in hosts:
            raise SkillError(f"{request.url.host} is not among the hosts that this skill may reach.")
        may_have_acted = False
        for _ in range(_MOST_REDIRECTS + 1):
            try:
                with closing(self._open(request, deadline)) as response:
                    if not response.has_redirect_location:
                        return _read(response, values, max_bytes)
                    # Only 307 and 308 say that the request itself is still to be made.
                    may_have_acted |= has_effects and response.status_code < 307
                    request = _redirected(request, response, hosts or ())
            except (Retry, SkillError) as failure:
                if may_have_acted:
                    raise ToolFailed(f"The request was taken and redirected. {failure}") from None
                raise
            except httpx2.RequestError as error:
                raise ToolFailed(
                    f"The request was sent, but its reply was lost ({type(error).__name__})."
                ) from error
        raise ToolFailed(f"The server redirected more than {_MOST_REDIRECTS} times.")

    def _open(self, request: httpx2.Request, deadline: float) -> httpx2.Response:
        # Giving up before the watchdog does keeps it known that nothing was sent.
        connect = max(min(_CONNECT_SECONDS, (deadline - time.time()) / 3), 0.001)
        request.extensions["timeout"] = httpx2.Timeout(None, connect=connect).as_dict()
        try:
            response = self._transport.handle_request(request)
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            if is_blocked_address(error):
                raise SkillError(BLOCKED_ADDRESS) from None
            raise Retry(f"The server could not be reached ({error}).") from None
        response.request = request
        return response


def refusal(status: int, retry_after: str | None, message: str) -> Exception:
    """What a status other than 2xx means."""
    after = seconds_to_wait(retry_after)
    if status in (408, 429) or (after is not None and (400 <= status < 500 or status == 503)):
        return Retry(message, after=after)
    return SkillError(message) if 400 <= status < 500 else ToolFailed(message, after=after)


def _read(response: httpx2.Response, values: Values, max_bytes: int) -> Reply:
    if not response.is_success:
        try:
            said = quote(_body(response, _ERROR_BYTES).decode(errors="replace"), values)
        except httpx2.RequestError:  # The status has said what matters.
            said = ""
        message = f"The server answered {response.status_code}{f': {said}' if said else '.'}"
        raise refusal(response.status_code, response.headers.get("Retry-After"), message)
    if len(body := _body(response, max_bytes)) > max_bytes:
        raise BadOutput(
            f"The server answered {response.status_code} with more than {max_bytes:,} bytes. Ask for less."
        )
    media_type = response.headers.get("Content-Type", "").partition(";")[0].strip().lower()
    return Reply(media_type, response.encoding or "utf-8", body)


def _body(response: httpx2.Response, max_bytes: int) -> bytes:
    """It stops reading once it has more than `max_bytes`."""
    body = bytearray()
    for chunk in response.iter_bytes():
        body += chunk
        if len(body) > max_bytes:
            break
    return bytes(body)


def _redirected(request: httpx2.Request, response: httpx2.Response, hosts: Collection[str]) -> httpx2.Request:
    status, here = response.status_code, request.url
    try:
        there = here.join(response.headers["Location"])
    except (httpx2.InvalidURL, ValueError):
        raise ToolFailed(f"The server answered {status} with an address that is not valid.") from None
    is_read = request.method in ("GET", "HEAD")
    if status < 303 and not is_read:
        # Browsers go on with a GET, whose success would pass for that of a write that never took place.
        raise ToolFailed(f"The server answered a {request.method} with {status}, which is not followed.")
    repeats = status != 303 or is_read
    method, content = (request.method, request.content) if repeats else ("GET", b"")
    is_upgrade = (here.scheme, here.port, there.scheme, there.port) == ("http", None, "https", None)
    if there.host == here.host and ((there.scheme, there.port) == (here.scheme, here.port) or is_upgrade):
        kept = [(name, text) for name, text in request.headers.raw if name.lower() != b"content-length"]
        return httpx2.Request(method, there, headers=kept, content=content)
    if there.host in hosts and there.scheme in (here.scheme, "https") and method in ("GET", "HEAD"):
        return httpx2.Request(method, there)  # Any header may hold a secret.
    message = (
        f"The server redirected to {there.scheme}://{there.netloc.decode()}, which this skill may not reach."
    )
    raise SkillError(message)
