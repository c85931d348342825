"""An OpenAI-compatible embeddings endpoint."""

import asyncio

import httpx2
import numpy as np

from skillyard.search.lexical import Scores
from skillyard.search.models.encoder import ModelFailed, TextRefused

# The smallest limit among the common servers.
_BATCH = 32
_BATCH_SECONDS = 20


class EndpointEncoder:
    def __init__(self, url: str, model: str | None, key: str | None) -> None:
        try:
            given = httpx2.URL(url)
        except httpx2.InvalidURL:
            raise ModelFailed("SKILLYARD_EMBEDDING_MODEL is not a valid URL") from None
        self._url = given.copy_with(path=given.path.rstrip("/").removesuffix("/embeddings") + "/embeddings")
        self._shown = str(self._url.copy_with(userinfo=b"", query=None))
        self._model = {"model": model} if model else {}
        self._http = httpx2.AsyncClient(
            headers={"Authorization": f"Bearer {key}"} if key else {}, timeout=None
        )
        self.identity = f"endpoint:{self._shown}#{model or ''}"

    async def encode(self, texts: list[str]) -> Scores:
        batches = [texts[start : start + _BATCH] for start in range(0, len(texts), _BATCH)]
        return np.concatenate([await self._encode(batch) for batch in batches])

    async def close(self) -> None:
        await self._http.aclose()

    async def _encode(self, texts: list[str]) -> Scores:
        try:
            async with asyncio.timeout(_BATCH_SECONDS):
                reply = await self._http.post(self._url, json={**self._model, "input": texts})
        except (httpx2.HTTPError, TimeoutError) as error:
            raise ModelFailed(f"{self._shown} did not answer ({type(error).__name__})") from None
        if not reply.is_success:
            failure = TextRefused if reply.status_code in (400, 413, 422) else ModelFailed
            raise failure(
                f"{self._shown} answered {reply.status_code}; check SKILLYARD_EMBEDDING_NAME and "
                "SKILLYARD_EMBEDDING_API_KEY"
            )
        try:
            items = sorted(reply.json()["data"], key=lambda item: item.get("index", 0))
            vectors = np.array([item["embedding"] for item in items], np.float32)
        except (ValueError, LookupError, TypeError, AttributeError):
            vectors = np.zeros(0, np.float32)
        if vectors.ndim != 2 or len(vectors) != len(texts):
            raise ModelFailed(f"{self._shown} did not answer with one embedding for each input")
        return vectors
