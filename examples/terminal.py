"""The person's side of the examples. Your own interface takes its place."""

import getpass
import sys
from collections.abc import Iterator

from skillyard import Client
from skillyard.client import Call

USER = getpass.getuser()


def model_name() -> str:
    if len(sys.argv) != 2:
        sys.exit(f"Name the model: python {sys.argv[0]} MODEL")
    return sys.argv[1]


def questions() -> Iterator[str]:
    """Until an empty line."""
    while question := _read("> "):
        yield question


def say(text: str) -> None:
    """Without control characters: a model repeats what its tools read, and could hide the next prompt."""
    print("".join(character for character in text if character.isprintable() or character in "\n\t"))


def decide(client: Client, call: Call) -> None:
    """The local stack's key may approve its own calls. In production, use the approver's own key."""
    if _read(f"Run {call.skill} with {call.arguments!r}? [y/N] ").lower() in ("y", "yes"):
        client.approve(call.id)
    else:
        client.deny(call.id, reason="The user said no.")


def _read(prompt: str) -> str:
    try:
        return input(prompt).strip()
    except EOFError:
        return ""
