"""Advice on skills taken together."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from skillyard.manifest.model import Manifest
from skillyard.search import prose
from skillyard.search.advice.findings import Finding
from skillyard.search.terms import HAN, terms

MOST_HOT = 10

_ALIKE = 0.7  # The share of their words that two texts have in common.
_EXAMPLE = re.compile(r"\bas in\b|\be\.g\.|\bfor example\b|例如|比如")
_PAIR = re.compile(f"[{HAN}]{{2}}")


def too_many_hot(manifests: Sequence[Manifest]) -> Iterator[Finding]:
    hot = [manifest for manifest in manifests if manifest.exposure == "hot"]
    if len(hot) > MOST_HOT:
        yield Finding(
            hot[MOST_HOT].name,
            ("exposure",),
            "many_hot",
            f"{len(hot)} skills are hot, and every one of them goes into every prompt",
            f"keep at most {MOST_HOT}, and set `exposure: cold` on the others; search will find them",
        )


def look_alikes(manifests: Sequence[Manifest]) -> Iterator[Finding]:
    wholes = [prose.without_exclusions(manifest.description) for manifest in manifests]
    purposes = [_EXAMPLE.split(next(iter(prose.sentences(whole)), ""))[0] for whole in wholes]
    for later, earlier in sorted((_twins(manifests, wholes) | _twins(manifests, purposes)).items()):
        other = manifests[earlier].name
        yield Finding(
            manifests[later].name,
            ("description",),
            "reads_alike",
            f"it reads like {other}, so a model may confuse the two",
            f'say how they differ, as in "Not for ...: use {other} instead.", or merge them',
        )


def _twins(manifests: Sequence[Manifest], texts: list[str]) -> dict[int, int]:
    """For each text that has one, an earlier text like it, unless one of the skills names the other."""
    words = [{term for term in terms(text) if not _PAIR.fullmatch(term)} for text in texts]
    commonness = Counter(word for some in words for word in some)
    holders: defaultdict[str, list[int]] = defaultdict(list)
    twins = {}
    for position, own in enumerate(words):
        # Two sets that are alike must share one of their rarest words, so not every pair is compared.
        rarest = sorted(own, key=lambda word: (commonness[word], word))[
            : len(own) - math.ceil(_ALIKE * len(own)) + 1
        ]
        for other in (other for word in rarest for other in holders[word]):
            is_alike = len(own & words[other]) >= _ALIKE * len(own | words[other])
            if is_alike and not _are_told_apart(manifests[position], manifests[other]):
                twins[position] = other
                break
        for word in rarest:
            holders[word].append(position)
    return twins


def _are_told_apart(one: Manifest, other: Manifest) -> bool:
    return any(
        named.name in re.findall(r"[A-Za-z0-9_-]+", sentence)
        for naming, named in ((one, other), (other, one))
        for sentence in filter(prose.excludes, prose.sentences(naming.description))
    )
