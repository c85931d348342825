"""The audit trail. An entry is written in the transaction of its change, so neither exists alone."""

from collections.abc import Mapping
from typing import Any

from sqlalchemy import any_, literal, select

from skillyard.sdk.jsonvalues import dumps
from skillyard.store import tables
from skillyard.store.database import Queries, Row, Transaction


async def audit(
    transaction: Transaction,
    actor: str,
    action: str,
    details_by_subject: Mapping[str, Mapping[str, Any]],
    *,
    revision: int | None = None,
) -> None:
    await transaction.fetch(
        """
        INSERT INTO audit (actor, action, subject, details, revision)
        SELECT %(actor)s, %(action)s, key, value::jsonb, %(revision)s FROM json_each(%(entries)s::json)
        """,
        {"actor": actor, "action": action, "revision": revision, "entries": dumps(details_by_subject)},
    )


async def drafts_published_by(queries: Queries, author: str, skills: list[str]) -> list[Row]:
    """The `subject` and `version` of each version of `skills` that began as a draft by `author`."""
    entry = tables.audit.c
    found = select(entry.subject, entry.details["reach"]["version"].astext.label("version")).where(
        entry.action == "publish_draft",
        entry.subject == any_(literal(skills)),
        entry.details["author"].astext == author,
    )
    return await queries.fetch(found)
