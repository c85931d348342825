"""The supervisor's side of one attempt: a job goes in, and a report comes out whatever the skill does.

`Runner.run` sends the job to `inside/runner.py`, and passes each `ctx` request to `CtxRequests` until the
final message comes.
"""

import asyncio
import json
import math
import os
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import structlog
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from skillyard.common import large, offload
from skillyard.common.scrubbing import Scrubber
from skillyard.common.settings import MIB, Settings
from skillyard.errors import Invalid
from skillyard.manifest.schemas import InputSchema
from skillyard.manifest.version import SkillVersion
from skillyard.sdk import jsonvalues
from skillyard_worker.isolation import results
from skillyard_worker.isolation.jobs import Answer, Job, Kind, Report
from skillyard_worker.isolation.refusals import explain_refusal
from skillyard_worker.isolation.sandboxed import ProtocolError, SandboxedProcess
from skillyard_worker.isolation.templates import max_payload_bytes
from skillyard_worker.isolation.watchdog.connection import ProcessExit
from skillyard_worker.isolation.wire import ENVELOPE_LEVELS, MAX_REQUESTS_IN_FLIGHT, Frame, parse_shallow

_IDENTITY = (
    "call_id",
    "request_id",
    "session_id",
    "tenant_id",
    "user_id",
    "context",
    "tokens",
    "idempotency_key",
    "attempt",
    "deadline",
    "trace_headers",
)
_LEASE_LOST = "The worker could not renew its lease on the call."
_PROGRESS_SECONDS = 0.2

HandBack = Callable[[bool], None]  # returns the runner to the pool, saying whether it is reusable


