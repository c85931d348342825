"""A person must agree before the call runs, if its own version or the live one says so."""

import json
from dataclasses import dataclass
from typing import Any

from skillyard.calls.policies.base import AdmissionContext, Policy
from skillyard.common.encryption import Cipher, Sealed
from skillyard.common.settings import Settings
from skillyard.errors import Code, Rejection
from skillyard.manifest import conditions
from skillyard.manifest.code import RUN_CODE
from skillyard.manifest.model import Approval
from skillyard.manifest.version import SkillVersion
from skillyard.registry.catalog import Catalog
from skillyard.sdk.statuses import Status
from skillyard.store import approvals, limits, lookups, transitions
from skillyard.store.database import Database, Transaction
from skillyard.store.records import Call, Outcome


@dataclass
class Approvals(Policy):
    settings: Settings
    database: Database
    catalog: Catalog
    cipher: Cipher

    applies = approvals.GUARDED_BY_LIVE

    async def at_admission(self, context: AdmissionContext) -> None:
        call = context.call
        if rule := await self._needed(call, context.resolved.skill, context.arguments):
            call.status, call.needs_approval = Status.AWAITING_APPROVAL, True
            context.approval_seconds = rule.expires_seconds
            context.writes.append(lambda transaction: approvals.ask(transaction, call))

    async def before_claim(self, call: Call, skill: SkillVersion) -> None:
        """The live version's `approval` and `exposure: internal` also bind a call that was queued before them."""
        if not await approvals.is_guarded_by_live(self.database, call):
            return
        if any((await lookups.barred(self.database, call)).values()):  # the claim refuses it, so ask nobody
            return
        await self.catalog.refresh()
        live = await self.catalog.guarding(skill)
        if live and live.manifest.exposure == "internal" and await self._is_from_outside(call):
            raise Rejection(Code.UNKNOWN_SKILL, f"There is no longer a skill named {call.skill!r}.")
        row = await lookups.sealed_arguments(self.database, call)
        arguments = Sealed.open(self.cipher, row["secrets"], row["arguments"]).arguments
        call.context = row["context"]
        if rule := await self._needed(call, skill, arguments):
            async with self.database.transaction() as transaction:
                await transitions.lock(transaction, [call.id])  # so that the next statement sees any decision
                if asking := await transitions.await_approval(transaction, call, rule.expires_seconds):
                    await limits.give_up_turn(transaction, call)
                    await approvals.ask(transaction, asking)

    async def at_end(
        self, transaction: Transaction, call: Call, skill: SkillVersion, outcome: Outcome
    ) -> Outcome:
        if call.status == Status.AWAITING_APPROVAL:
            await approvals.record(transaction, call, "withdrawn")
            await transitions.restart_clocks(transaction, call)
        return outcome

    async def _is_from_outside(self, call: Call) -> bool:
        if call.depth != 2:
            return call.depth == 1
        return (await lookups.brief(self.database, call.root_id)).skill == RUN_CODE

    async def _needed(self, call: Call, skill: SkillVersion, arguments: str) -> Approval | None:
        """Only a condition that is plainly false, and found so in time, lets a call through."""
        live, seconds = await self.catalog.guarding(skill), self.settings.condition_timeout_seconds
        for rule in dict.fromkeys(
            one.manifest.approval for one in (skill, live) if one and one.manifest.approval
        ):
            if rule.when and await conditions.is_false(
                rule.when,
                {"args": json.loads(arguments), "ctx": self._ctx(call)},
                caller=call.caller,
                seconds=seconds,
            ):
                continue
            if call.resend_of and await approvals.covers_resend(self.database, call):
                return None
            if call.start_by:
                raise Rejection(
                    Code.FORBIDDEN,
                    f"{call.skill} now needs a person's approval, and a skill with `effects: once` above it cannot "
                    "wait for one. Do not try again: tell the user.",
                )
            return rule
        return None

    def _ctx(self, call: Call) -> dict[str, Any]:
        return {
            "tenant_id": call.tenant_id,
            "user_id": call.user_id,
            "context": self.cipher.context(call.context),
        }
