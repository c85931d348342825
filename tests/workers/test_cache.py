"""The cache of bundles and environments is rebuilt when it is damaged, and pruned when it is too large."""

import asyncio
import shutil

import pytest

from skillyard.common.settings import MIB, Settings
from skillyard_worker.isolation.cache import DiskCache
from skillyard_worker.isolation.workspace import Workspace


@pytest.fixture
def built():
    return []


@pytest.fixture
def take(tmp_path, built):
    """Takes an entry of 1 MiB, as one of two workers that share a cache of 3.5 MiB."""
    caches = [DiskCache(Workspace(Settings(cache_dir=tmp_path)), int(3.5 * MIB)) for _ in range(2)]

    async def take(name, worker=0):
        async def build(target):
            built.append(name)
            (target / "lib").mkdir(parents=True)
            (target / "lib/data").write_bytes(b"x" * MIB)

        return await caches[worker].take("bundles", name, build)

    with asyncio.Runner() as loop:

        async def together(names, workers):
            return await asyncio.gather(*(take(name, worker) for name in names for worker in workers))

        yield lambda *names, workers=(0,): loop.run(together(names, workers))


def names(folder):
    return sorted(entry.name.removeprefix("bundles-") for entry in folder.glob("runners/shared/*"))


def test_the_least_recently_used_entries_go_but_never_one_that_any_worker_uses(take, tmp_path):
    [in_use] = take("a", workers=[1])
    for name in "bcbd":
        take(name)[0].index.close()
    assert names(tmp_path) == ["a", "b", "d"]

    held = take(*"efgh")
    assert names(tmp_path) == ["a", "e", "f", "g", "h"]
    assert all(entry.is_intact() for entry in [in_use, *held])


def test_workers_that_want_one_entry_at_once_each_build_it_at_most_once(take, built):
    entries = take("a", "a", "a", workers=[0, 1])
    assert len(built) <= 2 and all(entry.is_intact() for entry in entries)


@pytest.mark.parametrize(
    "damage",
    [
        lambda files: (files / "lib/data").unlink(),
        lambda files: (files / "lib/data").write_bytes(b""),
        lambda files: (files.parent / "index").write_bytes(b""),
        lambda files: (files.parent / "index").unlink(),
        lambda files: shutil.rmtree(files),
        lambda files: shutil.rmtree(files.parent.parent),
    ],
)
def test_a_damaged_entry_is_noticed_by_its_user_and_built_again(take, built, damage):
    [old] = take("a")
    damage(old.files)
    assert not old.is_intact()
    [new] = take("a", workers=[1])
    assert (built, (new.files / "lib/data").stat().st_size) == (["a", "a"], MIB)
    assert not old.is_intact()  # its user's sandbox still refers to the old files
