"""BM25 over weighted fields, in an index that grows one skill at a time."""

from array import array
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from skillyard.search.terms import terms

Scores = NDArray[np.float32]
Mask = NDArray[np.bool_]

_SATURATION = 1.2
_LENGTH_PENALTY = 0.5


class Bm25Index:
    """Term statistics are taken at each query, from only the skills in view.

    So neither old versions nor skills that a key may not call affect a score, and a publish rebuilds nothing.
    """

    def __init__(self) -> None:
        self._postings: dict[str, tuple[array[int], array[float]]] = {}
        self._lengths = array("f")

    def add(self, weights: Mapping[str, float]) -> None:
        for term, weight in weights.items():
            slots, counts = self._postings.get(term) or self._postings.setdefault(
                term, (array("i"), array("f"))
            )
            slots.append(len(self._lengths))
            counts.append(weight)
        self._lengths.append(sum(weights.values()))

    def scores(self, texts: list[str], in_view: Mask) -> Scores:
        """A row for each text, and a column for each skill."""
        lengths = np.array(self._lengths)
        relative = lengths / max(lengths[in_view].mean(), 1)
        damping = _SATURATION * (1 - _LENGTH_PENALTY + _LENGTH_PENALTY * relative)
        rows: dict[str, list[int]] = {}
        for row, text in enumerate(texts):
            for term in dict.fromkeys(terms(text)):
                rows.setdefault(term, []).append(row)
        scores = np.zeros((len(texts), len(lengths)), np.float32)
        total = np.count_nonzero(in_view)
        for term in filter(self._postings.__contains__, rows):
            slots, counts = np.array(self._postings[term][0], np.intp), np.array(self._postings[term][1])
            holders = np.count_nonzero(in_view[slots])
            rarity = np.log1p((total - holders + 0.5) / (holders + 0.5))
            gains = rarity * counts / (counts + damping[slots])
            for row in rows[term]:
                scores[row][slots] += gains
        return scores * in_view
