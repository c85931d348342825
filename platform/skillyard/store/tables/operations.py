"""Statistics and alerts."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Identity,
    Index,
    Integer,
    SmallInteger,
    Table,
    Text,
    Uuid,
    text,
)
from sqlalchemy.dialects.postgresql import JSONB

from skillyard.store.tables.columns import metadata, moment, required, stamped

# Ends of calls that are not yet rolled up. A trigger appends them; there is no index, to keep that cheap.
endings = Table(
    "endings",
    metadata,
    required("call_id", Uuid),
    required("weight", SmallInteger),  # -1 takes back an outcome that has since been settled.
    required("is_first", Boolean),
    required("skill", Text),
    Column("version", Text),
    Column("lane", Text),
    required("status", Text),
    Column("error_code", Text),
    moment("created_at", nullable=False),
    moment("started_at"),
    moment("finished_at", nullable=False),
)

# Ended calls by minute, hour and day. In a key, '' and bucket -1 stand for none, and the skill '*' for all.
tallies = Table(
    "tallies",
    metadata,
    required("grain", Text, primary_key=True),
    moment("at", primary_key=True),
    required("skill", Text, primary_key=True),
    required("version", Text, primary_key=True),
    required("status", Text, primary_key=True),
    required("error_code", Text, primary_key=True),
    required("bucket", SmallInteger, primary_key=True),
    required("calls", BigInteger),
    required("total_ms", Double),
)

# What Prometheus counts. These only ever rise.
counters = Table(
    "counters",
    metadata,
    required("name", Text, primary_key=True),
    required("subject", Text, primary_key=True),
    required("label", Text, primary_key=True),
    required("count", BigInteger),
    required("total_ms", Double),
)

alerts = Table(
    "alerts",
    metadata,
    required("id", Uuid, primary_key=True, server_default=text("gen_random_uuid()")),
    required("kind", Text),
    required("subject", Text),
    Column("skill", Text),
    Column("owner", Text),
    required("summary", Text),
    required("details", JSONB),
    stamped("since"),
    moment("fired_at"),
    moment("recovered_at"),
    Index("alerts_open", "kind", "subject", unique=True, postgresql_where=text("recovered_at IS NULL")),
    Index("alerts_recovered", "recovered_at", postgresql_where=text("recovered_at IS NOT NULL")),
)

outbox = Table(
    "outbox",
    metadata,
    required("id", BigInteger, Identity(), primary_key=True),
    required("alert_id", Uuid, ForeignKey("alerts.id", ondelete="CASCADE")),
    required("event", Text),
    required("body", Text),
    stamped("created_at"),
    required("attempts", Integer, server_default="0"),
    moment("due_at"),  # NULL once it is delivered or given up.
    moment("delivered_at"),
    Column("problem", Text),
    Index("outbox_of_alert", "alert_id", "event", unique=True),
    Index("outbox_due", "due_at", postgresql_where=text("due_at IS NOT NULL")),
)
