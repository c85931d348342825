"""Tables that make a model's tool calls safe to resend, and count its use of built-in tools."""

from sqlalchemy import Column, ForeignKey, Index, Integer, LargeBinary, Table, Text, Uuid

from skillyard.store.tables.columns import metadata, moment, required, stamped

batches = Table(
    "batches",
    metadata,
    Column("id", Uuid, primary_key=True),
    required("caller", Text),
    required("idempotency_key", Text),
    required("fingerprint", LargeBinary),
    required("request_id", Uuid, ForeignKey("requests.id", ondelete="CASCADE")),
    Column("refusals", Text),
    Index("batches_by_key", "caller", "idempotency_key", unique=True),
    Index("batches_of_request", "request_id"),
)

builtin_uses = Table(
    "builtin_uses",
    metadata,
    Column("request_id", Uuid, ForeignKey("requests.id", ondelete="CASCADE"), primary_key=True),
    Column("tool", Text, primary_key=True),
    Column("digest", LargeBinary, primary_key=True),
    required("times", Integer),
)

recent_uses = Table(
    "recent_uses",
    metadata,
    required("counter", LargeBinary),  # a digest of who is counted, and for what
    moment("at", nullable=False),
    required("request_id", Uuid),
    Index("recent_uses_in_order", "counter", "at"),
)

tickets = Table(
    "tickets",
    metadata,
    Column("id", Text, primary_key=True),
    required("caller", Text),
    required("digest", LargeBinary),
    Column("holder", LargeBinary),
    stamped("taken_at"),
    Index("tickets_by_digest", "digest"),
    Index("tickets_by_holder", "holder"),
)
