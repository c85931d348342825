"""Changes to files that Landlock cannot judge, made on a skill's behalf if it may write there.

The file is opened once, and that descriptor is both checked and changed. If the kernel were left to carry
out the call, the skill could point the path elsewhere after the check.
"""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from skillyard_worker.isolation.kernel import checked, libc, syscall
from skillyard_worker.isolation.sandbox.seccomp import NUMBERS, Syscall, failure

_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _AT_EMPTY_PATH = -100, 0x100, 0x1000
_MAX_XATTR_BYTES = 65536

MayWrite = Callable[[str], bool]


class _Change(NamedTuple):
    """`folder`, `path` and `flags` are positions among the call's arguments. The new values follow the path."""

    kind: str
    folder: int | None
    path: int | None
    flags: int | None = None
    follows_links: bool = True


ATTRIBUTE_CALLS = {
    **{
        kind: _Change(kind, None, 0)
        for kind in ("chmod", "chown", "setxattr", "removexattr", "utime", "utimes")
    },
    **{f"f{kind}": _Change(kind, 0, None) for kind in ("chmod", "chown", "setxattr", "removexattr")},
    **{f"l{kind}": _Change(kind, None, 0, None, False) for kind in ("chown", "setxattr", "removexattr")},
    "fchmodat": _Change("chmod", 0, 1),
    "fchmodat2": _Change("chmod", 0, 1, 3),
    "fchownat": _Change("chown", 0, 1, 4),
    "futimesat": _Change("utimes", 0, 1),
    "utimensat": _Change("utimensat", 0, 1, 3),
}
# The positions of the old name's folder and path, of the new name's, and of the flags.
MOVE_CALLS: dict[str, tuple[tuple[int | None, int], tuple[int | None, int], int | None]] = {
    "link": ((None, 0), (None, 1), None),
    "rename": ((None, 0), (None, 1), None),
    "linkat": ((0, 1), (2, 3), 4),
    "renameat": ((0, 1), (2, 3), None),
    "renameat2": ((0, 1), (2, 3), 4),
}


def change_attribute(call: Syscall, may_write: MayWrite) -> int:
    """A mode, an owner, times or an extended attribute."""
    change = ATTRIBUTE_CALLS[call.name]
    flags = 0 if change.flags is None else call.integer(change.flags)
    is_named = change.path is not None and bool(call.arguments[change.path])
    if is_named and not call.text(change.path or 0):
        if not flags & _AT_EMPTY_PATH:
            raise failure(errno.ENOENT)
        is_named = False
    if not is_named and not flags & _AT_EMPTY_PATH and (change.folder is None or call.integer(0) < 0):
        raise failure(errno.EBADF)
    follows = not is_named or (change.follows_links and not flags & _AT_SYMLINK_NOFOLLOW)
    with _opened(call.path(change.folder, change.path), 0 if follows else os.O_NOFOLLOW) as file:
        real = os.readlink(file)
        # Pipes, sockets and deleted files have no path, and may always be changed.
        if real.startswith("/") and os.stat(file).st_nlink and not may_write(real):
            raise failure(errno.EACCES)
        call.check_waiting()
        return _apply(call, change.kind, os.fsencode(file), (change.path or 0) + 1)


def move(call: Syscall, may_write: MayWrite) -> int | None:
    """A rename or a link. Landlock ABI 1 refuses all of those between folders, however writable."""
    old, new, flags_at = MOVE_CALLS[call.name]
    flags, is_link = 0 if flags_at is None else call.integer(flags_at), call.name.startswith("link")
    if is_link and flags:
        return None  # it would follow a symbolic link out of the folder that was checked
    arguments: list[int | bytes] = []
    with ExitStack() as stack:
        for name in (old, new):
            parent, last = os.path.split(call.path(*name).rstrip("/"))
            folder = stack.enter_context(_opened(parent, os.O_DIRECTORY))
            if not may_write(os.readlink(folder)):
                return None
            arguments += [_AT_FDCWD, os.fsencode(os.path.join(folder, last))]
        call.check_waiting()
        return checked(syscall(NUMBERS["linkat" if is_link else "renameat2"], *arguments, flags))


def _apply(call: Syscall, kind: str, file: bytes, first: int) -> int:
    value = call.arguments[first]
    match kind:
        case "chmod":
            if value & stat.S_ISUID:  # whoever ran the file would become the worker's user
                raise failure(errno.EPERM)
            return checked(libc.chmod(file, call.integer(first)))
        case "chown":
            return checked(libc.chown(file, call.integer(first), call.integer(first + 1)))
        case "removexattr":
            os.removexattr(file, call.text(first))
        case "setxattr":
            if (size := call.arguments[first + 2]) > _MAX_XATTR_BYTES:
                raise failure(errno.E2BIG)
            data = call.read(call.arguments[first + 1], size)
            os.setxattr(file, call.text(first), data, call.integer(first + 3))
        case "utimensat":
            return checked(libc.utimensat(_AT_FDCWD, file, call.read(value, 32) if value else None, 0))
        case _:
            times = call.read(value, 16 if kind == "utime" else 32) if value else None
            return checked(syscall(NUMBERS[kind], file, times))
    return 0


@contextmanager
def _opened(path: str, flags: int) -> Iterator[str]:
    """Opens `path`, and yields a /proc path that names the same file even if something is renamed."""
    descriptor = os.open(path, os.O_PATH | flags)
    try:
        yield f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)
