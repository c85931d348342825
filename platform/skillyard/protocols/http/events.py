"""Progress for callers who wait with `Accept: text/event-stream`: `progress` events, and then one `result`."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from skillyard.protocols.http.replies import call_json, in_chunks
from skillyard.sdk.jsonvalues import dumps
from skillyard.server.engine import Engine
from skillyard.store.records import Call

EVENT_STREAM = "text/event-stream"
HEADERS = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
KEEP_ALIVE_SECONDS = 15

Report = Callable[[dict[str, Any]], Awaitable[None]]
Work = Callable[[Report], Coroutine[Any, Any, AsyncIterator[bytes]]]


def are_wanted(http: Request) -> bool:
    return EVENT_STREAM in http.headers.get("accept", "")


def progress_of(call: Call) -> dict[str, Any]:
    return {"call_id": str(call.id), "skill": call.skill, **json.loads(call.progress or "{}")}


def of_call(engine: Engine, call: Call, wait: float) -> Response:
    async def follow(report: Report) -> AsyncIterator[bytes]:
        return call_json(engine, await engine.wait(call, wait, lambda now: report(progress_of(now))))

    return stream(follow)


def stream(work: Work) -> Response:
    """`work` reports progress as it waits, and gives the JSON that a plain reply would hold."""
    return StreamingResponse(_events(work), media_type=EVENT_STREAM, headers=HEADERS)


async def _events(work: Work) -> AsyncIterator[str | bytes]:
    reports: asyncio.Queue[dict[str, Any]] = asyncio.Queue(100)
    working, reading = asyncio.create_task(work(reports.put)), asyncio.create_task(reports.get())
    try:
        while True:
            await asyncio.wait(
                [working, reading], timeout=KEEP_ALIVE_SECONDS, return_when=asyncio.FIRST_COMPLETED
            )
            if reading.done():
                yield f"event: progress\ndata: {dumps(reading.result())}\n\n"
                reading = asyncio.create_task(reports.get())
            elif not working.done():
                yield ": waiting\n\n"
            elif reports.empty():
                async for chunk in in_chunks(_as_result(working.result())):
                    yield chunk
                return
    finally:
        working.cancel()
        reading.cancel()


async def _as_result(pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    yield b"event: result\ndata: "
    async for piece in pieces:
        yield piece
    yield b"\n\n"
