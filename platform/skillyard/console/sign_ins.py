"""Who is signed in, and the links that sign in once. Postgres holds both, and only as hashes."""

import hashlib
import secrets
from uuid import UUID

from skillyard.auth.keys import Key
from skillyard.sdk.jsonvalues import storable
from skillyard.store.database import Database, Row

LINK_SECONDS = 15 * 60
SIGN_IN_SECONDS = 12 * 3600


def new_token() -> str:
    return secrets.token_urlsafe(32)


async def make_link(database: Database, key: Key) -> str:
    return await _issue(database, "console_links", key, LINK_SECONDS)


async def spend_link(database: Database, token: str) -> UUID | None:
    """The id of the link's key, for the first to ask."""
    sql = "DELETE FROM console_links WHERE hash = %(hash)s AND expires_at > now() RETURNING key_id"
    row = await database.fetch_one(sql, {"hash": _hash(token)})
    return row["key_id"] if row else None


async def begin(database: Database, key: Key) -> str:
    """The token for the browser's cookie."""
    return await _issue(database, "console_sign_ins", key, SIGN_IN_SECONDS)


async def find(database: Database, token: str) -> Row | None:
    sql = "SELECT key_id, notice FROM console_sign_ins WHERE hash = %(hash)s AND expires_at > now()"
    return await database.fetch_one(sql, {"hash": _hash(token)})


async def set_notice(database: Database, token: str, notice: str | None) -> None:
    """What the next page says was done. Kept here and not in its URL, where anyone could write it."""
    sql = "UPDATE console_sign_ins SET notice = %(notice)s WHERE hash = %(hash)s"
    await database.fetch(sql, {"hash": _hash(token), "notice": notice and storable(notice)})


async def end(database: Database, token: str) -> None:
    await database.fetch("DELETE FROM console_sign_ins WHERE hash = %(hash)s", {"hash": _hash(token)})


async def _issue(database: Database, table: str, key: Key, seconds: int) -> str:
    token = new_token()
    sql = f"""
        WITH swept AS (DELETE FROM {table} WHERE expires_at < now())
        INSERT INTO {table} (hash, key_id, expires_at)
        VALUES (%(hash)s, %(key_id)s, now() + make_interval(secs => %(seconds)s))"""
    await database.fetch(sql, {"hash": _hash(token), "key_id": key.id, "seconds": seconds})
    return token


def _hash(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
