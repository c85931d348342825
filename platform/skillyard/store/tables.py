"""Every table, for building queries. A test compares them with the migrations. Only `history` is public.

Users' JSON is `text`: `jsonb` would reorder keys and refuse NUL.
"""

from typing import Any

from sqlalchemy import Column, Computed, Identity, MetaData, Table, false, func, text
from sqlalchemy.dialects.postgresql import ARRAY, JSONB
from sqlalchemy.schema import CheckConstraint, ForeignKey, Index, UniqueConstraint
from sqlalchemy.types import (
    BigInteger,
    Boolean,
    Date,
    DateTime,
    Double,
    Integer,
    Interval,
    LargeBinary,
    Numeric,
    SmallInteger,
    Text,
    Uuid,
)

metadata = MetaData(schema="skillyard")


def table(name: str, *definition: Any) -> Table:
    return Table(name, metadata, *definition)


def required(name: str, *definition: Any, **options: Any) -> Column[Any]:
    return Column(name, *definition, nullable=False, **options)


def moment(name: str, **options: Any) -> Column[Any]:
    return Column(name, DateTime(timezone=True), **options)


def stamped(name: str) -> Column[Any]:
    return moment(name, nullable=False, server_default=func.now())


def key(name: str, *definition: Any, **options: Any) -> Column[Any]:
    return Column(name, *definition, primary_key=True, **options)


def cascade(column: str) -> ForeignKey:
    """The row is deleted with the row that it refers to."""
    return ForeignKey(column, ondelete="CASCADE")


def flag(name: str) -> Column[Any]:
    return required(name, Boolean, server_default=false())


def counter(name: str) -> Column[Any]:
    return required(name, Integer, server_default="0")


def money(name: str) -> Column[Any]:
    return required(name, Numeric, server_default="0")


def encrypted(name: str, where: str = "true", **options: Any) -> Column[Any]:
    """Text from `Cipher.encrypt`, which `skillyard rotate-key` finds by this mark. Only rows `where` have any."""
    return Column(name, Text, info={"encrypted": where}, **options)


def of_call() -> Column[Any]:
    return key("call_id", Uuid, cascade("calls.id"))


def partial_index(name: str, *columns: Any, where: str, unique: bool = False) -> Index:
    return Index(name, *columns, unique=unique, postgresql_where=text(where))


def late_index(name: str, *columns: Any, where: str = "") -> Index:
    """An index on a table that may be large. `migrate` builds it after the migrations, without blocking writes."""
    return Index(name, *columns, postgresql_where=text(where) if where else None, info={"late": True})


def of_user(name: str) -> Index:
    return late_index(name, "user_id", "id", where="user_id IS NOT NULL")


# The registry and API keys

api_keys = table(
    "api_keys",
    key("id", Uuid),
    required("caller", Text),
    required("prefix", Text, unique=True),
    required("hash", LargeBinary, unique=True),
    required("roles", ARRAY(Text)),
    Column("actions", ARRAY(Text)),  # NULL grants every action.
    required("secrets", ARRAY(Text), server_default="{}"),
    stamped("created_at"),
    moment("expires_at"),
    moment("revoked_at"),
    # The most that its requests may ask for.
    Column("max_calls", Integer),
    Column("max_depth", Integer),
    Column("max_cost", Numeric),
    # For the key of a person: who they are to the OpenID provider, and what it last said of them.
    *(Column(name, Text) for name in ("issuer", "subject", "email", "name")),
    moment("signed_in_at"),
)

revisions = table("revisions", key("id", BigInteger, autoincrement=False), stamped("created_at"))

bundles = table("bundles", key("digest", Text), required("content", LargeBinary))

skills = table(
    "skills",
    key("name", Text),
    flag("disabled"),
    # The last build from a watched folder, so that a restart is not mistaken for an edit.
    Column("watched_digest", Text),
    partial_index("skills_disabled", "name", where="disabled"),
)

skill_versions = table(
    "skill_versions",
    key("id", BigInteger, Identity()),
    required("skill", Text, ForeignKey("skills.name")),
    required("version", Text),
    required("revision", BigInteger, ForeignKey("revisions.id")),
    required("digest", Text),
    required("bundle_digest", Text, ForeignKey("bundles.digest")),
    required("manifest", Text),
    Column("lock", Text),
    Column("owner", Text),
    # Copied from the manifest, so that the graph is resolved and checked without reading one.
    required("uses", JSONB),
    required("effects", Text),
    required("internal", Boolean),
    required("needs_approval", Boolean),
    required("cached", Boolean),
    Column("features", ARRAY(Text)),  # the keys that are not at their defaults, for older releases to check
    Column(
        "queue", Text, Computed("history.as_jsonb(manifest) #>> '{execute,queue}'::text[]", persisted=True)
    ),
    Column("sla", JSONB, Computed("history.as_jsonb(manifest) -> 'sla'::text", persisted=True)),
    stamped("published_at"),
    required("published_by", Text),
    UniqueConstraint("skill", "version"),
    Index("skill_versions_by_revision", "revision"),
)

