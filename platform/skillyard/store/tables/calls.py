"""Tables of calls and of the policies that govern them.

Users' JSON is `text`: `jsonb` would reorder keys and refuse NUL.
"""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    Table,
    Text,
    Uuid,
    false,
    text,
)
from sqlalchemy.dialects.postgresql import ARRAY

from skillyard.store.tables.columns import metadata, moment, required, stamped

_IN_TROUBLE = "attempts > 1 OR status IN ('failed', 'outcome_unknown')"


def _flag(name: str) -> Column[Any]:
    return required(name, Boolean, server_default=false())


def _counter(name: str) -> Column[Any]:
    return required(name, Integer, server_default="0")


def _of_call() -> Column[Any]:
    return Column("call_id", Uuid, ForeignKey("calls.id", ondelete="CASCADE"), primary_key=True)


def _partial(name: str, *columns: str, where: str, unique: bool = False) -> Index:
    return Index(name, *columns, unique=unique, postgresql_where=text(where))


installation = Table("installation", metadata, Column("digest_key", LargeBinary, primary_key=True))

sessions = Table(
    "sessions",
    metadata,
    Column("id", Uuid, primary_key=True),
    required("caller", Text),
    Column("user_id", Text),
    required("revision", BigInteger),
    required("pins", Text),
    Column("actions", ARRAY(Text)),
    stamped("created_at"),
    Index("sessions_in_order", "created_at"),
)

requests = Table(
    "requests",
    metadata,
    Column("id", Uuid, primary_key=True),
    required("caller", Text),
    Column("session_id", Uuid),
    Column("user_id", Text),
    required("revision", BigInteger),
    required("max_calls", Integer),
    required("max_depth", Integer),
    required("deadline_seconds", Double),
    _counter("calls_used"),
    _counter("calls_reserved"),
    _counter("rejections"),
    Column("traceparent", Text),
    stamped("created_at"),
    CheckConstraint("calls_reserved >= 0 AND calls_used + calls_reserved <= max_calls", name="budget_holds"),
    Index("requests_in_order", "created_at"),
    _partial("requests_of_session", "session_id", where="session_id IS NOT NULL"),
)

calls = Table(
    "calls",
    metadata,
    # Identity.
    Column("id", Uuid, primary_key=True),
    required("request_id", Uuid, ForeignKey("requests.id", ondelete="CASCADE")),
    Column("session_id", Uuid),
    Column("parent_id", Uuid),
    required("ancestors", ARRAY(Uuid)),
    required("caller", Text),
    required("key_id", Uuid),
    Column("user_id", Text),
    required("skill", Text),
    Column("version_id", BigInteger),
    Column("version", Text),
    Column("effects", Text),
    required("read_only", Boolean),
    Column("timeout_seconds", Double),
    required("traceparent", Text),
    Column("step", Text),
    Column("undoes", Uuid),
    Column("resend_of", Uuid),
    # Input. `arguments` is masked; `secrets` holds what was masked, until the call ends.
    Column("arguments", Text),
    Column("secrets", Text),
    Column("repairs", ARRAY(Text)),
    required("arguments_digest", LargeBinary),
    Column("sent_digest", LargeBinary),
    required("fingerprint", LargeBinary),
    required("occurrence", Integer),
    Column("idempotency_key", Text),
    Column("cache_key", LargeBinary),
    # State.
    required("status", Text),
    Column("lane", Text),
    _flag("limited"),
    Column("held_for", Text),
    Column("awaited", Integer),
    moment("run_at"),
    moment("published_at"),
    moment("start_by"),
    moment("deadline"),
    Column("progress", Text),
    Column("undoing", Text),
    Column("held_outcome", Text),
    # The present or last attempt. `claims` fences every write from a worker.
    _counter("claims"),
    _counter("attempts"),
    Column("worker", Text),
    _flag("resuming"),
    _flag("code_started"),
    _flag("cut_off"),
    moment("claimed_at"),
    moment("lease_until"),
    moment("stops_by"),
    # Outcome.
    Column("result", Text),
    Column("error_code", Text),
    Column("error", Text),
    _flag("stale"),
    _flag("cached"),
    stamped("created_at"),
    moment("started_at"),
    moment("finished_at"),
    CheckConstraint(
        "CASE WHEN finished_at IS NULL"
        " THEN status IN ('queued', 'running', 'waiting', 'awaiting_approval')"
        " ELSE status IN ('succeeded', 'failed', 'rejected', 'cancelled', 'outcome_unknown')"
        " AND secrets IS NULL END",
        name="ended_calls_are_stamped_and_hold_no_secrets",
    ),
    CheckConstraint("(status = 'running') = (lease_until IS NOT NULL)", name="running_calls_hold_a_lease"),
    CheckConstraint(
        "(status = 'succeeded') = (result IS NOT NULL)"
        " AND (finished_at IS NOT NULL AND status <> 'succeeded') = (error IS NOT NULL)",
        name="ended_calls_have_a_result_or_an_error",
    ),
    CheckConstraint("status <> 'rejected' OR attempts = 0", name="rejected_calls_never_ran"),
    CheckConstraint(
        "(held_outcome IS NOT NULL) = coalesce(undoing IN ('under_way', 'paused'), false)"
        " AND (held_outcome IS NULL OR status IN ('waiting', 'outcome_unknown'))",
        name="undoing_calls_hold_their_outcome",
    ),
    _partial("calls_undoing", "id", where="undoing = 'under_way'"),
    Index("calls_of_request", "request_id", "arguments_digest"),
    _partial(
        "calls_of_parent",
        "parent_id",
        "fingerprint",
        "occurrence",
        where="parent_id IS NOT NULL",
        unique=True,
    ),
    _partial("calls_by_key", "caller", "idempotency_key", where="idempotency_key IS NOT NULL", unique=True),
    # Both sides of the OR pick the same rows, so the planner can use the index for a query with either.
    _partial(
        "calls_open",
        "status",
        "skill",
        "id",
        where="finished_at IS NULL OR status IN ('queued', 'running', 'waiting', 'awaiting_approval')",
    ),
    _partial("calls_due", "run_at", where="run_at IS NOT NULL"),
    _partial("calls_unresolved", "arguments_digest", where="status = 'outcome_unknown'"),
    _partial("calls_unresolved_as_sent", "sent_digest", where="status = 'outcome_unknown'"),
    _partial("calls_resent", "resend_of", where="resend_of IS NOT NULL"),
    # For browsing the history. Ids rise with time, so each of these gives the newest first.
    Index("calls_in_order", "created_at"),
    Index("calls_of_skill", "skill", "id"),
    Index("calls_of_caller", "caller", "id"),
    _partial("calls_in_trouble", "id", where=_IN_TROUBLE),
    _partial("calls_of_skill_in_trouble", "skill", "id", where=_IN_TROUBLE),
    _partial("calls_of_user", "user_id", "id", where="user_id IS NOT NULL"),
    _partial("calls_of_session", "session_id", "id", where="session_id IS NOT NULL"),
    _partial(
        "calls_gone_wrong",
        "status",
        "id",
        where="status IN ('failed', 'rejected', 'cancelled', 'outcome_unknown')",
    ),
)

