"""Answers the real `ctx` in place of a supervisor, from fakes or, on a replay, from the first run's record."""

import json
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter, ValidationError

from skillyard.auth.keys import ungranted
from skillyard.errors import CallFailed, Code, Forbidden, SkillyardError
from skillyard.sdk.context import Message
from skillyard.sdk.jsonvalues import dumps, encode
from skillyard.store import memory
from skillyard.testing.fakes import ChildCall, call_fake, use_memory
from skillyard_worker import ctx_handlers

if TYPE_CHECKING:
    from skillyard.testing.offline import OfflineSkill

_OPERATION: TypeAdapter[ctx_handlers.Operation] = TypeAdapter(ctx_handlers.Operation)

# What was asked, in words, and how many times so far. Timing is no part of it, as on the platform.
Identity = tuple[str, int]
Record = dict[Identity, Any]


class OfflineLine:
    def __init__(self, skill: "OfflineSkill", replayed: Record | None) -> None:
        self._skill = skill
        self._replayed = replayed
        self._seen: Counter[str] = Counter()
        self._lock = threading.RLock()
        self.record: Record = {}
        self.calls: list[ChildCall] = []
        self.steps: list[tuple[str, Any]] = []
        self.progress_reports: list[tuple[float, float | None, str | None]] = []
        # The test's own mistake, or a stray replay. It is kept, since the skill may catch what it is told.
        self.fault: BaseException | None = None

    def ask(self, request: Message, on_reply: Callable[[Message], object]) -> None:
        with self._lock:
            try:
                # Through text, so that the skill shares no object with the record.
                reply = json.loads(dumps({"value": self._perform(_OPERATION.validate_python(request))}))
            except (SkillyardError, ValidationError) as refusal:
                reply = {"refused": str(refusal)}
        on_reply(reply)

    def progress(self, request: Message) -> None:
        self.progress_reports.append((request["done"], request["total"], request["message"]))

    def check_nothing_was_skipped(self) -> None:
        if skipped := self._unreached():
            raise AssertionError(f"The replay left out {skipped}. {_ADVICE}")

    def _perform(self, operation: ctx_handlers.Operation) -> Any:
        match operation:
            case ctx_handlers.CallOthers():
                return [self._call(child).as_answer() for child in operation.calls]
            case ctx_handlers.RecallStep():
                identity = self._identify(f"the step {operation.name}")
                if self._replayed and identity in self._replayed:
                    self._keep_step(operation.name, identity, self._replayed[identity])
                    return {"recorded": True, "value": self._replayed[identity]}
                return {"recorded": False, "occurrence": identity[1]}
            case ctx_handlers.RecordStep():
                self._refuse_secrets(operation.value)
                identity = (f"the step {operation.name}", operation.occurrence)
                self._keep_step(operation.name, identity, self._once(identity, lambda: operation.value))
            case ctx_handlers.Require():
                self._require(operation.action)
            case ctx_handlers.UseMemory():
                return self._use_memory(operation)
        return None

    def _call(self, child: ctx_handlers.Child) -> ChildCall:
        step = f" as {child.step}" if child.step else ""
        identity = self._identify(
            f"a call of {child.skill}{step} with {child.problem or _canonical(child.arguments)}"
        )
        undo = child.undo.plan() if child.undo else None
        call: ChildCall = self._once(identity, lambda: replace(self._call_anew(child), undo=undo))
        self.calls.append(call)
        return call

    def _call_anew(self, child: ctx_handlers.Child) -> ChildCall:
        skill, name = self._skill, child.skill
        for needed in [name, child.undo.skill] if child.undo else [name]:
            if needed not in skill.manifest.dependencies:
                message = f"{skill.manifest.name} may not call {needed}. Add it to `uses`."
                error = CallFailed(Code.UNDECLARED_CALL, message, status="rejected")
                return ChildCall(name, child.arguments, error=error)
        if child.problem:
            return ChildCall(
                name, None, error=CallFailed(Code.INVALID_ARGUMENTS, child.problem, status="rejected")
            )
        if name not in skill.fakes:
            raise self._fail(AssertionError(f"{name} was called, and has no fake. Add .fake({name!r}, ...)."))
        try:
            return call_fake(skill.fakes[name], name, child.arguments, skill.settings)
        except BaseException as error:  # pytest.fail is no Exception
            raise self._fail(error) from None

    def _use_memory(self, use: ctx_handlers.UseMemory) -> Any:
        nesting = self._skill.settings.max_nesting
        encode(use.value, "the value to remember", max_bytes=memory.MAX_VALUE_BYTES, max_nesting=nesting)
        if use.action == "set":
            self._refuse_secrets([use.key, use.value])
        entries = self._skill.memory(use.scope)
        asked = _canonical(use.model_dump(exclude={"op", "action"}, exclude_unset=True))
        identity = self._identify(f"memory.{use.action} with {asked}")
        return self._once(identity, lambda: json.loads(dumps(use_memory(entries, use))))

    def _require(self, action: str) -> None:
        manifest = self._skill.manifest
        if action not in manifest.execute.allowed_actions:
            raise Forbidden(
                f"{manifest.name} requires {action}, which is not in its manifest's allowed_actions."
            )
        if ungranted([action], self._skill.actions):
            raise Forbidden(f"{manifest.name} requires {action}, which is not granted here.")

    def _refuse_secrets(self, value: Any) -> None:
        if self._skill.scrubber.text(text := dumps(value)) != text:
            raise SkillyardError("This value holds a secret, and secrets are never stored. Leave it out.")

    def _keep_step(self, name: str, identity: Identity, value: Any) -> None:
        self.record[identity] = value
        self.steps.append((name, value))

    def _identify(self, what: str) -> Identity:
        self._seen[what] += 1
        return what, self._seen[what]

    def _once(self, identity: Identity, do: Callable[[], Any]) -> Any:
        if self._replayed is not None and identity not in self._replayed:
            before = (
                f" where the first run had {skipped}" if (skipped := self._unreached()) else ", which is new"
            )
            raise self._fail(AssertionError(f"The replay asked for {identity[0]}{before}. {_ADVICE}"))
        self.record[identity] = value = do() if self._replayed is None else self._replayed[identity]
        return value

    def _unreached(self) -> str | None:
        return next((what for what, nth in self._replayed or () if (what, nth) not in self.record), None)

    def _fail(self, error: BaseException) -> SkillyardError:
        self.fault = self.fault or error
        return SkillyardError("The test has failed.")


_ADVICE = "Put clocks, randomness and reads in ctx.step."


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True, ensure_ascii=False)
