"""API keys: who is calling, in which roles, and with which actions granted."""

import asyncio
import hashlib
import re
import secrets
import shlex
import time
import uuid
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from fnmatch import fnmatchcase
from functools import partial

from cachetools import LRUCache
from pydantic import BaseModel, ConfigDict, Field

from skillyard.errors import Forbidden, Invalid, NotFound, Unauthenticated
from skillyard.manifest.fields import Amount
from skillyard.sdk.jsonvalues import shorten, storable
from skillyard.store import keys
from skillyard.store.audit import audit
from skillyard.store.database import Database, Row, Transaction
from skillyard.store.records import Call

ROLES = ("call", "approve", "compose", "publish", "admin")
MAX_ACTIONS = 1000
# How long a revoked or expired key can go on working in a process that has just used it.
CACHE_SECONDS = 0.5

PERSON = "person:"  # starts the name of whoever signs in through the OpenID provider

_MARK = "sky_"
_PREFIX_LENGTH = len(_MARK) + 12


class Caps(BaseModel):
    """The most that a key's requests may ask for."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    max_calls: int | None = Field(
        None,
        strict=True,
        ge=1,
        le=100_000,
        description="The largest `max_calls` that the key's requests may have.",
    )
    max_depth: int | None = Field(
        None, strict=True, ge=1, le=20, description="The largest `max_depth` that they may have."
    )
    max_cost: Amount | None = Field(None, description="The most that each of them may spend.")


NO_CAPS = Caps()


class KeyExpired(Unauthenticated):
    """The API key was valid once."""


@dataclass(frozen=True)
class TokenUser:
    """The one user for whom an access token may act."""

    tenant_id: str | None
    user_id: str
    expires_at: float


@dataclass(frozen=True)
class Key:
    id: uuid.UUID
    caller: str
    roles: frozenset[str]
    actions: tuple[str, ...] | None  # Globs. None grants every action.
    secrets: tuple[str, ...] = ()  # Globs of the secrets that its drafts may use.
    caps: Caps = NO_CAPS
    # The tenants that its quotas bind, with None for all. Read with the key, so that other calls need no query.
    quota_tenants: frozenset[str | None] = frozenset()
    expired_at: datetime | None = None
    is_erasing: bool = False  # Some user of its caller is being erased. While none is, no call needs to ask.
    subject: str | None = None  # For a person's key, their id at the OpenID provider.
    token: TokenUser | None = None  # Set when an access token was sent in place of the key's secret.

    @property
    def sender(self) -> str:
        """Who has sent the request. The users of access tokens share a caller, and must be kept apart."""
        return repr((self.caller, self.token.tenant_id, self.token.user_id)) if self.token else self.caller

    def has_made(self, call: Call) -> bool:
        """A person has also made the calls that an agent sent with them as the user."""
        return call.caller == self.caller or (self.subject is not None and call.user_id == self.subject)

    def has_quotas(self, tenant_id: str | None) -> bool:
        return not self.quota_tenants.isdisjoint((None, tenant_id))

    @property
    def is_admin(self) -> bool:
        return "admin" in self.roles

    def has(self, role: str) -> bool:
        return role in self.roles or self.is_admin

    def require(self, *roles: str) -> None:
        """Passes if the key has any of `roles`."""
        if not any(map(self.has, roles)):
            if self.subject:
                raise Forbidden(
                    f"This needs the role {' or '.join(roles)}; your groups give you "
                    f"{', '.join(sorted(self.roles))}. Ask to be added to a group that has it, and sign in again."
                )
            raise Forbidden(
                f"This needs a key with the role {' or '.join(roles)}; the key of {self.caller} has "
                f"{', '.join(sorted(self.roles))}. An admin can make one with "
                f"`skillyard keys create NAME --role {roles[0]}`."
            )


def ungranted(actions: Iterable[str], globs: Sequence[str] | None) -> list[str]:
    """The actions that no glob matches. None grants all; an empty list grants nothing."""
    if globs is None:
        return []
    return sorted(action for action in actions if not any(fnmatchcase(action, glob) for glob in globs))


class Keys:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._recent: LRUCache[object, tuple[float, asyncio.Task[Key | None]]] = LRUCache(10_000)

    async def create(
        self,
        caller: str,
        roles: Iterable[str] | None = None,
        actions: Iterable[str] | None = None,
        *,
        actor: str,
        granted_secrets: Iterable[str] = (),
        caps: Caps = NO_CAPS,
        expires_in_seconds: float | None = None,
    ) -> str:
        """The new key's secret, which is not stored and cannot be read again."""
        secret = _MARK + secrets.token_hex(32)
        details: Row = {
            "id": str(uuid.uuid4()),
            "prefix": prefix_of(secret),
            "roles": checked_roles(roles),
            "actions": checked_actions(actions),
            "secrets": checked_secrets(granted_secrets),
        }
        _check_caller(caller)
        lifetime = timedelta(seconds=expires_in_seconds) if expires_in_seconds else None
        async with self._database.transaction() as transaction:
            await keys.add(
                transaction, {**details, **dict(caps), "caller": caller, "hash": _hash(secret)}, lifetime
            )
            details |= caps.model_dump(mode="json", exclude_none=True)
            details |= {"expires_in_seconds": expires_in_seconds} if lifetime else {}
            await audit(transaction, actor, "create_key", {caller: details})
        return secret

    async def authenticate(self, secret: str) -> Key:
        if (key := await self.unless_revoked(_hash(secret))) is None:
            raise Unauthenticated(
                "The API key is unknown or revoked. Check SKILLYARD_API_KEY, or make a key with "
                "`skillyard keys create NAME`."
            )
        if key.expired_at:
            raise KeyExpired(
                f"The API key expired at {key.expired_at:%Y-%m-%d %H:%M:%S} UTC. An admin can make another "
                f"with `skillyard keys create {shlex.quote(key.caller)}`."
            )
        return key

    async def revoke(self, which: str, *, actor: str) -> list[Row]:
        """Revokes the key with this id or prefix, or every key of the caller with this name."""
        return await self._change(which, keys.revoke, actor, "revoke_key", {})

    async def cap(self, which: str, caps: Caps, *, actor: str) -> list[Row]:
        """Replaces the caps of the keys that `which` names, as for `revoke`."""
        change = partial(keys.change, values=dict(caps))
        return await self._change(which, change, actor, "cap_key", caps.model_dump(mode="json"))

    async def _change(
        self,
        which: str,
        change: Callable[[Transaction, str], Awaitable[list[Row]]],
        actor: str,
        action: str,
        noted: Row,
    ) -> list[Row]:
        # A leaked key may be given whole. Only its prefix reaches the query and the error message.
        which = storable(prefix_of(which) if which.startswith(_MARK) else which)
        async with self._database.transaction() as transaction:
            changed = await change(transaction, which)
            for row in changed:
                details = {"id": str(row["id"]), "prefix": row["prefix"], **noted}
                await audit(transaction, actor, action, {row["caller"]: details})
        if not changed:
            raise NotFound(
                f"No active key has the id, prefix or name {shorten(which, 100)!r}. "
                "See `skillyard keys list`."
            )
        self._recent.clear()
        return changed

    async def list(self) -> list[Row]:
        return await keys.listing(self._database)

    async def get(self, which: uuid.UUID | str) -> Key | None:
        """By its id or its prefix. None once the key is revoked or has expired."""
        key = await self.unless_revoked(which)
        return None if key is None or key.expired_at else key

    async def unless_revoked(self, which: uuid.UUID | bytes | str) -> Key | None:
        """For the children and undos of a call that was accepted, which go on after its key has expired."""
        # Taken before the query, so that a slow answer does not lengthen a revoked key's life.
        now = time.monotonic()
        recent = self._recent.get(which)
        if recent is None or now - recent[0] >= CACHE_SECONDS or _found_nothing(recent[1]):
            # The query itself is kept, so that all the calls that arrive meanwhile share it.
            recent = self._recent[which] = now, asyncio.create_task(self._read(which))
        if (key := await asyncio.shield(recent[1])) is None:
            self._recent.pop(which, None)  # or guesses would push real keys out
        return key

    async def _read(self, which: uuid.UUID | bytes | str) -> Key | None:
        if (row := await keys.active(self._database, which)) is None:
            return None
        actions = None if row["actions"] is None else tuple(row["actions"])
        caps = Caps(**{name: row[name] for name in Caps.model_fields})
        roles, granted = frozenset(row["roles"]), tuple(row["secrets"])
        return Key(
            row["id"],
            row["caller"],
            roles,
            actions,
            granted,
            caps,
            frozenset(row["quota_tenants"] or ()),
            row["expired_at"],
            row["is_erasing"],
            row["subject"],
        )


