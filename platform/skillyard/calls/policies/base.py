"""What a policy is: a rule about calls, asked at admission, at the claim and at the end."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from skillyard.auth.keys import Key
from skillyard.calls.requests import Request
from skillyard.errors import Rejection
from skillyard.manifest.version import SkillVersion
from skillyard.registry.catalog import Resolved
from skillyard.store.database import Transaction
from skillyard.store.records import Call, Outcome


@dataclass(slots=True)
class AdmissionContext:
    """A call that is permitted and valid, and not yet recorded. A policy may change it."""

    call: Call
    key: Key
    request: Request
    resolved: Resolved
    arguments: str  # JSON, with its secrets. It may be large, so parse it only if the rule needs it
    run_at: datetime | None = None
    approval_seconds: float | None = None
    # Run after the call's own row is written, and committed with it. One that raises `Rejection` undoes all.
    writes: list[Callable[[Transaction], Awaitable[None]]] = field(default_factory=list)


class Policy:
    """Override what the rule needs. The first four hooks refuse a call by raising `Rejection`."""

    applies = "true"
    """SQL on `calls AS c`: the calls that the hooks of the claim, the end and the attempt concern.

    It is only a shortcut: a call that concerns no policy is claimed in one statement, and its success is
    recorded in another. Any other call is shown to every policy, so each hook must still check for itself.
    """

    async def at_admission(self, context: AdmissionContext) -> None: ...

    async def at_rejection(self, call: Call, request: Request, rejection: Rejection) -> None:
        """Instead of `at_admission`, for a call that is unknown, forbidden or invalid."""

    async def before_claim(self, call: Call, skill: SkillVersion) -> None:
        """For slow work: no lock is held yet."""

    async def at_claim(self, transaction: Transaction, call: Call, skill: SkillVersion) -> bool:
        """The call is locked, queued and due. False means that it does not start now."""
        return True

    async def at_end(
        self, transaction: Transaction, call: Call, skill: SkillVersion, outcome: Outcome
    ) -> Outcome:
        """The call is locked and about to end, with the outcome that this gives."""
        return outcome

    async def after_rejection(self, call: Call, rejection: Rejection) -> None:
        """Admission has refused the call, for whatever reason, and rolled its `writes` back."""

    async def after_attempt(self, call: Call, skill: SkillVersion) -> None:
        """The call has left its worker, and that is committed."""

    async def reconcile(self) -> None:
        """Each second, while any call is queued or running."""

    async def clean_up(self) -> None:
        """Each minute."""


def conditions(policies: Sequence[Policy], *hooks: str) -> list[str]:
    """The `applies` of each policy that overrides one of the hooks."""
    return [
        policy.applies
        for policy in policies
        if any(getattr(type(policy), hook) is not getattr(Policy, hook) for hook in hooks)
    ]
