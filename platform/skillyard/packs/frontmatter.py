"""The name and description at the top of a SKILL.md."""

import json
import re
from pathlib import Path

from skillyard.packs import yamlfile
from skillyard.packs.problems import problem
from skillyard.packs.yamlfile import Document

_FRONT_MATTER = re.compile(r"\A(\s*)---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
# A key at the margin, with the lines that belong to it.
_ENTRY = re.compile(r"^([\w-]+):(.*(?:\n(?![\w-]+:|#).*)*)", re.MULTILINE)


def read(file: Path) -> Document:
    """Other keys are for other programs, are often not even YAML, and grant nothing here."""
    if not (found := _FRONT_MATTER.match(yamlfile.text_of(file))):
        raise problem(file, 1, "must start with front matter: ---, `name:` and `description:`, and --- again")
    block = "\n" * (found[1].count("\n") + 1) + _ENTRY.sub(_wanted, found[2])
    document = yamlfile.parse(file, block)
    if not isinstance(document.value, dict):
        raise problem(file, 1, "has no `name:` and `description:` in its front matter; add them")
    return document


def _wanted(entry: re.Match[str]) -> str:
    key, text = entry[1], entry[2].strip()
    blank_lines = "\n" * entry[0].count("\n")
    if key not in ("name", "description"):
        return blank_lines
    if not text or text[0] in "\"'|>":
        return entry[0]
    # People write "Use when: ..." and "issue #12" without quotes, and mean all of it.
    text = text.partition(" #")[0] if key == "name" else text
    return f"{key}: {json.dumps(' '.join(text.split()))}{blank_lines}"
