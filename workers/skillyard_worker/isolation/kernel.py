"""The Linux process controls that Python does not wrap. Elsewhere they do nothing."""

import ctypes
import os
import signal
import struct
import sys
from contextlib import suppress

LINUX = sys.platform == "linux"
libc = ctypes.CDLL(None, use_errno=True)

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 1, 36, 38
_CAPABILITY_VERSION_3 = 0x20080522


def checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def syscall(*arguments: int | bytes | None) -> int:
    return int(libc.syscall(*(ctypes.c_long(item) if isinstance(item, int) else item for item in arguments)))


def adopt_orphans(adopt: bool = True) -> None:
    """Descendants whose parent dies become this process's children, so none can leave its tree."""
    _prctl(_PR_SET_CHILD_SUBREAPER, adopt)


def die_with_parent(parent: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def lead_process_tree(parent: int) -> None:
    """Makes this process the root of a tree that the watchdog can kill whole."""
    die_with_parent(parent)
    adopt_orphans()
    os.setsid()


def volunteer_for_oom_killer() -> None:
    """If the machine itself runs out of memory, a skill should die before the worker or the database."""
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")


def drop_privileges() -> None:
    """Give up every capability, for good: running a program, even as root, brings none back."""
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)
    if LINUX:
        header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION_3, 0))
        checked(libc.capset(header, bytes(24)))


def _prctl(option: int, value: int) -> None:
    if LINUX:
        checked(libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))))
