"""Advice on an input schema. A model fills in a constrained field far more reliably than free text."""

import re
from collections.abc import Iterator

from skillyard.manifest.model import Manifest
from skillyard.manifest.schemas.nodes import Node
from skillyard.search.advice.findings import Finding
from skillyard.search.terms import spaced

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


def findings(manifest: Manifest) -> Iterator[Finding]:
    root = Node(manifest.input_schema)
    for part in root.reach(Node.inner):
        for name, field in part.properties.items():
            if _is_free_text(field) and (kind := _kind_of(name, str(field.keywords.get("description", "")))):
                message = f"{name} is free text, but looks like a {kind}"
                place = ("input_schema", *field.path)
                yield Finding(manifest.name, place, f"free_text_{kind}", message, _KINDS[kind][2])
    optional = {name for part in root.certain for name in part.properties}.difference(root.required)
    if len(optional) > MOST_OPTIONAL:
        yield Finding(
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
