"""One use of a runner: a job goes in, and a report comes out whatever the skill does."""

import json
import math
import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from skillyard.common import large, offload
from skillyard.common.settings import MIB, Settings
from skillyard.errors import Invalid
from skillyard.manifest.schemas import InputSchema
from skillyard.manifest.version import SkillVersion
from skillyard.sdk import jsonvalues
from skillyard_worker.isolation.child import Child, Garbled
from skillyard_worker.isolation.jobs import Answer, Job, Report
from skillyard_worker.isolation.reports import Ending, read_ending
from skillyard_worker.isolation.requests import Requests
from skillyard_worker.isolation.templates import max_payload_bytes
from skillyard_worker.isolation.watchdog.connection import Death
from skillyard_worker.isolation.wire import Frame

_IDENTITY = ("call_id", "request_id", "session_id", "user_id", "idempotency_key", "attempt", "deadline")
_LEASE_LOST = "The worker could not renew its lease on the call."


class Runner:
    """Good for one `run` or `release`. After that it does nothing, so a late `stop` hits no other call."""

    def __init__(
        self, child: Child, skill: SkillVersion, settings: Settings, hand_back: Callable[[bool], None]
    ) -> None:
        self._child, self._skill, self._settings, self._hand_back = child, skill, settings, hand_back
        self._memory = skill.manifest.execute.memory_mb * MIB
        self._requests: Requests | None = None
        self._deadline = self._lease = math.inf
        self._used = self._over = self._stopped = self._doomed = False

    async def run(self, job: Job, answer: Answer, turn: large.Turn | None = None) -> Report:
        """A large result takes `turn`, which the caller ends once it has recorded the result."""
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
        self._used, fit = True, False
        self._requests = Requests(self._child, answer, self._settings, turn.owner)
        try:
            try:
                secret_arguments = await self._secret_arguments(job, turn.owner)
            except offload.Stopped as stop:
                return Report("crashed", started=False, message=f"its arguments could not be masked: {stop}")
            if self._stopped:
                return Report("stopped", started=False)
            report, fit = await self._attempt(job, secret_arguments, self._requests, turn)
            if not fit:
                await self._child.end()
            return replace(report, log=self._child.output.take([*job.secrets.values(), *secret_arguments]))
        finally:
            self._over = True
            self._hand_back(fit)
            await self._requests.close()
            if not fit:
                await self._child.end()

    def stop(self) -> None:
        """Kill the job's whole tree at once. No `finally` of the skill's runs."""
        if not self._over:
            self._stopped = True
            if self._requests:
                self._requests.muted = True
                self._child.kill("stopped")

    def release(self) -> None:
        if not self._used:
            self._used = self._over = True
            self._hand_back(True)

    def renew(self, until: float) -> None:
        if not self._over and self._lease < until:
            self._child.renew(until)
            self._doomed |= time.monotonic() >= self._lease
            self._lease = until

    async def _attempt(
        self, job: Job, secret_arguments: list[str], requests: Requests, turn: large.Turn
    ) -> tuple[Report, bool]:
        token = self._start(job, secret_arguments)
        started = not self._child.writer.is_closing()  # else the job could not even be written
        try:
            limit = max_payload_bytes(self._settings)
            while True:
                with large.Turn(turn.owner) as for_request:
                    make_room = partial(self._make_room, turn, for_request)
                    if "report" in (frame := await self._child.receive(token, limit, make_room)).message:
                        break
                    await requests.take(frame)
                    del frame  # or its payload would be kept until the next one came
            ending = read_ending(frame.message)
        except (EOFError, Garbled) as error:
            requests.muted = True
            death = await self._child.end("garbled" if isinstance(error, Garbled) else "exited")
            return replace(self._explain(death, job), started=started), False
        if self._stopped:
            return Report("stopped"), False
        fit = self._rest(ending)
        await requests.close()
        if ending.progress:
            await requests.last_progress(ending.progress)
        return await self._report(ending, frame.payload, turn.owner), fit

    async def _make_room(
        self, for_result: large.Turn, for_request: large.Turn, message: dict[str, Any], size: int
    ) -> None:
        if "report" not in message:
            await for_request.take(size)
            return
        # The skill has ended, so the wait for a turn must not count against its timeout.
        self._doomed |= time.monotonic() >= self._deadline
        self._deadline = math.inf
        self._child.limit(None, None if self._lease == math.inf else self._lease, self._memory)
        await for_result.take(size)

    def _start(self, job: Job, secret_arguments: list[str]) -> bytes:
        self._deadline = time.monotonic() + job.timeout
        self._lease = job.lease_until if job.rerunnable else math.inf
        self._child.limit(self._deadline, self._lease, self._memory)
        self._child.output.take()  # what the import printed, or a thread between calls
        attempt = {name: getattr(job, name) for name in _IDENTITY} | {"secrets": job.secrets}
        message = {"attempt": attempt, "lease_until": job.lease_until, "secret_arguments": secret_arguments}
        token = os.urandom(16)
        self._child.send(Frame(token, message, job.arguments.encode()))
        return token

    def _rest(self, ending: Ending) -> bool:
        """Lift the job's limits. Whether the runner can be used again."""
        self._over = True
        if not ending.fit or ending.peak > self._memory:
            self._child.kill()
            return False
        self._child.limit(None, None, self._memory if ending.threads else None)
        # If a limit fell due before it was lifted, the watchdog may be killing the runner right now.
        return not self._doomed and time.monotonic() < min(self._deadline, self._lease)

    async def _report(self, ending: Ending, result: bytes, owner: str) -> Report:
        if ending.kind == "lease_lost":
            return Report("lease_lost", started=False, message=_LEASE_LOST)
        if ending.peak > self._memory:  # between two of the watchdog's rounds
            return self._out_of_memory()
        if ending.kind != "result":
            return Report(**ending.model_dump(exclude={"fit", "threads", "peak", "progress"}))
        limits = self._settings.max_result_bytes, self._settings.max_nesting
        try:
            changed = await large.run(
                jsonvalues.compact, result, "result", *limits, owner=owner, size=len(result)
            )
        except Invalid as problem:
            return Report("invalid_output", message=str(problem))
        except offload.Stopped as stop:
            return Report("invalid_output", message=f"its result could not be checked: {stop}")
        return Report("result", result=(changed or result).decode())

    def _explain(self, death: Death, job: Job) -> Report:
        match "stopped" if self._stopped else death.reason:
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
        return Report("crashed", message=f"The skill's process {death.describe()}.")

    def _out_of_memory(self) -> Report:
        message = (
            f"The skill used more than {self._memory // MIB} MB. Raise execute.memory_mb if it needs more."
        )
        return Report("out_of_memory", message=message)

    async def _secret_arguments(self, job: Job, owner: str) -> list[str]:
        if not (schema := self._skill.input).has_secrets:
            return []
        return await large.run(_secrets_in, job.arguments, schema, owner=owner, size=len(job.arguments))


def _secrets_in(arguments: str, schema: InputSchema) -> list[str]:
    return schema.mask(json.loads(arguments))[1]
