"""The orchestrator's routes, and how failures look over HTTP."""

import asyncio
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from skillyard import errors
from skillyard.protocols.http import (
    call_routes,
    key_routes,
    offer_routes,
    registry_routes,
    search_routes,
    session_routes,
    statistics_routes,
    tool_routes,
    workflow_routes,
)
from skillyard.protocols.http.access import describe, key_of
from skillyard.protocols.mcp.endpoint import mcp_router
from skillyard.sdk.jsonvalues import storable
from skillyard.server.engine import Engine

_FAILURES: dict[type[Exception], tuple[int, str]] = {
    errors.TooLarge: (413, "too_large"),
    errors.Unauthenticated: (401, "unauthenticated"),
    errors.Forbidden: (403, "forbidden"),
    errors.NotFound: (404, "not_found"),
    errors.Conflict: (409, "conflict"),
    errors.Unavailable: (503, "unavailable"),
    errors.SkillyardError: (422, "invalid"),
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


def create_app(engine: Engine, ready: asyncio.Event) -> FastAPI:
    # The interactive pages are off because they load scripts from a CDN.
    app = FastAPI(title="Skillyard", version=version("skillyard"), docs_url=None, redoc_url=None)
    app.state.engine = engine
    for routes in (
        call_routes,
        offer_routes,
        tool_routes,
        search_routes,
        session_routes,
        registry_routes,
        key_routes,
        workflow_routes,
        statistics_routes,
    ):
        app.include_router(routes.router)
    app.include_router(mcp_router(engine))
    for failure in (errors.SkillyardError, RequestValidationError, HTTPException, ClientDisconnect):
        app.add_exception_handler(failure, _explain)

    @app.get("/healthz", tags=["health"])
    async def is_alive() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/readyz", tags=["health"])
    async def is_ready() -> dict[str, str]:
        """200 once calls can be accepted. That takes a Postgres that can write, but not Redis or a worker."""
        if not ready.is_set():
            raise errors.Unavailable("The skills folder is still being published.")
        await engine.database.check()
        return {"status": "ok"}

    return app


def with_shortcut(app: FastAPI) -> ASGIApp:
    """Submitting a call is most of the traffic. This spares it the framework's routing and middleware."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] != call_routes.router.prefix or scope.get("method") != "POST":
            return await app(scope, receive, send)
        request = Request({**scope, "app": app}, receive)
        try:
            response = await call_routes.submit_call(request, await key_of(request), app.state.engine)
        except (errors.SkillyardError, ClientDisconnect) as error:
            response = await _explain(request, error)
        return await response(scope, receive, send)

    return serve


def status_of(error: Exception) -> tuple[int, str]:
    return next((how for kind, how in _FAILURES.items() if isinstance(error, kind)), (400, "invalid"))


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        code = "not_found" if error.status_code == 404 else "invalid"
        message = f"{error.detail}. The routes are described at /openapi.json."
        return JSONResponse({"error": {"code": code, "message": message}}, error.status_code, error.headers)
    if isinstance(error, RequestValidationError):
        error = errors.Invalid(describe(error.errors(), []))
    status, code = status_of(error)
    return JSONResponse(
        {"error": {"code": code, "message": storable(str(error))}}, status, _HEADERS.get(status)
    )
