"""The python runtime: `execute.entry` names a function or a `BaseSkill` in the bundle."""

import os
import sys
from importlib.util import module_from_spec, spec_from_file_location
from types import ModuleType
from typing import Any

from skillyard.sdk.authoring import bind
from skillyard_worker.runtimes import Entry, add_after_stdlib


def load(bundle: str, manifest: dict[str, Any]) -> Entry:
    file, _, name = manifest["execute"]["entry"].rpartition(":")
    add_after_stdlib(bundle, os.path.join(bundle, "lib"))
    return bind(getattr(_import_file(bundle, file), name))


def _import_file(bundle: str, file: str) -> ModuleType:
    name = file.removesuffix(".py").replace("/", ".")
    top = name.partition(".")[0]
    if top in sys.stdlib_module_names or top in sys.modules:
        name = f"skill_{name.replace('.', '_')}"
    spec = spec_from_file_location(name, os.path.join(bundle, file))
    if spec is None or spec.loader is None:
        raise ImportError(f"{file} is not a Python file")
    module = sys.modules[name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
