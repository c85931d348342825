"""The console's sign-ins, and the indexes that keep its pages quick."""

from alembic import op

revision = "0006"
down_revision = "0005"

TABLES = """
CREATE TABLE skillyard.console_sign_ins (
    hash bytea PRIMARY KEY,
    key_id uuid NOT NULL REFERENCES skillyard.api_keys ON DELETE CASCADE,
    expires_at timestamptz NOT NULL,
    notice text
);
CREATE INDEX console_sign_ins_by_expiry ON skillyard.console_sign_ins (expires_at);

CREATE TABLE skillyard.console_links (
    hash bytea PRIMARY KEY,
    key_id uuid NOT NULL REFERENCES skillyard.api_keys ON DELETE CASCADE,
    expires_at timestamptz NOT NULL
);
CREATE INDEX console_links_by_expiry ON skillyard.console_links (expires_at);

CREATE INDEX calls_in_trouble ON skillyard.calls (id)
    WHERE attempts > 1 OR status IN ('failed', 'outcome_unknown');
CREATE INDEX calls_of_skill_in_trouble ON skillyard.calls (skill, id)
    WHERE attempts > 1 OR status IN ('failed', 'outcome_unknown');
CREATE INDEX calls_of_caller ON skillyard.calls (caller, id);
CREATE INDEX routes_of_caller ON skillyard.routes (caller, created_at);
"""


def upgrade() -> None:
    op.get_bind().exec_driver_sql(TABLES)
