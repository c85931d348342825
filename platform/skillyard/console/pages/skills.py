"""The list of skills, one skill's health and manifest, and its dependencies."""

import time
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response

from skillyard.auth.keys import ungranted
from skillyard.console import dependencies, traffic
from skillyard.console.rendering import reads_calls, reads_statistics
from skillyard.console.traffic import WINDOWS, Period
from skillyard.console.visits import Visit, Visiting
from skillyard.monitoring import slas
from skillyard.registry.views import Document, RegistryView
from skillyard.store import call_search, load
from skillyard.store.summaries import summarize

PAGE = 50
SEARCH_SECONDS = 0.1

router = APIRouter(prefix="/console/skills")


@dataclass(frozen=True)
class SkillPage:
    """What the tabs of one skill share. `skill` is what the API would give this key."""

    visit: Visit
    view: RegistryView
    skill: Document

    @classmethod
    async def of(cls, visit: Visit, name: str) -> "SkillPage":
        view = await visit.registry()
        return cls(visit, view, await view.skill(name, visit.engine.database))

    @property
    def may_try(self) -> bool:
        skill, key = self.skill, self.visit.key
        is_offered = skill["status"] == "enabled" and skill["exposure"] != "internal"
        return is_offered and key.has("call") and not ungranted(skill["actions"], key.actions)

    async def tab(self, template: str, status: int = 200, /, **values: Any) -> Response:
        return await self.visit.page(template, status, skill=self.skill, may_try=self.may_try, **values)


@router.get("")
async def list_skills(visit: Visiting, q: str = "", start: Annotated[int, Query(ge=0)] = 0) -> Response:
    view, wanted = await visit.registry(), q.casefold().split()
    names = sorted(
        name for name in view.catalog.index.timelines if all(word in name.lower() for word in wanted)
    )
    skills, end = await _visible(view, names, start)
    figures = {}
    if skills and reads_statistics(visit.key):
        listed = [skill["name"] for skill in skills]
        summaries = await summarize(visit.engine.database, WINDOWS["day"], ["skill"], skills=listed)
        figures = {summary.skill: summary for summary in summaries}
    following = end if end < len(names) else None
    return await visit.page(
        "skills.html", skills=skills, figures=figures, q=q, start=start, following=following
    )


@router.get("/{name}")
async def show_skill(name: str, visit: Visiting, period: Period = "day") -> Response:
    page, database, key = await SkillPage.of(visit, name), visit.engine.database, visit.key
    values: dict[str, Any] = {
        "period": period,
        "traffic": None,
        "standing": None,
        "breakers": [],
        "trouble": None,
    }
    if reads_statistics(key):
        values["traffic"] = await traffic.of(database, period, name)
        standings = await slas.standings(database, await load.live_skills(database, name))
        values["standing"] = standings.get(name)
        values["breakers"] = [row for row in await load.open_breakers(database) if row["skill"] == name]
    if reads_calls(key):
        found = await call_search.search(
            database, 5, caller=visit.visible_caller, skill=name, status="trouble"
        )
        values["trouble"] = found.calls
    return await page.tab("skill.html", **values)


@router.get("/{name}/graph")
async def show_graph(name: str, visit: Visiting) -> Response:
    page = await SkillPage.of(visit, name)
    below = [] if page.skill["status"] == "retired" else (await page.view.graph(name))["skills"]
    return await page.tab(
        "skill_graph.html", drawing=dependencies.draw(name, below, page.skill.get("used_by", []))
    )


async def _visible(view: RegistryView, names: list[str], start: int) -> tuple[list[Document], int]:
    """A page from `start` on, and where it ends. For a key that sees few of many, it may end early."""
    skills: list[Document] = []
    until = time.monotonic() + SEARCH_SECONDS
    while start < len(names) and len(skills) < PAGE and time.monotonic() < until:
        skills += await view.skills(retired=True, among=names[start : start + PAGE])
        start += PAGE
    return skills, start
