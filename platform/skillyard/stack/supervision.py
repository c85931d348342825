"""Keeps parts running, stops them in order, and rotates and follows their logs."""

import os
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from skillyard.common.settings import MIB
from skillyard.errors import SkillyardError
from skillyard.stack.files import append_private
from skillyard.stack.parts import Part, Worker
from skillyard.stack.servers import Server

DRAIN_SECONDS = 30
STOP_SECONDS = 5
FIRST_PAUSE_SECONDS = 0.25
LONGEST_PAUSE_SECONDS = 10
STEADY_SECONDS = 30
# `timeout`, `uv run` and the like pass on a signal that the whole group has just been sent.
ECHO_SECONDS = 0.3

MAX_LOG_BYTES = 16 * MIB


class Supervision:
    def __init__(self, log_file: Path) -> None:
        self.log_file = log_file
        self.parts: list[Part] = []
        self._monitors: list[threading.Thread] = []
        self._stopping = threading.Event()
        self._interrupted_at: float | None = None
        self._hurry = False

    def spawn(self, *parts: Part) -> None:
        for part in parts:
            self.parts.append(part)
            part.spawn()

    def keep_running(self) -> None:
        for part in self.parts:
            monitor = threading.Thread(target=self._restart_on_exit, args=[part], daemon=True)
            monitor.start()
            self._monitors.append(monitor)

    @contextmanager
    def handling_signals(self) -> Iterator[None]:
        """The first signal raises `KeyboardInterrupt`. One that comes while stopping hurries the stop."""
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
            numbers.append(signal.SIGHUP)
        is_main = threading.current_thread() is threading.main_thread()
        earlier = {number: signal.signal(number, self._on_signal) for number in numbers if is_main}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def stop(self) -> None:
        """Workers go first, while callers can still collect their results and Postgres can record them."""
        self._stopping.set()
        for monitor in self._monitors:
            monitor.join()
        workers = [part for part in self.parts if isinstance(part, Worker)]
        servers = [part for part in self.parts if isinstance(part, Server)]
        self._note(f"Stopping. Running calls have {DRAIN_SECONDS} s to end; Ctrl-C again does not wait.")
        _stop(workers, DRAIN_SECONDS, lambda: self._hurry)
        _stop([part for part in self.parts if part not in servers], STOP_SECONDS, lambda: self._hurry)
        _stop(servers, STOP_SECONDS, lambda: False)

    def _on_signal(self, *_: object) -> None:
        if self._interrupted_at is None:
            self._interrupted_at = time.monotonic()
            if not self._stopping.is_set():
                raise KeyboardInterrupt
        elif time.monotonic() - self._interrupted_at < ECHO_SECONDS:
            return
        self._hurry = True

    def _restart_on_exit(self, part: Part) -> None:
        pause, started = FIRST_PAUSE_SECONDS, time.monotonic()
        while not self._stopping.wait(0.1):
            rotate(part.log_file)
            if part.is_running:
                continue
            if time.monotonic() - started > STEADY_SECONDS:
                pause = FIRST_PAUSE_SECONDS
            self._note(
                f"{part.name} ended with status {part.wait()}. Restarting in {pause:g} s. See {part.log_file}"
            )
            if self._stopping.wait(pause):
                return
            try:
                part.spawn()
            except (SkillyardError, OSError) as error:
                self._note(f"{part.name} cannot start: {error}")
            pause, started = min(2 * pause, LONGEST_PAUSE_SECONDS), time.monotonic()

    def _note(self, text: str) -> None:
        # A full disk must not end supervision.
        with suppress(OSError), append_private(self.log_file) as log:
            log.write(f"{time.strftime('%Y-%m-%dT%H:%M:%S')} {text}\n".encode(errors="replace"))
        rotate(self.log_file)


def _stop(parts: Sequence[Part], seconds: float, give_up: Callable[[], bool]) -> None:
    """Returns when the parts, and the processes that they had started, are gone."""
    descendants = _descendants(parts)
    for part in parts:
        part.terminate()
        part.thaw()
    _wait(lambda: give_up() or not any(part.is_running for part in parts), seconds)
    descendants += _descendants(parts)
    for part in parts:
        part.kill()
    _wait(lambda: not any(map(_is_alive, descendants)), STOP_SECONDS)
    for process in descendants:
        with suppress(psutil.Error):
            process.kill()


def _descendants(parts: Sequence[Part]) -> list[psutil.Process]:
    running = [psutil.Process(part.pid) for part in parts if part.is_running]
    return [child for process in running for child in process.children(recursive=True)]


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _wait(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)


def rotate(log: Path) -> None:
    """Copies and empties a full log, because its writer keeps it open."""
    with suppress(OSError):
        if log.stat().st_size > MAX_LOG_BYTES:
            with log.open("rb") as full, append_private(log.with_suffix(".log.1")) as older:
                older.truncate(0)
                shutil.copyfileobj(full, older)
            os.truncate(log, 0)


@contextmanager
def follow(logs: Mapping[Path, int], show: Callable[[str], None]) -> Iterator[None]:
    """Shows each line past the given offsets, on a thread: a stalled terminal must not block the stack."""
    offsets = dict(logs)
    done = threading.Event()

    def relay() -> None:
        is_last = False
        while not is_last:
            is_last = done.wait(0.1)
            for log in offsets:
                with suppress(OSError):
                    lines, offsets[log] = _whole_lines(log, offsets[log])
                    for line in lines:
                        show(f"{log.stem} | {line.decode(errors='replace')}")

    thread = threading.Thread(target=relay, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(0.5)


def _whole_lines(log: Path, offset: int) -> tuple[list[bytes], int]:
    with log.open("rb") as file:
        file.seek(offset if offset <= log.stat().st_size else 0)
        *lines, unfinished = file.read().split(b"\n")
        return lines, file.tell() - len(unfinished)
