"""`backup` and `restore`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Annotated

import typer

from skillyard.cli.options import Home
from skillyard.cli.terminal import one_line
from skillyard.errors import Conflict, Invalid

app = typer.Typer()


@app.command()
def backup(
    file: Annotated[str, typer.Argument(help="A new file, or - for standard output.")], home: Home = None
) -> None:
    """Save everything of record in one file, whether or not the stack is running."""
    from skillyard.common.settings import load_settings
    from skillyard.stack.maintenance import client_programs, database_of
    from skillyard.store.backups import dump

    settings = load_settings(home=home)
    with _written_whole(file) as output, database_of(settings) as url:
        dump(url, client_programs(url), output)
    print("Saved. It holds callers' arguments and results: keep it private.", file=sys.stderr)


@app.command()
def restore(
    file: Annotated[str, typer.Argument(help="A file from `skillyard backup`, or - for standard input.")],
    resume: Annotated[
        bool,
        typer.Option("--resume", help="The original never ran after this backup, so its open calls may."),
    ] = False,
    home: Home = None,
) -> None:
    """Restore a backup into a new home, or an empty database."""
    from skillyard.common.settings import load_settings
    from skillyard.stack.maintenance import client_programs, database_of
    from skillyard.store import backups

    settings = load_settings(home=home)
    with _opened(file) as source, database_of(settings, may_be_new=True) as url:
        found = backups.restore(url, client_programs(url), source, resume=resume)
    print("Restored. Start the stack when you are ready.")
    if found["stopped"]:
        print(f"Open calls that may have run since the backup, and will not run again: {found['stopped']:,}.")
    if found["awaiting_approval"] and not resume:
        print(f"Calls awaiting approval, which may have been decided since: {found['awaiting_approval']:,}.")


def _opened(name: str) -> IO[bytes]:
    try:
        return sys.stdin.buffer if name == "-" else open(name, "rb")
    except OSError as error:
        raise Invalid(one_line(f"Cannot read {name}: {error.strerror}.")) from None


@contextmanager
def _written_whole(name: str) -> Iterator[IO[bytes]]:
    """Only its owner can read the file, and it has its name only once it is complete."""
    import os
    from tempfile import NamedTemporaryFile

    if name == "-":
        if sys.stdout.isatty():
            raise Invalid("A backup is not for a terminal. Redirect it, as in `skillyard backup - > FILE`.")
        yield sys.stdout.buffer
        return
    if (path := Path(name)).exists():
        raise Conflict(one_line(f"{name} exists already. Name a new file."))
    try:
        draft = NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}.", delete=False)  # noqa: SIM115
    except OSError as error:
        raise Invalid(one_line(f"Cannot write {name}: {error.strerror}.")) from None
    try:
        with draft:
            yield draft
            os.fsync(draft.fileno())
        os.replace(draft.name, path)
    finally:
        Path(draft.name).unlink(missing_ok=True)
