"""Tables of the registry and of API keys."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    Computed,
    ForeignKey,
    Identity,
    Index,
    LargeBinary,
    SmallInteger,
    Table,
    Text,
    UniqueConstraint,
    Uuid,
    text,
)
from sqlalchemy.dialects.postgresql import ARRAY, JSONB

from skillyard.store.tables.columns import metadata, moment, required, stamped

api_keys = Table(
    "api_keys",
    metadata,
    required("id", Uuid, primary_key=True),
    required("caller", Text),
    required("prefix", Text, unique=True),
    required("hash", LargeBinary, unique=True),
    required("roles", ARRAY(Text)),
    Column("actions", ARRAY(Text)),  # NULL grants every action.
    required("secrets", ARRAY(Text), server_default="{}"),
    stamped("created_at"),
    moment("revoked_at"),
)

revisions = Table(
    "revisions",
    metadata,
    required("id", BigInteger, primary_key=True, autoincrement=False),
    stamped("created_at"),
)

bundles = Table(
    "bundles",
    metadata,
    required("digest", Text, primary_key=True),
    required("content", LargeBinary),
)

skills = Table(
    "skills",
    metadata,
    required("name", Text, primary_key=True),
    required("disabled", Boolean, server_default=text("false")),
    # The last build from a watched folder, so that a restart is not mistaken for an edit.
    Column("watched_digest", Text),
    Index("skills_disabled", "name", postgresql_where=text("disabled")),
)

skill_versions = Table(
    "skill_versions",
    metadata,
    required("id", BigInteger, Identity(), primary_key=True),
    required("skill", Text, ForeignKey("skills.name")),
    required("version", Text),
    required("revision", BigInteger, ForeignKey("revisions.id")),
    required("digest", Text),
    required("bundle_digest", Text, ForeignKey("bundles.digest")),
    required("manifest", Text),
    Column("lock", Text),
    Column("owner", Text),
    # Copied from the manifest, so that the graph is resolved and checked without reading one.
    required("uses", JSONB),
    required("effects", Text),
    required("internal", Boolean),
    required("needs_approval", Boolean),
    required("cached", Boolean),
    Column(
        "queue", Text, Computed("history.as_jsonb(manifest) #>> '{execute,queue}'::text[]", persisted=True)
    ),
    Column("sla", JSONB, Computed("history.as_jsonb(manifest) -> 'sla'::text", persisted=True)),
    stamped("published_at"),
    required("published_by", Text),
    UniqueConstraint("skill", "version"),
    Index("skill_versions_by_revision", "revision"),
)

# What any version of a skill has ever used: it finds the skills that a change can affect.
dependencies = Table(
    "dependencies",
    metadata,
    required("skill", Text, ForeignKey("skills.name"), primary_key=True),
    required("dependency", Text, primary_key=True),
    Index("dependencies_by_dependency", "dependency"),
)

# Append-only. A row holds from its revision until the skill's next row.
releases = Table(
    "releases",
    metadata,
    required("skill", Text, ForeignKey("skills.name"), primary_key=True),
    required("revision", BigInteger, ForeignKey("revisions.id"), primary_key=True),
    Column("live", BigInteger, ForeignKey("skill_versions.id")),  # NULL when retired.
    Column("candidate", BigInteger, ForeignKey("skill_versions.id")),
    required("percent", SmallInteger),
    required("rolled_back", ARRAY(BigInteger)),
    CheckConstraint("percent BETWEEN 0 AND 99", name="percent_is_a_share"),
    CheckConstraint(
        "CASE WHEN candidate IS NULL THEN percent = 0 ELSE live IS NOT NULL AND live <> candidate END",
        name="candidate_runs_beside_live",
    ),
    Index("releases_by_revision", "revision"),
)

audit = Table(
    "audit",
    metadata,
    required("id", BigInteger, Identity(), primary_key=True),
    stamped("created_at"),
    required("actor", Text),
    required("action", Text),
    required("subject", Text),
    required("details", JSONB),
    Column("revision", BigInteger, ForeignKey("revisions.id")),
)
