"""On whose behalf a search is made."""

from dataclasses import dataclass
from uuid import UUID

from skillyard.auth.keys import Key
from skillyard.registry.catalog import Pin


@dataclass(frozen=True)
class Audience:
    key: Key
    pin: Pin
    actions: list[str] | None = None  # The session's, which narrow the key's.
    session_id: UUID | None = None
    request_id: UUID | None = None
    user_id: str | None = None
