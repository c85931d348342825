"""Turns the arguments that were sent into those that run, and those that go on record."""

import asyncio
import json
from typing import TYPE_CHECKING, Any

from skillyard.calls.records import Call
from skillyard.calls.secrets import MASK, Scrubber, Sealed
from skillyard.calls.submissions import Submission, encode_arguments
from skillyard.errors import Code, Invalid, Rejection
from skillyard.jsonvalues import dumps
from skillyard.registry.catalog import SkillVersion

if TYPE_CHECKING:
    from skillyard.calls.engine import Engine

MAX_REJECTED_BYTES = 16 * 1024
SLOW_TO_CHECK_BYTES = 32 * 1024


async def attach(
    engine: "Engine", call: Call, submission: Submission, skill: SkillVersion, inherited: Scrubber
) -> dict[str, Any]:
    """Check the arguments, put them on the call and return them. `inherited` holds the parent's secrets."""
    if len(submission.text or "") > SLOW_TO_CHECK_BYTES:
        return await asyncio.to_thread(_attach, engine, call, submission, skill, inherited)
    return _attach(engine, call, submission, skill, inherited)


def _attach(
    engine: "Engine", call: Call, submission: Submission, skill: SkillVersion, inherited: Scrubber
) -> dict[str, Any]:
    repairs = list(submission.repairs)
    final = skill.input.check(submission.fields(), repairs)
    try:
        # A string that became an object has not been held to the limits yet.
        text = encode_arguments(final, engine.settings) if repairs else dumps(final)
    except Invalid as error:
        raise Rejection(Code.INVALID_ARGUMENTS, f"{error}.") from None
    masked, values = skill.input.mask(final) if skill.input.has_secrets else (final, [])
    scrubber = Scrubber([*values, *inherited.values]) if values else inherited
    shown = scrubber.value(masked)
    call.arguments = text if shown is final else dumps(shown)
    call.secrets = Sealed(text, scrubber.values).text() if call.arguments != text else None
    call.arguments_digest = engine.digests.of(final if call.read_only else _by_value(final, text))
    if not call.read_only and call.sent_digest is None:
        call.sent_digest = engine.digests.of(_by_value(submission.fields(), submission.text or ""))
    call.repairs = repairs or None
    return final


def _by_value(arguments: dict[str, Any], text: str) -> Any:
    """A payment of 100.0 repeats one of 100, and must not slip past `unresolved_outcome`."""
    if ".0" not in text:
        return arguments
    return json.loads(
        text, parse_float=lambda digits: int(digits[:-2]) if digits.endswith(".0") else float(digits)
    )


def of_rejected(submission: Submission, may_hold_secrets: bool, inherited: Scrubber) -> str | None:
    """What is kept of arguments that were not accepted. A secret may be under any name in them."""
    if submission.text is None or len(submission.text) > MAX_REJECTED_BYTES:
        return None
    if not may_hold_secrets:
        return inherited.json(submission.text)
    given = submission.arguments
    return dumps(dict.fromkeys(given, MASK) if isinstance(given, dict) else MASK)
