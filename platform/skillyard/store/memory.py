"""`ctx.memory`: a small durable store for one caller, one skill, and one user or session."""

import json
import re
from typing import Any, Literal
from uuid import UUID

from skillyard.errors import Invalid, TooLarge
from skillyard.sdk.jsonvalues import dumps, storable
from skillyard.store.database import Transaction
from skillyard.store.records import Call

MAX_KEYS = 10_000
MAX_VALUE_BYTES = 256 * 1024
MAX_FOUND_BYTES = 16 * 1024 * 1024
MAX_TERMS = 64

Scope = Literal["user", "session", "caller"]

_MINE = "caller = %(caller)s AND skill = %(skill)s AND owner = %(owner)s"
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
# Words, and every pair of characters in the scripts that put no space between words.
_TERM = re.compile(
    rf"(?=([{_UNSPACED}]{{2}}))|((?<![{_UNSPACED}])[{_UNSPACED}](?![{_UNSPACED}])|[^\W{_UNSPACED}]+)"
)


class Memory:
    """Values go in and come out as JSON text."""

    def __init__(self, transaction: Transaction, call: Call, scope: Scope) -> None:
        self._transaction = transaction
        owner = owner_of(call.skill, call.user_id, call.session_id, scope)
        self._mine = {"caller": call.caller, "skill": call.skill, "owner": owner}

    async def get(self, key: str) -> str:
        sql = f"SELECT value FROM memories WHERE {_MINE} AND key = %(key)s"
        row = await self._transaction.fetch_one(sql, {**self._mine, "key": key})
        return f'{{"found":true,"value":{row["value"]}}}' if row else '{"found":false,"value":null}'

    async def set(self, key: str, value: str) -> None:
        text = searchable(key, json.loads(value))
        sql = f"""
            INSERT INTO memories (caller, skill, owner, key, value, search_text)
            SELECT %(caller)s, %(skill)s, %(owner)s, %(key)s, %(value)s, %(text)s
            WHERE (SELECT count(*) FROM memories WHERE {_MINE} AND key <> %(key)s) < {MAX_KEYS}
            ON CONFLICT (caller, skill, owner, key) DO UPDATE
            SET value = excluded.value, search_text = excluded.search_text, updated_at = now() RETURNING 1"""
        if not await self._transaction.fetch(sql, {**self._mine, "key": key, "value": value, "text": text}):
            raise TooLarge(f"This memory already holds {MAX_KEYS:,} keys. Delete some first.")

    async def delete(self, key: str) -> bool:
        sql = f"DELETE FROM memories WHERE {_MINE} AND key = %(key)s RETURNING 1"
        return bool(await self._transaction.fetch(sql, {**self._mine, "key": key}))

    async def search(self, text: str, limit: int) -> str:
        """Entries that hold the most of the text's terms, newest first. With no text, simply the newest."""
        sql = f"""
            SELECT key, CASE WHEN sum(octet_length(value)) OVER ranking <= {MAX_FOUND_BYTES} THEN value END AS value
            FROM memories,
                LATERAL (SELECT count(*) AS hits FROM unnest(%(terms)s::text[]) term
                         WHERE strpos(search_text, term) > 0) found
            WHERE {_MINE} AND (hits > 0 OR %(everything)s)
            WINDOW ranking AS (ORDER BY hits DESC, updated_at DESC, key)
            ORDER BY hits DESC, updated_at DESC, key LIMIT %(limit)s"""
        parameters = {**self._mine, "terms": terms_of(text), "everything": not text.strip(), "limit": limit}
        rows = await self._transaction.fetch(sql, parameters)
        if rows and rows[-1]["value"] is None:
            raise TooLarge(f"What this search found is over {MAX_FOUND_BYTES:,} bytes. Lower its limit.")
        entries = (f'{{"key":{dumps(row["key"])},"value":{row["value"]}}}' for row in rows)
        return f"[{','.join(entries)}]"


def searchable(key: str, value: Any) -> str:
    return storable(" ".join([key, *_words_in(value)]).casefold())


def terms_of(text: str) -> list[str]:
    return list(dict.fromkeys(pair or word for pair, word in _TERM.findall(text.casefold())))[:MAX_TERMS]


def owner_of(skill: str, user_id: str | None, session_id: UUID | str | None, scope: Scope) -> str:
    if scope == "caller":
        return "caller"
    if scope == "user" and user_id is not None:
        return f"user:{user_id}"
    if session_id:
        return f"session:{session_id}"
    # One memory for all nameless users would show each what the others had said.
    needs = "a user_id or a session" if scope == "user" else "a session"
    raise Invalid(f"{skill} keeps a memory for each {scope}, so it must be called with {needs}.")


def _words_in(value: Any) -> list[str]:
    if isinstance(value, dict):
        value = list(value.values())
    return [word for item in value for word in _words_in(item)] if isinstance(value, list) else [str(value)]
