"""What waits for a person: approve, edit, deny and resolve."""

from collections.abc import Awaitable, Callable
from typing import Any
from uuid import UUID

from fastapi import APIRouter, Response

from skillyard.console import characters, json_display
from skillyard.console.context import PageContext, SignedIn, needs, validated
from skillyard.errors import Conflict, Invalid
from skillyard.protocols.http.bodies import parse_in_helper
from skillyard.protocols.http.call_routes import DenialBody
from skillyard.protocols.http.replies import status_of
from skillyard.protocols.http.routing import Services
from skillyard.sdk.jsonvalues import Unparsed, dumps
from skillyard.sdk.statuses import Status
from skillyard.store import call_search, inbox, lookups
from skillyard.store.records import Call, Undoing

LISTED = 50

router = APIRouter(prefix="/console/inbox", dependencies=[needs("approve")])


@router.get("")
async def show_inbox(page: SignedIn, after: UUID | None = None) -> Response:
    return await _show(page, None, after=after)


@router.get("/{call_id}")
async def show_item(call_id: UUID, page: SignedIn, edit: bool = False, after: UUID | None = None) -> Response:
    return await _show(page, call_id, is_editing=edit, after=after)


@router.post("/{call_id}/approve")
async def approve(call_id: UUID, page: SignedIn, engine: Services) -> Response:
    async def decide(call: Call) -> str:
        edited = _edited(call, page.form["arguments"]) if "arguments" in page.form else None
        await engine.decisions.approve(page.key, call.id, edited)
        return f"Approved {call.skill}{'' if edited is None else ', with your changes'}."

    return await _decide(page, call_id, decide)


@router.post("/{call_id}/deny")
async def deny(call_id: UUID, page: SignedIn, engine: Services) -> Response:
    async def decide(call: Call) -> str:
        denial = validated(DenialBody, reason=page.text("reason"))
        await engine.decisions.deny(page.key, call.id, denial.reason)
        return f"Denied {call.skill}. It did not run."

    return await _decide(page, call_id, decide)


@router.post("/{call_id}/resolve")
async def resolve(call_id: UUID, page: SignedIn, engine: Services) -> Response:
    async def decide(call: Call) -> str:
        if (happened := {"yes": True, "no": False}.get(page.form.get("happened", ""))) is None:
            raise Invalid("Say whether it happened.")
        typed = page.form.get("result", "").strip()
        result = await parse_in_helper(_result, typed.encode(), page.key) if typed else None
        await engine.decisions.resolve(page.key, call.id, happened, result)
        if call.undoing == Undoing.PAUSED:
            return f"The effects of {call.skill} stand." if happened else f"Undoing {call.skill} goes on."
        return f"Recorded that {call.skill} {'took effect' if happened else 'did not take effect'}."

    return await _decide(page, call_id, decide)


def _result(typed: bytes) -> Unparsed | None:
    result = json_display.read(typed.decode(), "Result")
    return None if result is None else Unparsed.of(result)


def _edited(call: Call, typed: str) -> dict[str, Any] | None:
    """None if nothing was changed."""
    edited = json_display.read(typed, "Arguments")
    if not isinstance(edited, dict):
        raise Invalid("Arguments: they must be one JSON object, as in {}.")
    try:
        return None if dumps(edited) == call.arguments else edited
    except ValueError:
        raise Invalid("Arguments: JSON cannot hold NaN or an infinite number.") from None


async def _decide(page: PageContext, call_id: UUID, decide: Callable[[Call], Awaitable[str]]) -> Response:
    try:
        notice = await decide(await lookups.get(page.database, call_id, page.key))
    except (Invalid, Conflict) as error:
        return await _show(page, call_id, is_editing="arguments" in page.form, error=error)
    # Stay on this item. If the next one were shown, a double click would decide it too.
    return await page.redirect(notice, f"/console/inbox/{call_id}")


async def _show(
    page: PageContext,
    call_id: UUID | None,
    *,
    after: UUID | None = None,
    is_editing: bool = False,
    error: Exception | None = None,
) -> Response:
    database = page.database
    items = await inbox.oldest(database, LISTED + 1, after)
    call_id = call_id or next((item.id for item in items), None)
    call = await lookups.get(database, call_id, page.key) if call_id else None
    return await page.render(
        "inbox.html",
        status_of(error)[0] if error else 200,
        items=items[:LISTED],
        after=after,
        newer=items[LISTED - 1].id if len(items) > LISTED else None,
        call=call,
        typed=page.form,
        problem=error and str(error),
        **(await _details(page, call, is_editing) if call else {}),
    )


async def _details(page: PageContext, call: Call, is_editing: bool) -> dict[str, Any]:
    key, arguments = page.key, call.arguments or "null"
    is_pending = call.status == Status.AWAITING_APPROVAL
    may_approve = is_pending and (key.is_admin or call.caller != key.caller)
    above = await call_search.by_ids(page.database, call.ancestors)
    manifest, editable = None, None
    if call.version_id and await page.sees_skill(call.skill):
        manifest = (await page.catalog.version(call.version_id)).manifest
    if is_editing and may_approve:
        typed = page.form.get("arguments")
        editable = json_display.editable(arguments) if typed is None else typed
    return {
        "manifest": manifest,
        "above": sorted(above, key=lambda parent: parent.depth),
        "arguments": json_display.of_text(arguments),
        "has_hidden": characters.has_hidden(arguments),
        "has_masks": "***" in arguments,
        "may_approve": may_approve,
        "editable": editable,
    }
