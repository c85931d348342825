"""Sends one HTTP request to the server, retries it where that is safe, and turns failures into exceptions."""

import random
import sys
import time
from collections.abc import Callable, Coroutine, Mapping
from functools import lru_cache, wraps
from typing import IO, Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, cast, overload

import httpx2

from skillyard import errors
from skillyard.client.drivers import AsyncDriver, Listener, SyncDriver
from skillyard.client.encoding import encode_body
from skillyard.sdk.jsonvalues import parse_or_none
from skillyard.sdk.retry_after import seconds_to_wait

Driver = TypeVar("Driver", bound=SyncDriver | AsyncDriver)
P = ParamSpec("P")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

CONNECT_SECONDS = 5
FIRST_PAUSE_SECONDS = 0.1
LONGEST_PAUSE_SECONDS = 3
# A server that has never been reached is more likely a wrong address than a restart.
FIRST_CONTACT_SECONDS = 2

_parsed = lru_cache(64)(httpx2.URL)  # Most requests go to the same few.

_NEVER_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError)
_TRY_LATER = (502, 503, 504)
_ERRORS: dict[int, type[errors.SkillyardError]] = {
    400: errors.Invalid,
    401: errors.Unauthenticated,
    403: errors.Forbidden,
    404: errors.NotFound,
    409: errors.Conflict,
    413: errors.TooLarge,
    422: errors.Invalid,
    **dict.fromkeys(_TRY_LATER, errors.Unavailable),
}


class Api(Generic[Driver]):
    def __init__(
        self, driver: Driver, server: httpx2.URL, api_key: str, *, timeout: float, retry_seconds: float
    ) -> None:
        self.driver: Driver = driver
        self.url = str(server).rstrip("/")
        self._headers = {"authorization": f"Bearer {api_key}", "content-type": "application/json"}
        self._timeout = timeout
        self._retry_seconds = retry_seconds
        self._reached = False

    async def send(
        self,
        method: str,
        path: str,
        body: Any = None,
        params: Mapping[str, Any] | None = None,
        *,
        repeatable: bool = False,
        wait: float = 0,
        listener: Listener | None = None,
        advice: str = "",
        into: IO[bytes] | None = None,
    ) -> Any:
        """The reply's JSON. `advice` is added to the message of `Unavailable`.

        With `into`, the body of a success is written there instead, as it arrives.
        A request that is not `repeatable` is retried only after a failure to connect.
        """
        request = self._request(method, path, params, {}, None if body is None else encode_body(body), wait)
        if listener:
            request.headers.update(listener.headers)
        try:
            return self._read(await self._send_with_retries(request, repeatable, listener, into))
        except errors.Unavailable as error:
            raise errors.Unavailable(f"{error} {advice}".rstrip()) from error.__cause__

    async def get(self, path: str, **params: Any) -> Any:
        return await self.send("GET", path, params=params, repeatable=True)

    async def get_bytes(self, path: str, start: int, end: int) -> bytes:
        request = self._request("GET", path, None, {"range": f"bytes={start}-{end - 1}"})
        if not (response := await self._send_with_retries(request, True, None, None)).is_success:
            self._read(response)  # raises
        return response.content

    async def post_bytes(
        self, path: str, params: Mapping[str, Any], headers: dict[str, str], read: Callable[[], bytes]
    ) -> Any:
        """The reply's JSON. `read` gives the body a piece at a time, and then nothing."""
        request = self._request("POST", path, params, headers, self.driver.body(read))
        return self._read(await self._send_with_retries(request, False, None, None))

    def _request(
        self,
        method: str,
        path: str,
        params: Mapping[str, Any] | None,
        headers: dict[str, str],
        content: Any = None,
        wait: float = 0,
    ) -> httpx2.Request:
        timeouts = {"connect": CONNECT_SECONDS, "write": self._timeout, "read": self._timeout + wait}
        return httpx2.Request(
            method,
            _parsed(f"{self.url}/{path.lstrip('/')}"),
            params=given(**params) if params else None,
            headers=self._headers | _trace_headers() | headers,
            content=content,
            extensions={"timeout": timeouts},
        )

    async def _send_with_retries(
        self,
        request: httpx2.Request,
        repeatable: bool,
        listener: Listener | None,
        into: IO[bytes] | None,
    ) -> httpx2.Response:
        backoff = None
        while True:
            try:
                response = await self.driver.send(request, listener, into)
            except httpx2.TransportError as error:
                sent = not isinstance(error, _NEVER_SENT)
                self._reached |= sent
                backoff = backoff or _Backoff(self._retry_seconds, self._reached)
                pause = backoff.next_pause() if repeatable or not sent else None
                if pause is None:
                    raise self._unreachable(error, sent and not repeatable) from error
            else:
                self._reached = True
                if not (repeatable and _worth_retrying(response)):
                    return response
                backoff = backoff or _Backoff(self._retry_seconds, self._reached)
                pause = backoff.next_pause(at_least=seconds_to_wait(response.headers.get("retry-after")) or 0)
                if pause is None:
                    return response
            await self.driver.sleep(pause)

    def _read(self, response: httpx2.Response) -> Any:
        if response.status_code == httpx2.codes.NO_CONTENT:
            return None
        kind = _ERRORS.get(response.status_code, errors.SkillyardError)
        match document := parse_or_none(response.content):
            case {"id": _, "status": str()}:  # A rejected call is a record, whatever its HTTP status.
                return document
            case dict() | list() if response.is_success:
                return document
            case {"error": {"message": str(message)}}:
                raise kind(message)
        raise kind(
            f"{self.url} answered HTTP {response.status_code}, but not with Skillyard's JSON. "
            "Check SKILLYARD_URL, and the logs of the server and of any proxy before it."
        )

    def _unreachable(self, error: httpx2.TransportError, in_doubt: bool) -> errors.Unavailable:
        remedy = (
            "What was asked may have been done: look before you ask again."
            if in_doubt
            else "Start it with `skillyard up`, or check SKILLYARD_URL."
        )
        return errors.Unavailable(
            f"No answer from {self.url} ({str(error) or type(error).__name__}). {remedy}"
        )


