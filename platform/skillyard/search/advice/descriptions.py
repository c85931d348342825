"""Advice on a description, in English or Chinese."""

import re
from collections.abc import Iterator

from skillyard.manifest.model import Manifest
from skillyard.sdk.jsonvalues import shorten
from skillyard.search import prose
from skillyard.search.advice.findings import Finding
from skillyard.search.budget import tokens
from skillyard.search.terms import HAN, terms

MOST_TOKENS = 200

_PREAMBLE = re.compile(
    r"^\W*(?:(?:note|notice|warning|important|caution|todo|beta|experimental)\s*[:!,.\]]|(?:please )?note that"
    r"|deprecated\b|requires\b|v(?:ersion )?\d|copyright\b|internal use\b|part of\b"
    r"|注意[：:！，]|警告[：:！]|重要[：:！]|提示[：:]|请注意|已废弃|版本\s*v?\d|仅供内部)"
    r"|^(?:this \w+ (?:is|was) )?(?:\w+ed|built|written|made) (?:by|in (?:19|20)\d\d)\b"
    r"|^(?:[本该此这]\w{0,4}?)?是?由.{1,30}(?:开发|维护|编写|提供)的?\w{0,4}\W*$",
    re.IGNORECASE,
)
_NO_VERB_FIRST = re.compile(
    r"(?:(?:this|it)(?: \w+)? (?:is|was|has)|the|we|our|there|many|in|as|if|before|since|users?)\b",
    re.IGNORECASE,
)
_FILLER = frozenset(
    terms(
        "tool skill function helper utility api service endpoint wrapper module handy useful powerful simple "
        "very new internal various thing stuff use general purpose great many good "
        "这是一个本该此款种非常很十分强大实用好方便简单的工具技能函数接口服务助手内部通"
    )
)
_WHEN_TO_USE = re.compile(
    r"\bas in\b|\be\.g\.|\bfor (?:example|instance)\b|\bexamples?:|\b(?:such as|like) [\"“']|\bwhen to use\b"
    r"|\b(?:use|call|useful|used)\b[^.]{0,25}\b(?:when|whenever|if|for)\b|\bwhen (?:the |a )?(?:user|someone|asked)"
    r"|例如|比如|示例|如[：:“「\"]|适用|适合|当.{1,60}时|时(?:使用|调用)",
    re.IGNORECASE,
)
_FIXES = {
    "purpose_not_first": (
        'start with what it does, as in "Put a meeting in the calendar."',
        "第一句先写用途，例如“把会议加入日历。”",
    ),
    "no_example": (
        'add `examples: [...]` in a user\'s words, or a phrase like: as in "book a review for Tuesday"',
        "用用户的原话补充 `examples: [...]`，或写上：例如“周二安排一次评审”",
    ),
    "no_exclusion": (
        'add a sentence on its nearest wrong use, like "Not for reminders."',
        "补一句最容易误用的情形，例如“不适用于设置提醒。”",
    ),
    "too_long": (
        "keep the purpose, one example and what it is not for; move the rest to the fields' descriptions",
        "只保留用途、一个例子和不适用的情形，其余移到各字段的 description",
    ),
}


def findings(manifest: Manifest) -> Iterator[Finding]:
    is_chinese = len(re.findall(f"[{HAN}]", manifest.description)) > len(manifest.description) / 5
    for rule, message in _faults(manifest):
        yield Finding(manifest.name, ("description",), rule, message, _FIXES[rule][is_chinese])


def _faults(manifest: Manifest) -> Iterator[tuple[str, str]]:
    sentences = prose.sentences(manifest.description)
    if _hides_purpose(manifest.name, sentences):
        yield (
            "purpose_not_first",
            f"the first sentence, {shorten(sentences[0], 60)!r}, does not say what it does",
        )
    if not (manifest.examples or _WHEN_TO_USE.search(prose.without_exclusions(manifest.description))):
        yield "no_example", "there is no example of when to use it"
    if not any(map(prose.excludes, sentences)):
        yield "no_exclusion", "the description does not say when not to use it"
    if (length := tokens(manifest.description)) > MOST_TOKENS:
        yield "too_long", f"the description is too long: about {length} tokens, where {MOST_TOKENS} is plenty"


def _hides_purpose(name: str, sentences: list[str]) -> bool:
    first = prose.without_exclusions(sentences[0])
    said = {term for term in terms(first) if not re.fullmatch(f"[{HAN}]{{2}}", term)} - _FILLER
    if not said or _PREAMBLE.search(first):
        return True
    # Background first, and only later the words of its name.
    named = set(terms(name)) - _FILLER
    later = set(terms(prose.without_exclusions(" ".join(sentences))))
    return bool(_NO_VERB_FIRST.match(first) and not named & said and named & later)
