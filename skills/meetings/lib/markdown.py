"""Writes people's words into Markdown so that they stay words."""

import re
from collections.abc import Iterable

from lib.fields import ActionItem

_MARKUP = re.compile(r"[\\`*_\[\]<>|~#&$]|^[-+=]|(?:(?<=^\d)|(?<=^\d\d)|(?<=^\d\d\d)|(?<=^\d{4}))[.)](?= |$)")


def text(words: str) -> str:
    one_line = " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", words).split())
    return _MARKUP.sub(r"\\\g<0>", one_line)


def bullets(heading: str, lines: Iterable[str]) -> list[str]:
    listed = [f"- {text(line)}" for line in lines]
    return [heading, "\n".join(listed)] if listed else []


def action_table(heading: str, items: list[ActionItem]) -> list[str]:
    rows = [f"| {text(item.task)} | {text(item.owner or '')} | {item.when()} |" for item in items]
    return [heading, "\n".join(["| Task | Owner | When |", "|---|---|---|", *rows])] if rows else []


def document(*blocks: str) -> str:
    return "\n\n".join(blocks) + "\n"
