"""A runner: takes jobs one at a time, calls the runtime's `Entry`, and reports how it ended and if it is reusable."""

import _thread
import contextvars
import json
import os
import resource
import shutil
import signal
import sys
import time
from typing import Any, NoReturn

from skillyard.errors import Invalid
from skillyard.sdk.context import AsyncContext, AttemptInfo, Context
from skillyard.sdk.jsonvalues import encode_with_models
from skillyard_worker.isolation.inside import failures
from skillyard_worker.isolation.inside.channel import Channel, ChannelLink
from skillyard_worker.isolation.kernel import LINUX
from skillyard_worker.isolation.sandbox import shared_memory
from skillyard_worker.isolation.wire import Frame
from skillyard_worker.runtimes import Entry


class JobLoop:
    def __init__(self, channel: Channel, entry: Entry, plan: dict[str, Any], scratch: str) -> None:
        self._channel, self._entry, self._plan = channel, entry, plan
        self._pid = os.getpid()
        self._baseline = Baseline(scratch)
        self._threads_of_import = _thread._count()
        self._loop = None
        if entry.is_async:
            from skillyard_worker.isolation.inside.eventloop import EventLoop

            self._loop = EventLoop()

    def serve(self) -> NoReturn:
        while True:
            self._channel.send(self._attempt(self._channel.receive()))

    def _attempt(self, job: Frame) -> Frame:
        if time.monotonic() >= job.message["lease_until"]:
            return Frame(job.token, {"report": {"kind": "lease_lost"}})
        link = self._channel.link = ChannelLink(self._channel, job.token, self._plan["max_request_bytes"])
        attempt = AttemptInfo(**job.message["attempt"], **self._plan["limits"])
        try:
            value = contextvars.copy_context().run(self._call, attempt, link, json.loads(job.payload))
            report, result = _encode(value, attempt)
        except BaseException as error:
            secrets = [*attempt.secrets.values(), *job.message["secret_arguments"]]
            report, result = failures.describe(error, self._plan["policy"], secrets), b""
        if os.getpid() != self._pid:
            os._exit(0)  # the skill forked, and this is its child returning
        progress = link.close()
        reusable = self._clean_up() and report["kind"] not in ("crashed", "out_of_memory")
        peak = max(_peak_bytes(), 0 if self._entry.keeps_processes else self._baseline.free_shared_memory())
        state = {"reusable": reusable, "threads": self._threads() > 0, "peak": peak, "progress": progress}
        return Frame(job.token, {"report": report, **state}, result)

    def _call(self, attempt: AttemptInfo, link: ChannelLink, arguments: dict[str, Any]) -> Any:
        function = self._entry.prepare(arguments)
        if self._loop:
            return self._loop.run(lambda: function(AsyncContext(attempt, link)))
        return function(Context(attempt, link))

    def _clean_up(self) -> bool:
        """Cleans up after a call, and returns whether nothing of it is left."""
        try:
            settled = self._loop is None or self._loop.settle()
        except BaseException:
            return False
        threads_left = self._threads() > self._threads_of_import and not self._entry.keeps_state
        children_left = not self._entry.keeps_processes and has_children()
        return settled and not threads_left and not children_left and self._baseline.restore()

    def _threads(self) -> int:
        return _thread._count() - bool(self._channel.listener)


def _encode(value: Any, attempt: AttemptInfo) -> tuple[dict[str, Any], bytes]:
    try:
        text = encode_with_models(value, "result", attempt.max_result_bytes, attempt.max_nesting)
    except Invalid as problem:
        return {"kind": "invalid_output", "message": str(problem)}, b""
    return {"kind": "result"}, text.encode()


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1024 if LINUX else 1)


def has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT) if LINUX else os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return False
    return True


def move_into(folder: str) -> None:
    os.chdir(folder)
    os.environ.update(HOME=folder, TMPDIR=folder)
    if tempfile := sys.modules.get("tempfile"):
        vars(tempfile)["tempdir"] = None


class Baseline:
    """The process state that every call starts with: folder, environment, streams and umask."""

    def __init__(self, scratch: str) -> None:
        move_into(scratch)
        self._scratch = scratch
        self._environment = dict(os.environ)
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
        if dict(os.environ) != self._environment:
            os.environ.clear()
            os.environ.update(self._environment)
        try:
            os.chdir(self._scratch)
            for entry in list(os.scandir()):
                (shutil.rmtree if entry.is_dir(follow_symlinks=False) else os.unlink)(entry.path)
        except (OSError, RecursionError):
            return False
        return not (sys.stdout.closed or sys.stderr.closed)
