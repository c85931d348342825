"""One piece of advice."""

from typing import NamedTuple


class Finding(NamedTuple):
    skill: str
    place: tuple[str | int, ...]  # In the manifest.
    rule: str
    message: str
    fix: str
