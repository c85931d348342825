"""Bounds the parts' logs, and shows them as they grow."""

import os
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from skillyard.common.settings import MIB
from skillyard.stack.files import append_private

MAX_LOG_BYTES = 16 * MIB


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
    """Shows each line past the given offsets, on a thread: a stalled terminal must hold up nothing."""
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
