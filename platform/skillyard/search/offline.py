"""Ranks a folder's manifests as an orchestrator would, for a CI job with no stack."""

from asyncio import Runner
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from skillyard.common.settings import Settings
from skillyard.manifest.model import Manifest
from skillyard.sdk.jsonvalues import abridge, storable
from skillyard.search import prose
from skillyard.search.encoders import ModelFailed
from skillyard.search.index import Query, SearchIndex
from skillyard.search.model import open_model
from skillyard.search.selection import NO_MODEL, UNREAD, lexical_note, summary

Reply = dict[str, Any]


@contextmanager
def searching(
    manifests: Sequence[Manifest], settings: Settings
) -> Iterator[Callable[[str, int, str | None], Reply]]:
    """A function of a query, a limit and a category, which answers as POST /v1/search does.

    A model that fails is an error here, because figures from words alone would pass for a regression.
    """
    offered = [manifest for manifest in manifests if manifest.exposure != "internal"]
    index, model = SearchIndex(), None
    index.add(offered)

    def search(text: str, limit: int, category: str | None) -> Reply:
        text = abridge(storable(text.strip()))
        texts = [text, *prose.clauses_of(text)]
        query = runner.run(model.query(texts)) if model else Query(texts, [None] * len(texts))
        in_view = np.array([category in (None, manifest.category) for manifest in offered], bool)
        ranked = index.rank(query, in_view, np.zeros_like(in_view), limit)
        note = lexical_note(UNREAD if model else NO_MODEL) if query.vectors[0] is None else None
        return {
            "skills": [
                {**summary(offered[slot], score), "description": offered[slot].description}
                for slot, score in ranked
            ],
            "search": {"mode": "lexical" if note else "hybrid", "note": note, "settled": True},
        }

    with Runner() as runner:
        try:
            if settings.embedding_model != "none":
                model = runner.run(open_model(settings))
                vectors = runner.run(model.skills(offered))
                index.set_vectors({slot: vector for slot, vector in enumerate(vectors) if vector is not None})
            yield search
        except ModelFailed as error:
            raise ModelFailed(
                f"The embedding model failed: {error}. To rank by words alone, set SKILLYARD_EMBEDDING_MODEL=none."
            ) from None
        finally:
            if model:
                runner.run(model.close())
