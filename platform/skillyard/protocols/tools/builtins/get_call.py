"""Fetches a call that had not ended when the model was last told of it."""

from collections.abc import Mapping
from typing import Any

from skillyard.protocols.tools.answers import GET_CALL
from skillyard.protocols.tools.handles import CALL_ID, own_call
from skillyard.protocols.tools.records import Builtin, Tool, Turn
from skillyard.store.records import Call


async def _run(turn: Turn, arguments: Mapping[str, Any]) -> Call:
    return await own_call(turn, arguments["call_id"])


BUILTIN = Builtin(
    Tool(
        GET_CALL,
        "Wait for the outcome of an earlier tool call that was still running or awaiting approval.",
        {"type": "object", "properties": {"call_id": CALL_ID}, "required": ["call_id"]},
        read_only=True,
        idempotent=True,
    ),
    _run,
    allowance=100,
    repeats=20,
)
