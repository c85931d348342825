"""Reads arguments that a model wrote as text. It repairs only unambiguous mistakes, and never completes JSON."""

import json
import re
from typing import Any

from skillyard.errors import Invalid, TooLarge
from skillyard.sdk.jsonvalues import dumps, shorten, storable

FROM_TEXT = "read the arguments from a JSON string"

_FULL_WIDTH = dict(zip("，：｛｝［］\u3000", ",:{}[] ", strict=True))
_LITERALS = {"True": "true", "False": "false", "None": "null"}
_FENCE = re.compile(r"```[A-Za-z0-9]*+(.*)```", re.DOTALL)
# Nothing here backtracks, and a quote that is never closed ends the scan, so the time is linear.
_TOKEN = re.compile(
    r"""(?P<plain>"(?:[^"\\]++|\\.)*+")
      | (?P<single>'(?:[^'\\]++|\\.)*+')
      | (?P<curly>“(?:[^“”"\\]++|\\.)*+”|‘(?:[^‘’'"\\]++|\\.)*+’|＂(?:[^＂"\\]++|\\.)*+＂)
      | (?P<unclosed>["'“‘＂])
      | (?P<empty>[\[{［｛]\s*+[,，])
      | (?P<trailing>[,，](?=\s*+[\]}］｝]))
      | (?P<wide>[，：｛｝［］\u3000])
      | (?P<key>[A-Za-z_]\w*+(?=\s*+[:：]))
      | (?P<word>\w++)""",
    re.VERBOSE | re.DOTALL,
)
_INSIDE_SINGLE = re.compile(r'\\.|"', re.DOTALL)
_CONTROL = re.compile(r"[\x00-\x1f]")


def read_text(text: str, repairs: list[str]) -> Any:
    """The value that `text` spells, or `Invalid`. Each kind of repair adds a note, with no value in it."""
    notes: dict[str, None] = {}
    value = _read(text, notes)
    if isinstance(value, str) and value.lstrip().startswith("{"):
        notes["read JSON that was encoded twice"] = None
        value = _read(value, notes)
    repairs += notes
    return value


def _read(text: str, notes: dict[str, None]) -> Any:
    if not (text := text.strip().removeprefix("\ufeff")):
        notes["read an empty string as no arguments"] = None
        return {}
    if fenced := _FENCE.fullmatch(text):
        notes["removed a code fence"] = None
        text = fenced[1].strip()
    try:
        try:
            return _loads(text, notes, strict=True)
        except json.JSONDecodeError:
            return _loads(_TOKEN.sub(lambda token: _repair(token, notes), text), notes, strict=False)
    except json.JSONDecodeError as error:
        raise Invalid(_explain(error)) from None
    except RecursionError:
        raise TooLarge("The arguments are nested too deeply") from None
    except ValueError:
        raise Invalid("The arguments hold an integer of more than 4,300 digits") from None


def _loads(text: str, notes: dict[str, None], *, strict: bool) -> Any:
    def fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, value in pairs:
            if name in found:
                if json.dumps(found[name]) != json.dumps(value):
                    field = shorten(storable(name), 60)
                    raise Invalid(f"The arguments give {field} twice, with different values. Give it once")
                notes["dropped a field that was given twice alike"] = None
            found[name] = value
        return found

    return json.loads(text, object_pairs_hook=fields, strict=strict)


def _repair(token: re.Match[str], notes: dict[str, None]) -> str:
    text, note = token[0], None
    if token.lastgroup in ("plain", "single", "curly") and _CONTROL.search(text):
        notes["kept a raw newline or tab in a string"] = None
    match token.lastgroup:
        case "single":
            inside = _INSIDE_SINGLE.sub(lambda m: {"\\'": "'", '"': '\\"'}.get(m[0], m[0]), text[1:-1])
            text, note = f'"{inside}"', "read single quotes as double quotes"
        case "curly":
            text, note = f'"{text[1:-1]}"', "read full-width punctuation outside strings"
        case "wide":
            text, note = _FULL_WIDTH[text], "read full-width punctuation outside strings"
        case "trailing":
            text, note = " ", "removed a trailing comma"
        case "key":
            text, note = dumps(text), "quoted a field's name"
        case "word" if text in _LITERALS:
            text, note = _LITERALS[text], "read Python's True, False or None"
        case "unclosed":
            raise Invalid(
                "The arguments are cut off inside a string, or a quote in them is not escaped, so nothing ran. "
                "Send the whole call again as valid JSON, shorter if it was long"
            )
    if note:
        notes[note] = None
    return text


def _explain(error: json.JSONDecodeError) -> str:
    """Names the position without quoting the text, which may hold a secret."""
    if error.pos >= len(error.doc.rstrip()):
        return (
            "The arguments are cut off before the end of their JSON, so nothing ran. "
            "Send the whole call again, shorter if it was long"
        )
    if error.msg == "Extra data":
        return "The arguments go on after their first JSON value. Send one object, and one tool call for each"
    return (
        f"The arguments are not JSON ({error.msg.lower()} near character {error.pos + 1}), so nothing ran. "
        "Send the call again with one whole JSON object"
    )
