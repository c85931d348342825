"""What happens on a machine that cannot confine skills: a server refuses to start, and a command warns."""

import sys
from functools import cache

from skillyard.common.settings import Settings
from skillyard.errors import SkillyardError
from skillyard_worker.isolation.sandbox import landlock, seccomp

_WITHOUT_SECCOMP = (
    "blocked addresses, the modes and times of files, and /dev/shm "
    "(needs seccomp notifications on x86-64 or ARM64, and kernel.yama.ptrace_scope below 2)"
)


def can_confine() -> bool:
    return landlock.abi() > 0


def unenforced(settings: Settings) -> list[str]:
    """What the sandbox does not enforce on this machine, one sentence each."""
    if not settings.sandbox:
        return ["everything: SKILLYARD_SANDBOX is off"]
    return landlock.gaps(landlock.abi()) + ([] if seccomp.is_available() else [_WITHOUT_SECCOMP])


def require_sandbox(settings: Settings) -> None:
    if settings.sandbox and not can_confine():
        raise SkillyardError(
            "This machine has no Landlock, so skills could read all of this user's files and the database's "
            "password. Use Linux 5.13 or newer with Landlock enabled (and, in a container, allowed by its "
            "seccomp profile), or set SKILLYARD_SANDBOX=false to run skills unconfined."
        )


def confines_or_warns(settings: Settings) -> bool:
    """For a command that loads a skill on its author's machine, which may well be a laptop without Linux."""
    if settings.sandbox and not can_confine():
        _warn_once()
    return settings.sandbox and can_confine()


@cache
def _warn_once() -> None:
    print("warning: This machine has no Landlock, so the skills' code is loaded unconfined.", file=sys.stderr)
