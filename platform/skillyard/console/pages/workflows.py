"""The lists of drafts and published workflows, and the editor's page."""

from typing import Annotated, Any
from uuid import UUID

from fastapi import APIRouter, Query, Response
from fastapi.responses import RedirectResponse

from skillyard.console.editor import origins, palette
from skillyard.console.visits import Visit, Visiting, needs
from skillyard.manifest.workflow.execute import WorkflowExecute

PAGE = 50

Start = Annotated[int, Query(ge=0)]

router = APIRouter(prefix="/console/workflows", dependencies=[needs("compose", "publish")])


@router.get("")
async def list_drafts(visit: Visiting, q: str = "", start: Start = 0) -> Response:
    drafts, words = await visit.engine.drafts(visit.key).list(), q.casefold().split()
    found = [
        one
        for one in drafts
        if all(word in f"{one['name'] or ''} {one['author']}".casefold() for word in words)
    ]
    found.sort(key=lambda draft: draft["status"] != "submitted")
    return await _list(visit, "Drafts", found, q, start)


@router.get("/published")
async def list_published(visit: Visiting, q: str = "", start: Start = 0) -> Response:
    view = await visit.registry()
    listed = await view.catalog.listing(view.pin)
    workflows = [one for one in listed if isinstance(one.skill.manifest.execute, WorkflowExecute)]
    found = await palette.visible(view, palette.matching(workflows, q), start + PAGE + 1)
    readable = await origins.readable(visit.engine.database, visit.key, [one.skill for one in found[start:]])
    return await _list(visit, "Published", found, q, start, readable=readable)


@router.post("/drafts")
async def start_draft(visit: Visiting) -> Response:
    form = visit.form
    if "from" in form:
        source = await origins.next_version(await visit.registry(), visit.engine.database, form["from"])
    else:
        description = form.get("description", "").replace("\r\n", "\n").strip()
        source = origins.blank(form.get("name", "").strip(), description)
    draft = await visit.engine.drafts(visit.key).create(source)
    return RedirectResponse(f"/console/workflows/drafts/{draft['id']}", 303)


@router.get("/drafts/{draft_id}")
async def show_editor(draft_id: UUID, visit: Visiting) -> Response:
    draft = await visit.engine.drafts(visit.key).get(draft_id)
    may_edit = draft["author"] == visit.key.caller or visit.key.is_admin
    return await visit.page("workflow_editor.html", draft=draft, may_edit=may_edit)


@router.post("/drafts/{draft_id}/delete")
async def delete_draft(draft_id: UUID, visit: Visiting) -> Response:
    await visit.engine.drafts(visit.key).delete(draft_id)
    return await visit.done("The draft is deleted.", "/console/workflows")


async def _list(visit: Visit, tab: str, rows: list[Any], q: str, start: int, **values: Any) -> Response:
    following = start + PAGE if len(rows) > start + PAGE else None
    shown = rows[start : start + PAGE]
    return await visit.page(
        "workflows.html", tab=tab, rows=shown, q=q, start=start, following=following, **values
    )
