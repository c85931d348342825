"""Answers what a skill asks through `ctx`. The skill's messages are untrusted; who it is comes from the claim."""

import json
from collections import Counter
from collections.abc import AsyncIterator
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, Field, InstanceOf, TypeAdapter, ValidationError

from skillyard.calls import permissions
from skillyard.calls.submissions import Submission
from skillyard.common import large, offload
from skillyard.errors import Forbidden, SkillyardError, TooLarge, Unavailable
from skillyard.sdk.jsonvalues import Unparsed, dumps, encode, require_size, shorten, storable
from skillyard.sdk.undo import Plan
from skillyard.store import journal, memory, transitions, values
from skillyard.store.database import Queries, until_available
from skillyard.store.records import Call
from skillyard_worker.children import Asked
from skillyard_worker.isolation.outlines import MAX_GATHERED
from skillyard_worker.isolation.wire import ENVELOPE_BYTES

if TYPE_CHECKING:
    from skillyard_worker.attempt import Attempt

MAX_STEPS = 10_000

Name = Annotated[str, Field(min_length=1, max_length=256, pattern=r"^[^\x00]*$")]
Amount = Annotated[float, Field(allow_inf_nan=False)]


class Undo(BaseModel):
    skill: Name
    arguments: dict[str, Any]
    from_result: list[tuple[Annotated[list[str | int], Field(min_length=1)], list[str | int]]]

    def plan(self) -> Plan:
        return {"skill": self.skill, "arguments": self.arguments, "from_result": self.from_result}


class Child(BaseModel):
    skill: str
    arguments: Any = None
    problem: str | None = None
    step: Annotated[str, Field(max_length=1000, pattern=r"^[^\x00]*$")] | None = None
    undo: Undo | None = None

    def submission(self) -> Submission:
        undo = self.undo.plan() if self.undo else None
        return Submission(
            skill=self.skill, arguments=self.arguments, problem=self.problem, step=self.step, undo=undo
        )


class CallOthers(BaseModel):
    op: Literal["call"]
    calls: list[Child] = Field(max_length=MAX_GATHERED)


class CallUnparsed(BaseModel):
    """`CallOthers`, as a large request comes."""

    calls: list[InstanceOf[Unparsed]] = Field(max_length=MAX_GATHERED)


class RecallStep(BaseModel):
    op: Literal["step"]
    name: Name


class RecordStep(BaseModel):
    op: Literal["record_step"]
    name: Name
    occurrence: int = Field(ge=1, le=MAX_STEPS)
    value: Any


class Require(BaseModel):
    op: Literal["require"]
    action: Name


class Progress(BaseModel):
    op: Literal["progress"]
    done: int | Amount
    total: int | Amount | None = None
    message: str | None = None


class UseMemory(BaseModel):
    op: Literal["memory"]
    action: Literal["get", "set", "delete", "search"]
    scope: memory.Scope = "user"
    key: Name = "-"
    value: Any = None
    text: str = Field("", max_length=memory.MAX_VALUE_BYTES)
    limit: int = Field(10, ge=1, le=1000)


Operation = CallOthers | RecallStep | RecordStep | Require | Progress | UseMemory
_OPERATION: TypeAdapter[Operation] = TypeAdapter(Annotated[Operation, Field(discriminator="op")])
Reply = dict[str, Any]


