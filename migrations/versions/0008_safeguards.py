"""Resent calls, breakers for each user, and what a worker says of its own health."""

from alembic import op

revision = "0008"
down_revision = "0007"

TABLES = """
ALTER TABLE skillyard.workers
    ADD COLUMN leases uuid[] NOT NULL DEFAULT '{}',
    ADD COLUMN paused_for text, ADD COLUMN memory_used bigint, ADD COLUMN memory_budget bigint;

ALTER TABLE skillyard.calls ADD COLUMN resend_of uuid;
"""


def upgrade() -> None:
    op.get_bind().exec_driver_sql(TABLES)
