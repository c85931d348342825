"""Removing what a skill wrote, whatever permissions it gave it."""

import os
import shutil
from contextlib import suppress


def remove_tree(path: str | os.PathLike[str]) -> None:
    with suppress(OSError, RecursionError):
        try:
            shutil.rmtree(path)
        except PermissionError:
            _unlock(os.fspath(path))
            shutil.rmtree(path)


def _unlock(folder: str) -> None:
    os.chmod(folder, 0o700)
    for entry in list(os.scandir(folder)):
        if entry.is_dir(follow_symlinks=False):
            _unlock(entry.path)
