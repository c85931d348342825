"""Publishing: builds become immutable versions and go live, all of them in one revision or none."""

import asyncio
import json
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from skillyard.common.settings import Settings
from skillyard.errors import Conflict, Invalid, TooLarge
from skillyard.manifest import bundle, semver
from skillyard.manifest.bundle import Build
from skillyard.manifest.runtimes.agent_skill import AgentSkillExecute
from skillyard.registry import graph, published
from skillyard.registry.breaking import breaking_changes
from skillyard.registry.index import RegistryIndex
from skillyard.registry.releases import append_releases, check_percent, graph_problems, share, summary
from skillyard.registry.timeline import Outline, Release, Timeline
from skillyard.sdk.jsonvalues import dumps, shorten, storable
from skillyard.store import registry
from skillyard.store.audit import audit
from skillyard.store.database import Database, Row, Transaction

NOTHING_PUBLISHED = "Nothing was published:"

# A lock may hold no option, path or URL, since the installer has the workers' credentials for indexes.
_PINNED = re.compile(r"""\w[\w.-]*(\[[\w,.-]+\])?==[\w.!+]+( ?;[\w .'"=<>!~*()]+)?""", re.ASCII)
_HASH = re.compile(r"--hash=\w+:[0-9a-f]+")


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
    await asyncio.to_thread(_check_builds, builds, settings)
    async with registry.locked(database) as transaction:
        if before:
            await before(transaction)
        index = await RegistryIndex.of(transaction, (one.name for one in builds))
        if development:
            builds = [one.for_development() if _overwritten(one, index) else one for one in builds]
        _refuse_overwrites(builds, index)
        new = [one for one in builds if one.version not in index.timeline(one.name).versions]
        await _refuse_breaking_changes(transaction, new, index)
        changed = {one.name: one for one in new}
        # Undoing an edit of these makes no new version, so it is found by comparing with the digest last seen.
        followed = [one for one in builds if development or semver.is_of_content(one.version)]
        if followed:
            changed |= await _edited_since_last_seen(transaction, followed, index)

        releases: dict[str, Release] = {}
        if changed:
            revision = await registry.new_revision(transaction)
            rows = await asyncio.to_thread(lambda: dumps([*map(_row, new)]))
            bundles = {one.bundle_digest: one.bundle for one in new}
            index.add(await registry.add_versions(transaction, rows, bundles, revision, actor))
            for name, one in changed.items():
                releases[name] = _release(index.timelines[name], one.version, 100 if development else percent)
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
    return [_outcome(one, index.timelines[one.name], releases.get(one.name)) for one in builds]


def _release(timeline: Timeline, version: str, percent: int | None) -> Release:
    now, outline = timeline.latest, timeline.versions[version]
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
    transaction: Transaction, changed: dict[str, Build], releases: dict[str, Release], index: RegistryIndex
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
    sections = (await _manifest_values(transaction, "execute", replaced)).values()
    names = [name for execute in sections if (name := execute.get("runs_with")) and name not in changed]
    # So that the same scripts, put back, count as an edit and go live again.
    await registry.set_watched_digests(transaction, dict.fromkeys(names, ""))
    runners = await RegistryIndex.of(transaction, names)
    return {name: runners.timeline(name).retired() for name in names if runners.timeline(name).latest.live}


def _outcome(one: Build, timeline: Timeline, release: Release | None) -> Published:
    where = (release or timeline.latest).standing(timeline.versions[one.version])
    return Published(one.name, one.version, one.digest, release is not None, where)


def _overwritten(build: Build, index: RegistryIndex) -> Outline | None:
    known = index.timeline(build.name).versions.get(build.version)
    return known if known and known.digest != build.digest else None


def _refuse_overwrites(builds: Sequence[Build], index: RegistryIndex) -> None:
    found = [
        f"{known} is already published with other content. Versions never change: give this a new `version`."
        for one in builds
        if (known := _overwritten(one, index))
    ]
    if found:
        raise Conflict(graph.refusal(NOTHING_PUBLISHED, found))


async def _refuse_breaking_changes(
    transaction: Transaction, new: Sequence[Build], index: RegistryIndex
) -> None:
    pairs = [(old, one) for one in new for old in _predecessors(one.version, index.timeline(one.name))]
    if not pairs:
        return
    schemas = await _manifest_values(transaction, "input_schema", [old.id for old, _ in pairs])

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


async def _edited_since_last_seen(
    transaction: Transaction, builds: Sequence[Build], index: RegistryIndex
) -> dict[str, Build]:
    """The builds that the folder has gone back to. An unedited skill keeps the release that an operator gave it."""
    states = await registry.states(transaction, (one.name for one in builds))
    seen = {name: state["watched_digest"] for name, state in states.items()}
    return {
        one.name: one
        for one in builds
        if seen.get(one.name) not in (None, one.digest)
        and [live.digest for live in index.timeline(one.name).latest.choices] != [one.digest]
    }


def _check_builds(builds: Sequence[Build], settings: Settings) -> None:
    """Trusts nothing that the sender says about a build, and runs none of its code."""
    if not builds:
        raise Invalid("There is no skill to publish.")
    counts = Counter(build.name for build in builds)
    found = [
        f"{name} is given {count} times. Publish one version of it at a time."
        for name, count in counts.items()
        if count > 1
    ]
    for build in builds:
        try:
            found += (f"{build.name}: {problem}" for problem in _problems(build, settings))
        except TooLarge as error:
            raise TooLarge(graph.refusal(NOTHING_PUBLISHED, [f"{build.name}: {error}"])) from None
        except Invalid as error:
            found.append(f"{build.name}: {error}")
    if found:
        raise Invalid(graph.refusal(NOTHING_PUBLISHED, found))
    for build in builds:
        _ = build.digest  # Computed and cached here, off the event loop.


def _problems(build: Build, settings: Settings) -> Iterator[str]:
    manifest = build.manifest
    if semver.is_development(manifest.version):
        yield f"version {manifest.version} has a `+` part, which marks development builds. Leave it out."
    bundled = bundle.inspect(build.bundle, settings.max_bundle_bytes)
    for entry in set(manifest.execute.needed_files).difference(bundled):
        yield f"its entry {entry!r} is not in its bundle."
    if manifest.execute.requirements and build.lock is None:
        yield "it has `requirements` but no lock. `skillyard publish` makes one."
    for line in (build.lock or "").replace("\\\n", " ").splitlines():
        pinned = " ".join(word for word in line.split() if not _HASH.fullmatch(word))
        if pinned and not _PINNED.fullmatch(pinned):
            yield f"its lock may hold only NAME==VERSION lines, not {shorten(line, 60)!r}."


async def _manifest_values(transaction: Transaction, key: str, ids: list[int]) -> dict[int, Any]:
    """One key of these versions' manifests."""
    rows = await registry.versions(transaction, ids)
    return await asyncio.to_thread(lambda: {row["id"]: json.loads(row["manifest"])[key] for row in rows})


def _row(build: Build) -> Row:
    return asdict(Outline.of(build.manifest)) | {
        "skill": build.name,
        "digest": build.digest,
        "bundle_digest": build.bundle_digest,
        "manifest": dumps(build.manifest.model_dump(mode="json")),
        "lock": build.lock,
        "owner": build.manifest.owner and storable(build.manifest.owner),
    }
