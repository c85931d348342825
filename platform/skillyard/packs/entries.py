"""Checks the entry of a skill.yaml against its files, without importing it."""

import ast
from difflib import get_close_matches
from pathlib import PurePosixPath

from skillyard.manifest.model import Manifest
from skillyard.manifest.runtimes.python import PythonExecute
from skillyard.packs import code
from skillyard.packs.contents import Files
from skillyard.packs.problems import Problems, problem
from skillyard.packs.yamlfile import Document

_PLACE = ("execute", "entry")


def resolve(manifest: Manifest, document: Document, files: Files) -> Manifest:
    """The manifest with its entry relative to the bundle, once the file is known to define it."""
    if not isinstance(manifest.execute, PythonExecute):
        for path in set(manifest.execute.needed_files).difference(files):
            raise Problems([document.problem(("execute",), f"execute: {_absence(path, document, files)}")])
        return manifest
    written, _, name = manifest.execute.entry.partition(":")
    path = written if written in files else _without_own_folder(written, document.file.parent.name)
    if path not in files:
        raise Problems([document.problem(_PLACE, f"execute.entry: {_absence(path, document, files)}")])
    module = code.parse(files[path])
    defined = code.bindings(module)
    if name not in defined and "*" not in defined:
        advice = f"define `def {name}(ctx, ...)`, or name another as {path}:FUNCTION"
        raise Problems([document.problem(_PLACE, f"execute.entry: {path} has no `{name}`; {advice}")])
    for decorator in getattr(defined.get(name), "decorator_list", ()):
        is_skill = code.last_name(decorator) in code.decorator_names(module)
        if is_skill and isinstance(decorator, ast.Call) and decorator.keywords:
            cause = f"these options would be ignored; move them to {document.file.name}, or remove that file"
            raise problem(files[path], decorator.lineno, cause)
    execute = manifest.execute.model_copy(update={"entry": f"{path}:{name}"})
    return manifest.model_copy(update={"execute": execute})


def _without_own_folder(path: str, folder: str) -> str:
    """skills/THIS_FOLDER/run.py, as seen from a project's top, means run.py."""
    parts = PurePosixPath(path).parts
    if parts[0] == "skills" and folder in parts[1:-1]:
        return "/".join(parts[parts.index(folder, 1) + 1 :])
    return path


def _absence(path: str, document: Document, files: Files) -> str:
    if (document.file.parent / path).is_file():
        return f"{path} is left out of the bundle; check .gitignore"
    nearest = get_close_matches(path, [file for file in files if file.endswith(".py")], n=1)
    return f"{path} is not in this folder; {f'did you mean {nearest[0]}?' if nearest else 'create it'}"
