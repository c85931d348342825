"""The head and tail of a long text, cut so that no part of a secret is left for scrubbing to miss."""

import re
from collections.abc import Iterable

_SPACE = re.compile(r"\s")


def excerpt(text: str, length: int, secrets: Iterable[str]) -> str:
    if len(text) <= length:
        return text
    return join_ends(text[: length // 2], text[-(length // 2) :], secrets)


def join_ends(head: str, tail: str, secrets: Iterable[str]) -> str:
    """`head` and `tail` were cut at arbitrary places, and what lay between them is gone."""
    spaced = [secret for secret in secrets if _SPACE.search(secret)]
    head = _trim(head, spaced)
    tail = _trim(tail[::-1], [secret[::-1] for secret in spaced])[::-1]
    return f"{head}\n[… left out …]\n{tail}"


def _trim(text: str, secrets: list[str]) -> str:
    """Cut back to a word's end, and further while the text ends with the start of a secret."""
    text = text[: _last_space(text)]
    while size := max((_overlap(text, secret) for secret in secrets), default=0):
        text = text[:-size]
        text = text[: _last_space(text)]
    return text


def _last_space(text: str) -> int:
    space = _SPACE.search(text[::-1])
    return len(text) - space.end() if space else 0


def _overlap(text: str, secret: str) -> int:
    ends = [space.start() for space in _SPACE.finditer(secret, 0, len(text) + 1)]
    return next((end for end in reversed(ends) if text.endswith(secret[:end])), 0)
