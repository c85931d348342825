"""Options that every command shares."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from skillyard.cli.terminal import visible

Home = Annotated[
    Path | None,
    typer.Option("--home", metavar="DIR", help="The local stack's home.", show_default="./.skillyard"),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def print_json(value: Any) -> None:
    print(visible(json.dumps(value, ensure_ascii=False, indent=2, default=str)))
