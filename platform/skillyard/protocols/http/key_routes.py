"""Routes by which an admin makes, lists and revokes API keys."""

from typing import Any
from uuid import UUID

from fastapi import APIRouter, Request, Response
from pydantic import Field
from typing_extensions import TypedDict

from skillyard.auth.keys import prefix_of
from skillyard.protocols.http.bodies import Body, read_body
from skillyard.protocols.http.replies import TimeText
from skillyard.protocols.http.routing import Caller, Services, takes

router = APIRouter(prefix="/v1/keys", tags=["keys"])


class NewKey(Body):
    name: str = Field(description="The caller. Keys with one name see the same calls.")
    roles: list[str] = Field(default=["call"])
    actions: list[str] | None = Field(None, description="Globs. Leave it out to grant every action.")
    secrets: list[str] = Field(default=[], description="Globs of the secrets that its drafts may use.")


class Revocation(Body):
    key: str = Field(description="A key's id or prefix, or a caller's name for all its keys.")


class CreatedKey(TypedDict):
    api_key: str
    prefix: str


class KeyReply(TypedDict):
    id: UUID
    caller: str
    prefix: str
    roles: list[str]
    actions: list[str] | None
    secrets: list[str]
    created_at: TimeText
    revoked_at: TimeText | None


class KeyList(TypedDict):
    keys: list[KeyReply]


class RevokedKeys(TypedDict):
    revoked: list[KeyReply]


@router.post("", openapi_extra=takes(NewKey))
async def create_key(http: Request, response: Response, key: Caller, engine: Services) -> CreatedKey:
    """The reply is the only place where the key ever appears."""
    key.require("admin")
    body = await read_body(http, NewKey)
    secret = await engine.keys.create(
        body.name, body.roles, body.actions, actor=key.caller, granted_secrets=body.secrets
    )
    response.headers["cache-control"] = "no-store"
    return {"api_key": secret, "prefix": prefix_of(secret)}


@router.get("", response_model=KeyList)
async def list_keys(key: Caller, engine: Services) -> Any:
    key.require("admin")
    return {"keys": await engine.keys.list()}


@router.post("/revoke", response_model=RevokedKeys, openapi_extra=takes(Revocation))
async def revoke_keys(http: Request, key: Caller, engine: Services) -> Any:
    key.require("admin")
    body = await read_body(http, Revocation)
    return {"revoked": await engine.keys.revoke(body.key, actor=key.caller)}
