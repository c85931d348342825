"""Checking and testing workflows, and taking drafts through review."""

import asyncio
from typing import Annotated, Any, Literal
from uuid import UUID

from fastapi import APIRouter, Depends, Request, Response
from pydantic import Field

from skillyard.drafts import sources
from skillyard.drafts.checks import check_draft
from skillyard.drafts.drafts import Drafts
from skillyard.drafts.test_runs import TestRunOptions, TestRuns
from skillyard.protocols.http import bodies, replies
from skillyard.protocols.http.bodies import Body, WaitSeconds, read_body
from skillyard.protocols.http.routing import Caller, Services, takes
from skillyard.protocols.http.shapes import Limits, call_reply
from skillyard.sdk.jsonvalues import dumps
from skillyard.server.engine import Engine
from skillyard.store.records import Call

router = APIRouter(prefix="/v1", tags=["workflows"])

_ROOM = bodies.body_limit(sources.MAX_BYTES)


class Workflow(Body):
    source: str | None = Field(None, description="The YAML.")
    document: dict[str, Any] | None = Field(None, description="The same as JSON, in place of `source`.")

    async def yaml(self) -> str:
        return await asyncio.to_thread(sources.source_of, self.source, self.document)


class Edit(Workflow):
    revision: int = Field(strict=True, ge=1, lt=2**31, description="The one that was edited.")


class NewTestRun(Workflow, Limits):
    arguments: Any = Field(default_factory=dict)
    results: dict[str, Any] = Field(default_factory=dict, description="Fake results, by step id.")
    errors: dict[str, str] = Field(default_factory=dict, description="Fake failures' messages, by step id.")
    real_effects: bool = Field(False, strict=True)
    wait: WaitSeconds = 30


class Consent(Body):
    digest: str = Field(description="From the review.")


class Objection(Body):
    comment: str = Field(min_length=1, max_length=4000)


async def _drafts(engine: Services, key: Caller) -> Drafts:
    return engine.drafts(key)


async def _trials(engine: Services, key: Caller) -> TestRuns:
    return engine.test_runs(key)


KeysDrafts = Annotated[Drafts, Depends(_drafts)]
KeysTrials = Annotated[TestRuns, Depends(_trials)]


@router.post("/workflows/check", openapi_extra=takes(Workflow))
async def check_workflow(http: Request, key: Caller, engine: Services) -> Response:
    """Gives it as both YAML and JSON, with its problems and what is in scope at each step."""
    key.require("compose", "publish")
    source = await (await read_body(http, Workflow, max_bytes=_ROOM)).yaml()
    return _json((await check_draft(engine.catalog, key, source, scopes=None)).as_json())


@router.post("/workflows/test-runs", openapi_extra=takes(NewTestRun))
async def start_test_run(http: Request, trials: KeysTrials, engine: Services) -> Response:
    """Runs a workflow without publishing it. Steps with effects are faked unless `real_effects`."""
    body = await read_body(
        http, NewTestRun, max_bytes=_ROOM + bodies.body_limit(engine.settings.max_arguments_bytes)
    )
    trial = TestRunOptions(
        await body.yaml(), body.arguments, body.results, body.errors, body.real_effects, body.scope(None)
    )
    return await _test_run(
        engine, trials, await engine.notifications.wait(await trials.start(trial), body.wait)
    )


@router.get("/workflows/test-runs/{call_id}")
async def get_test_run(
    call_id: UUID, trials: KeysTrials, engine: Services, wait: WaitSeconds = 0
) -> Response:
    return await _test_run(engine, trials, await engine.notifications.wait(await trials.find(call_id), wait))


@router.get("/drafts")
async def list_drafts(
    drafts: KeysDrafts, status: Literal["editing", "submitted", "sent_back", "published"] | None = None
) -> Response:
    return _exactly({"drafts": await drafts.list(status)})


@router.post("/drafts", openapi_extra=takes(Workflow))
async def create_draft(http: Request, drafts: KeysDrafts) -> Response:
    return _exactly(await drafts.create(await (await read_body(http, Workflow, max_bytes=_ROOM)).yaml()))


@router.get("/drafts/{draft_id}")
async def get_draft(draft_id: UUID, drafts: KeysDrafts) -> Response:
    return _exactly(await drafts.get(draft_id))


@router.put("/drafts/{draft_id}", openapi_extra=takes(Edit))
async def save_draft(draft_id: UUID, http: Request, drafts: KeysDrafts) -> Response:
    body = await read_body(http, Edit, max_bytes=_ROOM)
    return _exactly(await drafts.save(draft_id, await body.yaml(), body.revision))


@router.delete("/drafts/{draft_id}")
async def delete_draft(draft_id: UUID, drafts: KeysDrafts) -> Response:
    await drafts.delete(draft_id)
    return _exactly({"id": str(draft_id), "deleted": True})


@router.post("/drafts/{draft_id}/submit")
async def submit_draft(draft_id: UUID, drafts: KeysDrafts) -> Response:
    """Asks for a review of the draft as it now is."""
    return _exactly(await drafts.submit(draft_id))


@router.get("/drafts/{draft_id}/review")
async def review_draft(draft_id: UUID, drafts: KeysDrafts) -> Response:
    """What was submitted, and all that it can reach."""
    return _exactly(await drafts.review(draft_id))


@router.post("/drafts/{draft_id}/publish", openapi_extra=takes(Consent))
async def publish_draft(draft_id: UUID, http: Request, drafts: KeysDrafts) -> Response:
    return _exactly(await drafts.publish(draft_id, (await read_body(http, Consent)).digest))


@router.post("/drafts/{draft_id}/send-back", openapi_extra=takes(Objection))
async def send_draft_back(draft_id: UUID, http: Request, drafts: KeysDrafts) -> Response:
    return _exactly(await drafts.send_back(draft_id, (await read_body(http, Objection)).comment))


async def _test_run(engine: Engine, trials: TestRuns, call: Call) -> Response:
    steps = await trials.steps_of(call)
    return await replies.reply(
        {"call": replies.json_object(call_reply(engine.database, call)), "steps": steps}
    )


def _exactly(document: dict[str, Any]) -> Response:
    return _json(dumps(document))


def _json(text: str) -> Response:
    # YAML can spell a lone surrogate, which JSON spells the same way.
    return Response(text.encode(errors="backslashreplace"), media_type="application/json")