# What any version of a skill has ever used: it finds the skills that a change can affect.
dependencies = table(
    "dependencies",
    key("skill", Text, ForeignKey("skills.name")),
    key("dependency", Text),
    Index("dependencies_by_dependency", "dependency"),
)

# Append-only. A row holds from its revision until the skill's next row.
releases = table(
    "releases",
    key("skill", Text, ForeignKey("skills.name")),
    key("revision", BigInteger, ForeignKey("revisions.id")),
    Column("live", BigInteger, ForeignKey("skill_versions.id")),  # NULL when retired.
    Column("candidate", BigInteger, ForeignKey("skill_versions.id")),
    required("percent", SmallInteger),
    required("rolled_back", ARRAY(BigInteger)),
    CheckConstraint("percent BETWEEN 0 AND 99", name="percent_is_a_share"),
    CheckConstraint(
        "CASE WHEN candidate IS NULL THEN percent = 0 ELSE live IS NOT NULL AND live <> candidate END",
        name="candidate_runs_beside_live",
    ),
    Index("releases_by_revision", "revision"),
)

audit = table(
    "audit",
    key("id", BigInteger, Identity()),
    stamped("created_at"),
    required("actor", Text),
    required("action", Text),
    required("subject", Text),
    required("details", JSONB),
    Column("revision", BigInteger, ForeignKey("revisions.id")),
    late_index("audit_of_subject", "subject", "id"),
)

# Calls and their policies

_IN_TROUBLE = "attempts > 1 OR status IN ('failed', 'outcome_unknown')"

CALLER_HASH = "hashtextextended(caller, 0::bigint)"
USER_HASH = "hashtextextended(COALESCE(user_id, ''::text), hashtextextended(COALESCE(tenant_id, ''::text), 0::bigint))"

# `key_check` is an empty text under the encryption key, by which a part knows that it has the right one.
# `public_url` is where users' browsers reach the orchestrators, for the links that workers make.
installation = table(
    "installation",
    key("digest_key", LargeBinary),
    Column("key_check", Text),
    Column("public_url", Text),
    Column("revisions", ARRAY(Text)),  # those whose code can run on the present schema
)

sessions = table(
    "sessions",
    key("id", Uuid),
    required("caller", Text),
    Column("tenant_id", Text),
    Column("user_id", Text),
    encrypted("context"),
    required("revision", BigInteger),
    required("pins", Text),
    Column("actions", ARRAY(Text)),
    stamped("created_at"),
    moment("expires_at"),
    Index("sessions_in_order", "created_at"),
    of_user("sessions_of_user"),
)

requests = table(
    "requests",
    key("id", Uuid),
    required("caller", Text),
    Column("session_id", Uuid),
    Column("tenant_id", Text),
    Column("user_id", Text),
    encrypted("context"),
    required("revision", BigInteger),
    required("max_calls", Integer),
    required("max_depth", Integer),
    required("deadline_seconds", Double),
    Column("max_cost", Numeric),
    money("cost_used"),
    counter("calls_used"),
    counter("calls_reserved"),
    counter("rejections"),
    Column("cancelled_by", Text),
    flag("is_unpinned"),  # a retry's: it has its own revision, and not its session's versions
    Column("traceparent", Text),
    stamped("created_at"),
    CheckConstraint("calls_reserved >= 0 AND calls_used + calls_reserved <= max_calls", name="budget_holds"),
    Index("requests_in_order", "created_at"),
    of_user("requests_of_user"),
    partial_index("requests_of_session", "session_id", where="session_id IS NOT NULL"),
)

_LINE = "skill", "held_for", text("(parent_id IS NULL)")

