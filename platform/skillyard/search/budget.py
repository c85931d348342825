"""Fits tool definitions into a number of tokens."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def tokens(text: str) -> int:
    """An estimate, since each provider has its own tokenizer: 3.5 ASCII characters a token, 1.5 tokens any other."""
    plain = len(text.encode("ascii", "ignore"))
    return math.ceil(plain / 3.5 + (len(text) - plain) * 1.5)


def fit(
    items: Sequence[T],
    budget: int,
    *,
    cost: Callable[[T], int],
    shortened: Callable[[T], T],
    first: Callable[[T], bool],
) -> list[T]:
    """As many as fit in their short form, and then as many of those as fit in full, in their given order.

    Room goes to those that are `first`, and then in order. An item that is too large is skipped.
    """
    kept: dict[int, T] = {}
    for position in sorted(range(len(items)), key=lambda position: not first(items[position])):
        short = shortened(items[position])
        if (needed := cost(short)) <= budget:
            kept[position], budget = short, budget - needed
    for position in sorted(kept):
        if (extra := cost(items[position]) - cost(kept[position])) <= budget:
            kept[position], budget = items[position], budget - extra
    return [kept[position] for position in sorted(kept)]
