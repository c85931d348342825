"""The audit trail. An entry is written in the transaction of its change, so neither exists alone."""

from collections.abc import Mapping
from typing import Any

from skillyard.sdk.jsonvalues import dumps
from skillyard.store.database import Transaction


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