calls = table(
    "calls",
    # Identity.
    key("id", Uuid),
    required("request_id", Uuid, cascade("requests.id")),
    Column("session_id", Uuid),
    Column("parent_id", Uuid),
    required("ancestors", ARRAY(Uuid)),
    required("caller", Text),
    required("key_id", Uuid),
    Column("tenant_id", Text),
    Column("user_id", Text),
    required("skill", Text),
    Column("version_id", BigInteger),
    Column("version", Text),
    Column("effects", Text),
    required("read_only", Boolean),
    Column("timeout_seconds", Double),
    required("traceparent", Text),
    Column("span_attributes", Text),
    Column("step", Text),
    Column("undoes", Uuid),
    Column("resend_of", Uuid),
    Column("retry_of", Uuid),
    Column("retried_as", Uuid),
    # Input. `arguments` is masked; `secrets` holds what was masked, until the call ends.
    Column("arguments", Text),
    encrypted("secrets", where="finished_at IS NULL"),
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
    flag("limited"),
    flag("connects"),
    flag("has_callback"),
    Column("scheduled_for", Uuid),  # stands for its user, if `ctx.schedule` made it
    flag("picked"),
    Column("listener", BigInteger),
    Column("held_for", Text),
    required(
        "round", BigInteger, server_default="0"
    ),  # in the line for a permit, where each user has one call a round
    Column("awaited", Integer),
    moment("run_at"),
    moment("published_at"),
    moment("start_by"),
    moment("deadline"),
    Column("progress", Text),
    Column("undoing", Text),
    Column("held_outcome", Text),
    # The present or last attempt. `claims` fences every write from a worker.
    counter("claims"),
    counter("attempts"),
    counter("restarts"),
    counter("hand_backs"),
    Column("suspended_at_restart", Integer),  # `restarts` as it was when its running code last suspended
    Column("worker", Text),
    flag("resuming"),
    flag("code_started"),
    flag("cut_off"),
    moment("claimed_at"),
    moment("lease_until"),
    moment("stops_by"),
    # Outcome.
    Column("result", Text),
    Column("error_code", Text),
    Column("error", Text),
    flag("stale"),
    flag("cached"),
    money("cost"),
    stamped("created_at"),
    moment("ready_at"),  # when a wait before its first start ended
    moment("started_at"),
    moment("finished_at"),
    required("waited_seconds", Double, server_default="0"),
    moment("waited_until"),  # up to when that has been counted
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
    partial_index("calls_undoing", "id", where="undoing = 'under_way'"),
    Index("calls_of_request", "request_id", "arguments_digest"),
    partial_index(
        "calls_of_parent",
        "parent_id",
        "fingerprint",
        "occurrence",
        where="parent_id IS NOT NULL",
        unique=True,
    ),
    partial_index(
        "calls_by_key", "caller", "idempotency_key", where="idempotency_key IS NOT NULL", unique=True
    ),
    # Both sides of the OR pick the same rows, so the planner can use the index for a query with either.
    partial_index(
        "calls_open",
        "status",
        "skill",
        "id",
        where="finished_at IS NULL OR status IN ('queued', 'running', 'waiting', 'awaiting_approval')",
    ),
    late_index(
        "calls_waiting",
        "lane",
        "picked",
        *map(text, (CALLER_HASH, USER_HASH, "(parent_id IS NULL)")),
        "id",
        where="published_at IS NOT NULL",
    ),
    late_index("calls_held", *_LINE, "round", "id", where="held_for IS NOT NULL"),
    late_index(
        "calls_held_of_user", *_LINE, *map(text, (CALLER_HASH, USER_HASH)), "id", where="held_for IS NOT NULL"
    ),
    late_index("calls_scheduled", "scheduled_for", where="scheduled_for IS NOT NULL AND finished_at IS NULL"),
    partial_index("calls_due", "run_at", where="run_at IS NOT NULL"),
    partial_index("calls_unresolved", "arguments_digest", where="status = 'outcome_unknown'"),
    partial_index("calls_unresolved_as_sent", "sent_digest", where="status = 'outcome_unknown'"),
    partial_index("calls_resent", "resend_of", where="resend_of IS NOT NULL"),
    # For browsing the history. Ids rise with time, so each of these gives the newest first.
    Index("calls_in_order", "created_at"),
    Index("calls_of_skill", "skill", "id"),
    Index("calls_of_caller", "caller", "id"),
    partial_index("calls_in_trouble", "id", where=_IN_TROUBLE),
    partial_index("calls_of_skill_in_trouble", "skill", "id", where=_IN_TROUBLE),
    partial_index("calls_of_user", "user_id", "id", where="user_id IS NOT NULL"),
    late_index("calls_of_tenant", "tenant_id", "id", where="tenant_id IS NOT NULL"),
    # These two find the same call when it is sent again.
    late_index("calls_with_effects", "arguments_digest", "user_id", where="NOT read_only"),
    late_index(
        "calls_with_effects_as_sent", "sent_digest", "user_id", where="sent_digest <> arguments_digest"
    ),
    partial_index("calls_of_session", "session_id", "id", where="session_id IS NOT NULL"),
    partial_index(
        "calls_gone_wrong",
        "status",
        "id",
        where="status IN ('failed', 'rejected', 'cancelled', 'outcome_unknown')",
    ),
)

