"""A model's tool calls and their results, in its provider's own shapes."""

from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from skillyard.auth.keys import Key
from skillyard.calls.submissions import Digests
from skillyard.errors import TooLarge
from skillyard.protocols.http import bodies, events, replies
from skillyard.protocols.http.access import (
    Caller,
    Services,
    body_in_turn,
    documents,
    off_the_loop,
    parse_body,
)
from skillyard.protocols.providers import FORMATS, format_named
from skillyard.protocols.tools.answers import answer_for
from skillyard.protocols.tools.batches import finish_batch, start_batch
from skillyard.protocols.tools.records import Answer, ToolCall, Turn
from skillyard.protocols.tools.resends import Batch, fingerprint_of
from skillyard.sdk.jsonvalues import Unparsed, dumps
from skillyard.server.engine import Engine
from skillyard.store.records import Call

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
    body, turn, asked, started = await _start(http, key, engine)
    shape = format_named(body.format)

    async def finish(report: events.Report | None = None) -> AsyncIterator[bytes]:
        async def on_progress(position: int, call: Call) -> None:
            if report:
                await report(
                    {"index": position, "tool_call_id": asked[position].id, **events.progress_of(call)}
                )

        return results(await finish_batch(turn, started, body.wait, on_progress))

    async def results(outcomes: list[Call | Answer]) -> AsyncIterator[bytes]:
        """Each answer is made as it is sent, since all of them together may be very large."""
        yield f'{{"request_id":"{turn.request.id}","results":['.encode()
        calls: list[str | None] = []
        for one, outcome in zip(asked, outcomes, strict=True):
            answer = await answer_for(engine, outcome) if isinstance(outcome, Call) else outcome
            yield f"{',' if calls else ''}{dumps(shape.result(one, answer))}".encode()
            calls.append(str(answer.call.id) if answer.call else None)
        yield f'],"call_ids":{dumps(calls)}}}'.encode()

    if events.are_wanted(http):
        return events.stream(finish)
    return await replies.reply(await finish())


async def _start(
    http: Request, key: Key, engine: Engine
) -> tuple[ToolCalls, Turn, list[ToolCall], list[Call | Answer]]:
    """Admits the batch, and keeps none of its arguments for the wait."""
    settings, traceparent = engine.settings, http.headers.get("traceparent")
    room = bodies.room_for(_FULL_CALLS_IN_A_BATCH * settings.max_arguments_bytes)
    async with body_in_turn(http, key, room) as sent:
        if len(sent) <= settings.max_arguments_bytes:
            body, asked, fingerprint = _read(settings.max_batch_calls, engine.digests, sent)
        else:
            read = partial(_read_as_text, settings.max_batch_calls, engine.digests)
            body, asked, fingerprint = await off_the_loop(read, sent, key)
        scope = body.scope(body.request_id)
        batch = await Batch.open(engine, key, scope, fingerprint, body.idempotency_key, traceparent)
        turn = Turn(
            engine,
            key,
            batch.request,
            traceparent,
            is_resend=batch.refusals is not None,
            route_id=body.route_id,
        )
        started = await start_batch(turn, batch, asked)
    return body, turn, [replace(one, arguments=None) for one in asked], started


def _read(most: int, digests: Digests, sent: bytes) -> tuple[ToolCalls, list[ToolCall], bytes]:
    """The body without its calls, the calls, and what tells a resend of them from another batch."""
    body = parse_body(sent, ToolCalls)
    shape, entries = format_named(body.format), body.tool_calls or []
    if len(entries) > most:
        raise TooLarge(f"This batch has {len(entries):,} tool calls; the limit is {most:,}. Nothing ran.")
    asked = [shape.read(entry if isinstance(entry, dict) else {}) for entry in entries]
    body.tool_calls = None
    if body.idempotency_key is None:
        return body, asked, b""
    content = [[one.name, one.arguments] for one in asked]
    return body, asked, fingerprint_of(digests, content, body.scope(body.request_id))


def _read_as_text(most: int, digests: Digests, sent: bytes) -> tuple[ToolCalls, list[ToolCall], bytes]:
    """As `_read`, in a helper process. Each call's arguments come back as text, to be parsed one at a time."""
    body, asked, fingerprint = _read(most, digests, sent)
    for position, one in enumerate(asked):
        if isinstance(one.arguments, dict | list):
            asked[position] = replace(one, arguments=Unparsed.of(one.arguments).text, expects_text=True)
    return body, asked, fingerprint
