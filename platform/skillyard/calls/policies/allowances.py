"""Bounds a model's use of built-in tools in a request. They cost no calls: a spent budget must not hide results."""

from skillyard.calls.policies import windows
from skillyard.calls.requests import Request
from skillyard.common.settings import Settings
from skillyard.errors import Code, Rejection
from skillyard.store.database import Database, Queries

_TOTAL = b""


async def spend(
    database: Database,
    settings: Settings,
    request: Request,
    tool: str,
    digest: bytes,
    most: int,
    repeats: int,
) -> None:
    if request.window:
        await windows.spend(database, settings, request, tool)
        may_repeat = await windows.may_repeat(database, request, digest, repeats)
    elif await _count(database, request, tool, _TOTAL, most):
        may_repeat = await _count(database, request, tool, digest, repeats)
    else:
        raise Rejection(
            Code.BUDGET_EXCEEDED,
            f"This request has used {tool} {most} times. Use it no more: answer with what you have.",
        )
    if not may_repeat:
        raise Rejection(
            Code.REPEATED_CALL,
            f"{tool} has had these arguments {repeats} times. Do not send it again: tell the user how things stand.",
        )


async def _count(queries: Queries, request: Request, tool: str, digest: bytes, most: int) -> bool:
    sql = """
        INSERT INTO builtin_uses AS u (request_id, tool, digest, times) VALUES (%(id)s, %(tool)s, %(digest)s, 1)
        ON CONFLICT (request_id, tool, digest) DO UPDATE SET times = u.times + 1 WHERE u.times < %(most)s
        RETURNING times"""
    return bool(await queries.fetch(sql, {"id": request.id, "tool": tool, "digest": digest, "most": most}))
