"""What the editor's scripts ask for. They post forms, so the sign-in and the CSRF check are every page's.

A user's JSON travels as text inside the reply, since JavaScript would round its numbers and reorder its keys.
"""

import asyncio
import json
from dataclasses import asdict
from typing import Any
from uuid import UUID

from fastapi import APIRouter, Response

from skillyard.console import formats, json_display, schema_forms
from skillyard.console.editor import comments, palette
from skillyard.console.rendering import reads_calls
from skillyard.console.visits import Visit, Visiting, needs
from skillyard.drafts import sources
from skillyard.drafts.checks import check_draft
from skillyard.drafts.test_runs import TestRunOptions
from skillyard.errors import Conflict, Invalid
from skillyard.sdk.jsonvalues import dumps
from skillyard.store import values
from skillyard.store.database import Row
from skillyard.store.records import Call

WAIT_SECONDS = 1

router = APIRouter(prefix="/console/editor", dependencies=[needs("compose", "publish")])


@router.get("/skills")
async def find_skills(visit: Visiting, q: str = "") -> Response:
    return _reply(await palette.search(await visit.registry(), q))


@router.get("/drafts/{draft_id}")
async def read_draft(draft_id: UUID, visit: Visiting) -> Response:
    draft = await visit.engine.drafts(visit.key).get(draft_id)
    return _reply({"draft": _standing(draft), **await _checked(visit, draft["source"])})


@router.post("/drafts")
async def save_copy(visit: Visiting) -> Response:
    return _reply({"draft": _standing(await visit.engine.drafts(visit.key).create(await _source(visit)))})


@router.post("/drafts/{draft_id}")
async def save_draft(draft_id: UUID, visit: Visiting) -> Response:
    """Edits that lose to another's are still checked, so that their author can go on while deciding."""
    drafts, source = visit.engine.drafts(visit.key), await _source(visit)
    try:
        draft = await drafts.save(draft_id, source, _revision(visit))
    except Conflict:
        draft = await drafts.get(draft_id)
    # A save that is sent again, because its reply was lost, conflicts with nothing.
    saved = _standing(draft) if draft["source"] == source else None
    return _reply({"draft": saved, **await _checked(visit, source)})


@router.post("/drafts/{draft_id}/submit")
async def submit_draft(draft_id: UUID, visit: Visiting) -> Response:
    drafts = visit.engine.drafts(visit.key)
    if (await drafts.get(draft_id))["revision"] != _revision(visit):
        raise Conflict("The draft has been saved from elsewhere since you read it. Reload the page first.")
    return _reply({"draft": _standing(await drafts.submit(draft_id))})


@router.post("/scope")
async def list_scope(visit: Visiting) -> Response:
    """One step's, when it is wanted: those of all steps grow as the square of their number."""
    name = visit.form.get("name", "")
    names = (name, name.partition(".")[0])
    scopes = (await check_draft(visit.engine.catalog, visit.key, await _source(visit), names)).scopes
    return _reply({"values": json.loads(scopes.get(names[0]) or scopes.get(names[1], "[]"))})


@router.post("/test-runs")
async def start_test_run(visit: Visiting) -> Response:
    form, source = visit.form, await _source(visit)
    manifest = (await check_draft(visit.engine.catalog, visit.key, source)).sound_manifest()
    if "arguments" in form:
        arguments = json_display.read(form["arguments"].strip() or "{}", "Inputs")
    else:
        arguments, wrong = schema_forms.read(schema_forms.fields(manifest.input_schema), form)
        if wrong:
            raise Invalid("\n".join(f"{name}: {cause}" for name, cause in wrong.items()))
    results = {name: json_display.read(text, name) for name, text in _prefixed(form, "result:").items()}
    trial = TestRunOptions(source, arguments, results, _prefixed(form, "error:"), "real_effects" in form)
    return await _test_run(visit, await visit.engine.test_runs(visit.key).start(trial))


@router.get("/test-runs/{call_id}")
async def read_test_run(call_id: UUID, visit: Visiting) -> Response:
    return await _test_run(visit, await visit.engine.test_runs(visit.key).find(call_id))


async def _source(visit: Visit) -> str:
    """With a `document`, `source` is the YAML that was edited, and lends only its comments."""
    source = visit.form.get("source", "")
    if "document" not in visit.form:
        return sources.source_of(source, None)
    if not isinstance(document := json_display.read(visit.form["document"], "document"), dict):
        raise Invalid("`document` must be a JSON object.")
    return await asyncio.to_thread(comments.rewritten, source, document)


def _revision(visit: Visit) -> int:
    text = visit.form.get("revision", "")
    if not (text.isdecimal() and len(text) <= 9):
        raise Invalid("`revision` must be the number of the revision that was edited.")
    return int(text)


async def _checked(visit: Visit, source: str) -> dict[str, Any]:
    found = await check_draft(visit.engine.catalog, visit.key, source)
    inputs = found.manifest and [asdict(one) for one in schema_forms.fields(found.manifest.input_schema)]
    return {
        "source": source,
        "document": dumps(found.document),
        "problems": found.problems,
        "skills": await palette.used_by(await visit.registry(), found.document),
        "inputs": inputs,
        "csrf": visit.browser.csrf_token,
    }


async def _test_run(visit: Visit, call: Call) -> Response:
    call = await visit.engine.wait(call, WAIT_SECONDS)
    by_step = await visit.engine.test_runs(visit.key).steps_of(call)
    result = call.result
    if values.is_result_unread(call):
        result = b"".join([piece async for piece in values.result(visit.engine.database, call)]).decode()
    return _reply(
        {
            "id": str(call.id),
            "status": call.status,
            "has_ended": call.has_ended,
            "needs_approval": call.needs_approval,
            "result": result,
            "error": call.error and call.error.message,
            "url": formats.call_url(call) if reads_calls(visit.key) else None,
            "steps": {name: [_as_text(note) for note in notes] for name, notes in by_step.items()},
        }
    )


def _as_text(note: dict[str, Any]) -> dict[str, Any]:
    return note | {key: dumps(note[key]) for key in ("arguments", "result") if key in note}


def _prefixed(form: dict[str, str], prefix: str) -> dict[str, str]:
    return {name.removeprefix(prefix): text for name, text in form.items() if name.startswith(prefix)}


def _standing(draft: Row) -> dict[str, Any]:
    return {key: value for key, value in draft.items() if key != "source"}


def _reply(document: dict[str, Any]) -> Response:
    # As ASCII, because YAML can spell a lone surrogate.
    return Response(json.dumps(document), media_type="application/json")
