"""Learns a Python-only skill's manifest by importing its bundle in a process that is thrown away."""

import inspect
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from skillyard.errors import Invalid
from skillyard.jsonvalues import shorten
from skillyard.packs import code, locking
from skillyard.packs.contents import Files
from skillyard.packs.describe import describe
from skillyard.packs.problems import Problem, problem
from skillyard.packs.yamlfile import Document
from skillyard.registry import bundle
from skillyard.registry.manifest import Manifest
from skillyard.registry.runtimes.python import PythonExecute

_FLAT = [name for name in PythonExecute.model_fields if name not in ("runtime", "entry")]
_OPTIONS = [name for name in Manifest.model_fields if name != "execute"] + _FLAT
_INHERITED = ("PATH", "HOME", "LANG", "LC_ALL", "TZ", "PYTHONPATH", "LD_LIBRARY_PATH", "SSL_CERT_FILE")


class _ImportFailed(Exception):
    def __init__(self, message: str, file: str = "", line: int = 1, is_missing_module: bool = False) -> None:
        super().__init__(shorten(message, 500))
        self.file = file
        self.line = line
        self.is_missing_module = is_missing_module


def documents(file: Path, files: Files, packed: bytes, timeout: float) -> list[Document | Problem]:
    """The manifest of each skill in the file, as if it had been written in YAML, or why it has none."""
    try:
        skills = _skills_with_requirements(file, packed, timeout)
    except _ImportFailed as error:
        advice = "; if it is a package, write it out in `requirements`" if error.is_missing_module else ""
        raise problem(
            files.get(error.file, file), error.line, f"cannot be imported: {error}{advice}"
        ) from None
    return [_document(file, skill) for skill in skills]


def document_of(target: Any) -> Document | Problem:
    """The same for a `@skill` function or a `BaseSkill` that a test has imported itself."""
    return _document(
        Path(inspect.getfile(inspect.unwrap(target))), describe(target.__name__, target, _OPTIONS)
    )


def _skills_with_requirements(file: Path, packed: bytes, timeout: float) -> list[dict[str, Any]]:
    try:
        return _skills(packed, file.name, (), timeout)
    except _ImportFailed as error:
        if not error.is_missing_module or not (stated := code.stated_requirements(file)):
            raise
        line = error.line if error.file == file.name else 1
    try:
        return _skills(packed, file.name, PythonExecute(requirements=tuple(stated)).requirements, timeout)
    except ValidationError as error:
        raise problem(
            file, line, f"requirements: {error.errors()[0]['msg'].removeprefix('Value error, ')}"
        ) from None
    except Invalid as error:
        raise problem(file, line, f"requirements: {error}") from None


@lru_cache(maxsize=64)  # A watched folder is read again at every edit.
def _skills(packed: bytes, file: str, requirements: tuple[str, ...], timeout: float) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory(prefix="skillyard-", ignore_cleanup_errors=True) as temporary:
        root, packages, report = (Path(temporary) / name for name in ("bundle", "packages", "report.json"))
        bundle.unpack(packed, root, len(packed))
        if requirements:
            locking.install(requirements, packages)
        request = {"file": file, "packages": [str(packages)], "options": _OPTIONS, "report": str(report)}
        status = _run(request | {"seconds": math.ceil(timeout) + 5}, root, timeout)
        if not report.exists():
            raise _ImportFailed(f"the process ended with status {status}; do that work inside the skill")
        outcome = json.loads(report.read_bytes())
    if "failure" in outcome:
        raise _ImportFailed(**outcome["failure"])
    return list(outcome["skills"])


def _run(request: dict[str, Any], root: Path, timeout: float) -> int:
    environment = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    process = subprocess.Popen(
        [sys.executable, "-P", str(Path(__file__).with_name("describe.py")), json.dumps(request)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd=root,
        env=environment | {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "TMPDIR": str(root.parent)},
        start_new_session=True,
    )
    try:
        return process.wait(timeout)
    except subprocess.TimeoutExpired:
        raise _ImportFailed(f"it took more than {timeout:g} s; do slow work inside the skill") from None
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _document(file: Path, skill: dict[str, Any]) -> Document | Problem:
    if "failure" in skill:
        return Problem(file, skill["line"], shorten(skill["failure"], 500))
    options = dict(skill["options"])
    if "execute" in options or "entry" in options or "runtime" in options:
        return Problem(
            file, skill["line"], f"takes no execute, entry or runtime; give these flat: {', '.join(_FLAT)}"
        )
    if options["description"] == "":
        return Problem(
            file, skill["line"], f"{skill['entry']} has no description; write a docstring for the model"
        )
    execute = {name: options.pop(name) for name in _FLAT if name in options}
    manifest = options | {"execute": {"entry": f"{file.name}:{skill['entry']}", **execute}}
    return Document(file, manifest, {(): skill["line"]})
