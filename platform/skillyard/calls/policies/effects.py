"""What `effects` allows after something went wrong: another attempt, a failure, or `outcome_unknown`."""

import random
from dataclasses import dataclass, replace

from skillyard.calls.records import Call, Error, Outcome
from skillyard.errors import Code
from skillyard.registry.manifest import RetryPolicy
from skillyard.statuses import Status

MAX_BACKOFF_SECONDS = 300

_CUT_OFF = {Code.TIMEOUT, Code.CRASHED, Code.OUT_OF_MEMORY, Code.WORKER_LOST, Code.CANCELLED}
_DO_NOT_REPEAT = (
    "It may or may not have taken effect. Do not try again: tell the user that a person must check it."
)


@dataclass(frozen=True, slots=True)
class Fault:
    """An attempt that gave neither a result, nor a `SkillError`, nor a child's error."""

    code: Code
    message: str
    may_have_acted: bool = True  # False if its code never started, or raised `Retry`
    retry_after: float | None = None
    is_own: bool = True  # the skill's doing, rather than a worker's or a slow child's
    is_permanent: bool = False  # another attempt would end the same way


@dataclass(frozen=True, slots=True)
class TryAgain:
    delay: float
    cut_off: bool


def worker_lost(call: Call, started: bool) -> Fault:
    return Fault(Code.WORKER_LOST, f"The worker that ran {call.skill} was lost.", started, is_own=False)


def after_fault(call: Call, fault: Fault, policy: RetryPolicy) -> Outcome | TryAgain:
    error = Error(fault.code, fault.message)
    if call.effects == "once" and fault.may_have_acted:
        return _unknown(error, fault.is_own)
    # An attempt that did nothing leaves the doubt about the one before it as it was.
    cut_off = fault.code in _CUT_OFF if fault.may_have_acted else call.cut_off
    can_recover = not fault.is_permanent
    delay = _backoff(call.attempts, policy, fault.retry_after)
    if can_recover and call.attempts < policy.attempts and delay < call.seconds_until(call.last_start):
        return TryAgain(delay, cut_off)
    if cut_off and call.effects != "none":
        return _unknown(error, fault.is_own)
    details = {"retry_after_seconds": fault.retry_after} if fault.retry_after else {}
    return Outcome(
        Status.FAILED, error=replace(error, retryable=can_recover, details=details), is_fault=fault.is_own
    )


def when_stopped(call: Call, error: Error) -> Outcome:
    """The outcome of a call that is ended from outside."""
    if call.is_in_doubt:
        return _unknown(error)
    if error.code == Code.CANCELLED:
        return Outcome(Status.CANCELLED, error=error)
    never_ran = call.attempts == 0 and error.code != Code.DEADLINE_EXCEEDED
    return Outcome(Status.REJECTED if never_ran else Status.FAILED, error=error)


def after_child_error(call: Call, child: Call) -> Outcome:
    """The outcome of a parent that let a child's error through."""
    assert child.error
    error = Error(
        child.error.code,
        f"{call.skill} called {child.skill}: {child.error.message}",
        retryable=child.error.retryable and call.effects != "once",
        details={"child": {"id": str(child.id), "skill": child.skill}},
    )
    return Outcome(
        Status.OUTCOME_UNKNOWN if child.status == Status.OUTCOME_UNKNOWN else Status.FAILED, error=error
    )


def after_child_settled(call: Call, error: Error, child: Call) -> Outcome:
    """The outcome of a parent whose own was unknown only because this child's was."""
    message = f"{call.skill} stopped part-way, when the outcome of {child.skill} was still unknown."
    details = {"child": error.details["child"]}
    return Outcome(Status.FAILED, error=Error(error.code, message, call.effects != "once", details))


def _unknown(error: Error, is_fault: bool = False) -> Outcome:
    error = Error(error.code, f"{error.message} {_DO_NOT_REPEAT}")
    return Outcome(Status.OUTCOME_UNKNOWN, error=error, is_fault=is_fault)


def _backoff(attempts: int, policy: RetryPolicy, asked_for: float | None) -> float:
    if asked_for is not None:
        return asked_for * random.uniform(1, 1.1)
    return min(MAX_BACKOFF_SECONDS, policy.backoff_seconds * 2.0 ** (attempts - 1)) * random.uniform(
        0.75, 1.25
    )
