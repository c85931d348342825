"""A runner: takes jobs one at a time, and says after each whether it is fit for another."""

import _thread
import contextvars
import json
import os
import resource
import time
from typing import Any, NoReturn

from skillyard.errors import Invalid
from skillyard.sdk.context import AsyncContext, AttemptInfo, Context
from skillyard.sdk.jsonvalues import encode_with_models
from skillyard_worker.isolation.inside import failures, leftovers
from skillyard_worker.isolation.inside.channel import Channel, Line
from skillyard_worker.isolation.kernel import LINUX
from skillyard_worker.isolation.wire import Frame
from skillyard_worker.runtimes import Entry

Outcome = tuple[dict[str, Any], bytes]


class Runner:
    def __init__(self, channel: Channel, entry: Entry, plan: dict[str, Any], scratch: str) -> None:
        self._channel, self._entry, self._plan = channel, entry, plan
        self._pid = os.getpid()
        self._baseline = leftovers.Baseline(scratch)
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
        line = self._channel.line = Line(self._channel, job.token, self._plan["max_request_bytes"])
        attempt = AttemptInfo(**job.message["attempt"], **self._plan["limits"])
        try:
            value = contextvars.copy_context().run(self._call, attempt, line, json.loads(job.payload))
            report, result = _encode(value, attempt)
        except BaseException as error:
            secrets = [*attempt.secrets.values(), *job.message["secret_arguments"]]
            report, result = failures.describe(error, self._plan["policy"], secrets), b""
        if os.getpid() != self._pid:
            os._exit(0)  # the skill forked, and its child came back too
        progress = line.close()
        fit = self._tidy() and report["kind"] not in ("crashed", "out_of_memory")
        peak = max(_peak_bytes(), 0 if self._entry.keeps_processes else self._baseline.free_shared_memory())
        state = {"fit": fit, "threads": self._threads() > 0, "peak": peak, "progress": progress}
        return Frame(job.token, {"report": report, **state}, result)

    def _call(self, attempt: AttemptInfo, line: Line, arguments: dict[str, Any]) -> Any:
        function = self._entry.prepare(arguments)
        if self._loop:
            return self._loop.run(lambda: function(AsyncContext(attempt, line)))
        return function(Context(attempt, line))

    def _tidy(self) -> bool:
        try:
            settled = self._loop is None or self._loop.settle()
        except BaseException:
            return False
        threads_left = self._threads() > self._threads_of_import and not self._entry.keeps_state
        children_left = not self._entry.keeps_processes and leftovers.has_children()
        return settled and not threads_left and not children_left and self._baseline.restore()

    def _threads(self) -> int:
        return _thread._count() - bool(self._channel.listener)


def _encode(value: Any, attempt: AttemptInfo) -> Outcome:
    try:
        text = encode_with_models(value, "result", attempt.max_result_bytes, attempt.max_nesting)
    except Invalid as problem:
        return {"kind": "invalid_output", "message": str(problem)}, b""
    return {"kind": "result"}, text.encode()


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1024 if LINUX else 1)
