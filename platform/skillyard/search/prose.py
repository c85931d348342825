"""Measures English and Chinese text, splits it into sentences and clauses, and finds those that rule a use out."""

import math
import re

from skillyard.search.terms import terms

# A full stop ends no sentence after an abbreviation or an initial. Quotations are matched to be skipped.
_QUOTED_OR_END = re.compile(
    r"""(?P<quoted>"[^"\n]{0,200}[^"\n.?!]"|“[^”\n]{0,200}”|「[^」\n]{0,200}」)
    | (?<!\be\.g)(?<!\bi\.e)(?<!\betc)(?<!\bvs)(?<!\b[A-Z])(?<!\bMr)(?<!\bDr)\.["')]?(?=\s)
    | [?!]["')]?(?=\s) | [。？！；] | \n(?=[ \t\r]*(?:\n|[-*•]\s))""",
    re.VERBOSE,
)
_EXCLUSION = re.compile(
    r"\bnot (?:(?:meant|intended|suitable|to be used|used) )?for\b|^\W*not (?:when|if|to)\b"
    r"|\b(?:do not|don['’]t|never|must not|should not) (?:be )?(?:use|call|invoke)"
    r"|\buse \S+ instead\b|不适用|不适合|不用于|不能用于|不可用于|不要用|不要使用|不要调用|请勿|勿用",
    re.IGNORECASE,
)
_CLAUSE_END = re.compile(r"[,;，；(（]|\bbut\b")


def tokens(text: str) -> int:
    """An estimate, since each provider has its own tokenizer: 3.5 ASCII characters a token, 1.5 tokens any other."""
    plain = len(text.encode("ascii", "ignore"))
    return math.ceil(plain / 3.5 + (len(text) - plain) * 1.5)


def sentences(text: str) -> list[str]:
    ends = [match.end() for match in _QUOTED_OR_END.finditer(text) if not match["quoted"]]
    pieces = (text[start:end] for start, end in zip([0, *ends], [*ends, len(text)], strict=True))
    return [" ".join(words) for piece in pieces if (words := piece.split())]


def excludes(sentence: str) -> bool:
    """Whether it says when not to use a skill."""
    return _EXCLUSION.search(sentence) is not None


def essence(description: str) -> str:
    """The first sentence, and those that say what the skill is not for."""
    first, *rest = sentences(description) or [""]
    return " ".join([first, *filter(excludes, rest)])


def without_exclusions(description: str) -> str:
    """What to search in: "not for reminders" must not make a skill match a request for a reminder."""
    kept: list[str] = []
    for sentence in sentences(description):
        if match := _EXCLUSION.search(sentence):
            clause_ends = [end.start() for end in _CLAUSE_END.finditer(sentence, 0, match.start())]
            whole = not kept and match.start() > 0
            sentence = sentence[: clause_ends[-1]] if clause_ends and not kept else sentence if whole else ""
        if sentence:
            kept.append(sentence)
    return " ".join(kept)


_MOST_PARTS = 4
_JOINER = re.compile(
    r"\n|;|,? (?:and then|and also|after that|as well as|and)\b|, (?:then|also|plus)\b"
    r"|，(?:并且|同时|另外|然后|还有|顺便|以及|此外|并|再)",
    re.IGNORECASE,
)


def clauses_of(query: str) -> list[str]:
    """Its sentences and joined clauses, or none if there is only one. Of many, the first and the last."""
    lines = (sentence for line in query.splitlines() for sentence in sentences(line))
    clauses = (clause.strip() for sentence in lines for clause in _JOINER.split(sentence))
    found = list(dict.fromkeys(clause for clause in clauses if len(terms(clause)) >= 2))
    if len(found) > _MOST_PARTS:
        found = found[: _MOST_PARTS // 2] + found[-(_MOST_PARTS // 2) :]
    return found if len(found) > 1 else []
