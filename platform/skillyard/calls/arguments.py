"""Turns the arguments that were sent into those that run, and those that go on record."""

import json
from dataclasses import replace
from typing import Any

from skillyard.calls.submissions import Digests, Submission
from skillyard.common import large, offload
from skillyard.common.encryption import Cipher, Sealed
from skillyard.common.scrubbing import MASK, Scrubber
from skillyard.common.settings import Settings
from skillyard.errors import Code, Invalid, Rejection
from skillyard.manifest.schemas import InputSchema
from skillyard.manifest.version import SkillVersion
from skillyard.sdk.jsonvalues import dumps, encode
from skillyard.store.records import Call

MAX_REJECTED_BYTES = 16 * 1024


async def attach(
    settings: Settings,
    digests: Digests,
    cipher: Cipher,
    call: Call,
    submission: Submission,
    skill: SkillVersion,
    inherited: Scrubber,
) -> str:
    """Checks the arguments, puts them on the call and gives them as JSON. `inherited` holds the parent's secrets."""
    rules = skill.input, inherited, digests, (settings.max_arguments_bytes, settings.max_nesting)
    if len(submission.text or "") <= large.INLINE_BYTES:
        final = _attach(call, submission, *rules)
    else:
        final = await _attach_large(call, submission, *rules)
    call.secrets = call.secrets and cipher.encrypt(call.secrets)
    return final


async def _attach_large(call: Call, submission: Submission, *rules: Any) -> str:
    size = len(submission.text or "")
    as_text = replace(submission, arguments=None, undo=None, retry_of=None, unpublished=None)
    try:
        attached, final = await large.run(_attached, call, as_text, *rules, owner=call.owner, size=size)
    except offload.Stopped as stop:
        raise Rejection(
            Code.INVALID_ARGUMENTS, f"The arguments could not be checked: {stop}. Send less."
        ) from None
    vars(call).update(vars(attached))
    return final


def _attached(call: Call, submission: Submission, *rules: Any) -> tuple[Call, str]:
    """`_attach` in a helper process, which is given the arguments as text and gives back only text."""
    submission.arguments = json.loads(submission.text or "{}")
    return call, _attach(call, submission, *rules)


def _attach(
    call: Call,
    submission: Submission,
    schema: InputSchema,
    inherited: Scrubber,
    digests: Digests,
    limits: tuple[int, int],
) -> str:
    repairs = list(submission.repairs)
    final = schema.check(submission.fields(), repairs)
    try:
        # A string that became an object has not been held to the limits yet.
        text = (
            encode(final, "arguments", max_bytes=limits[0], max_nesting=limits[1])
            if repairs
            else dumps(final)
        )
    except Invalid as error:
        raise Rejection(Code.INVALID_ARGUMENTS, f"{error}.") from None
    masked, values = schema.mask(final) if schema.has_secrets else (final, [])
    scrubber = Scrubber([*values, *inherited.values]) if values else inherited
    shown = scrubber.value(masked)
    call.arguments = text if shown is final else dumps(shown)
    call.secrets = Sealed(text, scrubber.values).text() if call.arguments != text else None
    call.arguments_digest = digests.of(final if call.read_only else _by_value(final, text))
    if not call.read_only and call.sent_digest is None:
        call.sent_digest = digests.of(_by_value(submission.fields(), submission.text or ""))
    call.repairs = repairs or None
    return text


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
