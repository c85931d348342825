"""One process of a stack. It writes to a log, and does not outlive the process that started it."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Self

from skillyard.errors import SkillyardError
from skillyard.stack.files import append_private

START_SECONDS = 120
_LAUNCH = Path(__file__).with_name("launch.py")

# Linux sends the death signal when the *thread* that started a process ends. This one lasts as long as we do.
_lasting_thread = ThreadPoolExecutor(1, thread_name_prefix="skillyard-parts")


class Part:
    stop_signal = signal.SIGTERM
    death_signal = signal.SIGKILL

    def __init__(self, name: str, log_file: Path) -> None:
        self.name = name
        self.log_file = log_file
        self._process: subprocess.Popen[bytes] | None = None
        self.log_start = 0

    def spawn(self) -> None:
        """Starts the process, without waiting until it is ready."""
        raise NotImplementedError

    def is_ready(self) -> bool:
        raise NotImplementedError

    @property
    def pid(self) -> int:
        assert self._process, f"{self.name} was never started"
        return self._process.pid

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self) -> Self:
        if not self.is_running:
            self.spawn()
        wait_ready([self])
        return self

    def wait(self, timeout: float | None = None) -> int | None:
        """The exit status, or None while it still runs."""
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(timeout) if self._process else None
        return None

    def send(self, number: signal.Signals) -> None:
        if self._process:
            self._process.send_signal(number)

    def terminate(self) -> None:
        """Asks it to stop, and does not wait."""
        self.send(self.stop_signal)

    def stop(self, timeout: float = 10) -> None:
        self.terminate()
        self.thaw()
        if self.wait(timeout) is None:
            self.kill()

    def kill(self) -> None:
        self.send(signal.SIGKILL)
        self.wait()

    def freeze(self) -> None:
        self.send(signal.SIGSTOP)

    def thaw(self) -> None:
        self.send(signal.SIGCONT)

    def restart(self) -> Self:
        """Kills it if it runs, and starts it again."""
        self.kill()
        return self.start()

    def log(self) -> str:
        return self._read_log(0)

    def log_since_start(self) -> str:
        return self._read_log(self.log_start)

    def failure(self, what: str) -> SkillyardError:
        last_lines = "\n".join(self.log_since_start().splitlines()[-40:])
        return SkillyardError(f"{self.name} {what}. Its log, {self.log_file}, ends:\n{last_lines}")

    def _read_log(self, offset: int) -> str:
        with self.log_file.open("rb") as file:
            file.seek(offset)
            return file.read().decode(errors="replace")

    def _launch(
        self,
        command: Sequence[str | Path],
        env: Mapping[str, str],
        *,
        cwd: Path | None = None,
        keep_open: Sequence[int] = (),
        unprivileged_in: Path | None = None,
    ) -> None:
        tether = [str(os.getpid()), str(self.death_signal.value), unprivileged_in or ""]
        arguments = [sys.executable, "-I", "-S", _LAUNCH, *tether, *command]
        with append_private(self.log_file) as log:
            self.log_start = log.tell()

            def launch() -> None:
                self._process = subprocess.Popen(
                    arguments,
                    env=env,
                    cwd=cwd,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=keep_open,
                    # Ctrl-C must reach only the parent, which stops the parts in order.
                    process_group=0,
                )

            _lasting_thread.submit(launch).result()


def wait_ready(parts: Sequence[Part]) -> None:
    """Fails as soon as any of them ends."""
    deadline = time.monotonic() + START_SECONDS
    pending = list(parts)
    while pending:
        for part in parts:
            if not part.is_running:
                raise part.failure("did not start")
        if pending[0].is_ready():
            pending.pop(0)
        elif time.monotonic() > deadline:
            raise pending[0].failure(f"was not ready in {START_SECONDS} s")
        else:
            time.sleep(0.03)
