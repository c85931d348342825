"""A request is one user turn. It owns the budget of calls and money, the depth limit and the trace."""

from dataclasses import dataclass, replace
from datetime import datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

from skillyard.auth.keys import Key
from skillyard.calls.sessions import Session, Sessions, seal_context
from skillyard.common.encryption import Cipher
from skillyard.errors import Conflict, Forbidden, Invalid, NotFound
from skillyard.registry.catalog import Catalog
from skillyard.registry.index import Pin
from skillyard.sdk.amounts import ZERO
from skillyard.store import erasures
from skillyard.store import requests as stored
from skillyard.store.database import Queries, Row
from skillyard.store.records import User, new_id

DEFAULT_MAX_CALLS = 25
PROGRAM_MAX_CALLS = 100  # One program does the work of many turns.
DEFAULT_MAX_DEPTH = 3
DEFAULT_DEADLINE_SECONDS = 3600.0


@dataclass(frozen=True, slots=True, kw_only=True)
class Scope:
    """What a caller says about the request that a call belongs to."""

    request_id: UUID | None = None
    session_id: UUID | None = None
    tenant_id: str | None = None
    user_id: str | None = None
    context: dict[str, Any] | None = None
    max_calls: int | None = None
    max_depth: int | None = None
    max_cost: Decimal | None = None
    deadline_seconds: float | None = None
    has_program: bool = False  # so a request that is opened for it has the larger default budget


@dataclass(slots=True, kw_only=True)
class Request:
    id: UUID
    caller: str
    session: Session | None
    tenant_id: str | None
    user_id: str | None
    context: str | None  # encrypted; it includes its session's
    pin: Pin
    max_calls: int
    max_depth: int
    deadline_seconds: float
    max_cost: Decimal | None = None
    cost_used: Decimal = ZERO
    traceparent: str | None = None
    calls_used: int = 0
    calls_reserved: int = 0  # for undos
    rejections: int = 0
    asked_since: int = 0  # root calls asked for since the counts above were read, as in one batch
    cancelled_by: str | None = None
    created_at: datetime | None = None
    window: bytes | None = None  # the key of its time-window budget, for an MCP call without a request
    is_full: bool = False  # it has recorded as many rejected calls as a request may

    @property
    def is_stored(self) -> bool:
        return self.created_at is not None

    @property
    def is_spent(self) -> bool:
        """It can take no call and record no rejection. Calls are never refunded, so that lasts."""
        return self.is_full and self.calls_used >= self.max_calls

    @property
    def session_id(self) -> UUID | None:
        return self.session.id if self.session else None

    @property
    def actions(self) -> list[str] | None:
        return self.session.actions if self.session else None

    @property
    def columns(self) -> Row:
        own = {name: getattr(self, name) for name in Request.__slots__}
        return own | {"session_id": self.session_id, "revision": self.pin.revision}


