"""Skills' vectors, and the routing log."""

from sqlalchemy import BigInteger, Boolean, Column, ForeignKey, Index, LargeBinary, Table, Text, Uuid, text
from sqlalchemy.dialects.postgresql import ARRAY, JSONB

from skillyard.store.tables.columns import metadata, moment, required, stamped

embeddings = Table(
    "embeddings",
    metadata,
    required("model", Text, primary_key=True),
    required("version_id", BigInteger, ForeignKey("skill_versions.id", ondelete="CASCADE"), primary_key=True),
    # NULL while an orchestrator computes it, and empty if the model cannot read the skill.
    Column("vector", LargeBinary),
    moment("claimed_at", nullable=False),
)

routes = Table(
    "routes",
    metadata,
    required("id", Uuid, primary_key=True),
    required("caller", Text),
    Column("session_id", Uuid),
    Column("request_id", Uuid),
    Column("user_id", Text),
    required("query", Text),
    required("mode", Text),
    required("offered", ARRAY(Text)),
    required("candidates", JSONB),
    stamped("created_at"),
    Column("correct", Boolean),
    Column("expected", ARRAY(Text)),
    Column("comment", Text),
    moment("feedback_at"),
    Index("routes_in_order", "created_at"),
    Index("routes_of_caller", "caller", "created_at"),
    Index("routes_of_conversation", text("coalesce(session_id, request_id)"), "created_at"),
)

# Only calls that named their route. There is no foreign key to `calls`, which every call would pay for.
route_calls = Table(
    "route_calls",
    metadata,
    required("call_id", Uuid, primary_key=True),
    required("route_id", Uuid, ForeignKey("routes.id", ondelete="CASCADE")),
    Index("route_calls_of_route", "route_id"),
)
