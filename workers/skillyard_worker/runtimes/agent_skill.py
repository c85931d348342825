"""The agent_skill runtime: a SKILL.md folder's instructions and files, a page at a time."""

import posixpath
import re
from pathlib import Path
from typing import Any

from skillyard.common.suggestions import nearest
from skillyard.errors import SkillError
from skillyard.sdk.context import Context
from skillyard.sdk.jsonvalues import shorten
from skillyard_worker.runtimes import Entry, media
from skillyard_worker.runtimes.agent_scripts import Scripts
from skillyard_worker.runtimes.tools import Tool

_PAGE_LENGTH = 12_000
_MOST_LISTED = 100
_LARGEST_BINARY = 4 * 1024 * 1024
_FRONT_MATTER = re.compile(r"\A\s*---[ \t]*\n.*?^---[ \t]*$\s*", re.DOTALL | re.MULTILINE)


def load(bundle: str, manifest: dict[str, Any]) -> Entry:
    return (Reader if manifest["execute"]["action"] == "read" else Scripts)(bundle, manifest)


class Reader(Tool):
    def __init__(self, bundle: str, manifest: dict[str, Any]) -> None:
        super().__init__(bundle, manifest)
        self._name = manifest["name"]
        # A name is looked up here and never joined to a path, so none can lead out of the bundle.
        found = sorted(Path(bundle).rglob("*"), key=lambda path: (len(path.parts), path))
        self._files = {str(path.relative_to(bundle)): path for path in found if path.is_file()}

    def run(self, ctx: Context, arguments: dict[str, Any]) -> Any:
        offset = int(arguments.get("offset", 0))
        if not arguments.get("file"):
            return self._instructions(offset)
        path = posixpath.normpath(arguments["file"].replace("\\", "/"))
        if path not in self._files:
            return self._folder(path, offset)
        data = self._files[path].read_bytes()
        if (text := media.as_text(data)) is not None:
            return {"file": path, **_page("text", text, offset)}
        if len(data) > _LARGEST_BINARY:
            raise SkillError(
                f"{path} is {len(data):,} bytes and not text. Give its path to a script instead."
            )
        return media.as_content(data, path)

    def _instructions(self, offset: int) -> dict[str, Any]:
        own = self.execute["instructions"]
        text = _FRONT_MATTER.sub("", self._files[own].read_text(encoding="utf-8"))
        page = _page("instructions", text, offset)
        others = [path for path in self._files if path != own]
        notes = ["The instructions go on: call again with next_offset as `offset`."] * ("next_offset" in page)
        if others and not offset:
            page["files"] = others[:_MOST_LISTED]
            notes.append(f"To read a file, call {self._name} with its path as `file`.")
            if len(others) > _MOST_LISTED:
                notes.append(f"There are {len(others):,} files; give a folder, or ., to list them.")
            if runner := self.execute["runs_with"]:
                notes.append(f"Where the instructions say to run a script, call {runner}.")
        return (page | {"note": " ".join(notes)}) if notes else page

    def _folder(self, path: str, offset: int) -> dict[str, Any]:
        if inside := [name for name in self._files if path == "." or name.startswith(f"{path}/")]:
            return {"folder": path, **_page("text", "\n".join(inside), offset)}
        meant = nearest(path, self._files)
        advice = f"Did you mean {meant}?" if meant else "Give . to list its files."
        raise SkillError(f"This skill has no file {shorten(path, 200)}. {advice}")


def _page(key: str, text: str, offset: int) -> dict[str, Any]:
    if offset > len(text):
        raise SkillError(f"offset is past the end, which is {len(text)}.")
    end = offset + _PAGE_LENGTH
    return {key: text[offset:end], **({"next_offset": end, "length": len(text)} if end < len(text) else {})}
