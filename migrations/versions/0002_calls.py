"""Sessions, requests, calls and their policies, and the views over them."""

from alembic import op

revision = "0002"
down_revision = "0001"

TABLES = """
CREATE TABLE skillyard.installation (
    digest_key bytea NOT NULL,
    PRIMARY KEY (digest_key)
);

CREATE TABLE skillyard.sessions (
    id uuid NOT NULL,
    caller text NOT NULL,
    user_id text,
    revision bigint NOT NULL,
    pins text NOT NULL,
    actions text[],
    created_at timestamptz DEFAULT now() NOT NULL,
    PRIMARY KEY (id)
);
CREATE INDEX sessions_in_order ON skillyard.sessions (created_at);

CREATE TABLE skillyard.requests (
    id uuid NOT NULL,
    caller text NOT NULL,
    session_id uuid,
    user_id text,
    revision bigint NOT NULL,
    max_calls integer NOT NULL,
    max_depth integer NOT NULL,
    deadline_seconds float8 NOT NULL,
    calls_used integer DEFAULT 0 NOT NULL,
    calls_reserved integer DEFAULT 0 NOT NULL,
    rejections integer DEFAULT 0 NOT NULL,
    traceparent text,
    created_at timestamptz DEFAULT now() NOT NULL,
    PRIMARY KEY (id),
    CONSTRAINT budget_holds CHECK (calls_reserved >= 0 AND calls_used + calls_reserved <= max_calls)
);
CREATE INDEX requests_in_order ON skillyard.requests (created_at);
CREATE INDEX requests_of_session ON skillyard.requests (session_id) WHERE session_id IS NOT NULL;

CREATE TABLE skillyard.calls (
    id uuid NOT NULL,
    request_id uuid NOT NULL,
    session_id uuid,
    parent_id uuid,
    ancestors uuid[] NOT NULL,
    caller text NOT NULL,
    key_id uuid NOT NULL,
    user_id text,
    skill text NOT NULL,
    version_id bigint,
    version text,
    effects text,
    read_only boolean NOT NULL,
    timeout_seconds float8,
    traceparent text NOT NULL,
    step text,
    undoes uuid,
    arguments text,
    secrets text,
    repairs text[],
    arguments_digest bytea NOT NULL,
    fingerprint bytea NOT NULL,
    occurrence integer NOT NULL,
    idempotency_key text,
    cache_key bytea,
    status text NOT NULL,
    lane text,
    limited boolean DEFAULT false NOT NULL,
    held_for text,
    awaited integer,
    run_at timestamptz,
    published_at timestamptz,
    start_by timestamptz,
    deadline timestamptz,
    progress text,
    undoing text,
    held_outcome text,
    claims integer DEFAULT 0 NOT NULL,
    attempts integer DEFAULT 0 NOT NULL,
    worker text,
    resuming boolean DEFAULT false NOT NULL,
    code_started boolean DEFAULT false NOT NULL,
    cut_off boolean DEFAULT false NOT NULL,
    claimed_at timestamptz,
    lease_until timestamptz,
    stops_by timestamptz,
    result text,
    error_code text,
    error text,
    stale boolean DEFAULT false NOT NULL,
    cached boolean DEFAULT false NOT NULL,
    created_at timestamptz DEFAULT now() NOT NULL,
    started_at timestamptz,
    finished_at timestamptz,
    PRIMARY KEY (id),
    CONSTRAINT ended_calls_are_stamped_and_hold_no_secrets CHECK (CASE WHEN finished_at IS NULL THEN
        status IN ('queued', 'running', 'waiting', 'awaiting_approval') ELSE status IN ('succeeded',
        'failed', 'rejected', 'cancelled', 'outcome_unknown') AND secrets IS NULL END),
    CONSTRAINT running_calls_hold_a_lease CHECK ((status = 'running') = (lease_until IS NOT NULL)),
    CONSTRAINT ended_calls_have_a_result_or_an_error CHECK ((status = 'succeeded') = (result IS NOT
        NULL) AND (finished_at IS NOT NULL AND status <> 'succeeded') = (error IS NOT NULL)),
    CONSTRAINT rejected_calls_never_ran CHECK (status <> 'rejected' OR attempts = 0),
    CONSTRAINT undoing_calls_hold_their_outcome CHECK ((held_outcome IS NOT NULL) = coalesce(undoing
        IN ('under_way', 'paused'), false) AND (held_outcome IS NULL OR status IN ('waiting',
        'outcome_unknown'))),
    FOREIGN KEY(request_id) REFERENCES skillyard.requests (id) ON DELETE CASCADE
);
CREATE UNIQUE INDEX calls_by_key ON skillyard.calls (caller, idempotency_key) WHERE idempotency_key
    IS NOT NULL;
CREATE INDEX calls_due ON skillyard.calls (run_at) WHERE run_at IS NOT NULL;
CREATE INDEX calls_gone_wrong ON skillyard.calls (status, id) WHERE status IN ('failed', 'rejected',
    'cancelled', 'outcome_unknown');
CREATE INDEX calls_in_order ON skillyard.calls (created_at);
CREATE UNIQUE INDEX calls_of_parent ON skillyard.calls (parent_id, fingerprint, occurrence) WHERE
    parent_id IS NOT NULL;
CREATE INDEX calls_of_request ON skillyard.calls (request_id, arguments_digest);
CREATE INDEX calls_of_session ON skillyard.calls (session_id, id) WHERE session_id IS NOT NULL;
CREATE INDEX calls_of_skill ON skillyard.calls (skill, id);
CREATE INDEX calls_of_user ON skillyard.calls (user_id, id) WHERE user_id IS NOT NULL;
CREATE INDEX calls_open ON skillyard.calls (status, skill, id) WHERE finished_at IS NULL OR status
    IN ('queued', 'running', 'waiting', 'awaiting_approval');
CREATE INDEX calls_undoing ON skillyard.calls (id) WHERE undoing = 'under_way';
CREATE INDEX calls_unresolved ON skillyard.calls (arguments_digest) WHERE status =
    'outcome_unknown';

CREATE TABLE skillyard.attempts (
    call_id uuid NOT NULL,
    number integer NOT NULL,
    worker text NOT NULL,
    started_at timestamptz NOT NULL,
    finished_at timestamptz,
    error_code text,
    traceback text,
    log text NOT NULL,
    PRIMARY KEY (call_id, number),
    FOREIGN KEY(call_id) REFERENCES skillyard.calls (id) ON DELETE CASCADE
);

CREATE TABLE skillyard.steps (
    call_id uuid NOT NULL,
    name text NOT NULL,
    occurrence integer NOT NULL,
    value text NOT NULL,
    PRIMARY KEY (call_id, name, occurrence),
    FOREIGN KEY(call_id) REFERENCES skillyard.calls (id) ON DELETE CASCADE
);

CREATE TABLE skillyard.undos (
    call_id uuid NOT NULL,
    parent_id uuid NOT NULL,
    skill text NOT NULL,
    plan text,
    reserved integer NOT NULL,
    undone boolean DEFAULT false NOT NULL,
    undone_by text,
    PRIMARY KEY (call_id),
    FOREIGN KEY(call_id) REFERENCES skillyard.calls (id) ON DELETE CASCADE
);
CREATE INDEX undos_of_parent ON skillyard.undos (parent_id);

CREATE TABLE skillyard.approvals (
    call_id uuid NOT NULL,
    expires_at timestamptz NOT NULL,
    decision text,
    decided_by text,
    decided_at timestamptz,
    reason text,
    original_arguments text,
    PRIMARY KEY (call_id),
    FOREIGN KEY(call_id) REFERENCES skillyard.calls (id) ON DELETE CASCADE
);

CREATE TABLE skillyard.breakers (
    version_id bigint NOT NULL,
    failures integer NOT NULL,
    open_until timestamptz,
    probe_id uuid,
    PRIMARY KEY (version_id)
);

CREATE TABLE skillyard.rate_turns (
    call_id uuid NOT NULL,
    claim integer NOT NULL,
    skill text NOT NULL,
    at timestamptz NOT NULL,
    taken boolean NOT NULL,
    PRIMARY KEY (call_id, claim),
    FOREIGN KEY(call_id) REFERENCES skillyard.calls (id) ON DELETE CASCADE
);
CREATE INDEX rate_turns_in_order ON skillyard.rate_turns (skill, at);

CREATE TABLE skillyard.cached_results (
    key bytea NOT NULL,
    result text NOT NULL,
    stored_at timestamptz DEFAULT now() NOT NULL,
    expires_at timestamptz NOT NULL,
    PRIMARY KEY (key)
);
CREATE INDEX cached_results_by_expiry ON skillyard.cached_results (expires_at);

CREATE TABLE skillyard.memories (
    caller text NOT NULL,
    skill text NOT NULL,
    owner text NOT NULL,
    key text NOT NULL,
    value text NOT NULL,
    search_text text NOT NULL,
    updated_at timestamptz DEFAULT now() NOT NULL,
    PRIMARY KEY (caller, skill, owner, key)
);
CREATE INDEX memories_of_owner ON skillyard.memories (owner);

CREATE TABLE skillyard.workers (
    name text NOT NULL,
    queues text[] NOT NULL,
    slots integer NOT NULL,
    busy integer NOT NULL,
    unenforced text[] NOT NULL,
    alive_until timestamptz NOT NULL,
    PRIMARY KEY (name)
);
"""

