"""A skill that keeps a connection and an OAuth token between calls, and renews the token on a 401."""

from typing import Any

import httpx2
from lib.upstream import send
from pydantic import BaseModel, Field

from skillyard import BaseSkill, Context, SkillError

SERVICE = "The booking service"


class Lookup(BaseModel):
    reference: str = Field(pattern="^[A-Z0-9]{5,12}$", description="The booking reference, as in K7Q2ZP.")


class GetBooking(BaseSkill):
    name = "get_booking"
    version = "1.0.1"
    description = (
        "Look up a trip in the company's booking service by its reference, as in \"when does booking K7Q2ZP "
        'leave?". Not for making, changing or cancelling a booking.'
    )
    examples = ("show me reservation K7Q2ZP", "查一下订单 K7Q2ZP")
    owner = "travel-team"
    category = "travel"
    effects = "none"
    input_schema = Lookup
    allowed_actions = ("bookings.read",)
    secrets = ("BOOKINGS_URL", "BOOKINGS_CLIENT_ID", "BOOKINGS_CLIENT_SECRET")

    def __init__(self) -> None:
        self.client = httpx2.Client()
        self.token: str | None = None

    def execute(self, ctx: Context, input: Lookup) -> dict[str, Any]:
        reply = self._get(ctx, f"/bookings/{input.reference}")
        if reply.status_code == httpx2.codes.UNAUTHORIZED:
            # Once only: if a new token is refused too, its age was not the trouble.
            self.token = None
            reply = self._get(ctx, f"/bookings/{input.reference}")
        if reply.status_code == httpx2.codes.NOT_FOUND:
            raise SkillError(f"reference: there is no booking {input.reference}. Check it with the user.")
        return {"booking": reply.raise_for_status().json()}

    def _get(self, ctx: Context, path: str) -> httpx2.Response:
        self.token = self.token or self._new_token(ctx)
        return send(
            self.client, SERVICE, "GET", _url(ctx, path), headers={"Authorization": f"Bearer {self.token}"}
        )

    def _new_token(self, ctx: Context) -> str:
        reply = send(
            self.client,
            SERVICE,
            "POST",
            _url(ctx, "/oauth/token"),
            data={"grant_type": "client_credentials"},
            auth=(ctx.secret("BOOKINGS_CLIENT_ID"), ctx.secret("BOOKINGS_CLIENT_SECRET")),
        )
        return str(reply.raise_for_status().json()["access_token"])


def _url(ctx: Context, path: str) -> str:
    return f"{ctx.secret('BOOKINGS_URL')}".rstrip("/") + path
