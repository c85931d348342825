"""Pages through a result that was too long to show."""

import sys
from collections.abc import Mapping
from typing import Any
from uuid import UUID

from cachetools import TTLCache

from skillyard.common import offload
from skillyard.errors import Code, Rejection
from skillyard.protocols.tools.answers import GET_CALL, READ_RESULT, whole_text
from skillyard.protocols.tools.handles import CALL_ID, own_call
from skillyard.protocols.tools.records import Answer, Builtin, Tool, Turn
from skillyard.sdk.jsonvalues import dumps
from skillyard.sdk.statuses import Status
from skillyard.store import values

CACHED_BYTES = 64 * 1024 * 1024
_AROUND_A_PAGE = 200

# Without it, each page would read the whole result again.
_texts: TTLCache[UUID, str] = TTLCache(
    CACHED_BYTES, ttl=300, getsizeof=lambda text: min(sys.getsizeof(text) + 1000, CACHED_BYTES)
)


async def _run(turn: Turn, arguments: Mapping[str, Any]) -> Answer:
    call = await own_call(turn, arguments["call_id"])
    if call.status != Status.SUCCEEDED:
        raise Rejection(
            Code.INVALID_ARGUMENTS, f"That call has no result: it is {call.status}. See {GET_CALL}."
        )
    if (text := _texts.get(call.id)) is None:
        try:
            text = _texts[call.id] = await values.from_result(turn.engine.database, call, whole_text)
        except offload.Stopped as stop:
            raise Rejection(Code.OVERLOADED, f"That result could not be read: {stop}.") from None
    offset = int(arguments["offset"])
    if offset > len(text):
        raise Rejection(
            Code.INVALID_ARGUMENTS, f"offset is past the end: the result has {len(text)} characters."
        )
    page = _page(text, offset, turn.engine.settings.max_answer_characters - _AROUND_A_PAGE)
    end = offset + len(page)
    place = {"offset": offset, "next_offset": end if end < len(text) else None, "total_characters": len(text)}
    return Answer.of({**place, "text": page})


def _page(text: str, offset: int, room: int) -> str:
    """As much as fits in `room` once it is escaped."""
    page = text[offset : offset + room]
    while (size := len(dumps(page))) > room:
        page = page[: len(page) * room // size]
    return page


BUILTIN = Builtin(
    Tool(
        READ_RESULT,
        "Read one page of a tool result that was too long and came as a preview. "
        "For the next page, pass next_offset as offset; it is null on the last page.",
        {
            "type": "object",
            "properties": {"call_id": CALL_ID, "offset": {"type": "integer", "minimum": 0, "default": 0}},
            "required": ["call_id"],
        },
        read_only=True,
        idempotent=True,
    ),
    _run,
    allowance=1000,  # enough to reach the end of the largest result
)
