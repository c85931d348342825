"""A call, its outcome and its attempts, as the database holds them."""

import json
import os
import time
from dataclasses import dataclass, field, fields
from datetime import datetime
from decimal import Decimal
from enum import StrEnum
from typing import Any, NamedTuple, Self
from uuid import UUID

from skillyard.common import large
from skillyard.errors import Code, Rejection
from skillyard.sdk.amounts import ZERO
from skillyard.sdk.jsonvalues import dumps, shorten, storable
from skillyard.sdk.statuses import NEED_SOMEONE, Status

MAX_MESSAGE_LENGTH = 4000


class User(NamedTuple):
    """Whom a call is for, and whose its files, tokens and counts are. Calls that leave out the same ids share one."""

    caller: str
    tenant_id: str | None
    user_id: str | None

    @property
    def columns(self) -> dict[str, Any]:
        """For the tables whose key these are part of, where an id that is left out is empty."""
        return {"caller": self.caller, "tenant_id": self.tenant_id or "", "user_id": self.user_id or ""}


class Undoing(StrEnum):
    ARMED = "armed"  # a child names an undo
    UNDER_WAY = "under_way"  # its code is over, and its outcome is held until the undos below it have run
    PAUSED = "paused"  # for a person
    OVER = "over"


@dataclass(frozen=True, slots=True)
class Error:
    code: Code
    message: str
    retryable: bool = False
    details: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, rejection: Rejection) -> Self:
        return cls(rejection.code, str(rejection), rejection.retryable, rejection.details)

    @classmethod
    def parse(cls, text: str) -> Self:
        stored = json.loads(text)
        return cls(Code(stored["code"]), stored["message"], stored["retryable"], stored["details"])

    def text(self) -> str:
        message = shorten(storable(self.message), MAX_MESSAGE_LENGTH)
        stored = {"code": self.code, "message": message, "retryable": self.retryable, "details": self.details}
        # Details may quote a model's field names, lone surrogates and all.
        return dumps(stored).encode(errors="replace").decode()


@dataclass(frozen=True, slots=True)
class Outcome:
    """How a call ends."""

    status: Status
    result: str | None = None
    error: Error | None = None
    stale: bool = False
    is_fault: bool = False  # the skill itself is to blame, so its breaker counts it

    @classmethod
    def parse(cls, text: str) -> Self:
        status, result, error, stale = json.loads(text)
        return cls(Status(status), result, error and Error.parse(error), stale)

    def text(self) -> str:
        return dumps([self.status, self.result, self.error and self.error.text(), self.stale])


@dataclass(frozen=True, slots=True)
class AttemptEnd:
    """What is written down about one run of an attempt."""

    error_code: Code | None = None
    traceback: str | None = None
    log: str = ""
    runner_stopped: bool = True  # False when nobody saw it stop