attempts = table(
    "attempts",
    of_call(),
    key("number", Integer),
    required("worker", Text),
    moment("started_at", nullable=False),
    moment("finished_at"),
    Column("error_code", Text),
    Column("traceback", Text),
    required("log", Text),
)

steps = table(
    "steps",
    of_call(),
    key("name", Text),
    key("occurrence", Integer),
    required("value", Text),
    moment("timed_out_at"),  # of a wait for an event or an answer that did not come
)

# The key under which a replay's runner is handed a step, or a child, whose `name` is its fingerprint.
replay_keys = table(
    "replay_keys", of_call(), key("name", Text), key("occurrence", Integer), required("key", Text)
)

# Partial output. `number` counts through the whole tree, and `identity` recognises a chunk that is replayed.
chunks = table(
    "chunks",
    key("root_id", Uuid),
    key("number", BigInteger),
    required("call_id", Uuid, cascade("calls.id")),
    required("attempt", Integer),
    required("identity", LargeBinary),
    required("data", Text),
    stamped("created_at"),
    Index("chunks_of_call", "call_id", "attempt", "identity", unique=True),
)

# What a call waits for, other than its children. A row counts only while its call is `waiting`.
waits = table(
    "waits",
    of_call(),
    key("number", Integer),
    required("line", ARRAY(Uuid)),  # the call's ancestors, and the call
    required("waiting_for", Text),
    required("needs_someone", Boolean),
    Column("topic", Text),
    moment("due_at"),
    Column("expiry", Text),  # the error that ends the call at `due_at`. With none, it is woken then
    required("time_left", Interval),  # until its deadline, when it began to wait
    required("created_at", DateTime(timezone=True), server_default=func.clock_timestamp()),
    Index("waits_below", "line", postgresql_using="gin", postgresql_with={"fastupdate": "off"}),
    Index("waits_by_topic", "topic"),
    Index("waits_due", "due_at"),
)

# A sleep, a wait for an event or a question, from its beginning until its outcome is in `steps`.
open_waits = table(
    "open_waits",
    of_call(),
    key("name", Text),
    key("occurrence", Integer),
    required("id", Uuid, unique=True, server_default=text("gen_random_uuid()")),
    required("request_id", Uuid),
    Column("address", Text),  # of the event
    Column("question", Text),  # with its schema
    flag("shown"),
    flag("withdrawn"),
    stamped("created_at"),
    moment("until", nullable=False),
    partial_index("open_waits_for_events", "address", "created_at", where="address IS NOT NULL"),
    partial_index("open_waits_for_answers", "request_id", where="question IS NOT NULL"),
)

# In the owner's columns, '' stands for none. The `value` of one that is taken has moved to its call's steps.
events = table(
    "events",
    key("id", Uuid),
    required("caller", Text),
    required("tenant_id", Text),
    required("user_id", Text),
    Column("name", Text),  # NULL if it came by a URL
    required("address", Text),
    Column("only_for", Uuid),  # the call whose URL it came by
    Column("idempotency_key", LargeBinary, unique=True),  # a digest, with its sender
    required("digest", LargeBinary),
    Column("value", Text),
    Column("taken_by", Uuid),
    stamped("created_at"),
    moment("expires_at", nullable=False),
    partial_index("events_kept", "address", "user_id", "created_at", where="taken_by IS NULL"),
    Index("events_of_user", "user_id"),
    Index("events_by_expiry", "expires_at"),
)

# `plan` may hold secrets, and is kept only while it may be needed.
undos = table(
    "undos",
    of_call(),
    required("parent_id", Uuid),
    required("skill", Text),
    encrypted("plan"),
    required("reserved", Integer),
    flag("undone"),
    Column("undone_by", Text),
    Index("undos_of_parent", "parent_id"),
)

approvals = table(
    "approvals",
    of_call(),
    moment("expires_at", nullable=False),
    Column("decision", Text),
    Column("decided_by", Text),
    moment("decided_at"),
    Column("reason", Text),
    Column("original_arguments", Text),
)

