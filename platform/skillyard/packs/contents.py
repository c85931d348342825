"""Chooses the files of a bundle, and checks their number and size before reading any."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from skillyard.errors import Invalid
from skillyard.manifest import bundle
from skillyard.packs import code
from skillyard.packs.discovery import Source
from skillyard.packs.ignores import Ignores
from skillyard.packs.problems import Problem, Problems, problem

Files = dict[str, Path]


def files_of(source: Source, max_bytes: int) -> Files:
    """Each file of the bundle, under its path there."""
    if source.folder == source.ignores.home:
        raise problem(source.file, 1, "is in the stack's home, beside its credentials; move the skill")
    selection = _Selection(source.file, max_bytes)
    if source.owns_folder:
        selection.add(source.folder, _walk(source.folder, source.ignores))
    else:
        selection.add(source.folder, _imported(source))
    if source.library:
        _add_library(selection, source, *source.library)
    if source.is_agent_skill:
        selection.files.setdefault(source.file.name, source.file)
    elif not source.is_python:
        # The manifest is stored parsed, so a comment or a line ending in it makes no new content.
        selection.files.pop(source.file.name, None)
    return selection.files


def pack(source: Source, files: Files, max_bytes: int, contents: Mapping[str, Path | bytes]) -> bytes:
    packed = bundle.pack(contents)
    if len(packed) > max_bytes:
        raise _too_large(source.file, files, max_bytes)
    return packed


def _add_library(selection: "_Selection", source: Source, library: Path, ignores: Ignores) -> None:
    if not ignores.leaves_out(library):
        selection.add(library.parent, _walk(library, ignores.inside(library)))
        return
    # The usual .gitignore for Python has `lib/`, and the skill would fail only when called.
    offered = {"lib"} | {path.stem for path in library.iterdir()}
    modules = [file for file in selection.files.values() if file.suffix == ".py"]
    if any(offered & code.imported_names(module) for module in modules):
        raise problem(
            source.file, 1, "imports from the pack's lib/, which is git-ignored; add !lib/ to .gitignore"
        )


def _walk(folder: Path, ignores: Ignores) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if ignores.leaves_out(path):
            continue
        if path.is_symlink() or path.is_file():
            yield path
        elif path.is_dir():
            yield from _walk(path, ignores.inside(path))


def _imported(source: Source) -> Iterator[Path]:
    """A skill's one file, and the modules and packages beside it that it imports, however indirectly."""
    found, names = [source.file], {source.file.stem, "lib"}
    for file in found:
        yield file
        if file.suffix != ".py" or file.is_symlink():
            continue
        for name in sorted(code.imported_names(file) - names):
            names.add(name)
            module, package = source.folder / f"{name}.py", source.folder / name
            if module.is_file() and not source.ignores.leaves_out(module):
                found.append(module)
            elif package.is_dir() and any(package.glob("*.py")) and not source.ignores.leaves_out(package):
                found += [package] if package.is_symlink() else _walk(package, source.ignores.inside(package))


class _Selection:
    def __init__(self, definition: Path, max_bytes: int) -> None:
        self.files: Files = {}
        self._definition = definition
        self._max_bytes = max_bytes
        self._bytes = 0

    def add(self, root: Path, paths: Iterator[Path]) -> None:
        links, plain = [], []
        for path in paths:
            if path.is_symlink():
                links.append(path)
            else:
                plain.append(path)
                self._take(path.relative_to(root), path)
        refused = [link for link in links if not self._follow(root, link, plain)]
        if refused:
            cause = "is a link to something outside the skill, or left out of it; put a copy here instead"
            raise Problems(Problem(link, 1, cause) for link in refused)

    def _follow(self, root: Path, link: Path, plain: list[Path]) -> bool:
        """Bundles a link as copies of its target's files. False if those are not in the bundle."""
        target = link.resolve() if link.exists() else link
        copies = (
            [file for file in plain if file.is_relative_to(target)] if target.is_relative_to(root) else []
        )
        for file in copies:
            self._take(link.relative_to(root) / file.relative_to(target), file)
        return bool(copies)

    def _take(self, relative: Path, file: Path) -> None:
        path = relative.as_posix()
        try:
            bundle.check_path(path)
        except Invalid as error:
            raise problem(self._definition, 1, str(error)) from None
        if self.files.setdefault(path, file) != file:
            raise problem(self.files[path], 1, "is in the pack's lib/ too; rename one of them")
        self._bytes += file.stat().st_size
        if self._bytes > self._max_bytes:
            raise _too_large(self._definition, self.files, self._max_bytes)
        if len(self.files) > bundle.MAX_FILES:
            cause = f"has more than {bundle.MAX_FILES:,} files; remove some, or list them in .gitignore"
            raise problem(self._definition, 1, cause)


def _too_large(definition: Path, files: Files, max_bytes: int) -> Problems:
    size, path = max((file.stat().st_size, path) for path, file in files.items())
    return problem(
        definition,
        1,
        f"the bundle is larger than the limit of {max_bytes:,} bytes ({path} is {size:,}); "
        "remove files, list them in .gitignore, or raise SKILLYARD_MAX_BUNDLE_BYTES",
    )
