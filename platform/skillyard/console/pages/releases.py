"""A skill's versions and their differences; rollout, rollback, and the emergency stop."""

import asyncio
from collections.abc import Awaitable
from typing import Annotated

from fastapi import APIRouter, Query, Response

from skillyard.console import differences
from skillyard.console.pages.skills import SkillPage
from skillyard.console.traffic import WINDOWS
from skillyard.console.visits import Visit, Visiting, needs
from skillyard.errors import Conflict, Invalid, NotFound
from skillyard.monitoring.report import compare_rollout
from skillyard.protocols.http.failures import status_of
from skillyard.registry import releases
from skillyard.sdk.jsonvalues import shorten
from skillyard.store import load
from skillyard.store.summaries import summarize

PAGE = 25

router = APIRouter(prefix="/console/skills/{name}", dependencies=[needs("publish")])


@router.get("/versions")
async def list_versions(name: str, visit: Visiting, start: Annotated[int, Query(ge=0)] = 0) -> Response:
    return await _versions(visit, name, start)


@router.get("/changes")
async def compare_versions(name: str, visit: Visiting, old: str, new: str) -> Response:
    page, catalog = await SkillPage.of(visit, name), visit.engine.catalog
    known, builds = catalog.index.timeline(name).versions, []
    for version in (old, new):
        if version not in known:
            raise NotFound(f"{name} has no version {shorten(version, 64)!r}.")
        builds.append(await catalog.version(known[version].id))
    digests = {build.bundle_digest for build in builds}
    bundles = {digest: await catalog.bundle(digest) for digest in digests} if len(digests) > 1 else {}
    changes = await asyncio.to_thread(differences.between, builds[0], builds[1], bundles)
    return await page.tab("skill_changes.html", old=old, new=new, changes=changes)


@router.post("/rollout")
async def roll_out(name: str, visit: Visiting) -> Response:
    version, percent = visit.form.get("version", ""), visit.form.get("percent", "")
    change = releases.rollout(visit.engine.database, name, version, _whole(percent), actor=visit.key.caller)
    return await _release(visit, name, change)


@router.post("/rollback")
async def roll_back(name: str, visit: Visiting) -> Response:
    seen = _whole(visit.form.get("seen", ""))
    return await _release(
        visit, name, releases.rollback(visit.engine.database, name, actor=visit.key.caller, seen=seen)
    )


@router.post("/disable")
async def disable(name: str, visit: Visiting) -> Response:
    await releases.set_disabled(visit.engine.database, name, True, actor=visit.key.caller)
    return await visit.done(f"{name} is disabled, in every session.", f"/console/skills/{name}")


@router.post("/enable")
async def enable(name: str, visit: Visiting) -> Response:
    await releases.set_disabled(visit.engine.database, name, False, actor=visit.key.caller)
    return await visit.done(f"{name} is enabled.", f"/console/skills/{name}")


def _whole(typed: str) -> int:
    """Anything else is -1, which is no share and no revision."""
    return int(typed) if typed.isdecimal() and len(typed) < 19 else -1


async def _release(visit: Visit, name: str, change: Awaitable[bool]) -> Response:
    try:
        await change
    except (Conflict, Invalid) as error:
        return await _versions(visit, name, 0, error)
    now = (await visit.registry()).catalog.index.timeline(name).latest
    notice = f"New sessions get {now.live}"
    if now.candidate:
        notice = f"{now.percent}% of new sessions get {now.candidate}, and the rest {now.live}"
    return await visit.done(f"{notice}.", f"/console/skills/{name}/versions")


async def _versions(visit: Visit, name: str, start: int, error: Exception | None = None) -> Response:
    page, database = await SkillPage.of(visit, name), visit.engine.database
    timeline, window = page.view.catalog.index.timeline(name), WINDOWS["day"]
    in_rollout = [skill for skill in await load.live_skills(database, name) if skill.candidate]
    return await page.tab(
        "skill_versions.html",
        status_of(error)[0] if error else 200,
        problem=error and str(error),
        start=start,
        end=start + PAGE,
        previous=timeline.previous(),
        seen=page.view.pin.revision,
        comparison=await compare_rollout(database, in_rollout[0], window) if in_rollout else None,
        figures={
            each.version: each for each in await summarize(database, window, ["version"], skills=[name])
        },
    )
