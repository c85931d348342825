"""A user's message as a query: bounded in length, and cut into the requests that it may hold."""

import re

from skillyard.search import prose
from skillyard.search.terms import terms

_MOST_PARTS = 4
_JOINER = re.compile(
    r"\n|;|,? (?:and then|and also|after that|as well as|and)\b|, (?:then|also|plus)\b"
    r"|，(?:并且|同时|另外|然后|还有|顺便|以及|此外|并|再)",
    re.IGNORECASE,
)


def parts(query: str) -> list[str]:
    """Its sentences and joined clauses, or none if there is only one. Of many, the first and the last."""
    lines = (sentence for line in query.splitlines() for sentence in prose.sentences(line))
    clauses = (clause.strip() for sentence in lines for clause in _JOINER.split(sentence))
    found = list(dict.fromkeys(clause for clause in clauses if len(terms(clause)) >= 2))
    if len(found) > _MOST_PARTS:
        found = found[: _MOST_PARTS // 2] + found[-(_MOST_PARTS // 2) :]
    return found if len(found) > 1 else []
