"""A draft's test run: some steps are answered by fakes, and each step's outcome is written down."""

from typing import Any

from skillyard.errors import CallFailed, Code, SkillyardError
from skillyard.sdk.context import AsyncContext, Child
from skillyard.sdk.jsonvalues import dumps

MAX_NOTES = 1000
MAX_NOTE_LENGTH = 64 * 1024
# The orchestrator reads all of a run's notes at once.
MAX_TOTAL_LENGTH = 2 * 1024 * 1024


class TestRun:
    def __init__(self, ctx: AsyncContext, plan: dict[str, Any]) -> None:
        self._ctx = ctx
        self._fakes: dict[str, dict[str, Any]] = plan["fakes"]
        self._has_real_effects: bool = plan["real_effects"]
        self._notes = self._length = 0

    async def call(self, child: Child, name: str, rounds: str) -> Any:
        seen = {"arguments": child.arguments, "faked": name in self._fakes}
        try:
            result = await self._answer(child, self._fakes.get(name))
        except CallFailed as failure:
            await self.note(
                name, rounds, seen | {"error": {"code": failure.code, "message": failure.message}}
            )
            raise
        await self.note(name, rounds, seen | {"result": result})
        return result

    async def note(self, name: str, rounds: str, outcome: dict[str, Any]) -> None:
        """In the call's journal, which outlasts a failure, a timeout and a replay."""
        self._notes += 1
        if self._notes > MAX_NOTES:
            return
        head = {"number": self._notes, "step": name, "rounds": rounds}
        without_values = {key: value for key, value in outcome.items() if key not in ("arguments", "result")}
        if (length := len(dumps(outcome))) <= min(MAX_NOTE_LENGTH, MAX_TOTAL_LENGTH - self._length):
            self._length += length
            try:
                await self._ctx.step(name + rounds, lambda: head | outcome)
                return
            except SkillyardError:  # it holds a secret
                pass
        await self._ctx.step(name + rounds, lambda: head | without_values | {"withheld": True})

    async def _answer(self, child: Child, fake: dict[str, Any] | None) -> Any:
        if fake is None:
            return (await self._ctx.gather([child if self._has_real_effects else child._replace(undo=None)]))[
                0
            ]
        if "error" in fake:
            raise CallFailed(Code.SKILL_ERROR, fake["error"])
        return fake["result"]
