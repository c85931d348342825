"""A root call's end is told only to the orchestrator that waits for it."""

from alembic import op

revision = "0010"
down_revision = "0009"
oldest_revision = "0009"


def upgrade() -> None:
    op.execute("ALTER TABLE skillyard.calls ADD listener bigint")
