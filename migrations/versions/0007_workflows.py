"""Drafts, test runs, and the secrets that a key may put into them."""

from alembic import op

revision = "0007"
down_revision = "0006"

TABLES = """
ALTER TABLE skillyard.api_keys ADD COLUMN secrets text[] DEFAULT '{}' NOT NULL;

CREATE TABLE skillyard.drafts (
    id uuid PRIMARY KEY,
    name text,
    author text NOT NULL,
    source text NOT NULL,
    revision integer DEFAULT 1 NOT NULL,
    status text DEFAULT 'editing' NOT NULL,
    updated_at timestamptz DEFAULT now() NOT NULL,
    submitted_source text,
    submitted_key_id uuid,
    submitted_at timestamptz,
    decided_by text,
    comment text,
    CONSTRAINT only_what_was_submitted_is_decided CHECK (
        status = 'editing' OR status IN ('submitted', 'sent_back', 'published') AND submitted_source IS NOT NULL)
);
CREATE INDEX drafts_of_author ON skillyard.drafts (author);

CREATE TABLE skillyard.test_versions (
    id bigint PRIMARY KEY,
    request_id uuid NOT NULL,
    skill text NOT NULL,
    version text NOT NULL,
    manifest text NOT NULL,
    bundle_digest text NOT NULL,
    created_at timestamptz DEFAULT now() NOT NULL
);
"""


def upgrade() -> None:
    op.get_bind().exec_driver_sql(TABLES)
