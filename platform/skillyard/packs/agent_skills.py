"""A SKILL.md folder as two skills: one that only reads it, and one that runs its scripts, if it has any."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from skillyard.manifest import semver
from skillyard.manifest.bundle import Build
from skillyard.packs import frontmatter, scripts, yamlfile
from skillyard.packs.contents import Files
from skillyard.packs.problems import Problems
from skillyard.packs.yamlfile import Document
from skillyard.sdk.jsonvalues import shorten

OPTIONS_FILE = "skillyard.yaml"

_LONGEST_DESCRIPTION = 1024  # what the strictest model provider takes
_HOW_TO_READ = " Call this with no arguments to load its instructions, then follow them."
_FOR_BOTH = ("owner", "category", "exposure")
_DERIVED = ("name", "version", "description", "input_schema", "output_schema", "uses")

_READ_SCHEMA = {
    "type": "object",
    "properties": {
        "file": {"type": "string", "description": "One of its files. Leave it out for the instructions."},
        "offset": {"type": "integer", "minimum": 0, "description": "The last page's next_offset."},
    },
}
_INPUT_FILE = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "description": "A relative path, to name in args."},
        "text": {"type": "string"},
        "base64": {"type": "string", "description": "In place of text, for a binary file."},
    },
    "required": ["path"],
    "additionalProperties": False,
}


def documents(file: Path, files: Files) -> list[Document]:
    front = frontmatter.read(file)
    name, description = _name(front), _description(front)
    options = _options(files.get(OPTIONS_FILE), front)
    given: dict[str, Any] = options.value
    runnable = scripts.find(files)
    runner = f"{name[:60]}-run" if runnable else None
    execute = {"runtime": "agent_skill", "instructions": file.name}
    reading = {
        "name": name,
        "version": "0.0.0",
        "description": shorten(description, _LONGEST_DESCRIPTION - len(_HOW_TO_READ)) + _HOW_TO_READ,
        "input_schema": _READ_SCHEMA,
        "effects": "none",
        **{key: given[key] for key in (*_FOR_BOTH, "examples") if key in given},
        "execute": execute | {"action": "read", "runs_with": runner, "network": False},
    }
    if not runnable:
        return [replace(options, value=reading)]
    running = {
        "name": runner,
        "version": "0.0.0",
        "description": f"Run a script of the skill {name}. Call {name} first: its instructions say which and how.",
        "input_schema": _run_schema(runnable),
        **{key: value for key, value in given.items() if key != "examples"},
        "execute": {"timeout_seconds": 120, **given.get("execute", {}), **execute, "action": "run"},
    }
    if isinstance(extra := running["execute"].get("requirements", []), list):
        running["execute"]["requirements"] = extra + scripts.requirements(files, runnable)
    return [replace(options, value=reading), replace(options, value=running)]


def contents(file: Path, files: Files) -> dict[str, Path | bytes]:
    """A Windows checkout gives the same instructions, and scripts that a shell can still run."""
    texts = [file.name, *scripts.find(files)]
    plain = {
        path: files[path].read_bytes().removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n") for path in texts
    }
    return {path: plain.get(path, file) for path, file in files.items() if path != OPTIONS_FILE}


def versioned(build: Build) -> Build:
    """SKILL.md has no version, so its content is one."""
    return replace(
        build, manifest=build.manifest.model_copy(update={"version": semver.of_content(build.digest)})
    )


def _name(front: Document) -> str:
    written = front.value.get("name") or front.file.parent.name
    name = re.sub(r"[^A-Za-z0-9_-]+", "-", str(written)).strip("-_")
    if not name or len(name) > 64:
        raise Problems(
            [front.problem(("name",), "name: use up to 64 letters, digits and -, as in pdf-tools")]
        )
    return name if name[0].isalpha() else f"skill-{name}"[:64]


def _description(front: Document) -> str:
    if not isinstance(text := front.value.get("description"), str) or not text.strip():
        cause = "description: is required; say what the skill does and when to use it"
        raise Problems([front.problem(("description",), cause)])
    return text.strip()


def _options(file: Path | None, front: Document) -> Document:
    if file is None or (options := yamlfile.read(file)).value is None:
        return Document(front.file, {}, front.lines)
    if not isinstance(options.value, dict) or not isinstance(options.value.get("execute", {}), dict):
        raise Problems(
            [options.problem(("execute",), "write a manifest's keys, as in `execute: {network: false}`")]
        )
    if derived := [key for key in _DERIVED if key in options.value]:
        raise Problems(
            options.problem((key,), f"{key}: cannot be set for a SKILL.md; remove it") for key in derived
        )
    return options


def _run_schema(runnable: list[str]) -> dict[str, Any]:
    files = "Written to its working folder first. Files that it makes or changes there come back."
    return {
        "type": "object",
        "properties": {
            "script": {"type": "string", "enum": runnable},
            "args": {"type": "array", "items": {"type": "string"}, "description": "One word each; no shell."},
            "stdin": {"type": "string"},
            "files": {"type": "array", "items": _INPUT_FILE, "description": files},
        },
        "required": ["script"],
    }
