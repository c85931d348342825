"""Landlock's three system calls, using as much of it as the running kernel has."""

import os
import stat
import struct
from functools import cache
from typing import TypedDict

from skillyard_worker.isolation.kernel import LINUX, checked, drop_privileges, syscall

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every architecture

EXECUTE, WRITE_FILE, READ_FILE, LIST, REMOVE_DIR, REMOVE_FILE = (1 << bit for bit in range(6))
MAKE_CHAR, MAKE_FILE, MAKE_BLOCK = 1 << 6, 1 << 8, 1 << 11
TRUNCATE, IOCTL, CONNECT = 1 << 14, 1 << 15, 1 << 16

READ = EXECUTE | READ_FILE | LIST
WRITE = (1 << 17) - 1 & ~(MAKE_CHAR | MAKE_BLOCK)
_FOR_FILES = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE | IOCTL | CONNECT

# How many bits of each kind a kernel knows, by the ABI version that brought them.
_FILE_BITS = {1: 13, 2: 14, 3: 15, 5: 16, 9: 17}
_NETWORK_BITS = {4: 2, 10: 4}  # TCP, then UDP
_SCOPE_BITS = {6: 2}  # abstract Unix sockets and signals

_GAPS = {
    1: "files: skills can read and write whatever the worker's user can, and read its processes' environment",
    3: "truncation: skills can empty any file that the worker's user can write (needs Linux 6.2)",
    4: "`network: false` does not cut TCP (needs Linux 6.7)",
    6: "skills can signal the worker's user's processes and reach abstract Unix sockets (needs Linux 6.12)",
    9: "skills can connect to any Unix socket that the worker's user can (needs Landlock ABI 9)",
    10: "`network: false` does not cut UDP (needs Landlock ABI 10)",
}


class SandboxPolicy(TypedDict):
    paths: list[tuple[str, int]]
    network: bool
    abi: int


@cache
def abi() -> int:
    """The kernel's Landlock version; 0 if it has none, or a container's filter hides it."""
    return max(syscall(_CREATE_RULESET, None, 0, 1), 0) if LINUX else 0


def gaps(version: int) -> list[str]:
    return [gap for needed, gap in _GAPS.items() if version < needed]


def confine(policy: SandboxPolicy, writable: list[str]) -> None:
    """Confines this process and its descendants. A second call can only narrow the first."""
    drop_privileges()
    if not policy["abi"]:
        return
    files, network, scopes = (
        _known(bits, policy["abi"]) for bits in (_FILE_BITS, _NETWORK_BITS, _SCOPE_BITS)
    )
    handled = struct.pack("QQQ", files, 0 if policy["network"] else network, scopes)
    ruleset = checked(syscall(_CREATE_RULESET, handled, len(handled), 0))
    try:
        for path, rights in [*policy["paths"], *((path, WRITE) for path in writable)]:
            _allow(ruleset, path, rights & files)
        checked(syscall(_RESTRICT_SELF, ruleset, 0))
    finally:
        os.close(ruleset)


def _allow(ruleset: int, path: str, rights: int) -> None:
    try:
        # Paths are already resolved. One that has become a link since must not grant its target.
        target = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    except OSError:
        return
    try:
        if not stat.S_ISDIR(os.fstat(target).st_mode):
            rights &= _FOR_FILES
        if rights:
            checked(syscall(_ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, target), 0))
    finally:
        os.close(target)


def _known(bits: dict[int, int], known: int) -> int:
    return (1 << max((count for version, count in bits.items() if version <= known), default=0)) - 1