# jsonb cannot hold NUL, so the views show U+FFFD in its place. An escaped backslash is respelled first,
# lest the text after it be taken for an escape.
VIEWS = r"""
CREATE FUNCTION history.as_jsonb(exact text) RETURNS jsonb LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN replace(replace(exact, '\\', '\u005c'), '\u0000', '\ufffd')::jsonb;

CREATE FUNCTION history.failure_class(error_code text) RETURNS text LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN CASE
    WHEN error_code IN ('invalid_arguments', 'skill_error', 'idempotency_conflict') THEN 'bad_arguments'
    WHEN error_code IN ('unknown_skill', 'skill_disabled') THEN 'unknown_skill'
    WHEN error_code IN ('timeout', 'deadline_exceeded') THEN 'timeout'
    WHEN error_code IN ('forbidden', 'undeclared_call', 'approval_denied', 'approval_expired') THEN 'permission'
    WHEN error_code IN ('budget_exceeded', 'depth_exceeded', 'repeated_call', 'rate_limited', 'overloaded',
        'unresolved_outcome') THEN 'limit'
    WHEN error_code IN ('exception', 'invalid_output', 'crashed', 'out_of_memory', 'replay_mismatch',
        'circuit_open') THEN 'skill_fault'
    WHEN error_code = 'worker_lost' THEN 'platform'
END;

CREATE VIEW history.calls AS
SELECT id, request_id, session_id, user_id, caller, parent_id, cardinality(ancestors) + 1 AS depth,
    skill, version, status, error_code, history.failure_class(error_code) AS failure_class,
    history.as_jsonb(error) ->> 'message' AS error_message,
    history.as_jsonb(error) -> 'details' AS error_details,
    history.as_jsonb(arguments) AS arguments, repairs, history.as_jsonb(result) AS result,
    step, undoes, attempts, cached, stale, substr(traceparent, 4, 32) AS trace_id, created_at, started_at, finished_at,
    (extract(epoch FROM started_at - created_at) * 1000)::float8 AS queue_ms,
    (extract(epoch FROM finished_at - started_at) * 1000)::float8 AS duration_ms
FROM skillyard.calls;
COMMENT ON VIEW history.calls IS 'Every call, root or nested, open or ended, rejected ones included.';

CREATE VIEW history.attempts AS
SELECT a.call_id, a.number, a.worker, a.started_at, coalesce(a.finished_at, c.finished_at) AS finished_at,
    a.error_code, a.traceback, a.log
FROM skillyard.attempts a JOIN skillyard.calls c ON c.id = a.call_id
UNION ALL
SELECT id, attempts, worker, claimed_at, NULL, NULL, NULL, '' FROM skillyard.calls c
WHERE status = 'running' AND finished_at IS NULL
    AND NOT EXISTS (SELECT FROM skillyard.attempts WHERE call_id = c.id AND number = c.attempts);
COMMENT ON VIEW history.attempts IS 'Every try at a call, with its traceback and what it logged or printed.';

CREATE VIEW history.requests AS
SELECT id, session_id, user_id, caller, max_calls, max_depth, calls_used, calls_reserved, deadline_seconds, revision,
    substr(traceparent, 4, 32) AS trace_id, created_at
FROM skillyard.requests;
COMMENT ON VIEW history.requests IS 'Every user turn, with its limits and how much of its budget it used.';

CREATE VIEW history.undos AS
SELECT u.call_id, u.parent_id, s.request_id, s.skill, u.skill AS undo_skill, c.id AS undo_call_id,
    c.status AS undo_status, u.undone, u.undone_by
FROM skillyard.undos u JOIN skillyard.calls s ON s.id = u.call_id
LEFT JOIN skillyard.calls c ON c.parent_id = u.parent_id AND c.undoes = u.call_id;
COMMENT ON VIEW history.undos IS 'Every step that names an undo, and whether it was undone.';

CREATE VIEW history.approvals AS
SELECT a.call_id, c.request_id, c.caller, c.user_id, c.skill, c.version,
    history.as_jsonb(c.arguments) AS arguments, history.as_jsonb(a.original_arguments) AS original_arguments,
    c.created_at AS requested_at, a.expires_at, a.decision, a.decided_by, a.decided_at, a.reason
FROM skillyard.approvals a JOIN skillyard.calls c ON c.id = a.call_id;
COMMENT ON VIEW history.approvals IS 'Every call that waited for a person, and what was decided.';
"""


def upgrade() -> None:
    connection = op.get_bind()
    connection.exec_driver_sql(TABLES)
    connection.exec_driver_sql(VIEWS)
    op.execute(
        "INSERT INTO skillyard.installation VALUES (uuid_send(gen_random_uuid()) || uuid_send(gen_random_uuid()))"
    )