class Runner:
    """Lent by the pool for one `run` or `release`. A later `stop` does nothing, so it hits no other call."""

    def __init__(
        self, process: SandboxedProcess, skill: SkillVersion, settings: Settings, hand_back: HandBack
    ) -> None:
        self._process, self._skill, self._settings, self._hand_back = process, skill, settings, hand_back
        self._memory = skill.manifest.execute.memory_mb * MIB
        self._requests: CtxRequests | None = None
        self._deadline = self._lease = math.inf
        self._is_put_off = False
        self._used = self._over = self._stopped = False
        self._limit_passed = False  # the watchdog may be killing the process

    async def run(self, job: Job, answer: Answer, turn: large.Turn | None = None) -> Report:
        """A large result holds `turn`, its share of memory, which the caller releases once it is recorded."""
        if turn is None:
            with large.Turn(job.call_id, "recording") as own:
                return await self.run(job, answer, own)
        if self._used:
            raise RuntimeError("A runner is good for one job; acquire another.")
        if self._stopped or time.monotonic() >= job.lease_until:
            self.release()
            if self._stopped:
                return Report("stopped", started=False)
            return Report("lease_lost", started=False, message=_LEASE_LOST)
        self._used, reusable = True, False
        self._requests = CtxRequests(self._process, answer, self._settings, turn.owner)
        try:
            try:
                secret_arguments = await self._secret_arguments(job, turn.owner)
            except offload.Stopped as stop:
                return Report("crashed", started=False, message=f"its arguments could not be masked: {stop}")
            if self._stopped:
                return Report("stopped", started=False)
            report, reusable = await self._attempt(job, secret_arguments, self._requests, turn)
            if not reusable:
                await self._process.end()
            secrets = [*job.secrets.values(), *secret_arguments, *job.scrubber.values]
            report = replace(report, log=self._process.output.take(secrets))
            return explain_refusal(report, self._skill.manifest.execute) if self._settings.sandbox else report
        finally:
            self._over = True
            self._hand_back(reusable)
            await self._requests.close()
            if not reusable:
                await self._process.end()

    def stop(self) -> None:
        """Kill the job's whole tree at once. No `finally` of the skill's runs."""
        if not self._over:
            self._stopped = True
            if self._requests:
                self._requests.muted = True
                self._process.kill("stopped")

    def release(self) -> None:
        if not self._used:
            self._used = self._over = True
            self._hand_back(True)

    def take_log(self, secrets: Iterable[str]) -> str:
        """The output so far of a job that serves many calls."""
        return "" if self._over else self._process.output.take(secrets)

    def renew(self, until: float) -> None:
        if not self._over and self._lease < until:
            self._process.renew(until)
            self._limit_passed |= time.monotonic() >= self._lease
            self._lease = until

    def put_off_timeout(self, seconds: float) -> None:
        """The job may run for this long from now, even past its timeout. A later call replaces that."""
        until = time.monotonic() + seconds
        if not self._over and self._deadline < math.inf and (self._is_put_off or until > self._deadline):
            self._is_put_off = until > self._deadline
            lease = None if self._lease == math.inf else self._lease
            self._process.limit(max(until, self._deadline), lease, self._memory)

    async def _attempt(
        self, job: Job, secret_arguments: list[str], requests: "CtxRequests", turn: large.Turn
    ) -> tuple[Report, bool]:
        token = self._start(job, secret_arguments)
        started = not self._process.writer.is_closing()  # else the job could not even be written
        try:
            limit = max_payload_bytes(self._settings)
            while True:
                with large.Turn(turn.owner) as for_request:
                    make_room = partial(self._make_room, turn, for_request)
                    if "report" in (frame := await self._process.receive(token, limit, make_room)).message:
                        break
                    await requests.take(frame)
                    del frame  # or its payload would be kept until the next one came
            final = _read_final_message(frame.message)
        except (EOFError, ProtocolError) as error:
            requests.muted = True
            ended = await self._process.end("garbled" if isinstance(error, ProtocolError) else "exited")
            return replace(self._explain(ended, job), started=started), False
        if self._stopped:
            return Report("stopped"), False
        reusable = self._lift_limits(final)
        await requests.begin_all()
        await requests.close()
        if final.progress:
            await requests.last_progress(final.progress)
        return await self._report(final, frame.payload, job.scrubber, turn.owner), reusable

    async def _make_room(
        self, for_result: large.Turn, for_request: large.Turn, message: dict[str, Any], size: int
    ) -> None:
        """Waits until there is memory for a large request or result."""
        if "report" not in message:
            await for_request.take(size)
            return
        # The skill has ended, so the wait for a turn must not count against its timeout.
        self._limit_passed |= time.monotonic() >= self._deadline
        self._deadline = math.inf
        self._process.limit(None, None if self._lease == math.inf else self._lease, self._memory)
        await for_result.take(size)

    def _start(self, job: Job, secret_arguments: list[str]) -> bytes:
        self._deadline = time.monotonic() + job.timeout
        self._lease = job.lease_until if job.rerunnable else math.inf
        self._process.limit(self._deadline, self._lease, self._memory)
        self._process.output.take()  # discards what the import printed, or a thread between calls
        attempt = {name: getattr(job, name) for name in _IDENTITY} | {"secrets": job.secrets}
        message = {
            "skill": self._skill.id,
            "attempt": attempt,
            "lease_until": job.lease_until,
            "secret_arguments": secret_arguments,
        }
        if job.prefetched:
            message["prefetched"] = job.prefetched
        token = os.urandom(16)
        self._process.send(Frame(token, message, job.arguments.encode()))
        return token

    def _lift_limits(self, final: "_FinalMessage") -> bool:
        """Lifts the job's limits, and returns whether the runner can be used again."""
        self._over, self._process.peak = True, final.peak
        if not final.reusable or final.peak > self._memory or self._skill.manifest.execute.is_single_use:
            self._process.kill()
            return False
        self._process.limit(None, None, self._memory if final.threads else None)
        # If a limit fell due before it was lifted, the watchdog may be killing the runner right now.
        return not self._limit_passed and time.monotonic() < min(self._deadline, self._lease)

    async def _report(self, final: "_FinalMessage", result: bytes, secrets: Scrubber, owner: str) -> Report:
        if final.kind == "lease_lost":
            return Report("lease_lost", started=False, message=_LEASE_LOST)
        if final.peak > self._memory:  # a spike between two of the watchdog's checks
            return self._out_of_memory()
        if final.kind != "result":
            return Report(**final.model_dump(exclude={"reusable", "threads", "peak", "progress"}))
        limits = self._settings.max_result_bytes, self._settings.max_nesting
        size = len(result) + sum(map(len, secrets.values))
        try:
            changed = await large.run(
                results.checked, result, *limits, self._skill.output, secrets, owner=owner, size=size
            )
        except Invalid as problem:
            return Report("invalid_output", message=str(problem))
        except offload.Stopped as stop:
            return Report("invalid_output", message=f"its result could not be checked: {stop}")
        return Report("result", result=(changed or result).decode())

    def _explain(self, ended: ProcessExit, job: Job) -> Report:
        match "stopped" if self._stopped else ended.reason:
            case "stopped":
                return Report("stopped")
            case "timeout":
                return Report("timeout", message=f"The skill was stopped after {job.timeout:.4g} s.")
            case "lease_lost":
                return Report("lease_lost", message=_LEASE_LOST)
            case "out_of_memory":
                return self._out_of_memory()
            case "garbled":
                return Report("crashed", message="The skill's process wrote garbage on its channel.")
            case "unanswered":
                return Report("crashed", message="The worker failed to answer a ctx request; see its log.")
        return Report("crashed", message=f"The skill's process {ended.describe()}.")

    def _out_of_memory(self) -> Report:
        advice = "Raise execute.memory_mb if it needs more."
        return Report("out_of_memory", message=f"The skill used more than {self._memory // MIB} MB. {advice}")

    async def _secret_arguments(self, job: Job, owner: str) -> list[str]:
        if not (schema := self._skill.input).has_secrets:
            return []
        return await large.run(_secrets_in, job.arguments, schema, owner=owner, size=len(job.arguments))


