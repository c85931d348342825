"""A budget over a sliding window of time, for calls whose host names no request to count them in."""

import math
from dataclasses import dataclass

from skillyard.calls.policies.base import AdmissionContext, Policy
from skillyard.calls.requests import Request
from skillyard.common.settings import Settings
from skillyard.errors import Code, Rejection
from skillyard.store import repeats
from skillyard.store.database import Database
from skillyard.store.records import Call


@dataclass
class WindowBudget(Policy):
    settings: Settings
    database: Database

    async def at_admission(self, context: AdmissionContext) -> None:
        await spend(self.database, self.settings, context.request)

    async def at_rejection(self, call: Call, request: Request, rejection: Rejection) -> None:
        await spend(self.database, self.settings, request)

    async def clean_up(self) -> None:
        await repeats.drop_old_uses(self.database, self.settings.mcp_window_seconds)


async def spend(database: Database, settings: Settings, request: Request, builtin: str = "") -> None:
    """Counts a call of any skill or, apart from those, a use of one built-in tool."""
    if not request.window:
        return
    most, seconds = settings.mcp_window_calls, settings.mcp_window_seconds
    if wait := await repeats.count_in_window(
        database, request.id, request.window + builtin.encode(), most, seconds
    ):
        raise Rejection(
            Code.BUDGET_EXCEEDED,
            f"The budget of {most:,} {f'uses of {builtin}' if builtin else 'calls'} in {_span(seconds)} is spent. "
            f"It starts to refill in {_span(wait)}. Make no more now: answer with what you have, and tell the user.",
            retryable=True,
            max_calls=most,
            retry_after_seconds=wait,
        )


def _span(seconds: float) -> str:
    return f"{math.ceil(seconds)} s" if seconds < 120 else f"{math.ceil(seconds / 60)} minutes"