def _found_nothing(query: asyncio.Task[Key | None]) -> bool:
    return query.done() and (query.cancelled() or query.exception() is not None or query.result() is None)


def is_key(credential: str) -> bool:
    return credential.startswith(_MARK)


def prefix_of(secret: str) -> str:
    """The start of a key, by which people recognise it. The 208 bits after it stay secret."""
    return secret[:_PREFIX_LENGTH]


def _hash(secret: str) -> bytes:
    # A slow hash protects guessable passwords; these are random.
    return hashlib.sha256(secret.encode(errors="replace")).digest()


def _check_caller(caller: str) -> None:
    if not (0 < len(caller) <= 100 and caller.isprintable() and caller == caller.strip()):
        raise Invalid("A key's name must be 1 to 100 printable characters, with no space at either end.")
    if caller.startswith(_MARK):
        raise Invalid(f"A key's name cannot start with {_MARK}, which marks the keys themselves.")
    if caller.startswith(PERSON):
        raise Invalid(f"A key's name cannot start with {PERSON}, which marks people who have signed in.")


def checked_roles(given: Iterable[str] | None) -> list[str]:
    roles = set(given or ()) or {"call"}
    if unknown := roles.difference(ROLES):
        raise Invalid(
            f"There is no role {shorten(min(unknown), 40)!r}. The roles are {', '.join(ROLES)}; "
            "name each by itself, as in `--role call --role approve`."
        )
    return [role for role in ROLES if role in roles]


def checked_secrets(given: Iterable[str]) -> list[str]:
    globs = list(dict.fromkeys(given))
    for glob in globs:
        if not re.fullmatch(r"[A-Za-z0-9_*?]{1,128}", glob):
            # The message does not quote the value, which may be the secret itself.
            raise Invalid(
                "Grant a secret by its name or a glob, as in `--secret CRM_TOKEN --secret 'SHOP_*'`."
            )
    return globs


def checked_actions(given: Iterable[str] | None) -> list[str] | None:
    if given is None:
        return None
    if not (globs := list(dict.fromkeys(given))):
        # Either reading of an empty list, all or none, would surprise someone.
        raise Invalid("`actions` is empty. Name at least one glob, or leave it out to grant every action.")
    if len(globs) > MAX_ACTIONS:
        raise Invalid(f"A key can name {MAX_ACTIONS:,} actions at most. Use globs, such as 'calendar.*'.")
    for glob in globs:
        if not (glob.isprintable() and re.fullmatch(r"[^\s,]{1,200}", glob)):
            raise Invalid(
                f"{shorten(glob, 60)!r} is not an action or a glob. Name each by itself, with no space or "
                "comma, as in `--action email.send --action 'calendar.*'`."
            )
    return globs
