"""Publishing: builds become immutable versions and go live, all of them in one revision or none."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from skillyard.common.settings import Settings
from skillyard.errors import Conflict, Invalid
from skillyard.manifest import semver
from skillyard.manifest.bundle import Build
from skillyard.manifest.runtimes.agent_skill import AgentSkillExecute
from skillyard.registry import graph, published
from skillyard.registry.breaking import breaking_changes
from skillyard.registry.builds import (
    NOTHING_PUBLISHED,
    CheckedBuild,
    check_builds,
    manifest_values,
    store_versions,
)
from skillyard.registry.index import RegistryIndex
from skillyard.registry.releases import (
    append_releases,
    check_percent,
    graph_problems,
    share,
    standing,
    summary,
)
from skillyard.registry.timeline import Outline, Release, Timeline
from skillyard.store import registry
from skillyard.store.audit import audit
from skillyard.store.database import Database, Transaction


@dataclass(frozen=True)
class Published:
    name: str
    version: str
    digest: str
    changed: bool
    standing: str


async def publish(
    database: Database,
    settings: Settings,
    builds: Sequence[Build],
    *,
    actor: str,
    development: bool = False,
    percent: int | None = None,
    before: Callable[[Transaction], Awaitable[None]] | None = None,
) -> list[Published]:
    """`percent` is the new versions' share of sessions. `development` is for a watched folder.

    `before` runs first, with the registry locked and in the same transaction.
    """
    if percent is not None:
        check_percent(percent)
    checked = await asyncio.to_thread(check_builds, builds, settings)
    async with registry.locked(database) as transaction:
        if before:
            await before(transaction)
        index = await RegistryIndex.of(transaction, (one.name for one in checked))
        if development:
            checked = [_as_development_build(one, index.timeline(one.name)) for one in checked]
        _refuse_overwrites(checked, index)
        new = [one for one in checked if one.version not in index.timeline(one.name).versions]
        await _refuse_breaking_changes(transaction, new, index)
        changed = {one.name: one for one in new}
        # Undoing an edit of these makes no new version, so it is found by comparing with the digest last seen.
        followed = [one for one in checked if development or semver.is_of_content(one.version)]
        if followed:
            changed |= await _edited_since_last_seen(transaction, followed, index)

        releases: dict[str, Release] = {}
        if changed:
            revision = await registry.new_revision(transaction)
            index.add(await store_versions(transaction, revision, new, actor))
            for name, one in changed.items():
                timeline = index.timelines[name]
                releases[name] = _release(
                    timeline, timeline.versions[one.version], 100 if development else percent
                )
            dropped = await _retire_dropped_scripts(transaction, changed, releases, index)
            releases |= dropped
            await append_releases(transaction, revision, releases)
            found = await published.problems(transaction, new)
            if found := found or await graph_problems(transaction, revision, releases):
                raise Invalid(graph.refusal(NOTHING_PUBLISHED, found))
            details = {
                name: {"version": one.version, "digest": one.digest, "after": summary(releases[name])}
                for name, one in changed.items()
            }
            await audit(transaction, actor, "publish", details, revision=revision)
            if dropped:
                details = {name: {"after": summary(release)} for name, release in dropped.items()}
                await audit(transaction, actor, "retire", details, revision=revision)
        if followed:
            await registry.set_watched_digests(transaction, {one.name: one.digest for one in followed})
    return [_outcome(one, index.timelines[one.name], releases.get(one.name)) for one in checked]


def _release(timeline: Timeline, outline: Outline, percent: int | None) -> Release:
    now = timeline.latest
    if now.live is None:
        return share(timeline, outline, 100)
    if percent is not None:
        return share(timeline, outline, percent)
    rank = semver.parse(outline.version)
    if rank < semver.parse(now.live.version):
        return now  # A backport, for ranges and pins.
    if now.candidate and rank < semver.parse(now.candidate.version):
        return replace(now, live=outline)  # A fix to the live line leaves the rollout going.
    return share(timeline, outline, 100)


async def _retire_dropped_scripts(
    transaction: Transaction,
    changed: dict[str, CheckedBuild],
    releases: dict[str, Release],
    index: RegistryIndex,
) -> dict[str, Release]:
    """Retires NAME-run when the SKILL.md called NAME has lost its last script."""
    replaced = [
        live.id
        for name, one in changed.items()
        if isinstance(one.manifest.execute, AgentSkillExecute) and not one.manifest.execute.runs_with
        if (live := index.timeline(name).latest.live) and live not in releases[name].choices
    ]
    if not replaced:
        return {}
    sections = (await manifest_values(transaction, "execute", replaced)).values()
    names = [name for execute in sections if (name := execute.get("runs_with")) and name not in changed]
    # So that the same scripts, put back, count as an edit and go live again.
    await registry.set_watched_digests(transaction, dict.fromkeys(names, ""))
    timelines = (await RegistryIndex.of(transaction, names)).timelines
    return {
        name: Release(rolled_back=timelines[name].latest.rolled_back)
        for name in names
        if name in timelines and timelines[name].latest.live
    }


def _outcome(one: CheckedBuild, timeline: Timeline, release: Release | None) -> Published:
    where = standing(timeline.versions[one.version], release or timeline.latest)
    return Published(one.name, one.version, one.digest, release is not None, where)


def _refuse_overwrites(checked: Sequence[CheckedBuild], index: RegistryIndex) -> None:
    found = [
        f"{known} is already published with other content. Versions never change: give this a new `version`."
        for one in checked
        if (known := index.timeline(one.name).versions.get(one.version)) and known.digest != one.digest
    ]
    if found:
        raise Conflict(graph.refusal(NOTHING_PUBLISHED, found))


async def _refuse_breaking_changes(
    transaction: Transaction, new: Sequence[CheckedBuild], index: RegistryIndex
) -> None:
    pairs = [(old, one) for one in new for old in _predecessors(one.version, index.timeline(one.name))]
    if not pairs:
        return
    schemas = await manifest_values(transaction, "input_schema", [old.id for old, _ in pairs])

    def compare() -> list[str]:
        return [
            f"{one.name}@{one.version} would break callers of {old.version}: {change}. "
            f"Undo that, or publish it as {semver.parse(one.version).major + 1}.0.0."
            for old, one in pairs
            for change in breaking_changes(schemas[old.id], one.manifest.input_schema)
        ]

    if found := await asyncio.to_thread(compare):
        raise Invalid(graph.refusal(NOTHING_PUBLISHED, found))


def _predecessors(version: str, timeline: Timeline) -> list[Outline]:
    """What callers of this major version rely on: the next lower version, and the live one."""
    if semver.is_development(version):
        return []
    rank, now = semver.parse(version), timeline.latest
    lower = [
        outline
        for outline in timeline.versions.values()
        if not semver.is_development(outline.version) and outline not in now.rolled_back
        if (other := semver.parse(outline.version)) < rank and other.major == rank.major
    ]
    nearest = max(lower, key=lambda outline: semver.parse(outline.version), default=None)
    return [outline for outline in lower if outline is nearest or outline is now.live]


def _as_development_build(one: CheckedBuild, timeline: Timeline) -> CheckedBuild:
    known = timeline.versions.get(one.version)
    if known is None or known.digest == one.digest:
        return one
    version = semver.development(one.version, one.digest)
    return replace(one, manifest=one.manifest.model_copy(update={"version": version}))


async def _edited_since_last_seen(
    transaction: Transaction, checked: Sequence[CheckedBuild], index: RegistryIndex
) -> dict[str, CheckedBuild]:
    """The builds that the folder has gone back to. An unedited skill keeps the release that an operator gave it."""
    states = await registry.states(transaction, (one.name for one in checked))
    seen = {name: state["watched_digest"] for name, state in states.items()}
    return {
        one.name: one
        for one in checked
        if seen.get(one.name) not in (None, one.digest)
        and [live.digest for live in index.timeline(one.name).latest.choices] != [one.digest]
    }
