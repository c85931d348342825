"""Removing what a skill wrote, whatever permissions it gave it."""

import os
import shutil
from contextlib import suppress


def remove_tree(path: str | os.PathLike[str]) -> None:
    # Errors are passed over, since another thread may be removing a part of the same tree.
    with suppress(OSError, RecursionError):
        shutil.rmtree(path, ignore_errors=True)
        if os.path.isdir(path):
            _unlock(os.fspath(path))
            shutil.rmtree(path, ignore_errors=True)


def _unlock(folder: str) -> None:
    os.chmod(folder, 0o700)
    for entry in list(os.scandir(folder)):
        if entry.is_dir(follow_symlinks=False):
            _unlock(entry.path)
