"""Private files and locks that are safe if their process is killed."""

import fcntl
import os
import secrets
import time
from pathlib import Path
from typing import BinaryIO


def write_private(path: Path, text: str) -> None:
    """Replaces the file atomically. Only its owner can read it."""
    draft = path.with_name(f"{path.name}.new")
    with open(draft, "w", encoding="utf-8", opener=_private) as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def kept_password(path: Path) -> str:
    """Made on first use, from characters that need no quoting in a URL or a configuration file."""
    if not path.exists():
        write_private(path, secrets.token_hex(24))
    return path.read_text(encoding="utf-8").strip()


def append_private(path: Path) -> BinaryIO:
    return open(path, "ab", opener=_private)


def lock(path: Path, *, timeout: float, shared: bool = False) -> BinaryIO:
    """Held until every process that has the returned file closes it or dies. Raises `TimeoutError`."""
    file = append_private(path)
    deadline = time.monotonic() + timeout
    while True:
        try:
            fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                file.close()
                raise TimeoutError(path) from None
            time.sleep(0.02)
        else:
            return file


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
