"""Keeps secret values out of everything that is recorded or returned."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import quote, quote_plus

from skillyard.jsonvalues import dumps

MASK = "***"
# A secret as short as a card's security code is masked only where it stands alone.
_SHORT = 6


class Scrubber:
    """Masks values as they are, and as JSON, `repr` and URLs spell them."""

    def __init__(self, values: Iterable[str] = ()) -> None:
        self.values = sorted({value for value in values if value.strip()})
        spellings = {spelling for value in self.values for spelling in _spellings(value)}
        patterns = (
            re.escape(text) if len(text) > _SHORT else rf"(?<![A-Za-z0-9]){re.escape(text)}(?![A-Za-z0-9])"
            for text in sorted(spellings, key=len, reverse=True)
        )
        self._pattern = re.compile("|".join(patterns)) if spellings else None

    def text(self, text: str) -> str:
        return self._pattern.sub(MASK, text) if self._pattern else text

    def value(self, value: Any) -> Any:
        if not self._pattern:
            return value
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, dict):
            return {self.text(key): self.value(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.value(item) for item in value]
        return MASK if type(value) in (int, float) and str(value) in self.values else value

    def json(self, text: str) -> str:
        return dumps(self.value(json.loads(text))) if self._pattern else text


@dataclass(frozen=True, slots=True)
class Sealed:
    """What an open call keeps out of sight: its real arguments, and the values to mask in its output."""

    arguments: str
    values: list[str]

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(**json.loads(text))

    def text(self) -> str:
        return dumps({"arguments": self.arguments, "values": self.values})


def unmask(edited: Any, masked: Any, real: Any) -> Any:
    """An approver edits what they saw. Where that was masked and is left alone, the real value goes back."""
    if isinstance(edited, dict) and isinstance(masked, dict) and isinstance(real, dict):
        return {
            key: unmask(item, masked[key], real[key]) if key in masked and key in real else item
            for key, item in edited.items()
        }
    if isinstance(edited, list) and isinstance(masked, list) and len(edited) == len(masked) == len(real):
        return [unmask(*items) for items in zip(edited, masked, real, strict=True)]
    return real if isinstance(edited, str) and edited == masked else edited


def _spellings(value: str) -> set[str]:
    # A key in PEM form is often printed a line at a time.
    lines = (line.strip() for line in value.splitlines() if len(line.strip()) >= 16)
    escaped = (json.dumps(value)[1:-1], dumps(value)[1:-1], repr(value)[1:-1], repr(value.encode())[2:-1])
    return {value, value.strip(), *lines, *escaped, quote(value), quote(value, safe=""), quote_plus(value)}
