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


class Death(NamedTuple):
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
    """Orders are written before they return, so they hold even if the worker freezes the next instant."""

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
        self._deaths: dict[int, asyncio.Future[Death]] = {}
        self.gone = asyncio.create_task(self._listen(events))

    def enrol(self) -> tuple[int, asyncio.Future[Death]]:
        """A number for a new ward, and the news of its death."""
        number, death = next(self._numbers), asyncio.get_running_loop().create_future()
        if self.gone.done():
            death.set_result(Death("abandoned"))
        else:
            self._deaths[number] = death
        return number, death

    def order(self, name: str, ward: int, *details: object, descriptors: Sequence[int] = ()) -> None:
        line = json.dumps([name, ward, *details]).encode() + b"\n"
        try:
            sent = socket.send_fds(self._orders, [line], descriptors) if descriptors else 0
            if sent < len(line):
                self._orders.sendall(line[sent:])
        except TimeoutError:
            self._orders.close()
            self._process.send_signal(signal.SIGKILL)
        except OSError:
            self._orders.close()  # without its orders it cannot be trusted to guard; this ends it

    async def close(self) -> None:
        """Returns when every ward is dead."""
        self._orders.close()
        await asyncio.shield(self.gone)

    async def _listen(self, events: socket.socket) -> None:
        reader, writer = await asyncio.open_unix_connection(sock=events)
        try:
            # Both of its processes hold this socket, so it ends only once the survivor has killed everything.
            async for line in reader:
                if line.endswith(b"\n"):
                    event = json.loads(line)
                    self._deaths.pop(event["ward"]).set_result(Death(event["reason"], event["wait_status"]))
            await asyncio.to_thread(self._process.wait)
        finally:
            writer.close()
            while self._deaths:
                self._deaths.popitem()[1].set_result(Death("abandoned"))
