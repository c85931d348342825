"""The tools that a key and a session may call."""

from weakref import WeakKeyDictionary

from skillyard.auth.keys import Key
from skillyard.calls.permissions import missing_actions
from skillyard.calls.requests import Request
from skillyard.manifest.version import SkillVersion
from skillyard.protocols.tools.portable import portable
from skillyard.protocols.tools.records import Tool
from skillyard.registry.catalog import Resolved
from skillyard.server.engine import Engine

_schemas: WeakKeyDictionary[SkillVersion, dict[str, object]] = WeakKeyDictionary()


async def callable_skills(
    engine: Engine, key: Key, request: Request, category: str | None = None
) -> list[Resolved]:
    """Hot skills first, and then by name. `request` brings the pin and the session's actions.

    For a session alone, `engine.requests.for_scope` drafts one without storing it.
    """
    allowed = [
        resolved
        for resolved in await engine.catalog.listing(request.pin)
        if category in (None, resolved.skill.manifest.category)
        and not (resolved.actions and missing_actions(resolved.actions, key, request))
    ]
    return sorted(allowed, key=lambda resolved: resolved.skill.manifest.exposure != "hot")


def tool_of(resolved: Resolved) -> Tool:
    skill, manifest = resolved.skill, resolved.skill.manifest
    if (schema := _schemas.get(skill)) is None:
        schema = _schemas[skill] = portable(manifest.input_schema)
    return Tool(
        skill.name,
        manifest.description,
        schema,
        manifest.output_schema,
        read_only=resolved.read_only,
        idempotent=all(one.manifest.effects != "once" for one in (skill, *resolved.reach)),
        hot=manifest.exposure == "hot",
    )