breakers = table(
    "breakers",
    key("version_id", BigInteger, autoincrement=False),
    key("caller", Text),  # empty for everyone's breaker
    key("tenant_id", Text),  # empty for none
    key("user_id", Text),  # empty for everyone's, and for a caller's calls without a user
    required("failures", Integer),
    stamped("first_failed_at"),
    stamped("last_failed_at"),
    moment("open_until"),
    Column("probe_id", Uuid),
)

# There is no foreign key to `calls`: erasing one user must not refill a limit that they shared with others.
rate_turns = table(
    "rate_turns",
    key("call_id", Uuid),
    key("claim", Integer),
    required("skill", Text),
    # Whose turn it is. Each is empty where the limit's `per` does not go that far, or the call has none.
    required("caller", Text, server_default=""),
    required("tenant_id", Text, server_default=""),
    required("user_id", Text, server_default=""),
    moment("at", nullable=False),
    required("taken", Boolean),
    Index("rate_turns_in_order", "skill", "caller", "tenant_id", "user_id", "at"),
)

quotas = table(
    "quotas",
    key("name", Text),
    required("per", Text),
    required("period", Text),
    Column("caller", Text),  # NULL binds every caller.
    Column("tenant_id", Text),  # NULL binds every tenant.
    Column("calls", BigInteger),
    Column("cost", Numeric),
    stamped("counted_since"),
)

# There is no foreign key to `quotas`, whose row every call would then lock.
quota_counters = table(
    "quota_counters",
    key("quota", Text),
    key("caller", Text),
    key("tenant_id", Text),  # empty for none, and for a quota per caller
    key("user_id", Text),  # empty for none, and for a quota that is not per user
    required("id", Uuid, unique=True, server_default=text("gen_random_uuid()")),  # stands for it in alerts
    moment("since", nullable=False),  # A counter from before its quota's present period counts as zero.
    required("calls", BigInteger),
    required("cost", Numeric),
    required("refused", Boolean),
)

cached_results = table(
    "cached_results",
    key("key", LargeBinary),
    required("result", Text),
    stamped("stored_at"),
    moment("expires_at", nullable=False),
    # Whose it is, with '' for none. NULL in what version 0.1.0 stored.
    Column("caller", Text),
    Column("tenant_id", Text),
    Column("user_id", Text),
    Column("files", ARRAY(Text)),  # those that the result names
    Index("cached_results_by_expiry", "expires_at"),
    late_index("cached_results_of_user", "user_id"),
)

# In the owner's columns, '' stands for none. `counted` is its part of the limits on what is stored.
files = table(
    "files",
    key("id", Text),
    required("caller", Text),
    required("tenant_id", Text),
    required("user_id", Text),
    required("name", Text),
    required("type", Text),
    required("size", BigInteger, server_default="0"),
    required("counted", BigInteger, server_default="0"),
    Column("sha256", Text),
    required("store", Text),
    required("state", Text, server_default="writing"),
    required("lifetime", Interval),
    stamped("created_at"),
    moment("expires_at", nullable=False),
    Index("files_of_user", "caller", "tenant_id", "user_id", "created_at"),
    Index("files_by_age", "created_at"),
    Index("files_by_expiry", "expires_at"),
)

file_pieces = table(
    "file_pieces",
    key("file_id", Text, cascade("files.id")),
    key("number", Integer),
    required("data", LargeBinary),
)

# The sum of each caller's `counted`, which a trigger keeps.
file_totals = table("file_totals", key("caller", Text), required("bytes", BigInteger))

# The files that a call was given, read or made. `step` is set for those that it saved, which a replay finds.
call_files = table(
    "call_files",
    of_call(),
    key("file_id", Text, cascade("files.id")),
    required("root_id", Uuid),
    required("made", Boolean),
    Column("step", Text),
    Index("call_files_of_file", "file_id"),
)

memories = table(
    "memories",
    key("caller", Text),
    key("skill", Text),
    key("owner", Text),
    key("key", Text),
    required("value", Text),
    required("search_text", Text),
    stamped("updated_at"),
    Index("memories_of_owner", "owner"),
    # An owner ends in `session:ID`, whatever its tenant.
    late_index("memories_of_session", text('"right"(owner, 44)')),
)

