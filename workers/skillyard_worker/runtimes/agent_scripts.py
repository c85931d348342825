"""Runs an Agent Skill's script in a folder of its own, with files going in and coming back."""

import os
import sys
from base64 import b64decode
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from skillyard.errors import SkillError
from skillyard.sdk.content import Content
from skillyard.sdk.context import Context
from skillyard.sdk.jsonvalues import dumps, shorten, storable
from skillyard_worker.runtimes import media
from skillyard_worker.runtimes.programs import run_program
from skillyard_worker.runtimes.tools import Tool

_INTERPRETERS = {".py": sys.executable, ".sh": "bash", ".js": "node", ".mjs": "node", ".cjs": "node"}
_STDOUT_BYTES = 2 * 1024 * 1024
_FILES_BYTES = 8 * 1024 * 1024
_MOST_FILES = 200


class Scripts(Tool):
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
        # Any exit code is a result: it claims nothing about effects, and the model needs the output.
        stdout = finished.stdout.decode(errors="backslashreplace")
        return _with_files(
            {"exit_code": finished.code, "stdout": stdout, "stderr": finished.stderr}, folder, given
        )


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
        data = (
            b64decode("".join(file.get("base64", "").split()), validate=True) or file.get("text", "").encode()
        )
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
        if (text := media.as_text(data := path.read_bytes())) is not None:
            file["text"] = text
        else:
            binaries.append(media.as_content(data, name))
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