@dataclass(kw_only=True)
class Call:
    id: UUID
    request_id: UUID
    session_id: UUID | None
    ancestors: list[UUID]
    caller: str
    key_id: UUID
    tenant_id: str | None
    user_id: str | None
    skill: str
    traceparent: str
    fingerprint: bytes  # tells whether a resend or a replay asks for this same call
    arguments_digest: bytes
    created_at: datetime
    read_at: datetime  # the database's clock when this was read
    occurrence: int = 1
    span_attributes: str | None = None  # JSON: the model's id for the call, and MCP's attributes
    step: str | None = None  # where in its parent it was made, if the parent says
    undoes: UUID | None = None  # the step whose undo this call is, or is a part of
    resend_of: UUID | None = None  # the earlier call whose idempotency key this one runs under
    retry_of: UUID | None = None  # the failed call that this one runs again
    retried_as: UUID | None = None  # its latest retry
    sent_digest: bytes | None = None  # of the arguments before defaults and edits, if it has effects
    version_id: int | None = None
    version: str | None = None
    effects: str | None = None
    read_only: bool = False
    timeout_seconds: float | None = None
    repairs: list[str] | None = None
    cache_key: bytes | None = None

    status: Status = Status.QUEUED
    lane: str | None = None  # its Celery queue
    limited: bool = False  # its skill has a rate or concurrency limit, or an MCP server
    connects: bool = False  # its skill needs tokens of its user's
    picked: bool = False  # a worker is about to claim it, so no other slot is given to it
    listener: int | None = None  # the one process that is told of a root call's end, or else all are
    held_for: str | None = None  # the limit that is holding it back
    run_at: datetime | None = None  # when it is next due, or when its approval expires
    published_at: datetime | None = None  # when its message was last sent
    start_by: datetime | None = None  # set if an ancestor cannot suspend, and so cannot wait for long
    deadline: datetime | None = None
    progress: str | None = None
    undoing: str | None = None
    held_outcome: str | None = None

    claims: int = 0  # the fencing token: a worker's write must name the latest claim
    attempts: int = 0
    restarts: int = 0  # how often its code was left to start anew: by a retry or a hand-back, not a wait
    hand_backs: int = 0  # how often it was queued again at no cost, since it last suspended
    cost: Decimal = ZERO  # its own, without its children's
    worker: str | None = None
    resuming: bool = False  # its next claim continues the same attempt
    code_started: bool = False
    cut_off: bool = False  # an earlier attempt may have taken effect
    lease_until: datetime | None = None
    stops_by: datetime | None = None  # when its code will have stopped, even if nobody sees it stop

    error: Error | None = None
    stale: bool = False
    cached: bool = False
    started_at: datetime | None = None
    finished_at: datetime | None = None
    waited_seconds: float = 0  # in which it, or a call below it, slept or waited for an event or a person

    # These may be large, and are read only where they are needed.
    arguments: str | None = None
    secrets: str | None = None  # encrypted
    context: str | None = None  # its request's, encrypted
    result: str | None = None
    needs_approval: bool = False
    waiting_for: str | None = None  # JSON

    @classmethod
    def from_row(cls, row: dict[str, Any]) -> Self:
        row["status"] = Status(row["status"])
        row["error"] = row["error"] and Error.parse(row["error"])
        return cls(**row)

    def replace(self, **changes: Any) -> Self:
        """A much quicker `dataclasses.replace`, for the paths that every call takes. It checks no names."""
        copy = object.__new__(type(self))
        copy.__dict__ = self.__dict__ | changes
        return copy

    @property
    def parent_id(self) -> UUID | None:
        return self.ancestors[-1] if self.ancestors else None

    @property
    def root_id(self) -> UUID:
        return self.ancestors[0] if self.ancestors else self.id

    @property
    def depth(self) -> int:
        return len(self.ancestors) + 1

    @property
    def user(self) -> User:
        return User(self.caller, self.tenant_id, self.user_id)

    @property
    def owner(self) -> str:
        """Whose turn it is when one of its large values must be read or checked."""
        return large.owner_of(self.caller, self.tenant_id, self.user_id)

    @property
    def queue(self) -> str | None:
        return self.lane

    @property
    def has_ended(self) -> bool:
        return self.finished_at is not None

    @property
    def duration(self) -> float | None:
        """Seconds from its first start to its end, or so far, less the waits that have ended."""
        if self.started_at is None:
            return None
        return ((self.finished_at or self.read_at) - self.started_at).total_seconds() - self.waited_seconds

    @property
    def needs_someone(self) -> bool:
        """It, or a call below it, waits for a person."""
        kind = self.waiting_for and json.loads(self.waiting_for)["kind"]
        return self.needs_approval or kind in NEED_SOMEONE

    def sleeps_beyond(self, seconds: float) -> bool:
        wait = json.loads(self.waiting_for or "{}")
        return (
            wait.get("kind") == "time" and self.seconds_until(datetime.fromisoformat(wait["until"])) > seconds
        )

    @property
    def last_start(self) -> datetime:
        """The latest moment at which an attempt may begin."""
        return min(moment for moment in (self.start_by, self.deadline) if moment)

    @property
    def is_due(self) -> bool:
        return self.status == Status.QUEUED and self.seconds_until(self.run_at) <= 0

    @property
    def is_in_doubt(self) -> bool:
        """Whether ending it now would leave nobody knowing if its effect happened."""
        return self.effects != "none" and (self.code_started or self.cut_off or self.resuming)

    def seconds_until(self, moment: datetime | None) -> float:
        return (moment - self.read_at).total_seconds() if moment else 0.0


_ON_DEMAND = {"arguments", "secrets", "context", "result", "needs_approval", "waiting_for", "read_at"}
FIELDS = [item.name for item in fields(Call) if item.name not in _ON_DEMAND]

COLUMNS = ", ".join(f"c.{name}" for name in FIELDS) + ", clock_timestamp() AS read_at"
"""The SQL that selects a `Call` from `calls AS c`."""


def new_id() -> UUID:
    """A version 7 UUID: new rows land together at the end of an index, and sort by age."""
    milliseconds, nanoseconds = divmod(time.time_ns(), 1_000_000)
    fraction = nanoseconds * 4096 // 1_000_000
    randomness = int.from_bytes(os.urandom(8)) >> 2
    return UUID(int=milliseconds << 80 | 7 << 76 | fraction << 64 | 2 << 62 | randomness)