class HasApi(Generic[Driver]):
    _api: Api[Driver]


class Operation(Protocol[P, T_co]):
    """Tells type checkers that a method blocks on a `Client` and is awaited on an `AsyncClient`."""

    @overload
    def __get__(self, instance: HasApi[SyncDriver], owner: Any, /) -> Callable[P, T_co]: ...

    @overload
    def __get__(
        self, instance: HasApi[AsyncDriver], owner: Any, /
    ) -> Callable[P, Coroutine[Any, Any, T_co]]: ...


def operation(method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> Operation[P, T]:
    """Turns a coroutine into a method that the object's driver runs."""

    @wraps(method)
    def run(self: HasApi[Any], /, *args: P.args, **kwargs: P.kwargs) -> Any:
        return self._api.driver.run(method(self, *args, **kwargs))

    return cast(Operation[P, T], run)


def given(**values: Any) -> dict[str, Any]:
    """The values that are not None, so that the server's defaults hold for the rest."""
    return {name: value for name, value in values.items() if value is not None}


class _Backoff:
    def __init__(self, seconds: float, reached: bool) -> None:
        self._end = time.monotonic() + (seconds if reached else min(seconds, FIRST_CONTACT_SECONDS))
        self._step: float = FIRST_PAUSE_SECONDS

    def next_pause(self, at_least: float = 0) -> float | None:
        """Seconds to sleep before the next try, or None once the time for retries is used up."""
        pause = max(0, at_least) + self._step * random.uniform(0.5, 1)
        self._step = min(self._step * 2, LONGEST_PAUSE_SECONDS)
        return pause if time.monotonic() + pause < self._end else None


def _worth_retrying(response: httpx2.Response) -> bool:
    if response.status_code not in _TRY_LATER:
        return False
    match parse_or_none(response.content):
        case {"status": str(), "error": {"code": code}}:  # Not circuit_open, which should fail fast.
            return bool(code == errors.Code.OVERLOADED)
    return True


def _trace_headers() -> dict[str, str]:
    headers: dict[str, str] = {}
    # A program that has not imported OpenTelemetry has no span.
    if "opentelemetry.trace" in sys.modules:
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        TraceContextTextMapPropagator().inject(headers)
    return headers
