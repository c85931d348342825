"""What `skillyard stats` shows: each version's figures, each SLA, and each rollout's two sides."""

import math
from collections.abc import Sequence
from datetime import timedelta
from typing import cast

from typing_extensions import TypedDict

from skillyard.errors import NotFound
from skillyard.manifest.model import Sla
from skillyard.monitoring import slas
from skillyard.sdk.jsonvalues import shorten, storable
from skillyard.store import load
from skillyard.store.database import Queries
from skillyard.store.summaries import Summary, errors_by_version, summarize

ENOUGH_TO_COMPARE = 20
_Z = 1.96
_SLOWER_BY = 1.25
_SLOWER_BY_MS = 10


class Figures(TypedDict):
    calls: int
    succeeded: int
    faults: int
    p50_ms: float | None
    p95_ms: float | None
    success_rate: float | None
    sla_success_rate: float | None


class VersionFigures(Figures):
    version: str | None


class SkillFigures(VersionFigures):
    skill: str | None


class SlaFigures(Figures):
    skill: str
    owner: str | None
    state: str
    misses: list[str]
    sla: Sla


class ErrorCounts(TypedDict):
    code: str
    live: int
    candidate: int


class RolloutComparison(TypedDict):
    skill: str
    percent: int
    live: VersionFigures
    candidate: VersionFigures
    errors: list[ErrorCounts]
    verdict: str


class Statistics(TypedDict):
    window_seconds: float
    versions: list[SkillFigures]
    slas: list[SlaFigures]
    rollouts: list[RolloutComparison]


async def report(queries: Queries, window: timedelta, skill: str | None = None) -> Statistics:
    names = None if skill is None else [storable(skill)]
    versions = await summarize(queries, window, ["skill", "version"], skills=names)
    # Programs and workflows' HTTP steps have statistics, but are not in the registry.
    if names and not (names[0] and (versions or await load.skill_exists(queries, names[0]))):
        raise NotFound(f"There is no skill {shorten(names[0], 70)!r}. See `skillyard skills list`.")
    live = await load.live_skills(queries, skill)
    standings = await slas.standings(queries, live)
    return {
        "window_seconds": window.total_seconds(),
        "versions": [{"skill": one.skill, "version": one.version, **_figures(one)} for one in versions],
        "slas": [_standing(one) for one in standings.values()],
        "rollouts": [await compare_rollout(queries, one, window) for one in live if one.candidate],
    }


async def compare_rollout(queries: Queries, skill: load.LiveSkill, window: timedelta) -> RolloutComparison:
    """Compares the live version with the candidate over `window`, or since the rollout began if that is shorter."""
    stretch = min(window, await load.rollout_age(queries, skill) or window)
    found = {one.version: one for one in await summarize(queries, stretch, ["version"], skills=[skill.name])}
    live, candidate = found.get(skill.version, Summary()), found.get(skill.candidate, Summary())
    errors: dict[str, ErrorCounts] = {}
    for row in await errors_by_version(queries, stretch, skill.name):
        if row["version"] in (skill.version, skill.candidate):
            counts = errors.setdefault(
                row["error_code"], {"code": row["error_code"], "live": 0, "candidate": 0}
            )
            counts["live" if row["version"] == skill.version else "candidate"] = row["calls"]
    return {
        "skill": skill.name,
        "percent": skill.percent,
        "live": {"version": skill.version, **_figures(live)},
        "candidate": {"version": skill.candidate, **_figures(candidate)},
        "errors": list(errors.values()),
        "verdict": verdict(live, candidate, list(errors.values())),
    }


def verdict(live: Summary, candidate: Summary, errors: Sequence[ErrorCounts] = ()) -> str:
    """How the candidate compares. Failures are compared in all, as faults, and by each error code."""
    if min(live.calls, candidate.calls) < ENOUGH_TO_COMPARE:
        return "too few calls to tell"
    counts = [
        (live.calls - live.succeeded, candidate.calls - candidate.succeeded),
        (live.faults, candidate.faults),
    ]
    counts += [(one["live"], one["candidate"]) for one in errors]
    rates = [
        (_wilson_interval(old, live.calls), _wilson_interval(new, candidate.calls)) for old, new in counts
    ]
    # Two rates differ only if their 95% intervals do not overlap.
    more, less = [new[0] > old[1] for old, new in rates], [new[1] < old[0] for old, new in rates]
    findings = {
        "fails more": more[0] or (any(more) and not any(less)),
        "fails less": any(less) and not any(more),
        "fails in other ways": any(more) and any(less) and not more[0],
        "is slower": _is_slower(candidate, live),
        "is faster": _is_slower(live, candidate),
    }
    return " and ".join(finding for finding, holds in findings.items() if holds) or "no clear difference"


def _wilson_interval(hits: int, count: int) -> tuple[float, float]:
    hits = min(hits, count)  # The two are counted by separate queries, so `hits` may be ahead.
    middle, spread = hits + _Z**2 / 2, _Z * math.sqrt(hits * (count - hits) / count + _Z**2 / 4)
    return (middle - spread) / (count + _Z**2), (middle + spread) / (count + _Z**2)


def _is_slower(one: Summary, other: Summary) -> bool:
    if one.p95_ms is None or other.p95_ms is None or min(one.timed, other.timed) < ENOUGH_TO_COMPARE:
        return False
    return one.p95_ms > max(other.p95_ms * _SLOWER_BY, other.p95_ms + _SLOWER_BY_MS)


def _standing(standing: slas.SlaStanding) -> SlaFigures:
    return {
        "skill": standing.skill,
        "owner": standing.owner,
        "state": standing.state,
        "misses": standing.misses,
        "sla": standing.sla.model_copy(update={"window_seconds": standing.sla.window.total_seconds()}),
        **_figures(standing.recent),
    }


def _figures(summary: Summary) -> Figures:
    return cast(Figures, {name: getattr(summary, name) for name in Figures.__annotations__})
