"""An argument with `format: file` must name a file of the call's own user, which then lasts as long as the call."""

import json
from dataclasses import dataclass
from functools import partial

from skillyard.calls.policies.base import AdmissionContext, Policy
from skillyard.common import large, offload
from skillyard.errors import Code, Rejection
from skillyard.manifest.schemas import InputSchema
from skillyard.manifest.version import SkillVersion
from skillyard.sdk.files import MAX_FILES
from skillyard.store import files
from skillyard.store.database import Queries
from skillyard.store.files import StoredFile
from skillyard.store.records import Call

_MOST_NAMED = 10


@dataclass
class FileArguments(Policy):
    queries: Queries

    async def at_admission(self, context: AdmissionContext) -> None:
        call, skill = context.call, context.resolved.skill
        if skill.input.has_files and (places := await _places(call, skill, context.arguments)):
            require_found(places, await files.owned(self.queries, call.user, list(places)))
            context.writes.append(partial(_hold, call, places))


async def hold_edited(queries: Queries, call: Call, skill: SkillVersion, arguments: str) -> None:
    """The same rule, for arguments that an approver has changed."""
    if skill.input.has_files:
        await _hold(call, await _places(call, skill, arguments), queries)


async def lock_named(queries: Queries, context: AdmissionContext) -> list[str] | None:
    """The same rule, for a schedule: the ids of its files, none of which expires before the commit."""
    call, skill = context.call, context.resolved.skill
    if not (skill.input.has_files and (places := await _places(call, skill, context.arguments))):
        return None
    require_found(places, await files.lock(queries, call.user, list(places)))
    return list(places)


def require_found(places: dict[str, str], found: list[StoredFile]) -> None:
    """`places` has the field of each id. Another user's file gets the same answer as one that never was."""
    ids = {file.id for file in found}
    if missing := [field for id, field in places.items() if id not in ids][:_MOST_NAMED]:
        problem = "this user has no such file; it may have expired, so ask for it again"
        listing = "".join(f"\n- {field}: {problem}" for field in missing)
        raise Rejection(
            Code.INVALID_ARGUMENTS,
            f"Invalid arguments. Correct them and call again.{listing}",
            fields=[{"field": field, "problem": problem} for field in missing],
        )


async def _hold(call: Call, places: dict[str, str], queries: Queries) -> None:
    require_found(places, await files.hold(queries, call, list(places)))


async def _places(call: Call, skill: SkillVersion, text: str) -> dict[str, str]:
    try:
        return await large.run(_places_in, text, skill.input, owner=call.owner, size=len(text))
    except offload.Stopped as stop:
        raise Rejection(Code.INVALID_ARGUMENTS, f"The arguments could not be checked: {stop}.") from None


def _places_in(text: str, schema: InputSchema) -> dict[str, str]:
    if len(places := schema.files_in(json.loads(text))) > MAX_FILES:
        raise Rejection(Code.INVALID_ARGUMENTS, f"A call may be given {MAX_FILES:,} files at most.")
    return places
