"""How well rankings agree with labelled queries, in percent."""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from skillyard.search.cases import Case

DEPTH = 5


@dataclass(frozen=True)
class Outcome:
    case: Case
    found: list[str]  # Best first.
    mode: str
    note: str | None

    def recall(self, depth: int) -> float:
        return len(set(self.found[:depth]) & set(self.case.expected)) / len(self.case.expected)

    @property
    def ndcg(self) -> float:
        gains = [1 / math.log2(rank + 2) for rank in range(DEPTH)]
        gained = sum(
            gain for gain, name in zip(gains, self.found, strict=False) if name in self.case.expected
        )
        return gained / sum(gains[: len(self.case.expected)])


def summarise(outcomes: list[Outcome]) -> dict[str, Any]:
    return {
        "cases": len(outcomes),
        "recall@1": 100 * fmean(outcome.recall(1) for outcome in outcomes),
        "recall@5": 100 * fmean(outcome.recall(DEPTH) for outcome in outcomes),
        "ndcg@5": 100 * fmean(outcome.ndcg for outcome in outcomes),
        "lexical": sum(outcome.mode == "lexical" for outcome in outcomes),
        "notes": sorted({outcome.note for outcome in outcomes if outcome.note}),
        "misses": [
            {
                "line": one.case.line,
                "query": one.case.query,
                "expected": one.case.expected,
                "found": one.found,
            }
            for one in outcomes
            if one.recall(DEPTH) < 1
        ],
    }
