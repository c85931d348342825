"""Turns the arguments that were sent into those that run, and those that go on record."""

from typing import Any

from skillyard.calls.records import Call
from skillyard.calls.secrets import MASK, Scrubber, Sealed
from skillyard.calls.submissions import Digests, Submission
from skillyard.errors import Code, Rejection
from skillyard.jsonvalues import dumps
from skillyard.registry.catalog import SkillVersion

MAX_REJECTED_BYTES = 16 * 1024


def attach(
    call: Call, submission: Submission, skill: SkillVersion, digests: Digests, inherited: Scrubber
) -> dict[str, Any]:
    """Check the arguments, put them on the call and return them. `inherited` holds the parent's secrets."""
    if submission.problem:
        raise Rejection(Code.INVALID_ARGUMENTS, submission.problem)
    if not isinstance(submission.arguments, dict):
        raise Rejection(Code.INVALID_ARGUMENTS, "The arguments must be one JSON object, as in {}.")
    repairs: list[str] = []
    final = skill.input.check(submission.arguments, repairs)
    text = dumps(final)
    masked, values = skill.input.mask(final) if skill.input.has_secrets else (final, [])
    scrubber = Scrubber([*values, *inherited.values]) if values else inherited
    shown = scrubber.value(masked)
    call.arguments = text if shown is final else dumps(shown)
    call.secrets = Sealed(text, scrubber.values).text() if call.arguments != text else None
    call.arguments_digest = digests.of(final)
    call.repairs = repairs or None
    return final


def of_rejected(submission: Submission, may_hold_secrets: bool, inherited: Scrubber) -> str | None:
    """What is kept of arguments that were not accepted. A secret may be under any name in them."""
    if submission.text is None or len(submission.text) > MAX_REJECTED_BYTES:
        return None
    if not may_hold_secrets:
        return inherited.json(submission.text)
    given = submission.arguments
    return dumps(dict.fromkeys(given, MASK) if isinstance(given, dict) else MASK)