def _secrets_in(arguments: str, schema: InputSchema) -> list[str]:
    return schema.mask(json.loads(arguments))[1]


class CtxRequests:
    """Passes one attempt's `ctx` requests to `answer`, each in a task of its own, and sends the replies."""

    def __init__(self, process: SandboxedProcess, answer: Answer, settings: Settings, owner: str) -> None:
        self._process, self._answer, self._settings = process, answer, settings
        self._tasks: set[asyncio.Task[None]] = set()
        self._owner = owner
        self._streaming = asyncio.Lock()  # one value at a time, so a slow reader backs up only one piece
        self.muted = False

    async def take(self, frame: Frame) -> None:
        number = frame.message.get("request")
        # The runner enforces the limit. The margin is for answered requests whose tasks have not yet ended.
        if not isinstance(number, int) or len(self._tasks) >= 2 * MAX_REQUESTS_IN_FLIGHT:
            raise ProtocolError
        if isinstance(beside := frame.message.get("with_bytes"), dict):
            request = beside | {"bytes": frame.payload}
        else:
            request = await self._read(frame.payload)
        if isinstance(replay := frame.message.get("replay"), dict):
            request |= {"replay_keys": replay.get("keys"), "replay_used": replay.get("used")}
        if not self.muted:
            task = asyncio.create_task(self._serve(frame.token, number, request))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def begin_all(self) -> None:
        """A span or a progress report waits for no reply, so it may have been read together with the final message."""
        if self._tasks:
            await asyncio.sleep(0)

    async def close(self) -> None:
        self.muted = True
        if self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)

    async def last_progress(self, request: dict[str, Any]) -> None:
        """Records the progress that throttling held back. It may not fail a finished call, or delay it long."""
        with suppress(Exception):
            async with asyncio.timeout(1):
                await self._answer(await self._read(json.dumps({**request, "op": "progress"}).encode()))

    async def _read(self, payload: bytes) -> dict[str, Any]:
        limits = max_payload_bytes(self._settings), self._settings.max_nesting + ENVELOPE_LEVELS
        try:
            if len(payload) <= large.INLINE_BYTES:
                request = jsonvalues.decode(payload, "request", *limits)[0]
            else:
                request = await large.run(
                    parse_shallow, payload, *limits, owner=self._owner, size=len(payload)
                )
        except (Invalid, offload.Stopped):
            raise ProtocolError from None
        if not isinstance(request, dict):
            raise ProtocolError
        return request

    async def _serve(self, token: bytes, number: int, request: dict[str, Any]) -> None:
        try:
            answer = await self._answer(request)
            for path, pieces in answer.pop("attached", ()):
                await self._stream(token, {"reply": number, "at": path}, pieces)
            if isinstance(piece := answer.get("value"), bytes):  # of a file
                reply = Frame(token, {"reply": number, "bytes": True}, piece)
            else:
                reply = Frame(token, {"reply": number}, json.dumps(answer).encode())
        except Exception:
            # Kill, not refuse: the skill could catch a refusal and go on, though a child may have started.
            structlog.get_logger().exception("ctx_request_failed")
            self._process.kill("unanswered")
            return
        if request.get("op") == "progress":
            await asyncio.sleep(_PROGRESS_SECONDS)  # the runner sends no more progress until this reply
        await self._send(reply)

    async def _stream(self, token: bytes, message: dict[str, Any], pieces: AsyncIterator[bytes]) -> None:
        async with self._streaming:
            async for piece in pieces:
                await self._send(Frame(token, message, piece))
            await self._send(Frame(token, {**message, "last": True}))

    async def _send(self, frame: Frame) -> None:
        if not self.muted:
            self._process.send(frame)
            with suppress(OSError, RuntimeError):  # it has died, which the reader reports
                await self._process.writer.drain()


class _FinalMessage(BaseModel):
    """The last message of an attempt. Skill code shares the runner's process, so every field is validated."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    kind: Kind
    message: str = ""
    exception_type: str | None = None
    traceback: str | None = None
    retry_after: float | None = Field(None, ge=0)
    child_id: str | None = None
    provider: str | None = None

    reusable: bool = False
    threads: bool = False  # some are still running
    peak: int = 0  # bytes of memory
    progress: dict[str, Any] | None = None


def _read_final_message(message: dict[str, Any]) -> _FinalMessage:
    report = message.pop("report")
    # Only the supervisor may say that an attempt timed out or was stopped.
    if not isinstance(report, dict) or report.get("kind") in ("timeout", "stopped"):
        raise ProtocolError
    fields = {
        name: jsonvalues.storable(text) if isinstance(text, str) else text for name, text in report.items()
    }
    try:
        return _FinalMessage.model_validate(message | fields)
    except ValidationError:
        raise ProtocolError from None
