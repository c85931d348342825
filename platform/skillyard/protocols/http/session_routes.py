"""Sessions and requests."""

from typing import Any
from uuid import UUID

from fastapi import APIRouter, Request, Response

from skillyard.calls.sessions import Session
from skillyard.protocols.http import bodies, replies
from skillyard.protocols.http.access import Caller, Services, documents, read_body
from skillyard.store import lookups

router = APIRouter(prefix="/v1", tags=["sessions and requests"])


@router.post("/sessions", openapi_extra=documents(bodies.NewSession))
async def open_session(http: Request, key: Caller, engine: Services) -> dict[str, Any]:
    """Opens a conversation, which keeps the versions that are live now."""
    key.require("call")
    body = await read_body(http, bodies.NewSession)
    return _shown(await engine.sessions.open(key, body.user_id, body.pins or {}, body.actions))


@router.get("/sessions/{session_id}")
async def get_session(session_id: UUID, key: Caller, engine: Services) -> dict[str, Any]:
    return _shown(await engine.sessions.get(session_id, key))


@router.post("/requests", openapi_extra=documents(bodies.NewRequest))
async def open_request(http: Request, key: Caller, engine: Services) -> Response:
    """Opens a user turn, whose calls share one budget, one depth limit and one trace."""
    key.require("call")
    body = await read_body(http, bodies.NewRequest)
    traceparent = http.headers.get("traceparent")
    place = engine.traces.begin(traceparent) if traceparent else None
    return await replies.request_reply(engine, await engine.requests.open(key, body.scope(body.id), place))


@router.get("/requests/{request_id}")
async def get_request(request_id: UUID, key: Caller, engine: Services) -> Response:
    """The limits, `calls_used`, and the tree of calls as a flat list, oldest first."""
    key.require("call", "approve")
    request = await engine.requests.get(request_id, None if lookups.sees_all(key) else key.caller)
    return await replies.request_reply(engine, request, lookups.of_request(engine.database, request_id))


def _shown(session: Session) -> dict[str, Any]:
    return {
        "id": session.id,
        "user_id": session.user_id,
        "revision": session.pin.revision,
        "pins": session.pin.versions,
        "actions": session.actions,
        "created_at": session.created_at,
    }
