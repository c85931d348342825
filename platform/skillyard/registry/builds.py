"""Checks builds without trusting their sender or running them, and stores them as versions."""

import asyncio
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from skillyard.common.settings import Settings
from skillyard.errors import Invalid, TooLarge
from skillyard.manifest import bundle, semver
from skillyard.manifest.bundle import Build
from skillyard.manifest.model import Manifest
from skillyard.registry import graph
from skillyard.registry.timeline import outline_fields
from skillyard.sdk.jsonvalues import dumps, shorten, storable
from skillyard.store import registry
from skillyard.store.database import Row, Transaction

NOTHING_PUBLISHED = "Nothing was published:"

# A lock may hold no option, path or URL, since the installer has the workers' credentials for indexes.
_PINNED = re.compile(r"""\w[\w.-]*(\[[\w,.-]+\])?==[\w.!+]+( ?;[\w .'"=<>!~*()]+)?""", re.ASCII)
_HASH = re.compile(r"--hash=\w+:[0-9a-f]+")


@dataclass(frozen=True)
class CheckedBuild:
    manifest: Manifest
    digest: str
    bundle: bytes
    bundle_digest: str
    lock: str | None

    @property
    def name(self) -> str:
        return self.manifest.name

    @property
    def version(self) -> str:
        return self.manifest.version


def check_builds(builds: Sequence[Build], settings: Settings) -> list[CheckedBuild]:
    if not builds:
        raise Invalid("There is no skill to publish.")
    counts = Counter(build.manifest.name for build in builds)
    found = [
        f"{name} is given {count} times. Publish one version of it at a time."
        for name, count in counts.items()
        if count > 1
    ]
    for build in builds:
        try:
            found += (f"{build.manifest.name}: {problem}" for problem in _problems(build, settings))
        except TooLarge as error:
            raise TooLarge(graph.refusal(NOTHING_PUBLISHED, [f"{build.manifest.name}: {error}"])) from None
        except Invalid as error:
            found.append(f"{build.manifest.name}: {error}")
    if found:
        raise Invalid(graph.refusal(NOTHING_PUBLISHED, found))
    return [CheckedBuild(one.manifest, one.digest, one.bundle, one.bundle_digest, one.lock) for one in builds]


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


async def store_versions(
    transaction: Transaction, revision: int, new: Sequence[CheckedBuild], actor: str
) -> list[Row]:
    """Writes the versions, and gives their rows for the index."""
    bundles = {one.bundle_digest: one.bundle for one in new}
    return await registry.add_versions(
        transaction, await asyncio.to_thread(_rows, new), bundles, revision, actor
    )


async def manifest_values(transaction: Transaction, key: str, ids: list[int]) -> dict[int, Any]:
    """One key of these versions' manifests."""
    rows = await registry.versions(transaction, ids)
    return await asyncio.to_thread(lambda: {row["id"]: json.loads(row["manifest"])[key] for row in rows})


def _rows(new: Sequence[CheckedBuild]) -> str:
    return dumps(
        [
            outline_fields(one.manifest)
            | {
                "skill": one.name,
                "digest": one.digest,
                "bundle_digest": one.bundle_digest,
                "manifest": dumps(one.manifest.model_dump(mode="json")),
                "lock": one.lock,
                "owner": one.manifest.owner and storable(one.manifest.owner),
            }
            for one in new
        ]
    )