servers = table(
    "servers",  # each is a worker's lease on an MCP server
    key("id", Uuid),
    required("keys", ARRAY(Text)),
    required("worker", Text),
    moment("lease_until", nullable=False),
    Index("servers_by_key", "keys", postgresql_using="gin", postgresql_with={"fastupdate": "off"}),
)
workers = table(
    "workers",
    key("name", Text),
    required("queues", ARRAY(Text)),
    required("slots", Integer),
    required("busy", Integer),
    required("unenforced", ARRAY(Text)),
    required("leases", ARRAY(Uuid), server_default="{}"),  # the calls and servers that it runs
    Column("paused_for", Text),  # why it takes no calls just now
    Column("revision", Text),  # the last migration that its code has
    Column("memory_used", BigInteger),
    Column("memory_budget", BigInteger),
    moment("alive_until", nullable=False),
)

# Users' accounts with OAuth providers. `tenant_id` is empty for none.

providers = table(
    "providers",
    key("name", Text),
    required("settings", JSONB),
    encrypted("client_secret"),
    stamped("updated_at"),
)

connections = table(
    "connections",
    key("caller", Text),
    key("tenant_id", Text),
    key("user_id", Text),
    key("provider", Text, cascade("providers.name")),
    required("grant_id", Uuid),  # new with each consent or PUT, either of which may change the account
    counter("refreshes"),  # with `grant_id`, it tells one access token from the next
    required("scopes", ARRAY(Text)),
    encrypted("access_token"),  # NULL once it has been refused
    encrypted("refresh_token"),
    moment("expires_at"),
    stamped("connected_at"),
    stamped("obtained_at"),
    moment("refreshing_until"),  # a worker's lease on the refresh
    counter("failures"),  # of refreshes, in a row
    moment("retry_at"),
    Column("problem", Text),
)

# A connection on its way. Each stage has its own `secret`: the link's, the OAuth state, and the confirmation.
consents = table(
    "consents",
    key("secret", Text),  # a link's is kept as it is, to be shown again; the others as digests
    required("stage", Text),
    required("caller", Text),
    required("tenant_id", Text),
    required("user_id", Text),
    required("provider", Text, cascade("providers.name")),
    required("scopes", ARRAY(Text)),
    encrypted("payload"),  # the PKCE verifier, and then the tokens
    moment("expires_at", nullable=False),
    Index("consents_of_user", "caller", "tenant_id", "user_id", "provider"),
    partial_index(
        "consents_one_link", "caller", "tenant_id", "user_id", "provider", where="stage = 'link'", unique=True
    ),
    Index("consents_by_expiry", "expires_at"),
)

# Cron schedules. In the user's columns, '' stands for none.

schedules = table(
    "schedules",
    key("id", Uuid, server_default=text("gen_random_uuid()")),
    required("caller", Text),
    required("name", Text),
    required("key_id", Uuid),
    required("tenant_id", Text),
    required("user_id", Text),
    required("cron", Text),
    required("timezone", Text),
    required("skill", Text),
    required("arguments", Text),  # masked, as in `calls`
    encrypted("secrets"),
    encrypted("context"),
    encrypted("callback_url"),
    Column("files", ARRAY(Text)),  # those that its arguments name
    flag("overlap"),
    Column("max_calls", Integer),
    Column("max_depth", Integer),
    Column("max_cost", Numeric),
    Column("deadline_seconds", Double),
    moment("next_at"),
    moment("lease_until"),  # an orchestrator is firing it
    Column("call_id", Uuid),  # the last call that it made
    stamped("created_at"),
    Index("schedules_by_name", "caller", "name", unique=True),
    Index("schedules_of_user", "caller", "tenant_id", "user_id"),
    Index("schedules_due", "next_at"),
    Index("schedules_of_file", "files", postgresql_using="gin", postgresql_with={"fastupdate": "off"}),
)

firings = table(
    "firings",
    key("schedule_id", Uuid, cascade("schedules.id")),
    moment("due_at", primary_key=True),
    required("outcome", Text),
    Column("call_id", Uuid),
    Column("problem", Text),
)

# Search: skills' vectors, and the routing log

embeddings = table(
    "embeddings",
    key("model", Text),
    key("version_id", BigInteger, cascade("skill_versions.id")),
    # NULL while an orchestrator computes it, and empty if the model cannot read the skill.
    Column("vector", LargeBinary),
    moment("claimed_at", nullable=False),
)

