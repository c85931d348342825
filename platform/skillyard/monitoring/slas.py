"""Compares each skill's recent calls with its SLA. The live version's SLA covers all its versions."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

from skillyard.manifest.model import Sla
from skillyard.store.database import Queries
from skillyard.store.load import LiveSkill
from skillyard.store.summaries import Summary, summarize


@dataclass(frozen=True, slots=True)
class SlaStanding:
    skill: str
    owner: str | None
    sla: Sla
    recent: Summary  # over the SLA's window

    @property
    def misses(self) -> list[str]:
        """Each missed target, in words. A target is not judged on fewer than `min_calls` calls."""
        sla, recent, found = self.sla, self.recent, []
        rate, p95_ms = recent.sla_success_rate, recent.p95_ms
        if rate is not None and self._can_judge_success and rate < (sla.success_rate or 0):
            found.append(f"{rate:.2%} of calls succeed, and the target is {sla.success_rate:.2%}")
        if p95_ms is not None and self._can_judge_speed and p95_ms > 1000 * (sla.p95_seconds or 0):
            found.append(f"p95 is {p95_ms / 1000:.3g} s, and the target is {sla.p95_seconds:g} s")
        return found

    @property
    def state(self) -> Literal["met", "missed", "too few calls"]:
        if self.misses:
            return "missed"
        return "met" if self._can_judge_success or self._can_judge_speed else "too few calls"

    @property
    def _can_judge_success(self) -> bool:
        judged = self.recent.succeeded + self.recent.faults
        return self.sla.success_rate is not None and judged >= self.sla.min_calls

    @property
    def _can_judge_speed(self) -> bool:
        return self.sla.p95_seconds is not None and self.recent.timed >= self.sla.min_calls


async def standings(queries: Queries, skills: list[LiveSkill]) -> dict[str, SlaStanding]:
    """The standing of each of `skills` that has an SLA, by name."""
    by_window: dict[timedelta, list[str]] = {}
    for skill in skills:
        if skill.sla:
            by_window.setdefault(skill.sla.window, []).append(skill.name)
    recent = {
        summary.skill: summary
        for window, names in by_window.items()
        for summary in await summarize(queries, window, ["skill"], skills=names)
    }
    return {
        skill.name: SlaStanding(skill.name, skill.owner, skill.sla, recent.get(skill.name, Summary()))
        for skill in skills
        if skill.sla
    }
