"""The worker's side of the watchdog."""

import asyncio
import itertools
import json
import os
import signal
import socket
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from skillyard_worker.isolation import interpreter

_STUCK_SECONDS = 10
_REASONS = {
    "abandoned": "was killed because the worker's watchdog ended",
    "scratch_full": "was killed because its temporary files passed execute.scratch_mb",
    "too_many_processes": "was killed because it had more processes or threads than execute.max_processes allows",
}


class ProcessExit(NamedTuple):
    """The end of a whole process tree."""

    reason: str  # timeout, lease_lost, out_of_memory, exited, one of _REASONS, or what `kill` was given
    wait_status: int | None = None

    def describe(self) -> str:
        if self.reason in _REASONS:
            return _REASONS[self.reason]
        if self.wait_status is None:
            return "ended unexpectedly"
        code = os.waitstatus_to_exitcode(self.wait_status)
        if code >= 0:
            return f"exited with status {code}"
        with suppress(ValueError):
            return f"was killed by {signal.Signals(-code).name}"
        return f"was killed by signal {-code}"


class Watchdog:
    """`order` writes synchronously, so a limit holds even if the worker freezes right afterwards."""

    def __init__(self, workspace: Path, lock: int) -> None:
        self._orders, their_orders = socket.socketpair()
        events, their_events = socket.socketpair()
        with their_orders, their_events:
            passed = (their_orders.fileno(), their_events.fileno(), lock)
            self._process = subprocess.Popen(
                [*interpreter.command(f"{__package__}.process"), *map(str, passed), str(workspace)],
                pass_fds=passed,
                env=interpreter.clean_environment(),
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
        self._orders.settimeout(_STUCK_SECONDS)
        self._numbers = itertools.count(1)
        self._exits: dict[int, asyncio.Future[ProcessExit]] = {}
        self.gone = asyncio.create_task(self._listen(events))

    def register(self) -> tuple[int, asyncio.Future[ProcessExit]]:
        """An id for a new process tree, and a future that is set when the whole tree has ended."""
        number, ended = next(self._numbers), asyncio.get_running_loop().create_future()
        if self.gone.done():
            ended.set_result(ProcessExit("abandoned"))
        else:
            self._exits[number] = ended
        return number, ended

    def order(self, name: str, tree_id: int, *details: object, descriptors: Sequence[int] = ()) -> None:
        line = json.dumps([name, tree_id, *details]).encode() + b"\n"
        try:
            sent = socket.send_fds(self._orders, [line], descriptors) if descriptors else 0
            if sent < len(line):
                self._orders.sendall(line[sent:])
        except TimeoutError:
            self._orders.close()
            self._process.send_signal(signal.SIGKILL)
        except OSError:
            self._orders.close()  # a watchdog that missed an order is unsafe, and closing this ends it

    async def close(self) -> None:
        """Returns when every watched process has ended."""
        self._orders.close()
        await asyncio.shield(self.gone)

    async def _listen(self, events: socket.socket) -> None:
        reader, writer = await asyncio.open_unix_connection(sock=events)
        try:
            # Both of its processes hold this socket, so it ends only once the survivor has killed everything.
            async for line in reader:
                if line.endswith(b"\n"):
                    event = json.loads(line)
                    self._exits.pop(event["tree"]).set_result(
                        ProcessExit(event["reason"], event["wait_status"])
                    )
            await asyncio.to_thread(self._process.wait)
        finally:
            writer.close()
            while self._exits:
                self._exits.popitem()[1].set_result(ProcessExit("abandoned"))
