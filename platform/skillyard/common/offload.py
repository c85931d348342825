"""Runs a function in a helper process, for work whose size a user chooses and which would stall an event loop.

anyio's and the standard library's process pools do not serve: their clock would include the wait for a
process, they queue everybody's work together, and a busy process outlives a parent that is killed.
"""

import asyncio
import os
import pickle
import resource
import signal
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, TypeVarTuple
from weakref import WeakValueDictionary

T = TypeVar("T")
Args = TypeVarTuple("Args")

PER_OWNER = 2  # helpers that one owner may occupy; the rest of its work waits behind its own
MEMORY_MB = 1024
_MAX_IDLE = 2
_RETIRE_ABOVE_MB = 200  # Python seldom gives memory back, so a helper that grew is not kept.
_INHERITED = ("PATH", "LANG", "LC_ALL", "LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONDONTWRITEBYTECODE", "TZDIR")
_HEADER = struct.Struct("!Q")

_idle: list["_Helper"] = []
_turns: WeakValueDictionary[tuple[asyncio.AbstractEventLoop, str], asyncio.Semaphore] = WeakValueDictionary()


class Stopped(Exception):
    """The function did not finish: it passed a limit, or its process died. The message holds no argument."""


class OutOfTime(Stopped):
    pass


async def run(
    function: Callable[[*Args], T], *args: *Args, owner: str, seconds: float, memory_mb: int = MEMORY_MB
) -> T:
    """Returns or raises what `function(*args)` does, or raises `Stopped`. Cancelling kills the helper.

    `seconds` is processor time, counted once the helper has imported the function's module, so neither a
    cold start nor a busy machine uses it up. Work never waits for that of another `owner`.
    Arguments and result are pickled on the event loop: pass large values as text.
    """
    request = pickle.dumps((function, args, seconds, memory_mb), pickle.HIGHEST_PROTOCOL)
    turn = _turns.setdefault((asyncio.get_running_loop(), owner), asyncio.Semaphore(PER_OWNER))
    async with turn:
        helper, keep = _take(), False
        try:
            # The helper enforces `seconds` itself. This timeout catches one that is blocked or frozen.
            async with asyncio.timeout(30 + 10 * seconds):
                failed, value, keep = pickle.loads(await helper.ask(request))
        except (TimeoutError, ConnectionError) as error:
            if isinstance(error, TimeoutError) or await helper.exit_status() == -signal.SIGPROF:
                raise OutOfTime(f"it took more than {seconds:g} s") from None
            raise Stopped(f"its process died, perhaps for needing more than {memory_mb} MB") from None
        finally:
            if keep and len(_idle) < _MAX_IDLE:
                _idle.append(helper)
            else:
                helper.kill()
    if failed:
        raise Stopped(f"it needed more than {memory_mb} MB") if isinstance(value, MemoryError) else value
    result: T = value
    return result


def _take() -> "_Helper":
    with suppress(IndexError):
        while (helper := _idle.pop()).process.poll() is not None:
            helper.kill()
        return helper
    try:
        return _Helper()
    except OSError as error:
        raise Stopped(f"no process could be started for it ({error.strerror})") from None


class _Helper:
    """One process. It is tied to no event loop or thread, and exits when its socket closes."""

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        # The parent's environment holds the platform's credentials, which no helper needs.
        environment = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=environment | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,  # Ctrl-C is for the parent, which may still be draining.
            )

    async def ask(self, request: bytes) -> bytearray:
        loop = asyncio.get_running_loop()
        await loop.sock_sendall(self._socket, request)
        (size,) = _HEADER.unpack(await self._read(_HEADER.size))
        return await self._read(size)

    async def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            if not (count := await asyncio.get_running_loop().sock_recv_into(self._socket, rest)):
                raise ConnectionResetError
            rest = rest[count:]
        return data

    async def exit_status(self) -> int:
        return await asyncio.to_thread(self.process.wait)

    def kill(self) -> None:
        self.process.kill()
        self._socket.close()
        threading.Thread(target=self.process.wait, daemon=True).start()


def _serve() -> None:
    """The helper process's main loop."""
    os.nice(5)  # The event loops come first.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # SIGPROF's default action ends the process, even inside native code and with the parent gone.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    with socket.socket(fileno=0) as parent, parent.makefile("rb") as requests:
        while requests.peek(1) and _answer(parent, lambda: pickle.load(requests)):
            pass


def _answer(parent: socket.socket, receive: Callable[[], Any]) -> bool:
    """Serves one request, and returns whether this process can be reused."""
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    keep = False
    try:
        function, args, seconds, memory_mb = receive()
        keep = True
        with suppress(ValueError):  # The system's own limit is lower.
            resource.setrlimit(resource.RLIMIT_DATA, (memory_mb << 20, limits[1]))
        signal.setitimer(signal.ITIMER_PROF, seconds)
        failed, value = False, function(*args)
    except Exception as error:
        failed, value = True, error
    signal.setitimer(signal.ITIMER_PROF, 0)
    resource.setrlimit(resource.RLIMIT_DATA, limits)
    keep = keep and _peak_mb() <= _RETIRE_ABOVE_MB
    reply = pickle.dumps((failed, value, keep), pickle.HIGHEST_PROTOCOL)
    parent.sendall(_HEADER.pack(len(reply)))
    parent.sendall(reply)
    return keep


def _peak_mb() -> int:
    # On Linux, getrusage would report the parent's peak, which survives exec.
    with suppress(OSError), open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(("VmHWM", "VmRSS"))) >> 10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 20  # macOS counts bytes


if __name__ == "__main__":
    _serve()
