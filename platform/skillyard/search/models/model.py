"""Gives vectors for skills and queries, leaving out text in scripts that the model cannot read."""

import numpy as np

from skillyard.common.settings import Settings
from skillyard.search import languages
from skillyard.search.documents import RECIPE, SearchDocument
from skillyard.search.index import Query, Vector
from skillyard.search.lexical import Scores
from skillyard.search.models import local
from skillyard.search.models.encoder import Encoder, ModelFailed, TextRefused
from skillyard.search.models.endpoint import EndpointEncoder

_QUERY_CHARACTERS = 1_000


class Model:
    def __init__(self, encoder: Encoder, query_seconds: float | None = None) -> None:
        self.query_seconds = query_seconds  # How long a search should wait for it.
        self._encoder = encoder
        self._dimensions = 0
        self._support = languages.ScriptSupport(frozenset(), 1.0)

    @property
    def key(self) -> str:
        """Vectors that are stored under one key can be compared."""
        return f"{self._encoder.identity}/{self._dimensions}/{RECIPE}"

    async def probe(self) -> None:
        self._support = await languages.probe(self.embed)
        if not self._support.scripts:
            raise ModelFailed("the model's vectors do not bring related sentences together in any language")

    async def close(self) -> None:
        await self._encoder.close()

    async def embed(self, texts: list[str]) -> Scores:
        vectors = await self._encoder.encode(texts)
        self._dimensions = self._dimensions or vectors.shape[1]
        if vectors.shape[1] != self._dimensions:
            raise ModelFailed("the model's vectors have changed in length; restart the orchestrator")
        lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
        if not (np.isfinite(lengths).all() and lengths.all()):
            raise TextRefused("the model gave a vector that is zero or not finite")
        unit: Scores = vectors / lengths
        return unit

    async def query(self, texts: list[str]) -> Query:
        support = self._support
        readable = [
            support.readable(text)[:_QUERY_CHARACTERS] if support.reads(text) else "" for text in texts
        ]
        vectors = await self._embed_each(readable if readable[0] else [])
        return Query(texts, [vectors.get(text) for text in readable], support.scale)

    async def skills(self, documents: list[SearchDocument]) -> list[Vector | None]:
        passages = [self._passages(document) for document in documents]
        try:
            vectors = await self._embed_each([text for some in passages for text, _ in some])
        except TextRefused:
            if len(documents) > 1:
                return [vector for document in documents for vector in await self.skills([document])]
            await self.embed(
                ["hello"]
            )  # Raises if the model refuses all text, which is not this skill's fault.
            return [None]
        sums = [sum(vectors[text] * weight for text, weight in some) for some in passages]
        return [None if isinstance(total, int) else total / np.linalg.norm(total) for total in sums]

    def _passages(self, document: SearchDocument) -> list[tuple[str, float]]:
        readable = self._support.readable
        # An English name on a Chinese description is too little to stand for the skill.
        if not any(map(readable, (document.description or document.name, *document.examples))):
            return []
        return [(kept, weight) for text, weight in document.passages() if (kept := readable(text))]

    async def _embed_each(self, texts: list[str]) -> dict[str, Vector]:
        distinct = list(dict.fromkeys(filter(None, texts)))
        return dict(zip(distinct, await self.embed(distinct), strict=True)) if distinct else {}


async def open_model(settings: Settings) -> Model:
    """Downloads the model if need be. Raises `ModelFailed`."""
    name = settings.embedding_model
    if name.startswith(("http://", "https://")):
        encoder = EndpointEncoder(name, settings.embedding_name, settings.embedding_api_key)
        model = Model(encoder, settings.embedding_timeout_seconds)
    else:
        model = Model(await local.load(name))
    try:
        await model.probe()
    except BaseException:
        await model.close()
        raise
    return model
