"""Runs a tool that a model called. A skill goes through admission; a built-in tool is answered here."""

from dataclasses import dataclass

from skillyard.calls import allowances
from skillyard.calls.admission import Admission
from skillyard.calls.submissions import Digests, Submission
from skillyard.common import large
from skillyard.common.settings import Settings
from skillyard.errors import Code, Rejection
from skillyard.messaging.notifications import Notifications, OnProgress
from skillyard.protocols.tools.builtins import BUILTINS, Builtin, BuiltinHandlers
from skillyard.protocols.tools.listing import link_to_route
from skillyard.protocols.tools.records import ToolCall, ToolContext, ToolResult
from skillyard.protocols.tools.results import result_of
from skillyard.registry.catalog import Catalog
from skillyard.store import values
from skillyard.store.database import Database
from skillyard.store.records import Call

# A call that went through admission, or the result of a tool that needed no call.
Started = Call | ToolResult


@dataclass(frozen=True)
class ToolRunner:
    settings: Settings
    database: Database
    catalog: Catalog
    digests: Digests
    admission: Admission
    builtins: BuiltinHandlers
    notifications: Notifications

    async def start(self, context: ToolContext, asked: ToolCall, idempotency_key: str | None) -> Started:
        """Does not wait for a skill to run."""
        if asked.problem:
            return ToolResult.refusal(Code.INVALID_ARGUMENTS, asked.problem)
        size = len(asked.arguments) if isinstance(asked.arguments, str) else 0
        async with large.turn(large.owner_of(context.key.caller, context.request.user_id), size):
            if builtin := BUILTINS.get(asked.name):
                try:
                    outcome = await self._run_builtin(context, builtin, asked)
                except Rejection as rejection:
                    return ToolResult.refusal(rejection.code, str(rejection))
                if not isinstance(outcome, ToolCall):
                    return outcome
                asked = outcome  # taken as a skill: one built-in tool never runs another
            submission = Submission(
                skill=asked.name,
                arguments=asked.arguments,
                idempotency_key=idempotency_key,
                traceparent=context.traceparent,
                expects_text=asked.expects_text,
            )
            call = await self.admission.admit(context.key, context.request, submission)
            await link_to_route(self.database, context.key, asked.route_id or context.route_id, call.id)
        return values.without_large(call)

    async def finish(
        self, started: Started, wait: float, on_progress: OnProgress | None = None
    ) -> ToolResult:
        """Waits at most `wait` seconds, and words the call's outcome or its status for the model."""
        if isinstance(started, ToolResult):
            return started
        call = await self.notifications.wait(started, wait, on_progress)
        return await result_of(call, self.settings, self.database, self.catalog)

    async def _run_builtin(
        self, context: ToolContext, builtin: Builtin, asked: ToolCall
    ) -> Started | ToolCall:
        submission = Submission(skill=asked.name, arguments=asked.arguments).read(self.settings)
        request = context.request
        if builtin.allowance and (request.is_stored or request.window) and not context.is_resend:
            digest = self.digests.of(submission.identity)
            await allowances.spend(
                self.database, self.settings, request, asked.name, digest, builtin.allowance, builtin.repeats
            )
        fields = submission.fields()
        unread = {
            name: text for name, text in fields.items() if name == builtin.passes_on and isinstance(text, str)
        }
        own = {name: value for name, value in fields.items() if name not in unread}
        return await builtin.run(self.builtins, context, builtin.input.check(own) | unread)
