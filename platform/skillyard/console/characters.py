"""Characters that cannot be seen, or that reorder their neighbours, are shown as their JSON escapes."""

import json
import re

from markupsafe import Markup, escape

# Unicode calls these printable, yet they draw nothing: fillers, variation selectors, the blank Braille cell.
_BLANK = re.compile(
    r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)
_LAYOUT = "\n\t"
# Persian, emoji, French and Chinese are written with these.
_OF_PROSE = "\u200c\u200d\ufe0f\u00a0\u202f\u3000"


def spelled(text: str) -> str:
    """Escapes hidden characters, except those that ordinary prose needs. All text on a page gets this."""
    hidden = _hidden(text, _LAYOUT + _OF_PROSE)
    return text.replace("\r\n", "\n").translate(_escapes(hidden)) if hidden else text


def in_json(text: str) -> str:
    """Equivalent JSON, with every hidden character escaped. They can only occur inside its strings."""
    return text.translate(_escapes(hidden)) if (hidden := _hidden(text, "\n")) else text


def marked(text: str) -> Markup:
    """For text that a person decides on: escapes every hidden character, and highlights those escapes."""
    marks = {
        code: f'<mark class="hidden-character">{spelling}</mark>'
        for code, spelling in _escapes(_hidden(text, "")).items()
    }
    return Markup(str(escape(text)).translate(marks)) if marks else escape(text)


def has_hidden(text: str) -> bool:
    return bool(_hidden(text, ""))


def _hidden(text: str, allowed: str) -> set[str]:
    if text.isascii() and text.isprintable():
        return set()
    return {char for char in set(text).difference(allowed) if not char.isprintable() or _BLANK.match(char)}


def _escapes(hidden: set[str]) -> dict[int, str]:
    return {ord(char): json.dumps(char)[1:-1] for char in hidden}