routes = table(
    "routes",
    key("id", Uuid),
    required("caller", Text),
    Column("session_id", Uuid),
    Column("request_id", Uuid),
    Column("tenant_id", Text),
    Column("user_id", Text),
    required("query", Text),
    required("mode", Text),
    required("offered", ARRAY(Text)),
    required("candidates", JSONB),
    stamped("created_at"),
    Column("correct", Boolean),
    Column("expected", ARRAY(Text)),
    Column("comment", Text),
    moment("feedback_at"),
    Index("routes_in_order", "created_at"),
    of_user("routes_of_user"),
    Index("routes_of_caller", "caller", "created_at"),
    Index("routes_of_conversation", text("coalesce(session_id, request_id)"), "created_at"),
)

learned_examples = table(
    "learned_examples",
    key("id", BigInteger, Identity()),
    required("route_id", Uuid, cascade("routes.id")),
    required("caller", Text),
    required("tenant_id", Text),  # Empty for none.
    required("skill", Text),
    required("digest", Uuid),  # Of the query.
    stamped("created_at"),
    # The query's vector by each model that has been asked for one.
    required("models", ARRAY(Text), server_default="{}"),
    required("vectors", ARRAY(LargeBinary), server_default="{}"),
    Index("learned_examples_of_owner", "caller", "tenant_id", "id", postgresql_include=["skill", "digest"]),
    Index("learned_examples_of_route", "route_id"),
)

# Only calls that named their route. There is no foreign key to `calls`, which every call would pay for.
route_calls = table(
    "route_calls",
    key("call_id", Uuid),
    required("route_id", Uuid, cascade("routes.id")),
    Index("route_calls_of_route", "route_id"),
)

# Resends of a model's tool calls, and counts of its uses of tools

batches = table(
    "batches",
    key("id", Uuid),
    required("caller", Text),
    required("idempotency_key", Text),
    required("fingerprint", LargeBinary),
    required("request_id", Uuid, cascade("requests.id")),
    Column("refusals", Text),
    Index("batches_by_key", "caller", "idempotency_key", unique=True),
    Index("batches_of_request", "request_id"),
)

builtin_uses = table(
    "builtin_uses",
    key("request_id", Uuid, cascade("requests.id")),
    key("tool", Text),
    key("digest", LargeBinary),
    required("times", Integer),
)

recent_uses = table(
    "recent_uses",
    required("counter", LargeBinary),  # a digest of who is counted, and for what
    moment("at", nullable=False),
    required("request_id", Uuid),
    Index("recent_uses_in_order", "counter", "at"),
)

tickets = table(
    "tickets",
    key("id", Text),
    required("caller", Text),
    required("digest", LargeBinary),
    Column("holder", LargeBinary),
    stamped("taken_at"),
    Index("tickets_by_digest", "digest"),
    Index("tickets_by_holder", "holder"),
)

# Erasures of users' data

erasures = table(
    "erasures",
    key("id", Uuid),
    required("actor", Text),
    required("caller", Text),
    Column("tenant_id", Text),  # empty for none. This and `user_id` are NULL once it has ended.
    Column("user_id", Text),
    moment("settles_at", nullable=False),  # Nothing is deleted before then.
    required("deleted", JSONB, server_default="{}"),
    required("unresolved", JSONB, server_default="[]"),
    stamped("created_at"),
    moment("finished_at"),
    partial_index(
        "erasures_open", "caller", "tenant_id", "user_id", where="user_id IS NOT NULL", unique=True
    ),
)

# Keeps an erased call from being repeated. `id` is a digest, by the SQL function `mark`, of its idempotency key or
# of what its twins share. A trigger refuses a new call with such a key, as the index did while the call was there.
erased_calls = table(
    "erased_calls",
    key("id", Uuid),
    Column("call_id", Uuid),
    stamped("created_at"),
    Index("erased_calls_in_order", "created_at"),
)

# Workflows that are not published

drafts = table(
    "drafts",
    key("id", Uuid),
    Column("name", Text),
    required("author", Text),
    required("source", Text),
    required("revision", Integer, server_default="1"),
    required("status", Text, server_default="editing"),
    stamped("updated_at"),
    Column("submitted_source", Text),
    Column("submitted_key_id", Uuid),
    moment("submitted_at"),
    Column("decided_by", Text),
    Column("comment", Text),
    Column("based_on", Text),  # NAME@VERSION: what it was opened from, or was last published as
    # For lists, which must not parse each draft.
    Column("version", Text),
    Column("description", Text),
    Column("summary", Text),
    Column("merged", Text),  # NAME@VERSION: a later one than `based_on`, all of whose changes it has
    CheckConstraint(
        "status = 'editing' OR status IN ('submitted', 'sent_back', 'published') AND submitted_source IS NOT NULL",
        name="only_what_was_submitted_is_decided",
    ),
    Index("drafts_of_author", "author"),
)

