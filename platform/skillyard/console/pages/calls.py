"""The list of calls, their values as downloads, and the link to Flower."""

import asyncio
import json
from contextlib import suppress
from datetime import datetime
from typing import Literal
from uuid import UUID

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import BaseModel

from skillyard.calls.requests import Requests
from skillyard.console.context import PageContext, SignedIn, flower_url, needs, validated
from skillyard.console.formats import call_url, url
from skillyard.errors import Code, Invalid, NotFound
from skillyard.protocols.http import replies
from skillyard.protocols.http.bodies import Label
from skillyard.protocols.http.routing import Services
from skillyard.sdk.statuses import Status
from skillyard.store import call_search, lookups, values

PAGE = 50

router = APIRouter(prefix="/console")
_READS_CALLS = [needs("call", "approve")]


class Filters(BaseModel):
    skill: Label | None = None
    version: Label | None = None
    status: Status | Literal["trouble"] | None = None
    error_code: Code | None = None
    user_id: Label | None = None
    session_id: UUID | None = None
    request_id: UUID | None = None
    until: datetime | None = None


@router.get("/calls", dependencies=_READS_CALLS)
async def list_calls(http: Request, page: SignedIn, engine: Services, before: UUID | None = None) -> Response:
    typed = {name: http.query_params.get(name, "") for name in ("id", *Filters.model_fields)}
    # A user's id may begin or end with a space. Nothing else can.
    given = {
        name: text if name == "user_id" else text.strip() for name, text in typed.items() if text.strip()
    }
    found, problem = call_search.CallPage([]), None
    try:
        if "id" in given:
            return RedirectResponse(await _locate(page, engine.requests, given), 303)
        filters = validated(Filters, **given).model_dump()
        found = await call_search.search(
            page.database, PAGE, before=before, caller=page.visible_caller, **filters
        )
    except Invalid as error:
        problem = str(error)
    return await page.render(
        "calls.html",
        422 if problem else 200,
        given=given,
        found=found,
        problem=problem,
        before=before,
        statuses=list(Status),
        codes=sorted(Code),
    )


@router.get("/calls/{call_id}", dependencies=_READS_CALLS)
async def go_to_call(call_id: UUID, page: SignedIn) -> Response:
    return RedirectResponse(call_url(await lookups.brief(page.database, call_id, page.key)), 303)


@router.get("/calls/{call_id}/attempts.json", dependencies=[needs("publish")])
async def download_attempts(call_id: UUID, page: SignedIn) -> Response:
    call = await lookups.brief(page.database, call_id)
    attempts = await lookups.attempts(page.database, call.id)
    text = await asyncio.to_thread(json.dumps, attempts, ensure_ascii=False, indent=2, default=str)
    return _download(Response(text, media_type="application/json"), f"{call.id}-attempts.json")


@router.get("/calls/{call_id}/{part}.json", dependencies=_READS_CALLS)
async def download_value(call_id: UUID, part: Literal["arguments", "result"], page: SignedIn) -> Response:
    call = await lookups.brief(page.database, call_id, page.key)
    name = f"{call.id}-{part}.json"
    if part == "result" and call.status == Status.SUCCEEDED:
        response: Response = await replies.reply_from(values.result(page.database, call))
    elif part == "arguments" and (data := await values.arguments(page.database, call)):
        response = Response(data, media_type="application/json")
    else:
        raise NotFound(f"This call has no {part} on record.")
    return _download(response, name)


@router.post("/calls/{call_id}/cancel")
async def cancel(call_id: UUID, page: SignedIn, engine: Services) -> Response:
    await engine.decisions.cancel(page.key, call_id)
    call = await lookups.brief(page.database, call_id, page.key)
    stopped = call.error and call.error.code == Code.CANCELLED
    notice = f"{call.skill} {'is cancelled' if stopped else 'had already ended'}."
    return await page.redirect(notice, call_url(call))


@router.get("/flower", dependencies=[needs("approve")])
async def go_to_flower(page: SignedIn, task: UUID | None = None) -> Response:
    """A redirect, so that no page holds Flower's password."""
    if (address := flower_url(page.settings, page.key)) is None:
        raise NotFound("Flower's address is not known. Set SKILLYARD_FLOWER_URL on the orchestrator.")
    return RedirectResponse(f"{address}/task/{task}" if task else f"{address}/", 303)


async def _locate(page: PageContext, requests: Requests, given: dict[str, str]) -> str:
    """The URL for an id, whether it is a call's, a request's or a session's."""
    try:
        id = UUID(given["id"])
    except ValueError:
        raise Invalid("That is not the ID of a call, a request or a session. Copy all of it.") from None
    with suppress(NotFound):
        return call_url(await lookups.brief(page.database, id, page.key))
    with suppress(NotFound):
        await requests.get(id, page.visible_caller)
        return f"/console/requests/{id}"
    return url("/console/calls", **{**given, "id": None, "session_id": id})


def _download(response: Response, name: str) -> Response:
    response.headers["Content-Disposition"] = f'attachment; filename="{name}"'
    return response
