"""Which processes descend from this one, which watched tree each is in, and how much memory they hold.

It reads /proc directly: this runs twenty times a second over hundreds of runners, and psutil costs several
times as much. Other systems fall back on psutil.
"""

import os
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from skillyard_worker.isolation.kernel import LINUX

if not LINUX:
    import psutil

STRAY, _FOREIGN = 0, -1  # a descendant that is under no root, and a process that is no descendant
_PAGE = os.sysconf("SC_PAGE_SIZE")


class ProcessStatus(NamedTuple):
    parent: int
    born: float  # tells a process from a later one with the same pid
    dead: bool
    wait_status: int | None


class ProcessScanner:
    """Remembers each process's root, so that a scan reads only the processes that are new."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, int], int] = {}

    def scan(self, roots: Collection[int]) -> dict[int, list[int]]:
        """Descendants by the pid of the nearest root above them, or under STRAY. The roots are left out."""
        members: dict[int, list[int]] = defaultdict(list)
        known = {}
        for identity in _identities():
            pid = identity[0]
            if pid in roots:
                continue
            owner = self._known.get(identity)
            owner = known[identity] = _owner(pid, roots) if owner is None else owner
            if owner != _FOREIGN:
                members[owner if owner in roots else STRAY].append(pid)
        self._known = known if LINUX else {}
        return members


def status(pid: int) -> ProcessStatus | None:
    if not LINUX:
        return _portable_status(pid)
    fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    if not fields:
        return None
    # A zombie whose other threads still run is not dead.
    dead = fields[0] in (b"Z", b"X") and int(fields[17]) <= 1
    return ProcessStatus(int(fields[1]), int(fields[19]), dead, int(fields[49]))


def resident(pid: int) -> int:
    if not LINUX:
        return _portable_resident(pid)
    fields = _read(f"/proc/{pid}/statm").split()
    return int(fields[1]) * _PAGE if fields else 0


def proportional(pid: int) -> int:
    """Resident memory with each shared page divided among its users. It takes milliseconds a gigabyte."""
    fields = _read(f"/proc/{pid}/smaps_rollup").partition(b"\nPss:")[2].split()
    return int(fields[0]) * 1024 if fields else resident(pid)


def proportional_in(pid: int, files: Collection[tuple[int, int]]) -> int:
    """The part of `proportional` that is mapped from these files, given by device and inode."""
    total, counts = 0, False
    with suppress(OSError), open(f"/proc/{pid}/smaps", "rb") as lines:
        for fields in map(bytes.split, lines):
            if not fields[0].endswith(b":"):
                device = os.makedev(*(int(part, 16) for part in fields[3].split(b":")))
                counts = (device, int(fields[4])) in files
            elif counts and fields[0] == b"Pss:":
                total += int(fields[1]) * 1024
    return total


def threads(pid: int) -> int:
    try:
        return os.stat(f"/proc/{pid}/task").st_nlink - 2
    except OSError:
        return 1


def branch(thread: int, root: int) -> int:
    """The child of `root` that a thread belongs to or descends from. Failing that, `root`."""
    fields = _read(f"/proc/{thread}/status").partition(b"\nTgid:")[2].split()
    pid = int(fields[0]) if fields else root
    while pid != root and (found := status(pid)):
        if found.parent == root:
            return pid
        pid = found.parent
    return root


def _owner(pid: int, roots: Collection[int]) -> int:
    ancestor, lost = pid, None
    while True:
        found = status(ancestor)
        if found is None:
            if ancestor in (pid, lost):
                return _FOREIGN
            # An ancestor ended while we climbed, so its descendants have a new parent: climb again.
            ancestor, lost = pid, ancestor
        elif found.parent in roots:
            return found.parent
        elif found.parent == os.getpid():
            return STRAY
        elif found.parent <= 1:
            return _FOREIGN
        else:
            ancestor = found.parent


def _identities() -> list[tuple[int, int]]:
    if not LINUX:
        return [(pid, 0) for pid in psutil.pids()]
    # A reused pid gets a new inode.
    return [(int(entry.name), entry.inode()) for entry in os.scandir("/proc") if entry.name.isdigit()]


def _read(path: str) -> bytes:
    try:
        file = os.open(path, os.O_RDONLY)
        try:
            return os.read(file, 4096)
        finally:
            os.close(file)
    except OSError:
        return b""


def _portable_status(pid: int) -> ProcessStatus | None:
    try:
        process = psutil.Process(pid)
        return ProcessStatus(
            process.ppid(), process.create_time(), process.status() == psutil.STATUS_ZOMBIE, None
        )
    except psutil.Error:
        return None


def _portable_resident(pid: int) -> int:
    try:
        return int(psutil.Process(pid).memory_info().rss)
    except psutil.Error:
        return 0
