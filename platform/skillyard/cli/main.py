"""Puts the commands together, and turns failures into one clear line."""

import atexit
import gc
import io
import sys
from typing import Annotated

import typer

from skillyard.cli import (
    authoring,
    calls,
    connections,
    drafts,
    files,
    imports,
    keys,
    learned,
    mcp,
    operations,
    output,
    parts,
    quotas,
    recorded,
    registry,
    retry,
    schedules,
    search,
    stack,
    users,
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
# The sections of `skillyard --help`, and of the manual's page of commands.
for section, modules in {
    "Running Skillyard": (demo, stack, parts),
    "Writing and publishing skills": (authoring, imports, registry, drafts),
    "Calls, schedules and files": (calls, retry, recorded, schedules, output, files, mcp),
    "Search": (search, learned),
    "Keys, users and quotas": (keys, users, connections, quotas),
    "Operations": (operations,),
}.items():
    for module in modules:
        app.add_typer(module.app, rich_help_panel=section)
        if not module.app.info.name:  # Its commands are merged into the top level, each with its own section.
            for entry in (*module.app.registered_commands, *module.app.registered_groups):
                entry.rich_help_panel = section


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print("skillyard", version("skillyard"))
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # JSON is UTF-8 in any locale.
    atexit.register(gc.freeze)  # Skips the collection at exit, which takes a third of a short command's time.
    try:
        app()
    except SkillyardError as error:
        sys.exit(visible(f"error: {error}"))
