"""What an import or a call leaves behind in its process."""

import _thread
import os
import shutil
import signal
import sys

from skillyard_worker.isolation.kernel import LINUX
from skillyard_worker.isolation.sandbox import shared_memory


def has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT) if LINUX else os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return False
    return True


def open_files() -> set[str]:
    return set(os.listdir("/proc/self/fd" if LINUX else "/dev/fd"))


def has_threads() -> bool:
    """Counts those of native libraries too, which a fork would lose just the same."""
    return len(os.listdir("/proc/self/task")) > 1 if LINUX else _thread._count() > 0


def move_into(folder: str) -> None:
    os.chdir(folder)
    os.environ.update(HOME=folder, TMPDIR=folder)
    if tempfile := sys.modules.get("tempfile"):
        vars(tempfile)["tempdir"] = None


class Baseline:
    """The state in which every call finds its runner."""

    def __init__(self, scratch: str) -> None:
        move_into(scratch)
        self._scratch = scratch
        self._environment = dict(os.environ)
        self._streams = sys.stdout, sys.stderr
        self._umask = os.umask(0)
        os.umask(self._umask)
        self._shared_memory = shared_memory.last_change()
        shared_memory.settle(keep=True)  # what the import made

    def free_shared_memory(self) -> int:
        """Gives the bytes that the call left in /dev/shm."""
        before, self._shared_memory = self._shared_memory, shared_memory.last_change()
        return 0 if before == self._shared_memory else shared_memory.settle(keep=False)

    def restore(self) -> bool:
        """Whether it could be restored."""
        signal.alarm(0)
        os.umask(self._umask)
        sys.stdout, sys.stderr = self._streams
        if dict(os.environ) != self._environment:
            os.environ.clear()
            os.environ.update(self._environment)
        try:
            os.chdir(self._scratch)
            for entry in list(os.scandir()):
                (shutil.rmtree if entry.is_dir(follow_symlinks=False) else os.unlink)(entry.path)
        except (OSError, RecursionError):
            return False
        return not (sys.stdout.closed or sys.stderr.closed)
