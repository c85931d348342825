"""Stops a part that would run skills from starting on a machine that cannot confine them."""

from skillyard.errors import SkillyardError
from skillyard.settings import Settings
from skillyard_worker.isolation.sandbox import landlock


def can_confine() -> bool:
    return landlock.abi() > 0


def require_sandbox(settings: Settings) -> None:
    if settings.sandbox and not can_confine():
        raise SkillyardError(
            "This machine has no Landlock, so skills could read all of this user's files and the database's "
            "password. Use Linux 5.13 or newer with Landlock enabled (and, in a container, allowed by its "
            "seccomp profile), or set SKILLYARD_SANDBOX=false to run skills unconfined."
        )
