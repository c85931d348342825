"""A runner: takes jobs one at a time, calls the runtime's `Entry`, and reports how it ended and if it is reusable."""

import contextvars
import json
import os
import shutil
import signal
import sys
import time
from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any, NoReturn

from skillyard.errors import Invalid
from skillyard.sdk.context import AsyncContext, AttemptInfo, Context, store_large_parts
from skillyard.sdk.jsonvalues import encode_result
from skillyard_worker.isolation.inside import failures
from skillyard_worker.isolation.inside.channel import Channel, ChannelLink
from skillyard_worker.isolation.inside.loader import Loader, has_children, move_into, peak_bytes
from skillyard_worker.isolation.inside.prefetched import Prefetched
from skillyard_worker.isolation.inside.threads import Threads
from skillyard_worker.isolation.sandbox import shared_memory
from skillyard_worker.isolation.wire import LOADING, Frame
from skillyard_worker.runtimes import Entry

if TYPE_CHECKING:
    from skillyard_worker.isolation.inside.eventloop import EventLoop


class JobLoop:
    def __init__(self, channel: Channel, loader: Loader, plan: dict[str, Any], scratch: str) -> None:
        self._channel, self._loader, self._plan, self._scratch = channel, loader, plan, scratch
        self._folders = scratch, plan["import_folder"]
        self._pid = os.getpid()
        self._baseline = Baseline(scratch)
        self._threads = Threads(channel, loader.files)
        self._loop: EventLoop | None = None

    def serve(self) -> NoReturn:
        while True:
            frame = self._channel.receive()
            self._channel.send(self._load(frame.message) if frame.token == LOADING else self._attempt(frame))

    def _load(self, skill: dict[str, Any]) -> Frame:
        """Imports another skill of the bundle. What that leaves is there for every later call."""
        reply = self._loader.load(skill, self._channel)
        self._baseline = Baseline(self._scratch)
        self._threads.keep_all()
        return reply

    def _attempt(self, job: Frame) -> Frame:
        if time.monotonic() >= job.message["lease_until"]:
            return Frame(job.token, {"report": {"kind": "lease_lost"}})
        entry = self._loader.entries[job.message["skill"]]
        prefetched = Prefetched(*job.message.pop("prefetched")) if "prefetched" in job.message else None
        link = ChannelLink(self._channel, job.token, self._plan["max_request_bytes"], prefetched)
        self._channel.link = link
        attempt = AttemptInfo(**job.message["attempt"], **self._plan["limits"], folders=self._folders)
        try:
            value = contextvars.copy_context().run(self._call, entry, attempt, link, json.loads(job.payload))
            report, result = _encode(store_large_parts(value, attempt, link), attempt)
        except BaseException as error:
            secrets = [*attempt.secrets.values(), *attempt.tokens.values(), *attempt.scrubbed]
            secrets += job.message["secret_arguments"]
            report, result = failures.describe(error, self._plan["policy"], secrets), b""
        if os.getpid() != self._pid:
            os._exit(0)  # the skill forked, and this is its child returning
        progress = link.close()
        reusable = self._clean_up(entry) and report["kind"] not in ("crashed", "out_of_memory")
        peak = max(peak_bytes(), self._baseline.free_shared_memory())
        state = {
            "reusable": reusable,
            "threads": self._threads.count() > 0,
            "peak": peak,
            "progress": progress,
        }
        return Frame(job.token, {"report": report, **state}, result)

    def _call(self, entry: Entry, attempt: AttemptInfo, link: ChannelLink, arguments: dict[str, Any]) -> Any:
        function = entry.prepare(arguments)
        result = function((AsyncContext if entry.is_async else Context)(attempt, link))
        return self._event_loop().run(result) if isinstance(result, Awaitable) else result

    def _event_loop(self) -> "EventLoop":
        if self._loop is None:
            from skillyard_worker.isolation.inside.eventloop import EventLoop

            self._loop = EventLoop(self._loader.files)
        return self._loop

    def _clean_up(self, entry: Entry) -> bool:
        """Cleans up after a call, and returns whether nothing of it is left."""
        try:
            settled = self._loop is None or self._loop.settle()
        except BaseException:
            return False
        if entry.keeps_state:
            self._threads.keep_all()
        is_alone = getattr(entry, "keeps_processes", False) or not has_children()  # only Monty's are kept
        return settled and is_alone and self._threads.settle() and self._baseline.restore()


def _encode(value: Any, attempt: AttemptInfo) -> tuple[dict[str, Any], bytes]:
    try:
        return {"kind": "result"}, encode_result(value, attempt.max_result_bytes, attempt.max_nesting)
    except Invalid as problem:
        return {"kind": "invalid_output", "message": str(problem)}, b""


def _raw_environment() -> dict[Any, Any]:
    """To compare. Reading `os.environ` itself decodes each variable, which is slow beside a small call."""
    return dict(getattr(os.environ, "_data", os.environ))


class Baseline:
    """The process state that every call starts with: folder, environment, streams and umask."""

    def __init__(self, scratch: str) -> None:
        move_into(scratch)
        self._scratch = scratch
        self._environment, self._raw_environment = dict(os.environ), _raw_environment()
        self._streams = sys.stdout, sys.stderr
        self._umask = os.umask(0)
        os.umask(self._umask)
        self._shared_memory = shared_memory.last_change()
        shared_memory.settle(keep=True)  # what the import made

    def free_shared_memory(self) -> int:
        """Removes what the call left in /dev/shm, and returns its size in bytes."""
        before, self._shared_memory = self._shared_memory, shared_memory.last_change()
        return 0 if before == self._shared_memory else shared_memory.settle(keep=False)

    def restore(self) -> bool:
        """Restores the state and empties the scratch folder. Returns whether that worked."""
        signal.alarm(0)
        os.umask(self._umask)
        sys.stdout, sys.stderr = self._streams
        if _raw_environment() != self._raw_environment:
            os.environ.clear()
            os.environ.update(self._environment)
        try:
            os.chdir(self._scratch)
            for entry in list(os.scandir()):
                (shutil.rmtree if entry.is_dir(follow_symlinks=False) else os.unlink)(entry.path)
        except (OSError, RecursionError):
            return False
        return not (sys.stdout.closed or sys.stderr.closed)
