"""What a key may call within a request, and what to offer it in place of a name that does not exist."""

import re
from collections.abc import Iterable

from skillyard.auth.keys import Key, ungranted
from skillyard.calls.requests import Request
from skillyard.common.suggestions import similar
from skillyard.errors import Code, Rejection
from skillyard.manifest.version import SkillVersion
from skillyard.registry.catalog import Catalog


def missing_actions(actions: Iterable[str], key: Key, request: Request) -> list[str]:
    return sorted({*ungranted(actions, key.actions), *ungranted(actions, request.actions)})


def require_actions(skill: str, actions: frozenset[str], key: Key, request: Request) -> None:
    if actions and (missing := missing_actions(actions, key, request)):
        raise Rejection(
            Code.FORBIDDEN,
            f"{skill} needs {', '.join(missing)}, which is not granted here. Do not try again: tell the user.",
            actions=missing,
        )


async def nearest_skills(catalog: Catalog, name: str, key: Key, request: Request) -> list[str]:
    """Names like `name` that the caller may use, best first."""
    matches = _alike(name, catalog.names(request.pin))
    usable = []
    for match in matches:
        resolved = await catalog.resolve(match, request.pin)
        if not missing_actions(resolved.actions, key, request):
            usable.append(match)
    return usable[:3]


async def likely_meant(catalog: Catalog, name: str, request: Request) -> list[SkillVersion]:
    """The skills that a rejected call may have been written for, whether or not they can be called."""
    matches = _alike(name, list(catalog.index.timelines))
    outlines = (catalog.index.choose(match, request.pin) for match in matches)
    return [await catalog.version(outline.id) for outline in outlines if outline]


def _alike(name: str, names: Iterable[str]) -> list[str]:
    """Best first. Models also put their host's prefix before a name, as in `functions.get_weather`."""
    whole = name[:128]
    return similar([whole, re.split(r"[.:/]|__", whole)[-1]], names, loosely=True)
