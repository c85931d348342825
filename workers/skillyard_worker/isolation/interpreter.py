"""How child processes start: a fresh Python that knows the platform's packages and none of its secrets."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path


def _folder(package: str) -> Path:
    spec = find_spec(package)
    assert spec and spec.origin
    return Path(spec.origin).resolve().parent


PACKAGES = (_folder("skillyard"), _folder("skillyard_worker"))

_HARMLESS = ("PATH", "LANG", "LANGUAGE", "LC_ALL", "LC_CTYPE", "TZ", "SSL_CERT_FILE", "SSL_CERT_DIR")
_LOADER = "LD_LIBRARY_PATH"  # some Pythons do not start without it


def library_folders() -> list[str]:
    return [path for path in sys.path if os.path.basename(path) in ("site-packages", "dist-packages")]


def command(module: str) -> list[str]:
    """Runs the module's `main`. Isolated mode ignores the current directory, and PYTHON* variables."""
    roots = list(dict.fromkeys([*library_folders(), *(str(package.parent) for package in PACKAGES)]))
    code = (
        f"import sys; sys.path += [p for p in {roots!r} if p not in sys.path]; import {module} as m; m.main()"
    )
    return [sys.executable, "-I", "-u", "-X", "utf8", "-c", code]


def clean_environment() -> dict[str, str]:
    return {name: os.environ[name] for name in (*_HARMLESS, _LOADER) if name in os.environ}