class Operations:
    def __init__(self, attempt: "Attempt") -> None:
        self._attempt = attempt
        self._engine = attempt.engine
        self._occurrences: Counter[str] = Counter()
        self._steps = 0

    async def answer(self, request: dict[str, Any]) -> Reply:
        try:
            if request.get("op") == "call":
                return _as_reply(
                    await self._attempt.children.call(self._asked(request)), self._engine.database
                )
            return await self._perform(_OPERATION.validate_python(request))
        except ValidationError as error:
            first = error.errors()[0]
            return {"refused": f"ctx cannot use this {(first['loc'] or ['request'])[-1]}: {first['msg']}."}
        except SkillyardError as error:
            return {"refused": str(error)}
        except offload.Stopped as stop:
            return {"refused": f"This value could not be checked: {stop}."}

    def _asked(self, request: dict[str, Any]) -> list[Asked]:
        """Takes the calls out of the request, which is kept for as long as they run."""
        taken = {"op": "call", "calls": request.pop("calls", None)}
        if not (isinstance(calls := taken["calls"], list) and calls and isinstance(calls[0], Unparsed)):
            submissions = [child.submission() for child in CallOthers.model_validate(taken).calls]
            return [Asked(partial(_same, submission)) for submission in submissions]
        texts = [call.text for call in CallUnparsed.model_validate(taken).calls]
        # Its arguments and its undo may each be of the full size.
        if max(map(len, texts)) > 2 * self._engine.settings.max_arguments_bytes + ENVELOPE_BYTES:
            raise TooLarge("One of these calls is far over the limit on arguments.")
        return [Asked(partial(_submission, text), len(text)) for text in texts]

    async def _perform(self, operation: Operation) -> Reply:
        match operation:
            case RecallStep():
                name = f"step:{self._attempt.secrets.text(operation.name)}"
                occurrence = self._count(name)
                found, text = await until_available(lambda: self._recall(name, occurrence))
                if not found:
                    return {"value": {"recorded": False, "occurrence": occurrence}}
                if text is not None:
                    return {"value": {"recorded": True, "value": json.loads(text)}}
                attached = [(["value", "value"], self._recorded(name, occurrence))]
                return {"value": {"recorded": True}, "attached": attached}
            case RecordStep():
                await until_available(lambda: self._record_step(operation))
            case Require():
                await self._require(operation.action)
            case Progress():
                await self._report_progress(operation)
            case UseMemory():
                name = f"memory:{self._engine.digests.of(await self._checked(operation)).hex()}"
                occurrence = self._count(name)
                text = await until_available(lambda: self._use_memory(operation, name, occurrence))
                if text is None:
                    return {"attached": [(["value"], self._recorded(name, occurrence))]}
                return {"value": json.loads(text)}
        return {"value": None}

    def _recorded(self, name: str, occurrence: int) -> AsyncIterator[bytes]:
        return journal.pieces(self._engine.database, self._attempt.call, name, occurrence)

    def _count(self, name: str) -> int:
        self._steps += 1
        if self._steps > MAX_STEPS:
            raise TooLarge(f"A call may take {MAX_STEPS:,} steps and uses of memory at most.")
        self._occurrences[name] += 1
        return self._occurrences[name]

    async def _recall(self, name: str, occurrence: int) -> tuple[bool, str | None]:
        call = self._attempt.call
        return (
            await journal.recall(self._engine.database, call, name, occurrence)
            if call.claims > 1
            else (False, None)
        )

    async def _record_step(self, step: RecordStep) -> None:
        name, settings = f"step:{self._attempt.secrets.text(step.name)}", self._engine.settings
        if step.occurrence > self._occurrences[name]:
            raise SkillyardError("A step must be begun before it is recorded.")
        text = self._text_of(step.value, f"step {step.name!r}", settings.max_result_bytes)
        async with large.turn(self._attempt.owner, len(text)):
            await self._refuse_declared_secrets(text)
            async with journal.while_held(self._engine.database, self._attempt.call) as transaction:
                await journal.record(transaction, self._attempt.call, name, step.occurrence, text)

    def _text_of(self, value: Any, name: str, max_bytes: int) -> str:
        if not isinstance(value, Unparsed):
            return encode(value, name, max_bytes=max_bytes, max_nesting=self._engine.settings.max_nesting)
        require_size(value.text, name, max_bytes)
        return value.text

    async def _refuse_declared_secrets(self, text: str) -> None:
        """Masking would hand a replay, or a later call, another value than was stored."""
        secrets, owner = self._attempt.secrets, self._attempt.owner
        if not secrets.values:
            return
        if await large.run(secrets.occurs_in, text, owner=owner, size=len(text)):
            raise SkillyardError("This value holds a secret, and secrets are never stored. Leave it out.")

    async def _checked(self, use: UseMemory) -> dict[str, Any]:
        text = self._text_of(use.value, "the value to remember", memory.MAX_VALUE_BYTES)
        if use.action == "set":
            await self._refuse_declared_secrets(f"[{dumps(use.key)},{text}]")
        if isinstance(use.value, Unparsed):
            use.value = json.loads(text)
        return use.model_dump(exclude={"value"}) | {"value": use.value}

    async def _use_memory(self, use: UseMemory, name: str, occurrence: int) -> str | None:
        """The JSON that it gives, or None if that is large and must be read from the journal.

        A replay reads what was read before, and does not write again over what others have written since.
        """
        call = self._attempt.call
        async with journal.while_held(self._engine.database, call) as transaction:
            found, recorded = await journal.recall(transaction, call, name, occurrence)
            if found:
                return recorded
            store = memory.Memory(transaction, call, use.scope)
            match use.action:
                case "get":
                    text = await store.get(use.key)
                case "set":
                    text = "null"
                    await store.set(use.key, dumps(use.value))
                case "delete":
                    text = dumps(await store.delete(use.key))
                case "search":
                    text = await store.search(use.text, use.limit)
            await journal.record(transaction, call, name, occurrence, text)
            return text if len(text) <= large.INLINE_BYTES else None

    async def _require(self, action: str) -> None:
        skill = self._attempt.skill
        if action not in skill.manifest.execute.allowed_actions:
            raise Forbidden(
                f"{skill.name} requires {action}, which is not in its manifest's allowed_actions."
            )
        if permissions.missing_actions([action], *await self._attempt.children.standing()):
            raise Forbidden(f"{skill.name} requires {action}, which is not granted here.")

    async def _report_progress(self, progress: Progress) -> None:
        # Cut well past what is kept, so that a secret at the end of that is still recognised.
        start = progress.message and shorten(progress.message, large.INLINE_BYTES)
        message = start and shorten(storable(self._attempt.secrets.text(start)), 1000)
        text = dumps({"done": progress.done, "total": progress.total, "message": message})
        try:
            await transitions.report_progress(self._engine.database, self._attempt.call, text)
        except Unavailable:
            return  # the next report replaces it anyway


def _same(submission: Submission) -> Submission:
    return submission


def _submission(text: str) -> Submission:
    return Child.model_validate(json.loads(text)).submission()


def _as_reply(children: list[Call], database: Queries) -> Reply:
    ended: list[dict[str, Any]] = []
    attached = []
    for position, child in enumerate(children):
        ended.append({"id": str(child.id), "status": child.status.value})
        if child.error:
            ended[-1]["error"] = json.loads(child.error.text())
        elif values.is_result_unread(child):
            attached.append((["value", position, "result"], values.result(database, child, patient=True)))
        else:
            ended[-1]["result"] = json.loads(child.result or "null")
    return {"value": ended, "attached": attached}
