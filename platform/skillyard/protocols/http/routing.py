"""What routes are declared with: the engine, the caller's key, and their types for /openapi.json."""

from collections.abc import Callable
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints
from urllib.parse import unquote

from fastapi import Depends, Query, Request
from fastapi.routing import APIRoute
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel, TypeAdapter
from starlette.routing import Match
from starlette.types import Scope

from skillyard.auth.keys import Key
from skillyard.errors import Unauthenticated
from skillyard.protocols.http.bodies import Label
from skillyard.protocols.http.replies import EventStream, JsonReply
from skillyard.protocols.tools.portable import portable
from skillyard.server.engine import Engine
from skillyard.store import lookups
from skillyard.store.records import User

_bearer = HTTPBearer(auto_error=False, description="An API key from `skillyard keys create`.")


async def _engine(request: Request) -> Engine:
    engine: Engine = request.app.state.engine
    return engine


async def _key(
    request: Request, given: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]
) -> Key:
    if given is None:
        raise Unauthenticated("Send an API key in the header `Authorization: Bearer KEY`.")
    return await (await _engine(request)).keys.authenticate(given.credentials)


async def key_of(request: Request) -> Key:
    """The caller's key, for a handler that is not a FastAPI route."""
    return await _key(request, await _bearer(request))


async def bearer_token(request: Request) -> str | None:
    """For a handler that takes something besides API keys."""
    given = await _bearer(request)
    return given.credentials if given else None


def visible_caller(key: Key) -> str | None:
    """The only caller whose calls this key may see, or None if it sees everyone's."""
    return None if lookups.sees_all(key) else key.caller


Services = Annotated[Engine, Depends(_engine)]
Caller = Annotated[Key, Depends(_key)]


async def _end_user(
    key: Caller,
    user_id: Label,
    tenant_id: Annotated[Label | None, Query(description="The user's tenant.")] = None,
) -> User:
    key.require("call")
    return User(key.caller, tenant_id, user_id)


EndUser = Annotated[User, Depends(_end_user)]
"""The user in a `UserRoute`'s path. A key reaches its own caller's users only."""


class UserRoute(APIRoute):
    """Matches the path as it was sent, so that a `%2F` in a user's id is never taken for a part of the route."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        match, found = super().matches({**scope, "path": scope["raw_path"].decode("latin-1")})
        if match != Match.NONE:
            found["path_params"] = {name: unquote(text) for name, text in found["path_params"].items()}
        return match, found


class TypedRoute(APIRoute):
    """Documents a route from the `JsonReply` and `EventStream` in its return type, which mypy checks."""

    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        returned = get_type_hints(endpoint)["return"]
        for kind in get_args(returned) if get_origin(returned) in (Union, UnionType) else [returned]:
            if get_origin(kind) is JsonReply:
                [options["response_model"]] = get_args(kind)
            elif get_origin(kind) is EventStream:
                events = {EventStream.media_type: {"schema": _event_schema(*get_args(kind))}}
                options["responses"] = {**options["responses"], 200: {"content": events}}
        super().__init__(path, endpoint, **options)


def takes(model: type[BaseModel]) -> dict[str, Any]:
    """The `openapi_extra` of a route that reads its own body as `model`."""
    schema = _inline_schema(model)
    content = {"application/json": {"schema": schema}}
    return {"requestBody": {"required": bool(schema.get("required")), "content": content}}


def _event_schema(progress: type, chunk: type, result: type) -> dict[str, Any]:
    """One event of a stream, with its data parsed."""
    data = {
        "progress": _inline_schema(progress),
        "output": _inline_schema(chunk),
        "result": {"$ref": f"#/components/schemas/{result.__name__}"},
    }
    events = [{"event": {"const": name}, "data": schema} for name, schema in data.items()]
    return {"oneOf": [{"type": "object", "properties": one, "required": list(one)} for one in events]}


def _inline_schema(kind: type) -> dict[str, Any]:
    return portable(TypeAdapter(kind).json_schema())
