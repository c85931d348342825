"""Measures what runners keep in files, in a thread, since a slow disk must not delay a deadline."""

import os
import stat
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import NamedTuple

from skillyard_worker.isolation.sandbox import shared_memory
from skillyard_worker.isolation.sandbox.shared_memory import SharedMemory

_LEAST_BYTES = 4096  # for any file, so that the number of files is bounded too
_REST_PER_WORK = 20
_LONGEST_REST = 1.0

Files = dict[tuple[int, int], int]  # bytes, by device and inode


class MeteredTree(NamedTuple):
    pids: Sequence[int]  # the root's first
    own_folder: str | None
    import_folder: str | None


class StorageUsage(NamedTuple):
    scratch: int
    imported: int  # the part of `scratch` that all of a template's runners share
    in_memory: Files


class StorageMeter:
    """Takes one batch at a time. Each subject has a key, under which its usage comes back."""

    def __init__(self, shared: SharedMemory) -> None:
        self._shared = shared
        self._batches: SimpleQueue[dict[object, MeteredTree]] = SimpleQueue()
        self.is_idle = True
        self.latest: dict[object, StorageUsage] = {}
        threading.Thread(target=self._serve, daemon=True).start()

    def start(self, batch: dict[object, MeteredTree]) -> None:
        self.is_idle = False
        self._batches.put(batch)

    def _serve(self) -> None:
        while True:
            batch, began = self._batches.get(), time.thread_time()
            self.latest = {key: self._measure(subject) for key, subject in batch.items()}
            time.sleep(min((time.thread_time() - began) * _REST_PER_WORK, _LONGEST_REST))
            self.is_idle = True

    def _measure(self, subject: MeteredTree) -> StorageUsage:
        folders = tuple(f"{folder}/" for folder in (subject.own_folder, subject.import_folder) if folder)
        own, imported = _sizes(_walk(subject.own_folder)), _sizes(_walk(subject.import_folder))
        in_memory = _sizes(self._shared.of(subject.pids[0]))
        for path, found in _deleted_but_open(subject.pids):
            if path.startswith(folders):
                own |= _sizes([found])
            elif path.startswith((f"{shared_memory.FOLDER}/", "/memfd:")):
                in_memory |= _sizes([found])
        return StorageUsage(sum((own | imported).values()), sum(imported.values()), in_memory)


def _sizes(files: Iterable[os.stat_result]) -> Files:
    return {(file.st_dev, file.st_ino): max(file.st_blocks * 512, _LEAST_BYTES) for file in files}


def _walk(top: str | None) -> Iterator[os.stat_result]:
    waiting = [top] if top else []
    while waiting:
        with suppress(OSError), os.scandir(waiting.pop()) as entries:
            for entry in entries:
                with suppress(OSError):
                    yield (found := entry.stat(follow_symlinks=False))
                    if stat.S_ISDIR(found.st_mode):
                        waiting.append(entry.path)


def _deleted_but_open(pids: Sequence[int]) -> Iterator[tuple[str, os.stat_result]]:
    """Such as `tempfile.TemporaryFile` makes."""
    for pid in pids:
        with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as entries:
            for entry in entries:
                with suppress(OSError):
                    if (path := os.readlink(entry.path)).endswith(" (deleted)"):
                        yield path, entry.stat()
