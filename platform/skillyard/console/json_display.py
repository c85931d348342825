"""JSON text laid out for people. It is never parsed, so numbers and the order of keys stay as they are."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from markupsafe import Markup

from skillyard.console import characters
from skillyard.errors import Invalid, TooLarge
from skillyard.sdk.jsonvalues import dumps, shorten

MAX_CHARACTERS = 50_000
MAX_TOKENS = 8_000

# A string may lack its end, where the text was cut.
_TOKEN = re.compile(r'"(?:[^"\\]++|\\.?)*+"?:?|\{\}|\[\]|[{}\[\],]|[^{}\[\],"]+')
_ESCAPE = re.compile(r"(?:\\n)+|\\.")


@dataclass(frozen=True)
class Shown:
    html: Markup
    is_whole: bool


def of_text(text: str) -> Shown:
    """The start of compact JSON, as the database holds it, in colour."""
    pieces: list[str] = []
    length = 0
    for space, token in _laid_out(text[:MAX_CHARACTERS]):
        if len(pieces) == MAX_TOKENS:
            break
        pieces.append(space + _coloured(token))
        length += len(token)
    return Shown(Markup("".join(pieces)), length == len(text))


def of_value(value: Any) -> Shown:
    return of_text(dumps(value))


def editable(text: str) -> str:
    """The whole text for an edit box, indented unless it is very long."""
    if len(text) <= MAX_CHARACTERS:
        text = "".join(space + token for space, token in _laid_out(text))
    return characters.in_json(text)


def read(typed: str, name: str) -> Any:
    """Parses JSON that a person typed. Errors begin with `name`."""
    try:
        return json.loads(typed, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise TooLarge(f"{name}: the JSON is nested too deeply.") from None
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise Invalid(f"{name}: this is not JSON. {error.msg.removesuffix(' at')} at {place}.") from None
    except ValueError as error:
        raise Invalid(f"{name}: {str(error).partition(';')[0]}.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"the key {shorten(name, 60)!r} is given twice. Keep one")
        fields[name] = value
    return fields


def _laid_out(text: str) -> Iterator[tuple[str, str]]:
    """Each token, after the space that goes before it."""
    depth, before = 0, ""
    for match in _TOKEN.finditer(text):
        token = match[0]
        depth += (before in ("{", "[")) - (token in ("}", "]"))
        if before in ("{", "[", ",") or token in ("}", "]"):
            yield "\n" + "  " * depth, token
        else:
            yield " " if before.endswith('":') else "", token
        before = token


def _coloured(token: str) -> str:
    if token[0] in "{}[],":
        return token
    if token.endswith('":'):
        return f'<span class="json-key">{characters.marked(token[:-1])}</span>:'
    if token[0] != '"':
        return f'<span class="json-literal">{characters.marked(token)}</span>'
    return f'<span class="json-string">{_ESCAPE.sub(_with_break, characters.marked(token))}</span>'


def _with_break(escapes: re.Match[str]) -> str:
    """Marks a run of newline escapes. The stylesheet breaks the line there, so copied text is still JSON."""
    return f'<span class="json-break">{escapes[0]}</span>' if escapes[0][1] == "n" else escapes[0]
