"""Finds the known names that a misspelt one resembles, for "did you mean" messages."""

from collections.abc import Iterable

_COMPARED_CHARACTERS = 200


def similar(
    spellings: Iterable[str], known: Iterable[str], *, cutoff: int = 60, loosely: bool = False
) -> list[str]:
    """The best five for each spelling, best first. `cutoff` is a percentage; `loosely` ignores case and punctuation."""
    # Imported late, so that runners and commands start without it.
    from rapidfuzz import fuzz, process, utils

    names, processor = list(known), utils.default_process if loosely else None
    scored = [
        match
        for word in dict.fromkeys(spellings)
        for match in process.extract(
            word[:_COMPARED_CHARACTERS], names, scorer=fuzz.ratio, processor=processor, score_cutoff=cutoff
        )
    ]
    return list(dict.fromkeys(name for name, _, _ in sorted(scored, key=lambda match: -match[1])))


def nearest(word: str, known: Iterable[str], *, cutoff: int = 60, loosely: bool = False) -> str | None:
    return next(iter(similar([word], known, cutoff=cutoff, loosely=loosely)), None)
