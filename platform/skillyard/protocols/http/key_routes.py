"""Routes by which an admin makes, lists and revokes API keys."""

from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from skillyard.auth.keys import prefix_of
from skillyard.protocols.http.bodies import Body, read_body
from skillyard.protocols.http.routing import Caller, Services, takes

router = APIRouter(prefix="/v1/keys", tags=["keys"])

MAX_BODY_BYTES = 256 * 1024


class NewKey(Body):
    name: str = Field(description="The caller. Keys with one name see the same calls.")
    roles: list[str] = Field(default=["call"])
    actions: list[str] | None = Field(None, description="Globs. Leave it out to grant every action.")
    secrets: list[str] = Field(default=[], description="Globs of the secrets that its drafts may use.")


class Revocation(Body):
    key: str = Field(description="A key's id or prefix, or a caller's name for all its keys.")


@router.post("", openapi_extra=takes(NewKey))
async def create_key(request: Request, response: Response, key: Caller, services: Services) -> dict[str, Any]:
    """The reply is the only place where the key ever appears."""
    key.require("admin")
    body = await read_body(request, NewKey, max_bytes=MAX_BODY_BYTES)
    secret = await services.keys.create(
        body.name, body.roles, body.actions, actor=key.caller, granted_secrets=body.secrets
    )
    response.headers["cache-control"] = "no-store"
    return {"api_key": secret, "prefix": prefix_of(secret)}


@router.get("")
async def list_keys(key: Caller, services: Services) -> dict[str, Any]:
    key.require("admin")
    return {"keys": await services.keys.list()}


@router.post("/revoke", openapi_extra=takes(Revocation))
async def revoke_keys(request: Request, key: Caller, services: Services) -> dict[str, Any]:
    key.require("admin")
    body = await read_body(request, Revocation, max_bytes=MAX_BODY_BYTES)
    return {"revoked": await services.keys.revoke(body.key, actor=key.caller)}