class Requests:
    def __init__(self, database: Queries, catalog: Catalog, sessions: Sessions, cipher: Cipher) -> None:
        self._cipher = cipher
        self._database = database
        self._catalog = catalog
        self._sessions = sessions

    async def for_scope(self, key: Key, scope: Scope) -> Request:
        """The request that `scope` names or, if none, one that is stored along with its first call."""
        if scope.request_id is None:
            return await self._draft(key, scope, new_id())
        request = await self.get(scope.request_id, None if key.is_admin else key.caller)
        if key.is_erasing:
            await erasures.refuse_user(self._database, User(key.caller, request.tenant_id, request.user_id))
        if request.session:
            request.session.require_unexpired()
        if name := self._first_difference(scope, request):
            raise Invalid(
                f"{name} differs from that of request {request.id}. Leave it out, or open a new request."
            )
        return _within_caps(key, request)

    async def open(self, key: Key, scope: Scope, traceparent: str | None) -> Request:
        """Opening a `scope.request_id` again gives the same request, so a client may resend."""
        if scope.session_id is None:  # A session has its versions already.
            await self._catalog.refresh()
        draft = await self._draft(key, scope, scope.request_id or new_id())
        draft.traceparent = traceparent
        request = await self._from_row(await stored.open_request(self._database, draft.columns))
        if request.caller != key.caller or self._first_difference(scope, request):
            raise Conflict(
                f"The id {request.id} belongs to another request. Leave it out, or make a new one."
            )
        return request

    async def get(self, request_id: UUID, caller: str | None = None) -> Request:
        """With a caller, only a request that is theirs."""
        row = await stored.get_request(self._database, request_id)
        if row is None or caller not in (None, row["caller"]):
            raise NotFound(f"There is no request {request_id}. Open one with POST /v1/requests.")
        return await self._from_row(row)

    async def repin(self, request: Request) -> bool:
        """Moves a request that is not stored and has no session to the latest revision. Whether that changed it."""
        if request.is_stored or request.session:
            return False
        await self._catalog.refresh()
        before, request.pin = request.pin, replace(request.pin, revision=self._catalog.revision)
        return request.pin != before

    async def _draft(self, key: Key, scope: Scope, request_id: UUID) -> Request:
        session = await self._sessions.get(scope.session_id, key) if scope.session_id else None
        if session:
            session.require_unexpired()
            scope = self._within(session, scope)
        if key.is_erasing:
            await erasures.refuse_user(self._database, User(key.caller, scope.tenant_id, scope.user_id))
        caps, default_calls = key.caps, PROGRAM_MAX_CALLS if scope.has_program else DEFAULT_MAX_CALLS
        request = Request(
            id=request_id,
            caller=key.caller,
            session=session,
            tenant_id=scope.tenant_id,
            user_id=scope.user_id,
            context=seal_context(self._cipher, scope.context),
            pin=session.pin if session else Pin(self._catalog.revision, {}, str(request_id)),
            max_calls=scope.max_calls or min(default_calls, caps.max_calls or default_calls),
            max_depth=scope.max_depth or min(DEFAULT_MAX_DEPTH, caps.max_depth or DEFAULT_MAX_DEPTH),
            max_cost=caps.max_cost if scope.max_cost is None else scope.max_cost,
            deadline_seconds=scope.deadline_seconds or DEFAULT_DEADLINE_SECONDS,
        )
        return _within_caps(key, request)

    def _within(self, session: Session, scope: Scope) -> Scope:
        """A request may add to what its session says, and never change it: a session may be what confines a client."""
        if session.user_id and scope.user_id not in (None, session.user_id):
            raise Invalid(f"Session {session.id} belongs to another user_id. Open one for this user.")
        # In another tenant, the session's user would be someone else.
        if (session.tenant_id or session.user_id) and scope.tenant_id not in (None, session.tenant_id):
            raise Invalid(
                f"Session {session.id} was not opened with this tenant_id. Open one for this tenant."
            )
        fixed, given = self._cipher.context(session.context), scope.context or {}
        if any(given.get(name, value) != value for name, value in fixed.items()):
            raise Invalid(
                f"context changes a value that session {session.id} has set. It can only add others."
            )
        return replace(
            scope,
            tenant_id=session.tenant_id or scope.tenant_id,
            user_id=session.user_id or scope.user_id,
            context=given | fixed,
        )

    async def _from_row(self, row: Row) -> Request:
        session = await self._sessions.get(row["session_id"]) if row["session_id"] else None
        pin = session.pin if session and not row["is_unpinned"] else Pin(row["revision"], {}, str(row["id"]))
        columns = {name: row[name] for name in Request.__slots__ if name in row}
        return Request(**columns, session=session, pin=pin)

    def _first_difference(self, scope: Scope, request: Request) -> str | None:
        if scope.context and (held := self._cipher.context(request.context)) | scope.context != held:
            return "context"
        names = (
            "session_id",
            "tenant_id",
            "user_id",
            "max_calls",
            "max_depth",
            "max_cost",
            "deadline_seconds",
        )
        return next(
            (name for name in names if getattr(scope, name) not in (None, getattr(request, name))), None
        )


def _within_caps(key: Key, request: Request) -> Request:
    """Also for a request that another key opened, or that would be a way round the caps."""
    for name, cap in vars(key.caps).items():
        if cap is not None and ((asked := getattr(request, name)) is None or asked > cap):
            raise Forbidden(
                f"This key may ask for a {name} of {cap} at most, and this request has {asked or 'none'}. "
                "Ask for less, or have an admin raise the cap with `skillyard keys cap`."
            )
    return request
