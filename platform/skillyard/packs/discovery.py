"""Finds the skills under a path."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from skillyard.errors import Invalid
from skillyard.packs import code
from skillyard.packs.ignores import Ignores
from skillyard.packs.problems import Problem, Problems

_MANIFEST = re.compile(r"skill\.ya?ml", re.IGNORECASE)
_INSTRUCTIONS = re.compile(r"skill\.md", re.IGNORECASE)

Library = tuple[Path, Ignores]


@dataclass(frozen=True)
class Source:
    """A skill.yaml, a SKILL.md or a Python file with skills. `library` has its pack's lib/ and rules."""

    file: Path
    ignores: Ignores
    owns_folder: bool
    library: Library | None

    @property
    def folder(self) -> Path:
        return self.file.parent

    @property
    def is_python(self) -> bool:
        return self.file.suffix == ".py"

    @property
    def is_agent_skill(self) -> bool:
        return self.file.suffix.lower() == ".md"


def discover(path: Path, home: Path) -> list[Source | Problem]:
    if not path.exists():
        raise Invalid(f"{path} does not exist. Give a skill's folder, a .py file, or a folder of them.")
    path = path.resolve()
    if path.is_dir() or _MANIFEST.fullmatch(path.name) or _INSTRUCTIONS.fullmatch(path.name):
        folder = path if path.is_dir() else path.parent
        return list(_search(folder, Ignores.at(folder, home), _library_above(folder, home)))
    if path.suffix != ".py":
        raise Invalid(
            f"{path} is neither a skill.yaml, a SKILL.md nor a .py file. Give one of those, or a folder."
        )
    # Naming the file must give the same build as naming its folder, or one version would have two contents.
    if _files(path.parent, _MANIFEST) or _is_main_file(path):
        found = discover(path.parent, home)
        if len(found) == 1 and (isinstance(found[0], Problem) or found[0].owns_folder):
            return found
    ignores = Ignores.at(path.parent, home)
    return list(_python(path, ignores, _library(path.parent, ignores)))


def _search(folder: Path, ignores: Ignores, outer: Library | None) -> Iterator[Source | Problem]:
    if manifests := _files(folder, _MANIFEST):
        yield Source(manifests[0], ignores, True, outer)
        yield from (
            Problem(extra, 1, f"stands beside {manifests[0].name}; keep one") for extra in manifests[1:]
        )
        return
    found = list(_members(folder, ignores))
    # Beside skills of Skillyard's own, a SKILL.md is only their documentation.
    is_pack = any(isinstance(one, Source) and not one.is_agent_skill for one in found)
    if not is_pack and (instructions := _files(folder, _INSTRUCTIONS)):
        yield Source(instructions[0], ignores, True, None)
        return
    only = found[0] if len(found) == 1 else None
    if isinstance(only, Source) and only.folder == folder and _is_main_file(only.file):
        yield replace(only, owns_folder=True, library=outer)
    else:
        yield from found


def _members(pack: Path, ignores: Ignores) -> Iterator[Source | Problem]:
    library = _library(pack, ignores)
    for path in sorted(pack.iterdir()):
        if path.name.startswith(".") or ignores.leaves_out(path):
            continue
        if path.is_symlink():
            if (
                path.suffix == ".py"
                or path.name == "lib"
                or (path.is_dir() and (_files(path, _MANIFEST) or _files(path, _INSTRUCTIONS)))
            ):
                yield Problem(path, 1, "is a link, which a pack does not follow; put a copy here instead")
        elif path.is_dir():
            if path.name not in ("lib", "tests") or _files(path, _MANIFEST):
                yield from _search(path, ignores.inside(path), library)
        elif path.suffix == ".py" and path.is_file():
            yield from _python(path, ignores, library)
        elif _MANIFEST.match(path.name) and path.suffix.lower() == ".txt":
            yield Problem(path, 1, "is not read under this name; rename it to skill.yaml")


def _python(file: Path, ignores: Ignores, library: Library | None) -> Iterator[Source | Problem]:
    try:
        if code.defines_skills(file):
            yield Source(file, ignores, False, library)
    except Problems as error:
        yield from error.problems


def _files(folder: Path, name: re.Pattern[str]) -> list[Path]:
    return sorted(path for path in folder.iterdir() if name.fullmatch(path.name) and path.is_file())


def _is_main_file(file: Path) -> bool:
    return file.stem in ("run", "skill", file.parent.name)


def _library(pack: Path, ignores: Ignores) -> Library | None:
    library = pack / "lib"
    return (library, ignores) if library.is_dir() and not library.is_symlink() else None


def _library_above(folder: Path, home: Path) -> Library | None:
    """The parent folder may be anything, such as /usr, so its lib/ counts only if it holds Python code."""
    library = folder.parent / "lib"
    if library != folder and any(any(library.glob(pattern)) for pattern in ("*.py", "*/__init__.py")):
        return _library(folder.parent, Ignores.at(folder.parent, home))
    return None
