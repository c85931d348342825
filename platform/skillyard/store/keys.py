"""API keys."""

from uuid import UUID

from sqlalchemy import Text, bindparam, func, or_, select

from skillyard.store.database import Queries, Row
from skillyard.store.tables import api_keys

_key = api_keys.c
_SHOWN = (
    _key.id.cast(Text),
    *_key["caller", "prefix", "roles", "actions", "secrets"],
    *(func.to_json(moment).label(moment.name) for moment in _key["created_at", "revoked_at"]),
)
_ACTIVE = select(*_key["id", "caller", "roles", "actions", "secrets"]).where(_key.revoked_at.is_(None))
_BY_ID = _ACTIVE.where(_key.id == bindparam("value"))
_BY_HASH = _ACTIVE.where(_key.hash == bindparam("value"))


async def add(queries: Queries, key: Row) -> None:
    await queries.fetch(api_keys.insert().values(key))


async def active(queries: Queries, id_or_hash: UUID | bytes) -> Row | None:
    return await queries.fetch_one(
        _BY_HASH if isinstance(id_or_hash, bytes) else _BY_ID, {"value": id_or_hash}
    )


async def revoke(queries: Queries, which: str) -> list[Row]:
    """Revokes and returns the active keys with this id, prefix or caller."""
    named = or_(_key.id.cast(Text) == which, _key.prefix == which, _key.caller == which)
    update = api_keys.update().where(named, _key.revoked_at.is_(None)).values(revoked_at=func.now())
    return await queries.fetch(update.returning(*_SHOWN))


async def listing(queries: Queries) -> list[Row]:
    return await queries.fetch(select(*_SHOWN).order_by(_key.caller, _key.created_at))
