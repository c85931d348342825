"""Browsers that are signed in to the console, and links that sign one in."""

from sqlalchemy import Column, ForeignKey, Index, LargeBinary, Table, Text, Uuid

from skillyard.store.tables.columns import metadata, moment, required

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
