"""Tables of workflows that are not published."""

from sqlalchemy import BigInteger, CheckConstraint, Column, Index, Integer, Table, Text, Uuid

from skillyard.store.tables.columns import metadata, moment, required, stamped

drafts = Table(
    "drafts",
    metadata,
    Column("id", Uuid, primary_key=True),
    Column("name", Text),
    required("author", Text),
    required("source", Text),
    required("revision", Integer, server_default="1"),
    required("status", Text, server_default="editing"),
    stamped("updated_at"),
    Column("submitted_source", Text),
    Column("submitted_key_id", Uuid),
    moment("submitted_at"),
    Column("decided_by", Text),
    Column("comment", Text),
    CheckConstraint(
        "status = 'editing' OR status IN ('submitted', 'sent_back', 'published') AND submitted_source IS NOT NULL",
        name="only_what_was_submitted_is_decided",
    ),
    Index("drafts_of_author", "author"),
)

# The version that a test run executes. Once its request is gone, a later test run deletes it.
test_versions = Table(
    "test_versions",
    metadata,
    Column("id", BigInteger, primary_key=True, autoincrement=False),
    required("request_id", Uuid),
    required("skill", Text),
    required("version", Text),
    required("manifest", Text),
    required("bundle_digest", Text),
    stamped("created_at"),
)
