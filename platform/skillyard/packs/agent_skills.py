"""A SKILL.md folder as two skills: one that only reads it, and one that runs its scripts, if it has any."""

import json
import re
import tomllib
from codecs import BOM_UTF8
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from skillyard.errors import Invalid
from skillyard.manifest.runtimes.execute import check_requirement
from skillyard.packs import yamlfile
from skillyard.packs.contents import Files
from skillyard.packs.problems import Problems, problem
from skillyard.packs.yamlfile import Document
from skillyard.sdk.jsonvalues import shorten

OPTIONS_FILE = "skillyard.yaml"

_LONGEST_DESCRIPTION = 1024  # what the strictest model provider takes
_HOW_TO_READ = " Call this with no arguments to load its instructions, then follow them."
_FOR_BOTH = ("owner", "category", "exposure")
_DERIVED = ("name", "version", "description", "input_schema", "output_schema", "uses")

_FRONT_MATTER = re.compile(r"\A(\s*)---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
# A key at the margin, with the lines that belong to it.
_ENTRY = re.compile(r"^([\w-]+):(.*(?:\n(?![\w-]+:|#).*)*)", re.MULTILINE)
_SCRIPT_SUFFIXES = (".py", ".sh", ".js", ".mjs", ".cjs")
_MAIN = re.compile(rb"""^if __name__ == ["']__main__["']""", re.MULTILINE)
_INLINE_METADATA = re.compile(r"^# /// script[ \t]*\n((?:#(?: .*)?\n)*?)# ///[ \t]*$", re.MULTILINE)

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
    front = _front_matter(file)
    name, description = _name(front), front.value.get("description")
    if not isinstance(description, str) or not (description := description.strip()):
        cause = "description: is required; say what the skill does and when to use it"
        raise front.error(("description",), cause)
    options = _options(files.get(OPTIONS_FILE), front)
    given: dict[str, Any] = options.value
    runnable = _scripts(files)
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
        running["execute"]["requirements"] = extra + _requirements(files, runnable)
    return [replace(options, value=reading), replace(options, value=running)]


def contents(file: Path, files: Files) -> dict[str, Path | bytes]:
    """The bundle's files. Instructions and scripts lose a BOM and CRLFs, so a Windows checkout gives the same."""
    texts = {path: files[path].read_bytes() for path in (file.name, *_scripts(files))}
    plain = {path: text.removeprefix(BOM_UTF8).replace(b"\r\n", b"\n") for path, text in texts.items()}
    return {path: plain.get(path, file) for path, file in files.items() if path != OPTIONS_FILE}


def _name(front: Document) -> str:
    written = front.value.get("name") or front.file.parent.name
    name = re.sub(r"[^A-Za-z0-9_-]+", "-", str(written)).strip("-_")
    if not name or len(name) > 64:
        raise front.error(("name",), "name: use up to 64 letters, digits and -, as in pdf-tools")
    return name if name[0].isalpha() else f"skill-{name}"[:64]


def _options(file: Path | None, front: Document) -> Document:
    if file is None or (options := yamlfile.read(file)).value is None:
        return Document(front.file, {}, front.lines)
    if not isinstance(options.value, dict) or not isinstance(options.value.get("execute", {}), dict):
        raise options.error(("execute",), "write a manifest's keys, as in `execute: {network: false}`")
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


def _front_matter(file: Path) -> Document:
    """Reads only `name` and `description`. Other keys are for other programs, and are often not valid YAML."""
    if not (found := _FRONT_MATTER.match(yamlfile.text_of(file))):
        raise problem(file, 1, "must start with front matter: ---, `name:` and `description:`, and --- again")
    block = "\n" * (found[1].count("\n") + 1) + _ENTRY.sub(_kept_entry, found[2])
    document = yamlfile.parse(file, block)
    if not isinstance(document.value, dict):
        raise problem(file, 1, "has no `name:` and `description:` in its front matter; add them")
    return document


def _kept_entry(entry: re.Match[str]) -> str:
    key, text = entry[1], entry[2].strip()
    blank_lines = "\n" * entry[0].count("\n")
    if key not in ("name", "description"):
        return blank_lines
    if not text or text[0] in "\"'|>":
        return entry[0]
    # People write "Use when: ..." and "issue #12" without quotes, and mean all of it.
    text = text.partition(" #")[0] if key == "name" else text
    return f"{key}: {json.dumps(' '.join(text.split()))}{blank_lines}"


def _scripts(files: Files) -> list[str]:
    return sorted(path for path, file in files.items() if _is_script(PurePosixPath(path), file))


def _requirements(files: Files, scripts: list[str]) -> list[str]:
    """From each script's inline metadata (PEP 723) and from requirements.txt, to be locked together."""
    stated = [
        found for path in scripts if path.endswith(".py") for found in _inline_requirements(files[path])
    ]
    for path in ("requirements.txt", "scripts/requirements.txt"):
        stated += _listed_requirements(files[path]) if path in files else ()
    for file, line, text in stated:
        try:
            check_requirement(text)
        except Invalid as error:
            raise problem(file, line, f"{text!r} {error}") from None
    return sorted({text for _, _, text in stated})


def _is_script(path: PurePosixPath, file: Path) -> bool:
    if path.name == "__init__.py":
        return False
    if path.parts[0] == "scripts" and path.suffix in _SCRIPT_SUFFIXES:
        return True
    content = file.read_bytes()
    return content.startswith(b"#!") or (path.suffix == ".py" and bool(_MAIN.search(content)))


def _inline_requirements(script: Path) -> Iterator[tuple[Path, int, str]]:
    text = script.read_text(encoding="utf-8-sig", errors="replace")
    if not (block := _INLINE_METADATA.search(text)):
        return
    line = text.count("\n", 0, block.start()) + 1
    try:
        wanted = tomllib.loads(re.sub(r"(?m)^# ?", "", block[1])).get("dependencies", [])
    except tomllib.TOMLDecodeError as error:
        raise problem(script, line, f"its `/// script` block is not valid TOML: {error}") from None
    if not isinstance(wanted, list) or not all(isinstance(one, str) for one in wanted):
        raise problem(script, line, 'its dependencies must be a list, such as ["requests<3"]')
    yield from ((script, line, one) for one in wanted)


def _listed_requirements(file: Path) -> Iterator[tuple[Path, int, str]]:
    for number, line in enumerate(yamlfile.text_of(file).split("\n"), 1):
        if text := re.sub(r"(^|\s)#.*", "", line).strip():
            yield file, number, text
