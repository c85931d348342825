"""What every route starts from: the engine, the caller's key and a checked body."""

import json
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel, ValidationError

from skillyard.auth.keys import Key
from skillyard.common import large, offload
from skillyard.common.suggestions import nearest
from skillyard.errors import Invalid, TooLarge, Unauthenticated
from skillyard.sdk.jsonvalues import shorten, storable
from skillyard.server.engine import Engine

T = TypeVar("T")
Body = TypeVar("Body", bound=BaseModel)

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
    """For a route outside FastAPI's dependencies."""
    return await _key(request, await _bearer(request))


Services = Annotated[Engine, Depends(_engine)]
Caller = Annotated[Key, Depends(_key)]


async def read_bytes(request: Request, max_bytes: int) -> bytes:
    """Read here, not by FastAPI, so that the key is checked first and a long body is refused unread."""
    too_large = TooLarge(f"The request's body is over the limit of {max_bytes:,} bytes.")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_bytes:
            raise too_large
    return bytes(body)


async def read_body(request: Request, model: type[Body], *, max_bytes: int = 256 * 1024) -> Body:
    return parse_body(await read_bytes(request, max_bytes), model)


@asynccontextmanager
async def body_in_turn(request: Request, key: Key, max_bytes: int) -> AsyncIterator[bytes]:
    """A body that may be large, with a turn to work on it until the block ends."""
    is_small = int(request.headers.get("content-length", max_bytes)) <= large.INLINE_BYTES
    async with nullcontext() if is_small else large.uploads(key.caller):
        body = await read_bytes(request, max_bytes)
        async with large.turn(key.caller, len(body)):
            yield body


async def off_the_loop(function: Callable[[bytes], T], body: bytes, key: Key) -> T:
    """What `function` makes of a body. It gives large values back as text, or the loop would have to parse them."""
    try:
        return await large.run(function, body, owner=key.caller, size=len(body))
    except offload.Stopped as stop:
        raise TooLarge(f"The request's body could not be read: {stop}. Nothing was done.") from None


def parse_body(body: bytes, model: type[Body]) -> Body:
    try:
        return model.model_validate(json.loads(body or "{}"))
    except RecursionError:
        raise TooLarge("The request's body is nested too deeply.") from None
    except ValidationError as error:
        raise Invalid(describe(error.errors(), list(model.model_fields))) from None
    except ValueError as error:
        raise Invalid(f"The request's body is not JSON: {error}.") from None


def describe(errors: Any, known: list[str]) -> str:
    """Names each bad field, and never its value."""
    problems = []
    for error in errors[:10]:
        field = shorten(storable(".".join(map(str, error["loc"]))), 80) or "body"
        if error["type"] == "extra_forbidden":
            meant = nearest(field, known)
            problems.append(f"{field}: unknown field" + (f"; did you mean {meant}?" if meant else ""))
        elif error["type"] == "model_type":
            problems.append(f"{field}: should be a JSON object")
        else:
            problems.append(f"{field}: {error['msg']}")
    return "; ".join(problems)


def documents(model: type[BaseModel]) -> dict[str, Any]:
    """The `openapi_extra` of a route that reads `model` with `read_body`."""
    schema = model.model_json_schema()
    definitions = schema.pop("$defs", {})

    def inline(node: Any) -> Any:
        if isinstance(node, dict):
            if isinstance(node.get("$ref"), str):
                return inline(definitions[node["$ref"].rpartition("/")[2]])
            return {name: inline(item) for name, item in node.items()}
        return [inline(item) for item in node] if isinstance(node, list) else node

    content = {"application/json": {"schema": inline(schema)}}
    return {"requestBody": {"required": bool(schema.get("required")), "content": content}}
