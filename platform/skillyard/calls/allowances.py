"""Bounds a model's use of built-in tools in a request. They cost no calls: a spent budget must not hide results."""

from skillyard.calls.policies import window
from skillyard.calls.requests import Request
from skillyard.common.settings import Settings
from skillyard.errors import Code, Rejection
from skillyard.store.database import Database
from skillyard.store.repeats import LOOP_SECONDS, count_in_request, count_in_window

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
        await window.spend(database, settings, request, tool)
        may_repeat = not await count_in_window(
            database, request.id, request.window + digest, repeats, LOOP_SECONDS
        )
    elif await count_in_request(database, request.id, tool, _TOTAL, most):
        may_repeat = await count_in_request(database, request.id, tool, digest, repeats)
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
