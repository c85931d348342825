"""A call as the model is told of it: the result, or what to do next."""

import json
import re
from dataclasses import replace
from functools import partial
from typing import Any

from skillyard.common import offload
from skillyard.errors import Code
from skillyard.manifest.schemas import OutputSchema
from skillyard.protocols.tools.media import media_of, mention
from skillyard.protocols.tools.previews import preview
from skillyard.protocols.tools.records import Answer
from skillyard.sdk.content import Block, described_part, is_block, is_content, text_block
from skillyard.sdk.jsonvalues import dumps
from skillyard.sdk.statuses import Status
from skillyard.server.engine import Engine
from skillyard.store import values
from skillyard.store.records import Call

GET_CALL = "skillyard_get_call"
READ_RESULT = "skillyard_read_result"

PREVIEW_CHARACTERS = 2000

_BASE64 = re.compile(r"[A-Za-z0-9+/]++={0,2}")
_STALE = (
    "Note: the tool failed just now, and this is an earlier result. Tell the user that it may be out of date."
)
_UNKNOWN = (
    "It may or may not have taken effect. Do not send it again: tell the user that a person must check."
)
_AGAIN = "You may try once more later; otherwise tell the user."
_NOT_AGAIN = "Do not send it again as it is: tell the user what failed."
_ADVICE = {
    Code.SKILL_ERROR: "Correct the call if you can; otherwise tell the user.",
    Code.CANCELLED: "Do not send it again unless the user asks.",
    # Their own messages say what to correct.
    Code.UNKNOWN_SKILL: "",
    Code.INVALID_ARGUMENTS: "",
}


async def answer_for(engine: Engine, call: Call) -> Answer:
    if not call.has_ended:
        return _open(call)
    if call.status != Status.SUCCEEDED:
        return failure(call)
    assert call.version_id
    skill, settings = await engine.catalog.version(call.version_id), engine.settings
    limits = settings.max_answer_characters, settings.max_answer_media_bytes
    try:
        answer = await values.from_result(
            engine.database, call, partial(_result, str(call.id), call.skill, skill.output, *limits)
        )
    except offload.Stopped as stop:
        said = {
            "status": call.status,
            "call_id": str(call.id),
            "truncated": True,
            "message": f"The result is on record, but could not be shown: {stop}. "
            f"Do not call {call.skill} again for it.",
        }
        answer = Answer.of(said)
    notes = (_STALE,) if call.stale else ()
    return replace(answer, call=call, notes=notes, output_schema=skill.manifest.output_schema)


def whole_text(stored: bytes) -> str:
    """All that a model can read of a result, which is what its pages add up to."""
    text = stored.decode()
    return _text_of(_blocks_of(json.loads(text), text))


def _open(call: Call) -> Answer:
    if call.needs_approval:
        message = (
            f"{call.skill} is waiting for a person's approval, which you cannot give. Do not send it again. "
            f"Tell the user; once they say it is decided, get the outcome with {GET_CALL} and this call_id."
        )
    else:
        message = (
            f"{call.skill} has not finished yet, and goes on. Do not send it again: "
            f"wait for the outcome with {GET_CALL} and this call_id."
        )
    status = Status.AWAITING_APPROVAL if call.needs_approval else call.status
    said: dict[str, Any] = {"status": status, "call_id": str(call.id), "message": message}
    if call.progress:
        said["progress"] = json.loads(call.progress)
    return Answer.of(said, is_error=True, call=call)


def failure(call: Call) -> Answer:
    assert call.error
    error = json.loads(call.error.text())
    details = error.pop("details")
    error["message"] = f"{error['message']} {_advice(call)}".strip()
    # The message already lists these.
    if details := {name: item for name, item in details.items() if name not in ("fields", "suggestions")}:
        error["details"] = preview(details, PREVIEW_CHARACTERS)
    if call.status == Status.REJECTED:  # it may not be on record, and there is nothing to fetch
        return Answer.of({"status": call.status, "error": error}, is_error=True)
    return Answer.of(
        {"status": call.status, "call_id": str(call.id), "error": error}, is_error=True, call=call
    )


def _advice(call: Call) -> str:
    assert call.error
    if "Do not " in call.error.message or "Make no more" in call.error.message:
        return ""
    if call.status == Status.OUTCOME_UNKNOWN:
        return "" if call.error.retryable else _UNKNOWN  # a retryable one says that sending it again is safe
    return _ADVICE.get(call.error.code, _AGAIN if call.error.retryable else _NOT_AGAIN)


def _result(
    call_id: str, skill: str, schema: OutputSchema | None, most: int, media_bytes: int, stored: bytes
) -> Answer:
    value = json.loads(whole := stored.decode())
    blocks = _within(_blocks_of(value, whole), media_bytes)
    text, data = _text_of(blocks), described_part(value)
    if len(text) <= most:
        fits = not is_content(value) or (data is not None and len(dumps(data)) <= most)
        # A masked secret, or a call that a person resolved, may leave a result that no longer fits its schema.
        fits = fits and not (schema and schema.problem(data))
        return Answer(blocks, data if fits else None, is_result=fits)
    said = {
        "status": Status.SUCCEEDED,
        "call_id": call_id,
        "truncated": True,
        "total_characters": len(text),
        "message": f"The result is too long to show, and this is a preview. If you need more, read it with "
        f"{READ_RESULT} and this call_id. Do not call {skill} again for it.",
        "preview": preview(text if is_content(value) else value, min(PREVIEW_CHARACTERS, most // 2)),
    }
    return Answer([text_block(dumps(said)), *filter(media_of, blocks)], said)


def _blocks_of(value: Any, stored: str) -> list[Block]:
    if not is_content(value):
        return [text_block(value if isinstance(value, str) and value.strip() else stored)]
    blocks = [block if is_block(block) else text_block(dumps(block)) for block in value["content"]]
    data = described_part(value)
    # Most formats carry only the blocks. An MCP server's own text usually repeats its data.
    if data is not None and not any(block["type"] == "text" for block in blocks):
        blocks.append(text_block(dumps(data)))
    kept = [block for block in blocks if block["type"] != "text" or block["text"].strip()]
    return kept or [text_block("null")]


def _within(blocks: list[Block], media_bytes: int) -> list[Block]:
    kept = []
    for block in blocks:
        if media := media_of(block):
            if len(media.data) > media_bytes:
                block = text_block(media.left_out("it is too large to send"))
            elif not _BASE64.fullmatch(media.data) or len(media.data) % 4:
                block = text_block(
                    media.left_out("it is empty or not base64")
                )  # providers refuse the request
            else:
                media_bytes -= len(media.data)
        kept.append(block)
    return kept


def _text_of(blocks: list[Block]) -> str:
    return "\n".join(mention(block) for block in blocks if not media_of(block))
