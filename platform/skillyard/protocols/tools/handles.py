"""Which earlier calls a model may look at. An id alone is not enough: one key serves many users."""

from contextlib import suppress
from typing import Any
from uuid import UUID

from skillyard.calls import permissions
from skillyard.errors import Code, NotFound, Rejection
from skillyard.protocols.tools.records import Turn
from skillyard.store import lookups
from skillyard.store.records import Call

CALL_ID: dict[str, Any] = {"type": "string", "description": "The call_id from an earlier tool result."}


async def own_call(turn: Turn, call_id: str) -> Call:
    database, call = turn.engine.database, None
    with suppress(ValueError, NotFound):
        call = await lookups.brief(database, UUID(call_id.strip()))
    if call is None or not _belongs(call, turn):
        message = (
            "There is no such call in this conversation. Copy call_id exactly from an earlier tool result."
        )
        raise Rejection(Code.INVALID_ARGUMENTS, message)
    if call.version_id:
        skill = await turn.engine.catalog.version(call.version_id)
        actions = frozenset(skill.manifest.execute.allowed_actions)
        with suppress(Rejection):  # retired or disabled since, so only its own actions are known
            actions |= (await turn.engine.catalog.resolve(call.skill, turn.request.pin)).actions
        permissions.require_actions(call.skill, actions, turn.key, turn.request)
    return call


def _belongs(call: Call, turn: Turn) -> bool:
    if call.caller != turn.key.caller or call.parent_id:
        return False
    if call.user_id is not None:
        return call.user_id == turn.request.user_id
    return call.session_id in (None, turn.request.session_id)
