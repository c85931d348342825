"""Pauses a version that keeps failing: for one user (or a caller without one) and, if several fail, for everyone."""

import math
from dataclasses import dataclass

from skillyard.calls.policies.base import Policy
from skillyard.errors import Code, Rejection
from skillyard.manifest.version import SkillVersion
from skillyard.sdk.statuses import Status
from skillyard.store import breakers, lookups
from skillyard.store.database import Database, Transaction
from skillyard.store.records import Call, Outcome


@dataclass
class CircuitBreaker(Policy):
    database: Database

    applies = breakers.APPLIES

    async def at_claim(self, transaction: Transaction, call: Call, skill: SkillVersion) -> bool:
        """Once an open breaker has cooled down, one call at a time goes through as a probe."""
        if (
            not skill.manifest.breaker
            or call.attempts
            or not (tripped := await breakers.lock_open(transaction, call))
        ):
            return True
        for breaker in tripped:
            # A probe that ended without a verdict, say by cancellation, leaves its place free.
            if breaker["seconds_left"] > 0 or (
                breaker["probe_id"] and await lookups.count_open(transaction, [breaker["probe_id"]])
            ):
                whom = (
                    "" if not breaker["caller"] else " for this user" if call.user_id else " for this caller"
                )
                seconds = max(1, math.ceil(breaker["seconds_left"]))
                advice = f"Do without it, or try again in {seconds} s."
                message = f"{call.skill} has been failing and is paused{whom}. {advice}"
                raise Rejection(Code.CIRCUIT_OPEN, message, retryable=True, retry_after_seconds=seconds)
        await breakers.make_probe(transaction, call)
        return True

    async def at_end(
        self, transaction: Transaction, call: Call, skill: SkillVersion, outcome: Outcome
    ) -> Outcome:
        if (rule := skill.manifest.breaker) and outcome.is_fault:
            await breakers.count_fault(transaction, call, rule.failures, rule.cooldown_seconds)
        elif rule and outcome.status == Status.SUCCEEDED:
            await breakers.count_success(transaction, call)
        return outcome

    async def clean_up(self) -> None:
        await breakers.drop_abandoned(self.database)
