"""The agent_skill runtime: reads a SKILL.md folder's instructions and files, or runs its scripts."""

import os
import posixpath
import re
import sys
from base64 import b64decode
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from skillyard.common.suggestions import nearest
from skillyard.errors import SkillError
from skillyard.sdk.content import Content
from skillyard.sdk.context import Context
from skillyard.sdk.jsonvalues import dumps, shorten, storable
from skillyard_worker.runtimes import Entry
from skillyard_worker.runtimes.programs import run_program
from skillyard_worker.runtimes.tools import ExternalTool, as_content, text_or_none

_PAGE_LENGTH = 12_000
_MOST_LISTED = 100
_LARGEST_BINARY = 4 * 1024 * 1024
_FRONT_MATTER = re.compile(r"\A\s*---[ \t]*\n.*?^---[ \t]*$\s*", re.DOTALL | re.MULTILINE)

_INTERPRETERS = {".py": sys.executable, ".sh": "bash", ".js": "node", ".mjs": "node", ".cjs": "node"}
_STDOUT_BYTES = 2 * 1024 * 1024
_FILES_BYTES = 8 * 1024 * 1024
_MOST_FILES = 200


def load(bundle: str, manifest: dict[str, Any]) -> Entry:
    return (ReaderTool if manifest["execute"]["action"] == "read" else ScriptTool)(bundle, manifest)


class ReaderTool(ExternalTool):
    """Reads the skill's instructions and files, a page at a time."""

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
        if (text := text_or_none(data)) is not None:
            return {"file": path, **_page("text", text, offset)}
        if len(data) > _LARGEST_BINARY:
            raise SkillError(
                f"{path} is {len(data):,} bytes and not text. Give its path to a script instead."
            )
        return as_content(data, path)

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


class ScriptTool(ExternalTool):
    """Runs one of the skill's scripts in a folder of its own, with files going in and coming back."""

    def run(self, ctx: Context, arguments: dict[str, Any]) -> Any:
        # Not the scratch directory itself: that is HOME, where a given file could be loaded as code.
        folder = Path("work").absolute()
        folder.mkdir()
        for own in Path(self.bundle).iterdir():  # The instructions name paths from the skill's top.
            (folder / own.name).symlink_to(own)
        given = dict(_put(folder, file) for file in arguments.get("files", ()))
        script = Path(self.bundle, arguments["script"])
        interpreter = [_INTERPRETERS[script.suffix]] if script.suffix in _INTERPRETERS else []
        imports = os.pathsep.join(filter(None, (self.bundle, os.environ.get("PYTHONPATH"))))
        finished = run_program(
            [*interpreter, str(script), *arguments.get("args", ())],
            cwd=str(folder),
            env={"PYTHONPATH": imports, "PYTHONUTF8": "1", **self.secrets(ctx)},
            stdin=arguments.get("stdin", ""),
            max_bytes=_STDOUT_BYTES,
        )
        # Any exit code is a result: it says nothing about effects, and the model needs the output.
        stdout = finished.stdout.decode(errors="backslashreplace")
        result = {"exit_code": finished.code, "stdout": stdout, "stderr": finished.stderr}
        return _with_files(result, folder, given)


def _put(folder: Path, file: dict[str, str]) -> tuple[Path, bytes]:
    relative, shown = PurePosixPath(file["path"]), shorten(storable(file["path"]), 200)
    if relative.is_absolute() or ".." in relative.parts or not relative.parts or "\0" in file["path"]:
        raise SkillError(f"The file {shown} needs a relative path without .., such as input.txt.")
    if (folder / relative.parts[0]).is_symlink():
        raise SkillError(
            f"{relative.parts[0]} is the skill's own. Put the file elsewhere, as in input/{relative.name}."
        )
    if file.keys() == {"path"} or (file.get("text") and file.get("base64")):
        raise SkillError(f"Give the file {shown} either text or base64.")
    try:
        encoded = "".join(file.get("base64", "").split())
        data = b64decode(encoded, validate=True) or file.get("text", "").encode()
    except ValueError:
        raise SkillError(f"The base64 of the file {shown} is not valid. Send text as `text`.") from None
    path = folder / relative
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as target:
            target.write(data)
    except OSError as error:
        raise SkillError(
            f"The file {shown} cannot be written ({error.strerror}). Choose another path."
        ) from None
    return path, data


def _with_files(result: dict[str, Any], folder: Path, given: dict[Path, bytes]) -> Any:
    files: list[dict[str, Any]] = []
    binaries, room = [], _FILES_BYTES
    for path in _made(folder, given):
        if len(files) == _MOST_FILES:
            result["files_left_out"] = result.get("files_left_out", 0) + 1
            continue
        name, size = storable(str(path.relative_to(folder))), path.stat().st_size
        files.append(file := {"path": name, "bytes": size})
        if size > room:
            file["left_out"] = f"A call gives back at most {_FILES_BYTES:,} bytes of files."
            continue
        room -= size
        if (text := text_or_none(data := path.read_bytes())) is not None:
            file["text"] = text
        else:
            binaries.append(as_content(data, name))
            file["content_index"] = len(binaries)
    result["files"] = files
    return Content(dumps(result), *binaries, structured=result) if binaries else result


def _made(folder: Path, given: dict[Path, bytes]) -> Iterator[Path]:
    """New and changed files. No link is followed."""
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if name != "__pycache__")
        for path in (Path(parent, name) for name in sorted(names)):
            if path.is_file() and not path.is_symlink():
                before = given.get(path)
                if before is None or len(before) != path.stat().st_size or before != path.read_bytes():
                    yield path
