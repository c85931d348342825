"""Each skill's SLA, held against its recent calls. The live version's SLA covers all its versions."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

from skillyard.manifest.model import Sla
from skillyard.monitoring.statistics.summaries import Summary, summarize
from skillyard.store.database import Queries


@dataclass(frozen=True, slots=True)
class Standing:
    skill: str
    owner: str | None
    sla: Sla
    recent: Summary  # over the SLA's window

    @property
    def misses(self) -> list[str]:
        """Each target that is missed, in words. Too few calls miss nothing."""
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


@dataclass(frozen=True, slots=True)
class LiveSkill:
    name: str
    version: str
    owner: str | None
    queue: str
    disabled: bool
    sla: Sla | None
    candidate: str | None
    percent: int


async def live_skills(queries: Queries, name: str | None = None) -> list[LiveSkill]:
    """Every skill that is not retired, internal ones too."""
    sql = f"""
        SELECT s.name, v.version, v.owner, s.disabled, v.sla, v.queue, c.version AS candidate, r.percent
        FROM skills s
        JOIN LATERAL (SELECT * FROM releases WHERE skill = s.name ORDER BY revision DESC LIMIT 1) r ON true
        JOIN skill_versions v ON v.id = r.live LEFT JOIN skill_versions c ON c.id = r.candidate
        {"" if name is None else "WHERE s.name = %(name)s"} ORDER BY s.name"""
    rows = await queries.fetch(sql, {"name": name})
    return [LiveSkill(**{**row, "sla": row["sla"] and Sla.from_stored(row["sla"])}) for row in rows]


def needed_queues(skills: list[LiveSkill]) -> set[str]:
    return {skill.queue for skill in skills if not skill.disabled}


async def standings(queries: Queries, skills: list[LiveSkill]) -> dict[str, Standing]:
    """By name, for those of `skills` that have an SLA."""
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
        skill.name: Standing(skill.name, skill.owner, skill.sla, recent.get(skill.name, Summary()))
        for skill in skills
        if skill.sla
    }
