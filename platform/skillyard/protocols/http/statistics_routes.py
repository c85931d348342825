"""Figures about all callers' calls, for Prometheus and for people."""

import hmac
from datetime import timedelta
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from skillyard.errors import Unauthenticated
from skillyard.monitoring import metrics
from skillyard.monitoring.report import report
from skillyard.protocols.http.routing import Caller, Services

router = APIRouter(tags=["statistics"])

_TEN_YEARS = 3650 * 86_400


@router.get("/metrics", response_class=Response)
async def scrape(request: Request, services: Services) -> Response:
    """Needs SKILLYARD_METRICS_TOKEN, or an admin's key, as a bearer token."""
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not (given := given.strip()):
        raise Unauthenticated("Send `Authorization: Bearer` with SKILLYARD_METRICS_TOKEN or an admin's key.")
    token = services.settings.metrics_token
    if not (token and hmac.compare_digest(token.strip().encode(), given.encode())):
        (await services.keys.authenticate(given)).require("admin")
    return Response(await metrics.exposition(services.database), media_type=metrics.CONTENT_TYPE)


@router.get("/v1/stats")
async def stats(
    key: Caller,
    services: Services,
    skill: str | None = None,
    window_seconds: Annotated[float, Query(gt=0, le=_TEN_YEARS)] = 86_400,
) -> dict[str, Any]:
    """Each version's calls, success and speed; each SLA; and each rollout's two versions side by side."""
    key.require("publish", "approve")
    return await report(services.database, timedelta(seconds=window_seconds), skill)
