"""Batches of tool calls, uses of built-in tools, and answers that MCP clients are owed."""

from alembic import op

revision = "0005"
down_revision = "0004"

TABLES = """
CREATE TABLE skillyard.batches (
    id uuid NOT NULL,
    caller text NOT NULL,
    idempotency_key text NOT NULL,
    fingerprint bytea NOT NULL,
    request_id uuid NOT NULL,
    refusals text,
    PRIMARY KEY (id),
    FOREIGN KEY(request_id) REFERENCES skillyard.requests (id) ON DELETE CASCADE
);
CREATE UNIQUE INDEX batches_by_key ON skillyard.batches (caller, idempotency_key);
CREATE INDEX batches_of_request ON skillyard.batches (request_id);

CREATE TABLE skillyard.builtin_uses (
    request_id uuid NOT NULL,
    tool text NOT NULL,
    digest bytea NOT NULL,
    times integer NOT NULL,
    PRIMARY KEY (request_id, tool, digest),
    FOREIGN KEY(request_id) REFERENCES skillyard.requests (id) ON DELETE CASCADE
);

CREATE TABLE skillyard.tickets (
    id text NOT NULL,
    caller text NOT NULL,
    digest bytea NOT NULL,
    holder bytea,
    taken_at timestamptz DEFAULT now() NOT NULL,
    PRIMARY KEY (id)
);
CREATE INDEX tickets_by_digest ON skillyard.tickets (digest);
CREATE INDEX tickets_by_holder ON skillyard.tickets (holder);
"""


def upgrade() -> None:
    op.get_bind().exec_driver_sql(TABLES)
