"""What would help a model to choose a skill and fill in its arguments. None of it makes a skill invalid."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from skillyard.manifest.model import Manifest
from skillyard.manifest.schemas.nodes import Node
from skillyard.sdk.jsonvalues import shorten
from skillyard.search import prose
from skillyard.search.terms import HAN, spaced, terms


class Recommendation(NamedTuple):
    skill: str
    place: tuple[str | int, ...]  # In the manifest.
    rule: str
    message: str
    fix: str


def advise(manifests: Sequence[Manifest]) -> list[Recommendation]:
    offered = [manifest for manifest in manifests if manifest.exposure != "internal"]
    no_owner = (("owner",), "no_owner", "nobody is named as its owner", "add `owner: your-team`")
    found = [Recommendation(manifest.name, *no_owner) for manifest in manifests if not manifest.owner]
    for manifest in offered:
        found += [*_description_advice(manifest), *_field_advice(manifest)]
    return [*found, *_look_alikes(offered), *_too_many_hot(offered)]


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


def _description_advice(manifest: Manifest) -> Iterator[Recommendation]:
    is_chinese = len(re.findall(f"[{HAN}]", manifest.description)) > len(manifest.description) / 5
    for rule, message in _faults(manifest):
        yield Recommendation(manifest.name, ("description",), rule, message, _FIXES[rule][is_chinese])


def _faults(manifest: Manifest) -> Iterator[tuple[str, str]]:
    sentences = prose.sentences(manifest.description)
    if _hides_purpose(manifest.name, sentences):
        first = shorten(sentences[0], 60)
        yield "purpose_not_first", f"the first sentence, {first!r}, does not say what it does"
    if not (manifest.examples or _WHEN_TO_USE.search(prose.without_exclusions(manifest.description))):
        yield "no_example", "there is no example of when to use it"
    if not any(map(prose.excludes, sentences)):
        yield "no_exclusion", "the description does not say when not to use it"
    if (length := prose.tokens(manifest.description)) > MOST_TOKENS:
        yield "too_long", f"the description is too long: about {length} tokens, where {MOST_TOKENS} is plenty"


def _words(text: str) -> set[str]:
    """Its terms, without the pairs of Chinese characters."""
    return {term for term in terms(text) if not re.fullmatch(f"[{HAN}]{{2}}", term)}


def _hides_purpose(name: str, sentences: list[str]) -> bool:
    first = prose.without_exclusions(sentences[0])
    said = _words(first) - _FILLER
    if not said or _PREAMBLE.search(first):
        return True
    # The description opens with background, and only later uses the words of the skill's name.
    named = set(terms(name)) - _FILLER
    later = set(terms(prose.without_exclusions(" ".join(sentences))))
    return bool(_NO_VERB_FIRST.match(first) and not named & said and named & later)


MOST_OPTIONAL = 5

_QUOTED = r"""['"`“「][^'"`”」]{1,30}['"`”」]"""
# For each kind: how the names of such fields end, what their descriptions say, and the fix.
_KINDS = {
    "duration": (
        r"\b(?:duration|timeout|ttl|minutes|seconds|hours|days)|时长",
        r"^(?:the )?(?:duration|length of time)\b|^how long\b|^.{0,8}(?:时长|持续时间)",
        "make it `type: integer`, with the unit in its name, as in duration_minutes",
    ),
    "date": (
        r"\b(?:date|datetime|time|timestamp|deadline|birthday)|\w at|日期|时间",
        r"yyyy|\biso[ -]?8601|^(?:the |a )?(?:\w+ )?date\b|^.{0,8}日期|年月日",
        "add `format: date`, `format: date-time` or a `pattern`",
    ),
    "choice": (
        r"\b(?:status|priority|severity|mode|units?|sort order|direction)|状态|优先级",
        rf"\bone of(?::| {_QUOTED}| \w+,)|\beither \S+ or\b|\b(?:allowed|valid|possible) (?:values|options)\b"
        rf"|\b(?:options|choices)(?::| are)|{_QUOTED},? (?:or|或) {_QUOTED}|\b\w+ ?[|/] ?\w+ ?\| ?\w+"
        r"|(?:^|: )\w+(?:, \w+)+,? or \w+\.?$"
        r"|可选值|取值[为：:]|可选[：:]|之一|[：:]\w{1,4}(?:[、/]\w{1,4})+(?:或\w{1,4})?。?$",
        "list the choices, as in `enum: [low, normal, high]`",
    ),
}
_OPEN_ENDED = re.compile(r"\be\.g\.|\bsuch as\b|\bfor example\b|\blike\b|例如|比如", re.IGNORECASE)


def _field_advice(manifest: Manifest) -> Iterator[Recommendation]:
    root = Node(manifest.input_schema)
    for part in root.reach(Node.inner):
        for name, field in part.properties.items():
            if _is_free_text(field) and (kind := _kind_of(name, str(field.keywords.get("description", "")))):
                message = f"{name} is free text, but looks like a {kind}"
                place = ("input_schema", *field.path)
                yield Recommendation(manifest.name, place, f"free_text_{kind}", message, _KINDS[kind][2])
    optional = {name for part in root.certain for name in part.properties}.difference(root.required)
    if len(optional) > MOST_OPTIONAL:
        yield Recommendation(
            manifest.name,
            ("input_schema", "properties"),
            "many_optional",
            f"it has {len(optional)} optional fields, and a model tends to invent values for them",
            f"keep at most {MOST_OPTIONAL}: settle the others in the code, or split the skill",
        )


def _is_free_text(field: Node) -> bool:
    constraints = {"enum", "const", "format", "pattern"}
    return field.types - {"null"} == {"string"} and not any(
        constraints & one.keywords.keys() for one in field.possible
    )


def _kind_of(name: str, description: str) -> str | None:
    words, description = spaced(name).lower(), description[:500].strip()
    if words.endswith(" id"):
        return None
    for kind, (ending, said, _) in _KINDS.items():
        # A list after "such as" is a sample, not all that is allowed.
        text = _OPEN_ENDED.split(description)[0] if kind == "choice" else description
        if re.search(f"(?:{ending})$", words) or re.search(said, text, re.IGNORECASE):
            return kind
    return None


MOST_HOT = 10

_ALIKE = 0.7  # The share of their words that two texts have in common.
_EXAMPLE = re.compile(r"\bas in\b|\be\.g\.|\bfor example\b|例如|比如")


def _too_many_hot(manifests: Sequence[Manifest]) -> Iterator[Recommendation]:
    hot = [manifest for manifest in manifests if manifest.exposure == "hot"]
    if len(hot) > MOST_HOT:
        yield Recommendation(
            hot[MOST_HOT].name,
            ("exposure",),
            "many_hot",
            f"{len(hot)} skills are hot, and every one of them goes into every prompt",
            f"keep at most {MOST_HOT}, and set `exposure: cold` on the others; search will find them",
        )


def _look_alikes(manifests: Sequence[Manifest]) -> Iterator[Recommendation]:
    wholes = [prose.without_exclusions(manifest.description) for manifest in manifests]
    purposes = [_EXAMPLE.split(next(iter(prose.sentences(whole)), ""))[0] for whole in wholes]
    similar = _similar_texts(manifests, wholes) | _similar_texts(manifests, purposes)
    for later, earlier in sorted(similar.items()):
        other = manifests[earlier].name
        yield Recommendation(
            manifests[later].name,
            ("description",),
            "reads_alike",
            f"it reads like {other}, so a model may confuse the two",
            f'say how they differ, as in "Not for ...: use {other} instead.", or merge them',
        )


def _similar_texts(manifests: Sequence[Manifest], texts: list[str]) -> dict[int, int]:
    """Maps each text's position to that of an earlier one like it, unless one skill names the other."""
    words = [_words(text) for text in texts]
    commonness = Counter(word for some in words for word in some)
    holders: defaultdict[str, list[int]] = defaultdict(list)
    similar = {}
    for position, own in enumerate(words):
        # Two sets that are alike must share one of their rarest words, so not every pair is compared.
        count = len(own) - math.ceil(_ALIKE * len(own)) + 1
        rarest = sorted(own, key=lambda word: (commonness[word], word))[:count]
        for other in (other for word in rarest for other in holders[word]):
            is_alike = len(own & words[other]) >= _ALIKE * len(own | words[other])
            if is_alike and not _are_told_apart(manifests[position], manifests[other]):
                similar[position] = other
                break
        for word in rarest:
            holders[word].append(position)
    return similar


def _are_told_apart(one: Manifest, other: Manifest) -> bool:
    return any(
        named.name in re.findall(r"[A-Za-z0-9_-]+", sentence)
        for naming, named in ((one, other), (other, one))
        for sentence in filter(prose.excludes, prose.sentences(naming.description))
    )
