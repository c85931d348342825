"""What a source of embeddings offers, and how it fails."""

from typing import Protocol

from skillyard.errors import SkillyardError
from skillyard.search.lexical import Scores


class ModelFailed(SkillyardError):
    """The message is for operators: it may name a path or a host."""


class TextRefused(ModelFailed):
    """The model works, but not on one of these texts."""


class Encoder(Protocol):
    identity: str

    async def encode(self, texts: list[str]) -> Scores: ...

    async def close(self) -> None: ...
