"""The scripts of an Agent Skill, and the packages that they ask for."""

import re
import tomllib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from pydantic import ValidationError

from skillyard.manifest.runtimes.python import PythonExecute
from skillyard.packs import yamlfile
from skillyard.packs.contents import Files
from skillyard.packs.problems import problem

_SUFFIXES = (".py", ".sh", ".js", ".mjs", ".cjs")
_MAIN = re.compile(rb"""^if __name__ == ["']__main__["']""", re.MULTILINE)
_INLINE_METADATA = re.compile(r"^# /// script[ \t]*\n((?:#(?: .*)?\n)*?)# ///[ \t]*$", re.MULTILINE)


def find(files: Files) -> list[str]:
    return sorted(path for path, file in files.items() if _is_script(PurePosixPath(path), file))


def requirements(files: Files, scripts: list[str]) -> list[str]:
    """From each script's inline metadata (PEP 723) and from requirements.txt, to be locked together."""
    stated = [found for path in scripts if path.endswith(".py") for found in _inline(files[path])]
    for path in ("requirements.txt", "scripts/requirements.txt"):
        stated += _listed(files[path]) if path in files else ()
    for file, line, text in stated:
        try:
            PythonExecute(requirements=(text,))
        except ValidationError as error:
            cause = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise problem(file, line, f"{text!r} {cause}") from None
    return sorted({text for _, _, text in stated})


def _is_script(path: PurePosixPath, file: Path) -> bool:
    if path.name == "__init__.py":
        return False
    if path.parts[0] == "scripts" and path.suffix in _SUFFIXES:
        return True
    content = file.read_bytes()
    return content.startswith(b"#!") or (path.suffix == ".py" and bool(_MAIN.search(content)))


def _inline(script: Path) -> Iterator[tuple[Path, int, str]]:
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


def _listed(file: Path) -> Iterator[tuple[Path, int, str]]:
    for number, line in enumerate(yamlfile.text_of(file).split("\n"), 1):
        if text := re.sub(r"(^|\s)#.*", "", line).strip():
            yield file, number, text
