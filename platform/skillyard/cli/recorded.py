"""`skillyard replay` and `compare`, which run recorded calls on this machine."""

import faulthandler
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from skillyard.cli.calls import CallId
from skillyard.cli.common import AsJson, Home, confirm, connect, print_json, read_arguments
from skillyard.cli.terminal import brief, one_line, visible
from skillyard.errors import Invalid, NotFound, SkillyardError
from skillyard.sdk.jsonvalues import dumps

if TYPE_CHECKING:
    from skillyard.client import Call, Client

SHOWN = 8  # of one call's differences

app = typer.Typer()

Skills = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR", exists=True, help="Run the code in this folder, and not a published version."
    ),
]


@app.command()
def replay(
    call_id: CallId,
    skills: Skills = None,
    pdb: Annotated[bool, typer.Option("--pdb", help="Stop in the debugger where it fails.")] = False,
    args: Annotated[
        str | None,
        typer.Option(metavar="JSON", help="Arguments to replace, such as secret ones: JSON or @FILE."),
    ] = None,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Run code that has effects without asking.")
    ] = False,
    home: Home = None,
) -> None:
    """Run a recorded call here, with its children and steps answered from the record. Exits 1 if it fails."""
    from skillyard.manifest.code import RUN_CODE
    from skillyard.testing.recorded import Recording, Sources

    replaced = read_arguments(args) if args else {}
    with connect(home) as client, Sources() as sources:
        call = client.get(call_id)
        if not isinstance(call.arguments, dict) or not (call.version or skills):
            raise Invalid(
                f"Call {call.id} was refused before it had a version and arguments, so nothing ran."
            )
        arguments = call.arguments | replaced
        if call.skill == RUN_CODE:
            source = sources.program(client, str(arguments.get("code")))
        elif skills:
            source = sources.working(skills, call.skill)
        else:
            source = sources.published(client, call.skill, call.version)
        sources.prepare(client, source)
        manifest = source.manifest
        _note(
            f"Replaying {call.skill} {f'from {skills}' if skills else call.version}. On record: {_ending(call)}"
        )
        if source.is_masked(call, arguments):
            _note("Its `writeOnly` values are not on record, and read ***. Give them with --args.")
        if manifest.effects != "none" and not yes:
            confirm(
                f"{call.skill} has `effects: {manifest.effects}`. Its own code will really run here, "
                "and may do again what it did. Run it?"
            )
        recording = Recording(client, call, sources, lambda text: _note(f"  {text}"))
        sources.confine()
        faulthandler.enable()  # A crash then shows its line.
        try:
            result = recording.run(source, arguments).unwrap()
        except Exception as error:
            _show_failure(error, debug=pdb)
            raise typer.Exit(1) from None
        for effect in recording.effects_left_out:
            _note(f"Unlike the recorded run, it did not {effect}.")
        print_json(result)


def _show_failure(error: BaseException, *, debug: bool) -> None:
    """Prints the traceback from the skill's first frame, and may stop at its last."""
    import concurrent.futures
    import contextlib
    import pdb
    import traceback

    from skillyard_worker.isolation.inside.failures import PLUMBING

    plumbing = (*PLUMBING, contextlib.__file__, *concurrent.futures.__path__)
    # A `SkillError` arrives wrapped, and a request that left the record was raised in the skill as another error.
    chain: list[BaseException] = [error]
    while (inner := chain[-1].__cause__ or chain[-1].__context__) and inner not in chain:
        chain.append(inner)
    for raised in chain:
        frames, own = raised.__traceback__, []
        while frames:
            if not frames.tb_frame.f_code.co_filename.startswith(plumbing):
                own.append(frames)
            frames = frames.tb_next
        if own:
            break
    if own:
        if isinstance(raised, SkillyardError):
            own[-1].tb_next = None  # The rest is `ctx`.
        print(
            visible("".join(traceback.format_exception(type(raised), raised, own[0]))),
            end="",
            file=sys.stderr,
        )
    is_told = isinstance(error, SkillyardError)
    _note(f"error: {error}" if is_told else f"error: exception: {type(error).__name__}: {error}")
    if debug and own:
        pdb.post_mortem(own[0])
    elif debug:
        _note("It did not fail in the skill's own Python code, so there is nowhere to stop.")


