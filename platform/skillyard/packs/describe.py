"""The program of the throw-away process that imports one file and reports the skills in it.

It is run by its path: describe.py REQUEST_AS_JSON.
"""

import importlib.util
import inspect
import json
import os
import re
import signal
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

_DEFAULT_VERSION = "0.1.0"


def main() -> None:
    request = json.loads(sys.argv[1])
    signal.alarm(request["seconds"])  # Ends this process even if the one that waits for it has died.
    os.chdir(request["bundle"])
    root = Path.cwd()
    # As in a runner, after the standard library: a bundle's calendar.py must not stand in for the real one.
    position = next(index for index, path in enumerate(sys.path) if path.endswith("lib-dynload")) + 1
    sys.path[position:position] = [str(root), str(root / "lib"), *request["packages"]]
    try:
        module = _import(root / request["file"])
        report = {"skills": [describe(*found, request["options"]) for found in _skills(module)]}
    except BaseException as error:
        report = {"failure": _failure(error, root)}  # type: ignore[dict-item]
    Path(request["report"]).write_text(json.dumps(report))
    os._exit(0)  # Without waiting for threads that the import started.


def _import(file: Path) -> ModuleType:
    is_taken = file.stem in sys.stdlib_module_names or file.stem in sys.modules
    name = f"skill_{file.stem}" if is_taken else file.stem
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _skills(module: ModuleType) -> Iterator[tuple[str, Any]]:
    from skillyard.sdk.authoring import BaseSkill, options_of

    seen = set()
    for name, target in list(vars(module).items()):
        is_defined_here = (inspect.isroutine(target) or isinstance(target, type)) and (
            getattr(target, "__module__", None) == module.__name__
        )
        if not is_defined_here or id(target) in seen:
            continue
        seen.add(id(target))
        if not isinstance(target, type):
            if options_of(target) is not None:
                yield name, target
        elif issubclass(target, BaseSkill):
            is_only_a_base = target.__subclasses__() or not hasattr(target, "input_schema")
            if "name" in vars(target) or not is_only_a_base:
                yield name, target


def describe(name: str, target: Any, known: list[str]) -> dict[str, Any]:
    try:
        line = inspect.getsourcelines(target)[1]
    except (OSError, TypeError):
        line = 1
    try:
        options = _class_options(target, known) if isinstance(target, type) else _function_options(target)
        options = {"version": _DEFAULT_VERSION} | options
        return {"entry": name, "line": line, "options": json.loads(json.dumps(options, default=_plain))}
    except Exception as error:
        return {"entry": name, "line": line, "failure": f"{name}: {str(error).splitlines()[0]}"}


def _function_options(function: Any) -> dict[str, Any]:
    from skillyard.sdk import hints
    from skillyard.sdk.authoring import options_of

    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError("a skill returns its result, and cannot yield")
    return {
        "name": function.__name__,
        "description": inspect.getdoc(function) or "",
        "input_schema": hints.input_schema(hints.Parameters(function).model),
        "output_schema": hints.Returns.of(function).schema(),
    } | (options_of(function) or {})


def _class_options(cls: type, known: list[str]) -> dict[str, Any]:
    from skillyard.common.suggestions import nearest
    from skillyard.sdk import hints

    if inspect.isabstract(cls):
        raise TypeError("needs the method execute(self, ctx, input)")
    try:
        inspect.signature(cls).bind()
    except TypeError:
        raise TypeError("__init__ must take no arguments") from None
    # An attribute that looks like a misspelt option, such as `aproval`, is passed on so that it is refused.
    names = (name for name in dir(cls) if not name.startswith("_") and nearest(name, known, cutoff=88))
    options = {name: value for name in names if not callable(value := getattr(cls, name))}
    return {
        "name": re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower(),
        "description": inspect.cleandoc(cls.__doc__ or ""),
        "input_schema": hints.input_schema(hints.input_model(cls)),
        "output_schema": hints.Returns.of_class(cls).schema(),
    } | options


def _plain(value: object) -> str:
    if isinstance(value, Path):
        return str(value)
    raise TypeError(f"an option holds a {type(value).__name__}; use text, numbers, lists and dicts")


def _failure(error: BaseException, root: Path) -> dict[str, Any]:
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError):
        places.append((error.filename or "", error.lineno))
    own = [
        (Path(file).relative_to(root).as_posix(), line)
        for file, line in places
        if Path(file).is_relative_to(root)
    ]
    file, line = own[-1] if own else ("", 1)
    return {
        "file": file,
        "line": line or 1,
        "message": f"{type(error).__name__}: {error}",
        "is_missing_module": isinstance(error, ImportError),
        # Libraries often wrap the sandbox's PermissionError in one of their own.
        "is_refusal": "PermissionError" in "".join(traceback.format_exception(error)),
    }


if __name__ == "__main__":
    main()
