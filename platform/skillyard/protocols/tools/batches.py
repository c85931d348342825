"""Runs the calls of one reply: charged in order, run side by side, and answered one for each."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from skillyard.calls.submissions import Submission
from skillyard.errors import Code, Unavailable
from skillyard.protocols.tools.answers import failure
from skillyard.protocols.tools.records import Answer, ToolCall, Turn
from skillyard.protocols.tools.resends import Batch
from skillyard.protocols.tools.running import start_tool
from skillyard.sdk.statuses import Status
from skillyard.store.records import Call

# Each waiter reads its call once a second. Workers take calls in order, so the rest lose little.
WATCHED_AT_ONCE = 64
_ONE_LOOK_SECONDS = 0.01

_IN_DOUBT = (
    "The platform failed while starting this call, which may run. Do not send it again: tell the user."
)
_NOT_STARTED = "The platform is unavailable, so this call did not run. Try again later, or tell the user."


async def start_batch(turn: Turn, batch: Batch, asked: Sequence[ToolCall]) -> list[Call | Answer]:
    started: list[Call | Answer] = []
    refusals = dict(batch.refusals or {})
    copies = await _copies(turn, asked)
    try:
        for position, one in enumerate(asked):
            if position in copies:
                started.append(started[copies[position]])
                continue
            if refusal := refusals.get(str(position)):
                started.append(Answer.of(refusal, is_error=True))
                continue
            outcome = await start_tool(turn, one, batch.key_at(position))
            if isinstance(outcome, Call) and outcome.status == Status.REJECTED:
                outcome = failure(outcome)
            if isinstance(outcome, Answer) and outcome.is_error:
                refusals[str(position)] = outcome.value
            started.append(outcome)
            await asyncio.sleep(0)  # some answers need no query, and other callers are waiting
        await batch.keep(turn.engine, refusals)
    except Unavailable:
        if batch.id:
            raise  # sending it again with its key is safe, and gives true answers
        error = {"code": "unavailable", "message": _IN_DOUBT, "retryable": False}
        started.append(Answer.of({"status": Status.OUTCOME_UNKNOWN, "error": error}, is_error=True))
        not_started = Answer.refusal(Code.OVERLOADED, _NOT_STARTED)
        for position in range(len(started), len(asked)):
            started.append(started[copies[position]] if position in copies else not_started)
    return started


async def _copies(turn: Turn, asked: Sequence[ToolCall]) -> dict[int, int]:
    """For each entry that repeats an earlier one's id, name and arguments, that one's position.

    A client that assembles a streamed reply can hold an entry twice. The model asked for it once.
    """
    times = Counter(one.id for one in asked)
    firsts: dict[tuple[str, bytes], int] = {}
    copies = {}
    for position, one in enumerate(asked):
        if one.id and times[one.id] > 1 and not one.problem:
            submission = Submission(skill=one.name, arguments=one.arguments).read(turn.engine.settings)
            first = firsts.setdefault((one.id, turn.engine.digests.of(submission.identity)), position)
            if first != position:
                copies[position] = first
            await asyncio.sleep(0)  # each entry's arguments may be large
    return copies


async def finish_batch(
    turn: Turn,
    started: Sequence[Call | Answer],
    wait: float,
    on_progress: Callable[[int, Call], Awaitable[None]] | None = None,
) -> list[Call | Answer]:
    """Each call once it has ended, or as it stands when `wait` is up."""
    until, watching = time.monotonic() + wait, asyncio.Semaphore(WATCHED_AT_ONCE)

    async def finish(position: int, one: Call | Answer) -> Call | Answer:
        if isinstance(one, Answer):
            return one
        async with watching:
            left = wait and max(until - time.monotonic(), _ONE_LOOK_SECONDS)
            return await turn.engine.wait(one, left, partial(on_progress, position) if on_progress else None)

    return await asyncio.gather(*(finish(position, one) for position, one in enumerate(started)))