draft_comments = table(
    "draft_comments",
    key("draft_id", Uuid, cascade("drafts.id")),
    key("number", Integer),
    required("author", Text),
    required("text", Text),
    flag("sends_back"),
    stamped("created_at"),
)

# The version that a test run executes. Once its request is gone, a later test run deletes it.
test_versions = table(
    "test_versions",
    key("id", BigInteger, autoincrement=False),
    required("request_id", Uuid),
    required("skill", Text),
    required("version", Text),
    required("manifest", Text),
    required("bundle_digest", Text),
    stamped("created_at"),
)

# Statistics and alerts

# Ends of calls that are not yet rolled up. A trigger appends them; there is no index, to keep that cheap.
endings = table(
    "endings",
    required("call_id", Uuid),
    required("weight", SmallInteger),  # -1 takes back an outcome that has since been settled.
    required("is_first", Boolean),
    required("skill", Text),
    Column("version", Text),
    Column("lane", Text),
    required("status", Text),
    Column("error_code", Text),
    moment("created_at", nullable=False),  # or the call's `ready_at`
    moment("started_at"),
    moment("finished_at", nullable=False),
    Column("caller", Text),
    Column("tenant_id", Text),
    Column("user_id", Text),
    money("cost"),
    required("waited_seconds", Double, server_default="0"),
)

# Ended calls and their cost by day, in UTC. In the key, '' stands for none.
usage = table(
    "usage",
    key("day", Date),
    key("caller", Text),
    key("tenant_id", Text),
    key("user_id", Text),
    key("skill", Text),
    required("calls", BigInteger),
    required("refused", BigInteger),
    required("cost", Numeric),
)

# Ended calls by minute, hour and day. In a key, '' and bucket -1 stand for none, and the skill '*' for all.
tallies = table(
    "tallies",
    key("grain", Text),
    moment("at", primary_key=True),
    key("skill", Text),
    key("version", Text),
    key("status", Text),
    key("error_code", Text),
    key("bucket", SmallInteger),
    required("calls", BigInteger),
    required("total_ms", Double),
)

# What Prometheus counts. These only ever rise.
counters = table(
    "counters",
    key("name", Text),
    key("subject", Text),
    key("label", Text),
    required("count", BigInteger),
    required("total_ms", Double),
    money("cost"),
)

alerts = table(
    "alerts",
    key("id", Uuid, server_default=text("gen_random_uuid()")),
    required("kind", Text),
    required("subject", Text),
    Column("skill", Text),
    Column("owner", Text),
    required("summary", Text),
    required("details", JSONB),
    stamped("since"),
    moment("fired_at"),
    moment("recovered_at"),
    partial_index("alerts_open", "kind", "subject", unique=True, where="recovered_at IS NULL"),
    partial_index("alerts_recovered", "recovered_at", where="recovered_at IS NOT NULL"),
)

# `url` is NULL once its receiver has answered 410.
callbacks = table("callbacks", of_call(), encrypted("url"))

callback_secrets = table(
    "callback_secrets",
    key("caller", Text),
    encrypted("secret", nullable=False),
    encrypted("previous"),
    moment("previous_until"),
)

# A message is an alert's, or a callback for a call of `caller`. Triggers write the callbacks.
outbox = table(
    "outbox",
    key("id", BigInteger, Identity()),
    Column("alert_id", Uuid, cascade("alerts.id")),
    Column("call_id", Uuid, cascade("callbacks.call_id")),
    Column("caller", Text),
    required("event", Text),
    required("body", Text),
    stamped("created_at"),
    counter("attempts"),
    moment("due_at"),  # NULL once it is delivered or given up.
    moment("delivered_at"),
    Column("problem", Text),
    Index("outbox_of_alert", "alert_id", "event", unique=True),
    late_index("outbox_of_call", "call_id", where="call_id IS NOT NULL"),
    late_index("outbox_of_caller", "caller", "due_at", where="due_at IS NOT NULL"),
    partial_index("outbox_due", "due_at", where="due_at IS NOT NULL"),
)

# The console's sign-ins


def _tokens(name: str, *more: Column[Any]) -> Table:
    key_id, expiry = required("key_id", Uuid, cascade("api_keys.id")), moment("expires_at", nullable=False)
    return table(
        name, key("hash", LargeBinary), key_id, expiry, *more, Index(f"{name}_by_expiry", "expires_at")
    )


console_sign_ins = _tokens("console_sign_ins", Column("notice", Text))
console_links = _tokens("console_links")
