"""Runs a named tool for a model. A skill goes through admission; a built-in tool is answered here."""

from skillyard.calls.policies import allowances
from skillyard.calls.submissions import Submission
from skillyard.common import large
from skillyard.errors import Code, Rejection
from skillyard.protocols.tools.answers import answer_for
from skillyard.protocols.tools.builtins import BUILTINS
from skillyard.protocols.tools.offers import note_route
from skillyard.protocols.tools.records import Answer, Builtin, ToolCall, Turn
from skillyard.server.engine import OnProgress
from skillyard.store import values
from skillyard.store.records import Call


async def start_tool(turn: Turn, asked: ToolCall, idempotency_key: str | None = None) -> Call | Answer:
    """The call that was admitted or rejected, or an answer that needs none. It does not wait for a skill."""
    size = len(asked.arguments) if isinstance(asked.arguments, str) else 0
    async with large.turn(large.owner_of(turn.key.caller, turn.request.user_id), size):
        return await _start(turn, asked, idempotency_key)


async def _start(turn: Turn, asked: ToolCall, idempotency_key: str | None) -> Call | Answer:
    if asked.problem:
        return Answer.refusal(Code.INVALID_ARGUMENTS, asked.problem)
    if builtin := BUILTINS.get(asked.name):
        try:
            outcome = await _run_builtin(turn, builtin, asked)
        except Rejection as rejection:
            return Answer.refusal(rejection.code, str(rejection))
        if not isinstance(outcome, ToolCall):
            return outcome
        asked = outcome  # a skill's name: one built-in tool never runs another
    submission = Submission(
        skill=asked.name,
        arguments=asked.arguments,
        idempotency_key=idempotency_key,
        traceparent=turn.traceparent,
        expects_text=asked.expects_text,
    )
    call = await turn.engine.admission.admit(turn.key, turn.request, submission)
    await note_route(turn.engine, turn.key, asked.route_id or turn.route_id, call.id)
    return values.without_large(call)


async def finish_tool(
    turn: Turn, started: Call | Answer, wait: float, on_progress: OnProgress | None = None
) -> Answer:
    """Waits at most `wait` seconds, and says how things stand."""
    if isinstance(started, Answer):
        return started
    return await answer_for(turn.engine, await turn.engine.wait(started, wait, on_progress))


async def _run_builtin(turn: Turn, builtin: Builtin, asked: ToolCall) -> Answer | Call | ToolCall:
    engine = turn.engine
    submission = Submission(skill=asked.name, arguments=asked.arguments).read(engine.settings)
    if builtin.allowance and (turn.request.is_stored or turn.request.window) and not turn.is_resend:
        digest = engine.digests.of(submission.identity)
        await allowances.spend(
            engine.database,
            engine.settings,
            turn.request,
            asked.name,
            digest,
            builtin.allowance,
            builtin.repeats,
        )
    fields = submission.fields()
    unread = {
        name: text for name, text in fields.items() if name == builtin.passes_on and isinstance(text, str)
    }
    own = {name: value for name, value in fields.items() if name not in unread}
    return await builtin.run(turn, builtin.input.check(own) | unread)
