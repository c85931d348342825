"""Resent calls, breakers for each user, and what a worker says of its own health."""

from alembic import op

revision = "0008"
down_revision = "0007"

TABLES = """
ALTER TABLE skillyard.workers
    ADD COLUMN leases uuid[] NOT NULL DEFAULT '{}',
    ADD COLUMN paused_for text, ADD COLUMN memory_used bigint, ADD COLUMN memory_budget bigint;

ALTER TABLE skillyard.calls ADD COLUMN resend_of uuid, ADD COLUMN sent_digest bytea;
CREATE INDEX calls_unresolved_as_sent ON skillyard.calls (sent_digest) WHERE status = 'outcome_unknown';
CREATE INDEX calls_resent ON skillyard.calls (resend_of) WHERE resend_of IS NOT NULL;

-- An attempt that raised may have taken effect, as one that crashed may. `Retry` has the same code, and
-- is told apart by its message.
UPDATE skillyard.calls c SET cut_off = true
WHERE finished_at IS NULL AND effects = 'idempotent' AND EXISTS (
    SELECT FROM skillyard.attempts WHERE call_id = c.id AND error_code IS NOT NULL
        AND strpos(coalesce(traceback, ''), 'could not do its work just now') = 0);

ALTER TABLE skillyard.breakers
    ADD COLUMN caller text NOT NULL DEFAULT '', ADD COLUMN user_id text NOT NULL DEFAULT '',
    ADD COLUMN first_failed_at timestamptz NOT NULL DEFAULT now(),
    ADD COLUMN last_failed_at timestamptz NOT NULL DEFAULT now(),
    DROP CONSTRAINT breakers_pkey, ADD PRIMARY KEY (version_id, caller, user_id);
ALTER TABLE skillyard.breakers ALTER COLUMN caller DROP DEFAULT, ALTER COLUMN user_id DROP DEFAULT;

CREATE TABLE skillyard.recent_uses (
    counter bytea NOT NULL,
    at timestamptz NOT NULL,
    request_id uuid NOT NULL
);
CREATE INDEX recent_uses_in_order ON skillyard.recent_uses (counter, at);

CREATE OR REPLACE VIEW history.calls AS
SELECT id, request_id, session_id, user_id, caller, parent_id, cardinality(ancestors) + 1 AS depth,
    skill, version, status, error_code, history.failure_class(error_code) AS failure_class,
    history.as_jsonb(error) ->> 'message' AS error_message,
    history.as_jsonb(error) -> 'details' AS error_details,
    history.as_jsonb(arguments) AS arguments, repairs, history.as_jsonb(result) AS result,
    step, undoes, attempts, cached, stale, substr(traceparent, 4, 32) AS trace_id, created_at, started_at, finished_at,
    (extract(epoch FROM started_at - created_at) * 1000)::float8 AS queue_ms,
    (extract(epoch FROM finished_at - started_at) * 1000)::float8 AS duration_ms,
    resend_of
FROM skillyard.calls;
COMMENT ON COLUMN history.calls.resend_of IS
    'The earlier call whose outcome was unknown, and under whose idempotency key this one ran. The two are one effect.';

CREATE VIEW history.workers AS
SELECT name, queues, slots, busy, paused_for, memory_used, memory_budget
FROM skillyard.workers WHERE alive_until > now();
COMMENT ON VIEW history.workers IS 'Every live worker, as it last reported.';
COMMENT ON COLUMN history.workers.name IS 'As in history.attempts.worker.';
COMMENT ON COLUMN history.workers.queues IS 'The queues that it serves.';
COMMENT ON COLUMN history.workers.slots IS 'Its concurrency.';
COMMENT ON COLUMN history.workers.busy IS 'How many of its slots are in use.';
COMMENT ON COLUMN history.workers.paused_for IS 'Why it takes no calls just now. NULL if it does take them.';
COMMENT ON COLUMN history.workers.memory_used IS 'Bytes that it and all its processes hold.';
COMMENT ON COLUMN history.workers.memory_budget IS 'Bytes that it keeps within.';
COMMENT ON COLUMN history.alerts.kind IS 'sla, approval, unknown_outcome, no_worker or worker_paused.';
COMMENT ON COLUMN history.alerts.subject IS 'The skill, call, queue or worker that it is about.';
"""


def upgrade() -> None:
    op.get_bind().exec_driver_sql(TABLES)