attempts = Table(
    "attempts",
    metadata,
    _of_call(),
    Column("number", Integer, primary_key=True),
    required("worker", Text),
    moment("started_at", nullable=False),
    moment("finished_at"),
    Column("error_code", Text),
    Column("traceback", Text),
    required("log", Text),
)

steps = Table(
    "steps",
    metadata,
    _of_call(),
    Column("name", Text, primary_key=True),
    Column("occurrence", Integer, primary_key=True),
    required("value", Text),
)

# `plan` may hold secrets, and is kept only while it may be needed.
undos = Table(
    "undos",
    metadata,
    _of_call(),
    required("parent_id", Uuid),
    required("skill", Text),
    Column("plan", Text),
    required("reserved", Integer),
    _flag("undone"),
    Column("undone_by", Text),
    Index("undos_of_parent", "parent_id"),
)

approvals = Table(
    "approvals",
    metadata,
    _of_call(),
    moment("expires_at", nullable=False),
    Column("decision", Text),
    Column("decided_by", Text),
    moment("decided_at"),
    Column("reason", Text),
    Column("original_arguments", Text),
)

breakers = Table(
    "breakers",
    metadata,
    Column("version_id", BigInteger, primary_key=True, autoincrement=False),
    Column("caller", Text, primary_key=True),  # empty for everyone's breaker
    Column("user_id", Text, primary_key=True),  # empty for that, and for a caller's calls without a user
    required("failures", Integer),
    stamped("first_failed_at"),
    stamped("last_failed_at"),
    moment("open_until"),
    Column("probe_id", Uuid),
)

rate_turns = Table(
    "rate_turns",
    metadata,
    _of_call(),
    Column("claim", Integer, primary_key=True),
    required("skill", Text),
    moment("at", nullable=False),
    required("taken", Boolean),
    Index("rate_turns_in_order", "skill", "at"),
)

cached_results = Table(
    "cached_results",
    metadata,
    Column("key", LargeBinary, primary_key=True),
    required("result", Text),
    stamped("stored_at"),
    moment("expires_at", nullable=False),
    Index("cached_results_by_expiry", "expires_at"),
)

memories = Table(
    "memories",
    metadata,
    Column("caller", Text, primary_key=True),
    Column("skill", Text, primary_key=True),
    Column("owner", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    required("value", Text),
    required("search_text", Text),
    stamped("updated_at"),
    Index("memories_of_owner", "owner"),
)

workers = Table(
    "workers",
    metadata,
    Column("name", Text, primary_key=True),
    required("queues", ARRAY(Text)),
    required("slots", Integer),
    required("busy", Integer),
    required("unenforced", ARRAY(Text)),
    required("leases", ARRAY(Uuid), server_default="{}"),  # the calls that it runs
    Column("paused_for", Text),  # why it takes no calls just now
    Column("memory_used", BigInteger),
    Column("memory_budget", BigInteger),
    moment("alive_until", nullable=False),
)
