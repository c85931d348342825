"""Pins a skill's requirements, with uv, for every platform and every supported Python."""

import os
import re
import subprocess
import sys
import tempfile
from functools import lru_cache
from pathlib import Path

import uv

from skillyard.errors import Invalid
from skillyard.jsonvalues import shorten

_OLDEST_PYTHON = "3.11"
_TIMEOUT_SECONDS = 300


@lru_cache(maxsize=256)
def lock(requirements: tuple[str, ...]) -> str:
    """Requirements text with exact versions and hashes. The requirements have passed the manifest's check."""
    return _uv(
        f"cannot resolve {', '.join(requirements)}",
        "\n".join(requirements),
        *("compile", "-", "--universal", "--python-version", _OLDEST_PYTHON, "--generate-hashes"),
        *("--no-header", "--no-annotate", "--no-emit-index-url", "--no-emit-find-links"),
    )


def install(requirements: tuple[str, ...], target: Path) -> None:
    failure = f"cannot install {', '.join(requirements)}"
    _uv(failure, lock(requirements), "install", "--requirements", "-", "--no-deps", "--target", str(target))


def _uv(failure: str, text: str, *arguments: str) -> str:
    # A package without a wheel runs its own build code. In an empty folder uv finds no project's settings.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SKILLYARD_")}
    with tempfile.TemporaryDirectory(prefix="skillyard-") as empty:
        try:
            done = subprocess.run(
                [uv.find_uv_bin(), "pip", *arguments, "--python", sys.executable, "--quiet", "--color=never"],
                input=text,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                cwd=empty,
                env=environment,
                timeout=_TIMEOUT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise Invalid(f"{failure} within {_TIMEOUT_SECONDS} s; check that the index answers") from None
    if done.returncode:
        cause = " ".join(re.sub(r"[×╰├─▶│]|(?<=//)[^/\s@]*@", "", done.stderr).split())
        raise Invalid(f"{failure}: {shorten(cause, 600)}")
    return done.stdout
