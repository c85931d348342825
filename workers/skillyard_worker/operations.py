"""Answers what a skill asks through `ctx`. The skill's messages are untrusted; who it is comes from the claim."""

import json
from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from skillyard.calls import journal, memory, permissions, transitions
from skillyard.calls.records import Call
from skillyard.calls.submissions import Submission
from skillyard.errors import Forbidden, SkillyardError, TooLarge, Unavailable
from skillyard.jsonvalues import dumps, encode, shorten, storable
from skillyard.store.database import until_available
from skillyard.undo import Plan

if TYPE_CHECKING:
    from skillyard_worker.attempt import Attempt

MAX_GATHERED = 10_000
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
    text: str = ""
    limit: int = Field(10, ge=1, le=1000)


Operation = CallOthers | RecallStep | RecordStep | Require | Progress | UseMemory
_OPERATION: TypeAdapter[Operation] = TypeAdapter(Annotated[Operation, Field(discriminator="op")])


class Operations:
    def __init__(self, attempt: "Attempt") -> None:
        self._attempt = attempt
        self._engine = attempt.engine
        self._occurrences: Counter[str] = Counter()
        self._steps = 0

    async def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        try:
            return {"value": await self._perform(_OPERATION.validate_python(request))}
        except ValidationError as error:
            first = error.errors()[0]
            return {"refused": f"ctx cannot use this {(first['loc'] or ['request'])[-1]}: {first['msg']}."}
        except SkillyardError as error:
            return {"refused": str(error)}

    async def _perform(self, operation: Operation) -> Any:
        match operation:
            case CallOthers():
                submissions = [child.submission() for child in operation.calls]
                return [_as_answer(child) for child in await self._attempt.children.call(submissions)]
            case RecallStep():
                name = f"step:{self._attempt.secrets.text(operation.name)}"
                occurrence = self._count(name)
                found, value = await until_available(lambda: self._recall(name, occurrence))
                return (
                    {"recorded": True, "value": value}
                    if found
                    else {"recorded": False, "occurrence": occurrence}
                )
            case RecordStep():
                return await until_available(lambda: self._record_step(operation))
            case Require():
                return await self._require(operation.action)
            case Progress():
                return await self._report_progress(operation)
            case UseMemory():
                name = f"memory:{self._engine.digests.of(self._checked(operation)).hex()}"
                occurrence = self._count(name)
                return await until_available(lambda: self._use_memory(operation, name, occurrence))

    def _count(self, name: str) -> int:
        self._steps += 1
        if self._steps > MAX_STEPS:
            raise TooLarge(f"A call may take {MAX_STEPS:,} steps and uses of memory at most.")
        self._occurrences[name] += 1
        return self._occurrences[name]

    async def _recall(self, name: str, occurrence: int) -> tuple[bool, Any]:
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
        text = encode(
            step.value,
            f"step {step.name!r}",
            max_bytes=settings.max_result_bytes,
            max_nesting=settings.max_nesting,
        )
        self._refuse_declared_secrets(text)
        async with journal.while_held(self._engine.database, self._attempt.call) as transaction:
            await journal.record(transaction, self._attempt.call, name, step.occurrence, text)

    def _refuse_declared_secrets(self, text: str) -> None:
        """Masking would hand a replay, or a later call, another value than was stored."""
        if self._attempt.secrets.text(text) != text:
            raise SkillyardError("This value holds a secret, and secrets are never stored. Leave it out.")

    def _checked(self, use: UseMemory) -> dict[str, Any]:
        described = use.model_dump(exclude={"value"}) | {"value": use.value}
        nesting = self._engine.settings.max_nesting
        encode(use.value, "the value to remember", max_bytes=memory.MAX_VALUE_BYTES, max_nesting=nesting)
        if use.action == "set":
            self._refuse_declared_secrets(dumps([use.key, use.value]))
        return described

    async def _use_memory(self, use: UseMemory, name: str, occurrence: int) -> Any:
        """A replay reads what was read before, and does not write again over what others have written since."""
        call = self._attempt.call
        async with journal.while_held(self._engine.database, call) as transaction:
            found, value = await journal.recall(transaction, call, name, occurrence)
            if found:
                return value
            store = memory.Memory(transaction, call, use.scope)
            match use.action:
                case "get":
                    value = await store.get(use.key)
                case "set":
                    await store.set(use.key, dumps(use.value))
                case "delete":
                    value = await store.delete(use.key)
                case "search":
                    value = await store.search(use.text, use.limit)
            await journal.record(transaction, call, name, occurrence, dumps(value))
            return value

    async def _require(self, action: str) -> None:
        skill = self._attempt.skill
        if action not in skill.manifest.execute.allowed_actions:
            raise Forbidden(
                f"{skill.name} requires {action}, which is not in its manifest's allowed_actions."
            )
        if permissions.missing_actions([action], *await self._attempt.children.standing()):
            raise Forbidden(f"{skill.name} requires {action}, which is not granted here.")

    async def _report_progress(self, progress: Progress) -> None:
        message = progress.message and shorten(storable(self._attempt.secrets.text(progress.message)), 1000)
        text = dumps({"done": progress.done, "total": progress.total, "message": message})
        try:
            await transitions.report_progress(self._engine.database, self._attempt.call, text)
        except Unavailable:
            return  # the next report replaces it anyway


def _as_answer(child: Call) -> dict[str, Any]:
    head = {"id": str(child.id), "status": child.status.value}
    if child.error:
        return {**head, "error": json.loads(child.error.text())}
    return {**head, "result": json.loads(child.result or "null")}
