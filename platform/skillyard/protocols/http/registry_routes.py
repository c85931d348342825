"""Routes that publish skills, list them, and move traffic between their versions."""

import asyncio
import base64
from dataclasses import asdict
from typing import Annotated, Any
from uuid import UUID

from fastapi import APIRouter, Depends, Request, Response
from pydantic import Field, ValidationError

from skillyard.errors import Invalid
from skillyard.manifest.bundle import Build
from skillyard.manifest.model import Manifest
from skillyard.protocols.http.bodies import Body, read_body
from skillyard.protocols.http.routing import Caller, Services, takes
from skillyard.registry import graph, releases
from skillyard.registry.catalog import Pin
from skillyard.registry.publish import NOTHING_PUBLISHED, publish
from skillyard.registry.views import Document, RegistryView
from skillyard.sdk.jsonvalues import dumps, shorten

router = APIRouter(prefix="/v1", tags=["registry"])

Percent = Annotated[int, Field(strict=True, ge=0, le=100, description="The share of new sessions.")]


class Upload(Body):
    manifest: dict[str, Any]
    bundle: str = Field(description="The skill's files as a zip without compression, in base64.")
    lock: str | None = Field(None, max_length=1_000_000, description="Its requirements, pinned.")


class Publication(Body):
    skills: list[Upload]
    percent: Percent | None = None


class Rollout(Body):
    version: str
    percent: Percent


async def _view(key: Caller, services: Services, session_id: UUID | None = None) -> RegistryView:
    await services.catalog.refresh()
    if session_id is None:
        return RegistryView(services.catalog, key, Pin(services.catalog.revision))
    session = await services.sessions.get(session_id, key)
    return RegistryView(services.catalog, key, session.pin, session.actions)


async def _publisher(key: Caller) -> str:
    key.require("publish")
    return key.caller


Seen = Annotated[RegistryView, Depends(_view)]
Publisher = Annotated[str, Depends(_publisher)]


@router.post("/skills", openapi_extra=takes(Publication))
async def publish_skills(request: Request, actor: Publisher, services: Services) -> Document:
    """Publishes all of these skills, or none."""
    settings = services.settings
    body = await read_body(request, Publication, max_bytes=settings.max_publish_bytes)
    builds = await asyncio.to_thread(_builds, body.skills)
    published = await publish(services.database, settings, builds, actor=actor, percent=body.percent)
    await services.catalog.refresh()
    return {"skills": [asdict(one) for one in published]}


@router.get("/skills")
async def list_skills(view: Seen, retired: bool = False) -> Response:
    """What the key may call, in the session's versions or the live ones. A publisher sees every skill."""
    return await _exactly({"skills": await view.skills(retired=retired)})


@router.get("/skills/{name}")
async def show_skill(name: str, view: Seen, services: Services) -> Response:
    return await _exactly(await view.skill(name, services.database))


@router.get("/graph")
async def show_graph(view: Seen, skill: str | None = None) -> Response:
    """Which versions use which."""
    return await _exactly(await view.graph(skill))


@router.post("/skills/{name}/enable")
async def enable(name: str, actor: Publisher, services: Services) -> Document:
    changed = await releases.set_disabled(services.database, name, False, actor=actor)
    return await _state(name, changed, services)


@router.post("/skills/{name}/disable")
async def disable(name: str, actor: Publisher, services: Services) -> Document:
    """Stops every version, in every session."""
    changed = await releases.set_disabled(services.database, name, True, actor=actor)
    return await _state(name, changed, services)


@router.post("/skills/{name}/retire")
async def retire(name: str, actor: Publisher, services: Services) -> Document:
    """Removes the skill for new sessions."""
    return await _state(name, await releases.retire(services.database, name, actor=actor), services)


@router.post("/skills/{name}/rollout", openapi_extra=takes(Rollout))
async def rollout(name: str, request: Request, actor: Publisher, services: Services) -> Document:
    """Gives a version a share of new sessions."""
    body = await read_body(request, Rollout, max_bytes=4096)
    changed = await releases.rollout(services.database, name, body.version, body.percent, actor=actor)
    return await _state(name, changed, services)


@router.post("/skills/{name}/rollback")
async def rollback(name: str, actor: Publisher, services: Services) -> Document:
    """Ends a rollout, or returns new sessions to the version that was live before."""
    return await _state(name, await releases.rollback(services.database, name, actor=actor), services)


async def _state(name: str, changed: bool, services: Services) -> Document:
    catalog = services.catalog
    await catalog.refresh()
    release = releases.summary(catalog.index.timeline(name).latest)
    return {"name": name, "changed": changed, "disabled": name in catalog.disabled, "release": release}


async def _exactly(document: Document) -> Response:
    """Schemas go out as they came in, and thousands of them skip FastAPI's slow encoder."""
    return Response(await asyncio.to_thread(dumps, document), media_type="application/json")


def _builds(uploads: list[Upload]) -> list[Build]:
    builds, found = [], []
    for position, upload in enumerate(uploads):
        name = upload.manifest.get("name")
        label = shorten(name, 64) if isinstance(name, str) else f"skills[{position}]"
        try:
            manifest = Manifest.model_validate(upload.manifest)
            builds.append(Build(manifest, base64.b64decode(upload.bundle, validate=True), upload.lock))
        except ValidationError as error:
            for problem in error.errors():
                place = ".".join(map(str, problem["loc"])) or "manifest"
                found.append(f"{label}: {place}: {problem['msg'].removeprefix('Value error, ')}")
        except ValueError:
            found.append(f"{label}: its bundle is not base64.")
    if found:
        raise Invalid(graph.refusal(NOTHING_PUBLISHED, found))
    return builds
