"""What changed between two versions: in the manifest, the pinned requirements and each file."""

import io
import json
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from difflib import SequenceMatcher

from skillyard.manifest.version import SkillVersion
from skillyard.sdk.jsonvalues import shorten

MAX_FILES = 200
MAX_BYTES = 256 * 1024
MAX_LINES = 2000
MAX_LINE_LENGTH = 2000
# Matching is quadratic in the lines between a file's first change and its last.
MAX_PAIRS = 1_000_000
CONTEXT = 3


@dataclass(frozen=True, slots=True)
class DiffLine:
    old: int | None
    new: int | None
    text: str


@dataclass(frozen=True, slots=True)
class Change:
    path: str
    kind: str  # added, removed or changed
    hunks: list[list[DiffLine]] = field(default_factory=list)
    note: str | None = None  # why there are no hunks


def between(old: SkillVersion, new: SkillVersion, bundles: Mapping[str, bytes]) -> list[Change]:
    """`bundles` may be empty if the two share one."""
    before, after = (_files(version, bundles.get(version.bundle_digest)) for version in (old, new))
    paths = [path for path in before | after if before.get(path) != after.get(path)]
    changes, room = [], MAX_LINES
    for path in paths[:MAX_FILES]:
        changes.append(change := _change(path, before.get(path), after.get(path), room))
        room -= sum(map(len, change.hunks))
    if rest := len(paths[MAX_FILES:]):
        changes.append(Change(f"{rest:,} more files", "changed", note="There are too many to list."))
    return changes


def of_text(path: str, old: str | None, new: str) -> Change:
    if old == new:
        return Change(path, "changed", note="There are no differences.")
    return _change(path, None if old is None else old.encode(), new.encode(), MAX_LINES)


def _files(version: SkillVersion, bundle: bytes | None) -> dict[str, bytes]:
    """The manifest and the lock are listed under names with a slash in front, which no bundled file has."""
    manifest = json.dumps(version.manifest.model_dump(mode="json"), indent=2, ensure_ascii=False)
    files = {"/Manifest": manifest.encode()} | (
        {"/Pinned requirements": version.lock.encode()} if version.lock else {}
    )
    if bundle:
        with zipfile.ZipFile(io.BytesIO(bundle)) as archive:
            files |= {name: archive.read(name) for name in archive.namelist()}
    return files


def _change(path: str, before: bytes | None, after: bytes | None, room: int) -> Change:
    path = path.removeprefix("/")
    kind = "added" if before is None else "removed" if after is None else "changed"
    too_large = Change(path, kind, note="This change is too large to show.")
    if room <= 0 or max(len(before or b""), len(after or b"")) > MAX_BYTES:
        return too_large
    try:
        old, new = ([line.decode() for line in (text or b"").splitlines()] for text in (before, after))
    except UnicodeDecodeError:
        return Change(path, kind, note="This file is not text.")
    if old == new:
        note = "Only its line endings differ." if kind == "changed" else "It is empty."
        return Change(path, kind, note=note)
    hunks = list(_hunks(old, new))
    return Change(path, kind, hunks) if sum(map(len, hunks)) <= room else too_large


def _hunks(old: list[str], new: list[str]) -> Iterator[list[DiffLine]]:
    head = max(0, _shared(old, new) - CONTEXT)
    tail = max(0, _shared(old[head:][::-1], new[head:][::-1]) - 2 * CONTEXT)
    old, new = old[head : len(old) - tail], new[head : len(new) - tail]
    if len(old) * len(new) > MAX_PAIRS:
        groups = [[("replace", 0, len(old), 0, len(new))]]
    else:
        groups = [list(group) for group in SequenceMatcher(None, old, new).get_grouped_opcodes(CONTEXT)]
    for group in groups:
        lines: list[tuple[int | None, int | None, str]] = []
        for tag, start, end, new_start, new_end in group:
            if tag == "equal":
                lines += ((at, new_start + at - start, old[at]) for at in range(start, end))
            else:
                lines += ((at, None, old[at]) for at in range(start, end))
                lines += ((None, at, new[at]) for at in range(new_start, new_end))
        yield [
            DiffLine(_number(a, head), _number(b, head), shorten(text, MAX_LINE_LENGTH))
            for a, b, text in lines
        ]


def _shared(old: list[str], new: list[str]) -> int:
    pairs = enumerate(zip(old, new, strict=False))
    return next((at for at, (one, other) in pairs if one != other), min(len(old), len(new)))


def _number(index: int | None, skipped: int) -> int | None:
    return None if index is None else skipped + index + 1
