"""The workers' cache on disk: bundles and environments by digest, and each worker's scratch space."""

import asyncio
import fcntl
import itertools
import os
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from skillyard.errors import SkillyardError
from skillyard.settings import Settings
from skillyard_worker.isolation.folders import remove_tree


class Workspace:
    """Several workers may share the cache. Each has a folder of its own, locked for as long as it lives."""

    def __init__(self, settings: Settings) -> None:
        self.cache = Path(os.path.realpath(settings.cache_dir / "runners"))
        self._numbers = itertools.count(1)
        self._building: dict[Path, asyncio.Task[None]] = {}
        self._removing: set[asyncio.Future[None]] = set()
        try:
            self.cache.mkdir(0o700, parents=True, exist_ok=True)
            with _locked(self.cache):  # or a new folder could be swept before it is locked
                self._sweep()
                self.folder = Path(tempfile.mkdtemp(prefix="w-", dir=self.cache))
                self.lock = os.open(self.folder, os.O_RDONLY)
                fcntl.flock(self.lock, fcntl.LOCK_EX)
        except OSError as error:
            raise SkillyardError(
                f"The worker cannot use {self.cache} ({error.strerror}). "
                "Set SKILLYARD_CACHE_DIR to a folder that it can write."
            ) from None

    def new_folder(self, parent: Path | None = None) -> Path:
        # Short names, since a Unix socket in a skill's TMPDIR has about 100 bytes for its whole path.
        folder = (parent or self.folder) / str(next(self._numbers))
        folder.mkdir(0o700)
        return folder

    def discard(self, folder: Path) -> None:
        removal = asyncio.get_running_loop().run_in_executor(None, remove_tree, folder)
        self._removing.add(removal)
        removal.add_done_callback(self._removing.discard)

    async def cached(self, kind: str, digest: str, build: Callable[[Path], Awaitable[None]]) -> Path:
        """The entry, built if it is missing. `build` is given a path to create, in a folder of its own."""
        entry = self.cache / kind / digest.replace(":", "-")
        if not entry.is_dir():
            if entry not in self._building:
                self._building[entry] = asyncio.create_task(self._build(entry, build))
            await asyncio.shield(self._building[entry])
        return entry

    async def close(self) -> None:
        for task in self._building.values():
            task.cancel()
        await asyncio.gather(*self._building.values(), *self._removing, return_exceptions=True)
        remove_tree(self.folder)
        os.close(self.lock)

    async def _build(self, entry: Path, build: Callable[[Path], Awaitable[None]]) -> None:
        staging = None
        try:
            staging = self.new_folder()
            await build(staging / "new")
            entry.parent.mkdir(exist_ok=True)
            try:
                (staging / "new").rename(entry)
            except OSError:
                if not entry.is_dir():  # else another worker got there first
                    raise
        finally:
            del self._building[entry]
            if staging:
                self.discard(staging)

    def _sweep(self) -> None:
        """Remove the folders of workers that died together with their watchdogs."""
        for folder in self.cache.glob("w-*"):
            with suppress(OSError), _locked(folder, fcntl.LOCK_NB):
                remove_tree(folder)


@contextmanager
def _locked(folder: Path, flags: int = 0) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        yield
    finally:
        os.close(descriptor)
