"""What a server's command needs from the sandbox: its own installation, and the paths that it is given."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from skillyard.errors import Invalid

# These download the server, and need a lasting place to keep it.
_LAUNCHERS = ("npx", "npm", "pnpx", "bunx", "uvx", "uv", "pipx", "deno")
_SCRIPTS = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".jar")
_OPEN_ANYWAY = [
    Path(top, part) for top in ("/", "/usr", "/usr/local") for part in ("bin", "lib", "lib64", "libexec")
]
_PARTS_OF_A_PREFIX = ("bin", "lib", "lib64", "libexec", "ssl", "pyvenv.cfg")


@dataclass
class Grants:
    read: set[Path]
    write: set[Path]
    command: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)


def work_out(command: Sequence[str], read: Sequence[Path], write: Sequence[Path], cache: Path) -> Grants:
    grants = Grants(set(map(_absolute, read)), set(map(_absolute, write)))
    if not command:
        return grants
    if not (found := shutil.which(os.path.expanduser(command[0]))):
        raise Invalid(f"There is no program {command[0]} here. Install it, or give its path.")
    programs = [_absolute(found), *_interpreter(Path(found))]
    only_read = set(grants.read)
    grants.command = [str(programs[0]), *(_word(word, grants, only_read) for word in command[1:])]
    grants.read.update(path for program in programs for path in _installation(program))
    if folders := [str(program.parent) for program in programs if program.parent not in _OPEN_ANYWAY]:
        grants.env["PATH"] = os.pathsep.join(dict.fromkeys([*folders, "/usr/local/bin", "/usr/bin", "/bin"]))
    if programs[0].name in _LAUNCHERS:
        package = next((word for word in command[1:] if not word.startswith("-")), "")
        home = _absolute(cache) / "servers" / re.sub(r"\W+", "-", f"{programs[0].name} {package}")[:100]
        grants.env["HOME"] = str(home)
        grants.write.add(home)
    if programs[0].name in ("npx", "npm"):  # npm's global settings, such as which certificates to trust.
        grants.read.update(filter(os.path.exists, [programs[0].parent.parent / "etc/npmrc"]))
    covering = {*_OPEN_ANYWAY, *grants.write}
    grants.read = {
        path for path in grants.read - covering if (covering | grants.read).isdisjoint(path.parents)
    }
    return grants


def _word(word: str, grants: Grants, only_read: set[Path]) -> str:
    """A path is made absolute, since the server will start elsewhere. A folder is made writable."""
    option, equals, text = word.partition("=") if word.startswith("-") else ("", "", word)
    # A bare word such as `stdio` or `run` is no path just because a folder here has that name.
    if not re.search(r"[/.~]", text) or not os.path.exists(path := _absolute(text)):
        return word
    if path.is_dir():
        if only_read.isdisjoint([path, *path.parents]):
            grants.write.add(path)
    elif path.suffix in _SCRIPTS:
        grants.read.update(_project(Path(os.path.realpath(path))))
    else:
        grants.read.add(path)
    return f"{option}{equals}{path}"


def _interpreter(program: Path) -> list[Path]:
    try:
        with program.open("rb") as file:
            line = os.fsdecode(file.readline(512))
    except OSError:
        return []
    words = line[2:].split() if line.startswith("#!") else []
    name = next((word for word in words if not word.startswith("-") and Path(word).name != "env"), "")
    return [_absolute(found)] if name and (found := shutil.which(name)) else []


def _installation(program: Path) -> Iterator[Path]:
    """A program's files, at both its path and its link's target. A virtual environment's Python needs both."""
    for path in (program, Path(os.path.realpath(program))):
        if path.parent.name == "bin" and "node_modules" not in path.parts:
            yield from filter(os.path.exists, (path.parent.parent / part for part in _PARTS_OF_A_PREFIX))
        elif path.suffix in _SCRIPTS or "node_modules" in path.parts:
            yield from _project(path)
        else:
            yield path


def _project(script: Path) -> Iterator[Path]:
    """The script's folder, unless that is a whole home, and where Node would look for its packages."""
    if "node_modules" in script.parts:
        yield Path(*script.parts[: script.parts.index("node_modules") + 1])
        return
    yield script if Path.home().is_relative_to(script.parent) else script.parent
    if script.suffix.endswith(("js", "ts")):
        above = (folder / name for folder in script.parents for name in ("node_modules", "package.json"))
        yield from filter(os.path.exists, above)


def _absolute(path: str | Path) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))
