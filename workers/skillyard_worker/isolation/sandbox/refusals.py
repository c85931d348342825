"""Recognises the sandbox's refusals among a skill's exceptions, and names the key that would lift them."""

import errno
import os
import socket
import traceback
from collections.abc import Iterator

from skillyard_worker.isolation.sandbox.landlock import Policy

BLOCKED_ADDRESS = "The sandbox refused a blocked address. Add it to execute.allow_addresses to allow it."
_SENDING = frozenset({"connect", "sendto", "sendmsg"})


def explain(error: BaseException, policy: Policy | None) -> str:
    """Empty for other errors. It names no path, since callers see it; the traceback has that."""
    if policy is not None and is_blocked_address(error):
        return BLOCKED_ADDRESS
    if policy is None or not policy["abi"]:
        return ""
    for cause in _causes(error):
        denied = isinstance(cause, OSError) and cause.errno == errno.EACCES
        if denied and (path := getattr(cause, "filename", None)):
            return _about_file(path)
        if not policy["network"] and (denied or isinstance(cause, socket.gaierror)):
            return "The sandbox refused a connection. Set execute.network to true to allow it."
        if denied:
            return "The sandbox refused a Unix socket. Add its path to execute.write_paths to allow it."
    return ""


def is_blocked_address(error: BaseException) -> bool:
    """Landlock refuses with EACCES and the guard with EPERM, which calls such as `kill` give too."""
    for cause in _causes(error):
        if isinstance(cause, OSError) and cause.errno == errno.EPERM and not cause.filename:
            frames = [frame for frame, _ in traceback.walk_tb(cause.__traceback__)]
            if frames and not _SENDING.isdisjoint(frames[-1].f_code.co_names):
                return True
    return False


def _about_file(path: str) -> str:
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    except PermissionError:
        return (
            "The sandbox refused a path. Add it to execute.read_paths to read it, "
            "or to execute.write_paths to write it."
        )
    except (OSError, TypeError, ValueError):
        pass
    return "The sandbox refused a write. Use the scratch directory, or add the folder to execute.write_paths."


def _causes(error: BaseException) -> Iterator[BaseException]:
    waiting, seen = [error], set()
    while waiting:
        cause = waiting.pop()
        if id(cause) not in seen:
            seen.add(id(cause))
            yield cause
            waiting += filter(None, (cause.__context__, cause.__cause__))
            waiting += cause.exceptions if isinstance(cause, BaseExceptionGroup) else ()
