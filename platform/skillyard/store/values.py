"""Reads large arguments, results and steps from Postgres as UTF-8, a piece at a time."""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from skillyard.common import large
from skillyard.errors import NotFound, Unavailable
from skillyard.sdk.statuses import Status
from skillyard.store.database import Queries, Row, until_available
from skillyard.store.records import Call

T = TypeVar("T")

PIECE_BYTES = 2 * 1024 * 1024
# A reply that has begun cannot be turned into a 503, so a short outage is waited out.
_RETRIES = 5


class Owned(Protocol):
    @property
    def owner(self) -> str:
        """Whose turn it is when a large value is read."""


def if_small(column: str, value: str = "") -> str:
    """SQL for the column, or a `value` made from it, or for null if it is too large to read along with its row."""
    return f"CASE WHEN octet_length({column}) <= {large.INLINE_BYTES} THEN {value or column} END"


def without_large(call: Call) -> Call:
    """A call that may be kept for long. A rejected one stays whole, because it may not be on record."""
    names = ("arguments", "secrets", "result")
    dropped: dict[str, Any] = {n: None for n in names if len(getattr(call, n) or "") > large.INLINE_BYTES}
    return replace(call, **dropped) if dropped and call.status != Status.REJECTED else call


def is_result_unread(call: Call) -> bool:
    return call.status == Status.SUCCEEDED and call.result is None


async def arguments(queries: Queries, call: Call) -> bytes | None:
    """In one piece, because an approver may edit them. None if a rejected call's were not kept."""
    if call.arguments is not None:
        return call.arguments.encode()
    sql = "SELECT (SELECT convert_to(arguments, 'UTF8') FROM calls WHERE id = %(id)s) AS data"
    async with large.turn(call.owner, PIECE_BYTES, "reading"):
        data: bytes | None = (await _row(queries, sql, {"id": call.id}))["data"]
    if data is None and call.status != Status.REJECTED:
        raise _pruned()
    return data


async def result(
    queries: Queries, call: Call, *, patient: bool = False, skip: int = 0
) -> AsyncIterator[bytes]:
    if not is_result_unread(call):
        yield (call.result or "null").encode()
        return
    sql = "SELECT result FROM calls WHERE id = %(id)s"
    async for piece in pieces(queries, call, sql, {"id": call.id}, patient=patient, skip=skip):
        yield piece


async def from_result(queries: Queries, call: Call, function: Callable[[bytes], T]) -> T:
    """What `function` makes of the whole result, in a helper process if that is large."""
    owner, size = call.owner, len(call.result or "")
    if is_result_unread(call):
        sql = "SELECT (SELECT octet_length(result) FROM calls WHERE id = %(id)s) AS size"
        size = (await _row(queries, sql, {"id": call.id}))["size"] or 0
    async with large.turn(owner, size):
        data = b"".join([piece async for piece in result(queries, call)])
        return await large.run(function, data, owner=owner, size=size)


async def pieces(
    queries: Queries, call: Owned, text: str, parameters: dict[str, Any], *, patient: bool, skip: int = 0
) -> AsyncIterator[bytes]:
    """Of the text that the SQL `text` selects, which must never change. A piece may end inside a character.

    No connection is held between pieces, so a slow reader costs nobody else anything.
    A `patient` reader waits for as long as Postgres is away. `skip` is in bytes.
    """
    sql = f"SELECT substring(convert_to(({text}), 'UTF8') FROM %(start)s::int FOR {PIECE_BYTES}) AS data"
    start, data = 1 + skip, None
    while data is None or len(data) == PIECE_BYTES:
        async with large.turn(call.owner, PIECE_BYTES, "reading"):
            data = (await _row(queries, sql, {**parameters, "start": start}, patient))["data"]
        if data is None:
            raise _pruned()
        start += len(data)
        yield data


async def _row(queries: Queries, sql: str, parameters: dict[str, Any], patient: bool = False) -> Row:
    if patient:
        return (await until_available(lambda: queries.fetch(sql, parameters)))[0]
    for _ in range(_RETRIES):
        try:
            return (await queries.fetch(sql, parameters))[0]
        except Unavailable:
            await asyncio.sleep(0.5)
    return (await queries.fetch(sql, parameters))[0]


def _pruned() -> NotFound:
    return NotFound("The call was pruned or erased while it was being read.")
