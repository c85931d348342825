"""What a caller or a parent asks for, before anything has been checked."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any, Self

from skillyard.errors import Invalid
from skillyard.jsonvalues import encode
from skillyard.settings import Settings
from skillyard.store.database import Database


class Digests:
    """Keyed, so that a digest of secret arguments cannot be matched against guesses."""

    def __init__(self, key: bytes) -> None:
        self._key = key

    @classmethod
    async def of_installation(cls, database: Database) -> Self:
        [row] = await database.fetch("SELECT digest_key FROM installation")
        return cls(row["digest_key"])

    def of(self, value: Any) -> bytes:
        canonical = json.dumps(value, sort_keys=True, default=str)
        return hashlib.blake2b(canonical.encode(), key=self._key, digest_size=20).digest()


@dataclass(slots=True, kw_only=True)
class Submission:
    skill: str
    arguments: Any
    version: str | None = None
    idempotency_key: str | None = None
    traceparent: str | None = None
    occurrence: int = 1  # among its parent's children that are otherwise the same
    problem: str | None = None  # why there are no arguments to speak of
    text: str | None = None

    def read(self, settings: Settings) -> Self:
        """Sets `text`, or `problem` if the arguments are not JSON within the limits."""
        if self.text is None and self.problem is None:
            try:
                self.text = encode_arguments(self.arguments, settings)
            except Invalid as error:
                self.arguments, self.problem = None, f"{error}."
        return self

    @property
    def identity(self) -> list[Any]:
        return [self.skill, self.version, self.problem or self.arguments]


def encode_arguments(arguments: Any, settings: Settings) -> str:
    return encode(
        arguments, "arguments", max_bytes=settings.max_arguments_bytes, max_nesting=settings.max_nesting
    )
