"""Puts the commands together, and turns failures into one clear line."""

import io
import sys

import typer

from skillyard.cli import (
    authoring,
    backups,
    calls,
    console,
    decisions,
    imports,
    keys,
    mcp,
    operations,
    parts,
    registry,
    routes,
    search,
    stack,
    workflows,
)
from skillyard.cli.demo import command as demo
from skillyard.cli.terminal import visible
from skillyard.errors import SkillyardError

app = typer.Typer(
    help="Run AI agents' skills in isolated processes, within budgets, with every call on record.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(demo.app)
app.add_typer(stack.app)
app.add_typer(console.app)
app.add_typer(parts.app)
app.add_typer(authoring.app)
app.add_typer(imports.app)
app.add_typer(registry.app)
app.add_typer(calls.app)
app.add_typer(decisions.app)
app.add_typer(search.app)
app.add_typer(routes.app)
app.add_typer(keys.app)
app.add_typer(workflows.app)
app.add_typer(mcp.app)
app.add_typer(operations.app)
app.add_typer(backups.app)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # JSON is UTF-8 in any locale.
    try:
        app()
    except SkillyardError as error:
        sys.exit(visible(f"error: {error}"))