@app.command()
def compare(
    name: Annotated[str, typer.Argument(help="The skill.")],
    version: Annotated[str | None, typer.Argument(help="The candidate, which need not be live.")] = None,
    last: Annotated[int, typer.Option(min=1, max=10_000, metavar="N", help="How many recorded calls.")] = 20,
    skills: Skills = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="A part that may differ, as in 'result.rows[*].at'."),
    ] = None,
    as_json: AsJson = False,
    home: Home = None,
) -> None:
    """Run a candidate on the last recorded calls, with no effect, and list those that differ. Exits 1 if any does."""
    from rich.console import Console
    from rich.progress import Progress

    from skillyard.testing import comparison
    from skillyard.testing.recorded import Sources

    if (version is None) == (skills is None):
        raise Invalid("Name the candidate: a published version, or a folder with --skills.")
    with connect(home) as client, Sources() as sources:
        candidate = sources.working(skills, name) if skills else sources.published(client, name, version)
        if (effects := candidate.manifest.effects) != "none":
            raise Invalid(
                f"{name} has `effects: {effects}`, so running it would do those things again. Nothing was run. "
                "Only a skill with `effects: none` can be compared; its children may have effects."
            )
        if candidate.manifest.execute.connections:
            raise Invalid(
                f"{name} acts with its users' tokens, which never leave the workers. Nothing was run."
            )
        sources.prepare(client, candidate)
        ids, rows = list(islice(_recorded_calls(client, name, version), last)), list[dict[str, Any]]()
        if not ids:
            raise NotFound(
                f"This key sees no ended call of {name} on another version, so there is nothing to compare."
            )
        # It draws only between calls, since a thread that draws could hold a lock while the process forks.
        with Progress(console=Console(stderr=True), auto_refresh=False, transient=True) as bar:
            for call_id in bar.track(ids, description="Comparing"):
                call = client.get(call_id)
                row = {
                    "id": call.id,
                    "version": call.version,
                    "arguments": call.arguments,
                    "differences": None,
                }
                if not candidate.is_masked(call, call.arguments):
                    # The record has the old version's defaults filled in, which would hide a change of one.
                    old = sources.published(client, name, call.version).input
                    sent = replace(call, arguments=old.without_defaults(call.arguments))
                    row["differences"] = comparison.compare(
                        partial(connect, home), sources, candidate, sent, ignore or ()
                    )
                rows.append(row)
    differing = [row for row in rows if row["differences"]]
    if as_json:
        print_json({"calls": rows})
    else:
        _show_comparison(rows, differing, f"{name} {version or f'from {skills}'}")
    if all(row["differences"] is None for row in rows):
        raise Invalid("No call could be compared: the `writeOnly` values of each are not on record.")
    raise typer.Exit(1 if differing else 0)


def _recorded_calls(client: "Client", name: str, candidate: str | None) -> Iterator[str]:
    """Newest first, those whose outcome came from another version's own code."""
    before = None
    while page := client.calls(skill=name, before=before, limit=200):
        before = page[-1].id
        for call in page:
            has_run = call.status in ("succeeded", "failed") and call.attempts and not call.stale
            if has_run and call.version != candidate:
                yield call.id


def _show_comparison(rows: list[dict[str, Any]], differing: list[dict[str, Any]], candidate: str) -> None:
    for row in differing:
        print(one_line(f"{row['id']}  {row['version']}  {brief(dumps(row['arguments']), 160)}"))
        print(*(f"  {one_line(line)}" for line in row["differences"][:SHOWN]), sep="\n")
        if len(row["differences"]) > SHOWN:
            print("  and more, which --json lists")
        print()
    skipped = sum(row["differences"] is None for row in rows)
    unrun = f" {skipped:,} more had `writeOnly` values, which are not on record." if skipped else ""
    compared = len(rows) - skipped
    print(one_line(f"{candidate}: {len(differing):,} of {compared:,} recorded calls differ.{unrun}"))


def _ending(call: "Call") -> str:
    return (
        f"{call.status}, {call.error.code}: {brief(call.error.message, 200)}" if call.error else call.status
    )


def _note(text: str) -> None:
    print(one_line(text), file=sys.stderr)
