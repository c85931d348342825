"""The skill that `skillyard new` writes."""

import re
from pathlib import Path

from skillyard.errors import Conflict, Invalid
from skillyard.manifest.fields import NAME

_MANIFEST = """\
name: "{name}"
version: 0.1.0
# A model chooses a skill by its description: say what it does, when to use it, and when not to.
description: Greet someone by name, as in "say hello to Ada". Not for sending messages.
owner: your-team
input_schema:
  type: object
  properties:
    name: {{type: string, description: Who to greet., default: world}}
output_schema:
  type: object
  properties:
    greeting: {{type: string}}
  required: [greeting]
# none: it only reads. idempotent: it is safe to repeat. once: it must never be repeated.
effects: none
execute:
  runtime: python
  entry: run.py
  timeout_seconds: 10
"""
_CODE = """\
from skillyard import Context, SkillError


def run(ctx: Context, name: str) -> dict[str, str]:
    if not name.strip():
        raise SkillError("The name is empty. Ask who to greet.")
    return {"greeting": f"Hello, {name}!"}
"""


def create(folder: Path) -> None:
    """Write a working skill, named after the folder, which must be new or empty."""
    if not re.fullmatch(NAME, folder.name):
        raise Invalid(
            f"{folder.name!r} cannot name a skill. Use up to 64 letters, digits, _ and -, a letter first."
        )
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise Conflict(f"{folder} already exists. Choose another name, or remove it.")
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in (("run.py", _CODE), ("skill.yaml", _MANIFEST.format(name=folder.name))):
            with (folder / name).open("x", encoding="utf-8") as file:
                file.write(text)
    except OSError as error:
        raise Invalid(f"Cannot write {folder}: {error.strerror}. Choose another place.") from None
