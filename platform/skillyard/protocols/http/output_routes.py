"""The route that reads a call's partial output."""

import time
from collections.abc import AsyncIterator
from typing import Annotated
from uuid import UUID

from fastapi import APIRouter, Query, Request
from pydantic import Field
from typing_extensions import TypedDict

from skillyard.protocols.http.bodies import WaitSeconds
from skillyard.protocols.http.call_routes import CallEvents, stream_call
from skillyard.protocols.http.replies import (
    JsonReply,
    JsonText,
    json_array,
    last_event_id,
    reply,
    wants_events,
)
from skillyard.protocols.http.routing import Caller, Services, TypedRoute
from skillyard.protocols.http.shapes import ChunkReply, chunk_reply
from skillyard.store import chunks, lookups

router = APIRouter(prefix="/v1/calls", tags=["calls"], route_class=TypedRoute)

# A reader must then resume, which checks its key again.
STREAM_SECONDS = 3600


class OutputPage(TypedDict):
    ended: Annotated[bool, Field(description="The call has ended, and no chunk follows these.")]
    chunks: JsonText[list[ChunkReply]]


@router.get("/{call_id}/output")
async def read_output(
    call_id: UUID,
    http: Request,
    key: Caller,
    engine: Services,
    after: Annotated[int, Query(ge=0, lt=2**63, description="The number of the last chunk read.")] = 0,
    wait: WaitSeconds = 0,
) -> JsonReply[OutputPage] | CallEvents:
    """Gives what the call and those below it have emitted, up to 1,000 chunks or 1 MiB at a time.

    `wait` waits for a first chunk. An event stream goes on until the call ends, for `wait` seconds at most, or
    an hour without it.

    Role: `call` for the caller's own, or `approve` for all.
    """
    key.require("call", "approve")
    database, notifications = engine.database, engine.notifications
    call = await lookups.brief(database, call_id, key)
    if wants_events(http):
        resumed = last_event_id(http)  # A browser reconnects to the same URL, so the header wins.
        after = after if resumed is None else resumed
        return stream_call(engine, call, wait or STREAM_SECONDS, after, through_people=True)
    until = time.monotonic() + wait
    async with notifications.watch_output(call) as watch:
        # The call is read before its chunks, so `ended` is never said with a chunk unread.
        while not (page := await chunks.page(database, call, after)).chunks:
            if call.has_ended or notifications.is_closing or (left := until - time.monotonic()) <= 0:
                break
            await watch.changed(left)
            call = await lookups.brief(database, call_id)

    async def listed() -> AsyncIterator[ChunkReply]:
        for chunk in page.chunks:
            yield chunk_reply(chunk)

    return await reply({"ended": call.has_ended and not page.has_more, "chunks": json_array(listed())})
