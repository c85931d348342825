"""From a manifest as written to a checked one, or to problems in the author's terms."""

import re
from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from skillyard.manifest import semver
from skillyard.manifest.model import Manifest
from skillyard.manifest.runtimes import RUNTIMES, section_for
from skillyard.manifest.runtimes.execute import Execute
from skillyard.manifest.schemas.nodes import spell
from skillyard.manifest.schemas.soundness import Misplaced
from skillyard.packs.problems import Problem, Problems
from skillyard.packs.yamlfile import Document, Place
from skillyard.sdk.jsonvalues import shorten

_EXPECTED = {
    "string_type": "text",
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "tuple_type": "a list, such as [a, b]",
    "dict_type": "keys and values",
}


def validate(document: Document) -> Manifest:
    if not isinstance(document.value, dict):
        cause = "is empty" if document.value is None else "is not a manifest"
        raise Problems([document.problem((), f"{cause}; write keys such as `name: get_weather`, one a line")])
    problems = list(_empty_keys(document))
    execute = section_for(document.value.get("execute")) or Execute
    try:
        manifest = Manifest.model_validate(document.value)
    except ValidationError as error:
        errors = [item for item in error.errors() if document.words.get(item["loc"]) != ""]
        meant = {
            (*item["loc"][:-1], _nearest(item["loc"], execute))
            for item in errors
            if item["type"] == "extra_forbidden"
        }
        errors = [item for item in errors if not (item["type"] == "missing" and item["loc"] in meant)]
        raise Problems(problems + [_problem(document, item, execute) for item in errors]) from None
    if manifest.version != semver.base(manifest.version):
        problems.append(
            document.problem(
                ("version",), "version: +dev is for development builds, and +sha for a SKILL.md; remove it"
            )
        )
    if problems:
        raise Problems(problems)
    return manifest


def _empty_keys(document: Document) -> Iterator[Problem]:
    """An `approval:` with nothing under it must not pass for no approval."""
    for place, word in document.words.items():
        if word == "" and not (len(place) > 1 and place[0] in ("input_schema", "output_schema")):
            yield document.problem(place, f"{spell(place)}: has no value; give one, or remove it")


def _problem(document: Document, error: ErrorDetails, execute: type[Execute]) -> Problem:
    place: Place = error["loc"]
    raised = error.get("ctx", {}).get("error")
    if isinstance(raised, Misplaced):
        place, cause = place + raised.path, raised.cause
    else:
        cause = str(raised) if raised else _cause(error, document.words.get(place), execute)
    return document.problem(place, f"{spell(place)}: {cause}")


def _cause(error: ErrorDetails, word: str | None, execute: type[Execute]) -> str:
    place, kind = error["loc"], error["type"]
    if kind == "missing":
        return "is required; add it"
    if kind == "extra_forbidden":
        return _unknown(place, execute)
    given = word or shorten(repr(error["input"]), 50)
    if place == ("version",) and re.fullmatch(r"[0-9]+(\.[0-9]+)?", given):
        example = given + ".0" * (2 - given.count(".")) if word else "1.2.0"
        return f"{given} is read as a number, not as a version; write three numbers, such as {example}"
    if kind == "string_type" and word:
        return f"{word} is not read as text; put it in quotes"
    if kind == "model_type":
        switch = "true, false, or " if place in (("approval",), ("breaker",)) else ""
        return f"expected {switch}keys among {', '.join(_keys(place, execute))}; got {given}"
    if kind in _EXPECTED:
        quote = "; put text that holds ': ' in quotes" if isinstance(error["input"], dict) else ""
        return f"expected {_EXPECTED[kind]}, got {given}{quote if kind == 'string_type' else ''}"
    return f"{error['msg'].replace('Input should', 'must').replace('String should', 'must')}; got {given}"


def _unknown(place: Place, execute: type[Execute]) -> str:
    key, keys = place[-1], _keys(place[:-1], execute)
    if len(place) == 1 and key in execute.model_fields:
        return "unknown here; it belongs under `execute`"
    if len(place) > 1 and key in Manifest.model_fields:
        return "unknown here; it belongs at the top level"
    if place[:-1] == ("execute",) and (
        others := [n for n, one in RUNTIMES.items() if key in one.model_fields]
    ):
        return f"unknown here; it belongs to `runtime: {others[0]}`"
    if ":" in str(key) or "：" in str(key):
        return "unknown key; write KEY: VALUE, with a plain colon and a space after it"
    if nearest := _nearest(place, execute):
        return f"unknown key; did you mean {nearest}?"
    return f"unknown key; use {', '.join(keys)}"


def _nearest(place: Place, execute: type[Execute]) -> str | None:
    keys = _keys(place[:-1], execute) + (list(execute.model_fields) if len(place) == 1 else [])
    return next(iter(get_close_matches(str(place[-1])[:100].lower(), keys, n=1, cutoff=0.55)), None)


def _keys(place: Place, execute: type[Execute]) -> list[str]:
    section: Any = Manifest
    for step in place:
        hint = execute if step == "execute" else section.model_fields[step].annotation
        section = next(
            one for one in (hint, *get_args(hint)) if isinstance(one, type) and issubclass(one, BaseModel)
        )
    return list(section.model_fields)
