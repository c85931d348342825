"""Browsers that are signed in to the console, links that sign one in, and what keeps its pages quick."""

from sqlalchemy import (
    Column,
    ForeignKey,
    Index,
    LargeBinary,
    Table,
    Text,
    Uuid,
    text,
)

from skillyard.store.tables.calls import calls
from skillyard.store.tables.columns import metadata, moment, required
from skillyard.store.tables.search import routes

console_sign_ins = Table(
    "console_sign_ins",
    metadata,
    required("hash", LargeBinary, primary_key=True),
    required("key_id", Uuid, ForeignKey("api_keys.id", ondelete="CASCADE")),
    moment("expires_at", nullable=False),
    Column("notice", Text),
    Index("console_sign_ins_by_expiry", "expires_at"),
)

console_links = Table(
    "console_links",
    metadata,
    required("hash", LargeBinary, primary_key=True),
    required("key_id", Uuid, ForeignKey("api_keys.id", ondelete="CASCADE")),
    moment("expires_at", nullable=False),
    Index("console_links_by_expiry", "expires_at"),
)

_TROUBLE = text("attempts > 1 OR status IN ('failed', 'outcome_unknown')")
Index("calls_in_trouble", calls.c.id, postgresql_where=_TROUBLE)
Index("calls_of_skill_in_trouble", calls.c.skill, calls.c.id, postgresql_where=_TROUBLE)
Index("calls_of_caller", calls.c.caller, calls.c.id)
Index("routes_of_caller", routes.c.caller, routes.c.created_at)
