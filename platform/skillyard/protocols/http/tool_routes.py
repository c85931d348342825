"""A model's tool calls and their results, in its provider's own shapes."""

from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from skillyard.calls.batches import Batch
from skillyard.calls.records import Call
from skillyard.errors import TooLarge
from skillyard.jsonvalues import dumps
from skillyard.protocols.http import bodies, events
from skillyard.protocols.http.access import Caller, Services, documents, read_body
from skillyard.protocols.providers import FORMATS, format_named
from skillyard.protocols.tools.batches import finish_batch, start_batch
from skillyard.protocols.tools.records import Turn

router = APIRouter(prefix="/v1", tags=["tools"])

_ONE_OF = f"One of {', '.join(FORMATS)}."
_FULL_CALLS_IN_A_BATCH = 8


class ToolCalls(bodies.CallContext):
    format: str = Field(description=_ONE_OF)
    tool_calls: list[Any] | None = Field(description="As the provider gave them.")


@router.post("/tool-calls", response_model=dict[str, Any], openapi_extra=documents(ToolCalls))
async def run_tool_calls(http: Request, key: Caller, engine: Services) -> Response:
    """One result for each call, in order, whatever became of it."""
    key.require("call")
    room = bodies.room_for(_FULL_CALLS_IN_A_BATCH * engine.settings.max_arguments_bytes)
    body = await read_body(http, ToolCalls, max_bytes=room)
    shape, entries = format_named(body.format), body.tool_calls or []
    if len(entries) > (most := engine.settings.max_batch_calls):
        raise TooLarge(f"This batch has {len(entries):,} tool calls; the limit is {most:,}. Nothing ran.")
    asked = [shape.read(entry if isinstance(entry, dict) else {}) for entry in entries]
    traceparent, scope = http.headers.get("traceparent"), body.scope(body.request_id)
    content = [[one.name, one.arguments] for one in asked]
    batch = await Batch.open(engine, key, scope, content, body.idempotency_key, traceparent)
    turn = Turn(
        engine, key, batch.request, traceparent, is_resend=batch.refusals is not None, route_id=body.route_id
    )
    started = await start_batch(turn, batch, asked)

    async def finish(report: events.Report | None = None) -> str:
        async def on_progress(position: int, call: Call) -> None:
            if report:
                await report(
                    {"index": position, "tool_call_id": asked[position].id, **events.progress_of(call)}
                )

        answers = await finish_batch(turn, started, body.wait, on_progress)
        results = [shape.result(one, answer) for one, answer in zip(asked, answers, strict=True)]
        calls = [str(answer.call.id) if answer.call else None for answer in answers]
        return dumps({"request_id": str(batch.request.id), "results": results, "call_ids": calls})

    if events.are_wanted(http):
        return events.stream(finish)
    return Response(await finish(), media_type="application/json")
