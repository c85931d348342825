"""Pins a skill's requirements, with uv, for every platform and every supported Python.

A package without a wheel runs its own build code even to be resolved, so uv runs in the sandbox.
"""

import os
import re
import subprocess
import sys
import tempfile
from functools import lru_cache
from pathlib import Path

import uv

from skillyard.common.settings import Settings
from skillyard.common.uv_access import UV_VARIABLES, uv_files
from skillyard.errors import Invalid
from skillyard.sdk.jsonvalues import shorten
from skillyard_worker.isolation.one_off import run_confined

_OLDEST_PYTHON = "3.11"
_TIMEOUT_SECONDS = 300


@lru_cache(maxsize=256)
def lock(requirements: tuple[str, ...], settings: Settings) -> str:
    """Requirements text with exact versions and hashes. The requirements have passed the manifest's check."""
    with tempfile.TemporaryDirectory(prefix="skillyard-", ignore_cleanup_errors=True) as folder:
        Path(folder, "requirements.in").write_text("\n".join(requirements), encoding="utf-8")
        return _uv(
            f"cannot resolve {', '.join(requirements)}",
            Path(folder),
            settings,
            *("compile", "requirements.in", "--universal", "--python-version", _OLDEST_PYTHON),
            *("--generate-hashes", "--no-header", "--no-annotate"),
            *("--no-emit-index-url", "--no-emit-find-links"),
        )


def install(requirements: tuple[str, ...], folder: Path, settings: Settings) -> Path:
    """Installs them beneath `folder`, and gives the path to import from."""
    (folder / "requirements.txt").write_text(lock(requirements, settings), encoding="utf-8")
    failure, target = f"cannot install {', '.join(requirements)}", folder / "packages"
    arguments = ("install", "--requirements", "requirements.txt", "--no-deps", "--target", str(target))
    try:
        # Wheels run no code as they are installed, so they can come from the author's own cache.
        _uv(failure, folder, settings.model_copy(update={"sandbox": False}), *arguments, "--no-build")
    except Invalid:
        _uv(failure, folder, settings, *arguments)
    return target


def _uv(failure: str, folder: Path, settings: Settings, *arguments: str) -> str:
    """Runs uv in a folder of its own, where it finds no project's settings."""
    command = [uv.find_uv_bin(), "pip", *arguments, "--python", sys.executable, "--quiet", "--color=never"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("SKILLYARD_")}
    if settings.sandbox:
        # Build code must not be able to poison the author's cache.
        env = {name: env[name] for name in env if UV_VARIABLES.fullmatch(name)}
        env["UV_CACHE_DIR"] = str(folder / "cache")
    try:
        done = run_confined(
            command, settings, folder=folder, env=env, timeout=_TIMEOUT_SECONDS, read_paths=uv_files()
        )
    except subprocess.TimeoutExpired:
        raise Invalid(f"{failure} within {_TIMEOUT_SECONDS} s; check that the index answers") from None
    if done.returncode:
        cause = " ".join(re.sub(r"[×╰├─▶│]|(?<=//)[^/\s@]*@", "", done.stderr).split())
        is_refusal = settings.sandbox and "Permission denied" in cause
        advice = " (uv ran in the sandbox; SKILLYARD_SANDBOX=false lifts it)" if is_refusal else ""
        raise Invalid(f"{failure}: {shorten(cause, 600)}{advice}")
    return done.stdout
