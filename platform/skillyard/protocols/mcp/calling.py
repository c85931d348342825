"""One `tools/call`: what a hang-up does to it, and how a resend finds it again."""

import asyncio
from dataclasses import replace

from skillyard.errors import Unavailable
from skillyard.protocols.mcp.exchange import Exchange
from skillyard.protocols.mcp.tickets import Tickets
from skillyard.protocols.tools.records import Answer, ToolCall, Turn
from skillyard.protocols.tools.running import finish_tool, start_tool
from skillyard.server.engine import OnProgress
from skillyard.store.records import Call

_JOINED = (
    "Note: the same call was sent before and its outcome had not been delivered. "
    "This is that call; it did not run a second time."
)


async def call_with_key(turn: Turn, asked: ToolCall, idempotency_key: str, on_progress: OnProgress) -> Answer:
    """The host says which calls are the same, so nothing is inferred, and a hang-up cancels nothing."""
    return await _finish(turn, await start_tool(turn, asked, idempotency_key), on_progress)


async def call_with_ticket(
    exchange: Exchange,
    turn: Turn,
    asked: ToolCall,
    holder: bytes,
    on_progress: OnProgress,
    *,
    hang_up_cancels: bool,
) -> Answer | None:
    """None if the client hung up first."""
    engine, request, tickets = turn.engine, turn.request, Tickets(turn.engine)
    place = [turn.key.caller, request.session_id, request.user_id, request.id if request.is_stored else None]
    ticket = await tickets.take(
        turn.key.caller, engine.digests.of([place, asked.name, asked.arguments]), holder
    )
    started = await start_tool(turn, asked, ticket.id)
    finishing = asyncio.create_task(_finish(turn, started, on_progress))
    hanging_up = asyncio.create_task(exchange.gone.wait())
    try:
        await asyncio.wait([finishing, hanging_up], return_when=asyncio.FIRST_COMPLETED)
    finally:
        finishing.cancel()
        hanging_up.cancel()
    if exchange.gone.is_set():
        await (tickets.withdraw if hang_up_cancels else tickets.leave)(holder)
        return None
    answer = finishing.result()
    try:
        if answer.call and not answer.call.has_ended:
            await tickets.leave(holder)
        else:
            await tickets.redeem(ticket, answer.call.id if answer.call else None)
    except Unavailable:
        pass  # The answer is at hand. At worst the same call, sent again, is given it too, and told so.
    return replace(answer, notes=(*answer.notes, _JOINED)) if ticket.joined else answer


async def _finish(turn: Turn, started: Call | Answer, on_progress: OnProgress) -> Answer:
    return await finish_tool(turn, started, turn.engine.settings.mcp_wait_seconds, on_progress)
