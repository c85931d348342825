"""Commands that run calls and inspect them."""

import shlex
import sys
from typing import TYPE_CHECKING, Annotated
from uuid import uuid4

import typer

from skillyard.cli.json_input import read_arguments
from skillyard.cli.options import AsJson, Home, print_json
from skillyard.cli.server import connect
from skillyard.cli.terminal import draw, visible
from skillyard.errors import Forbidden, Invalid, NotFound
from skillyard.sdk.statuses import Status

if TYPE_CHECKING:
    from skillyard.client import Call, Client, Tree

EXIT_FAILED = 1
EXIT_NOT_ENDED = 3
EXIT_INTERRUPTED = 130

app = typer.Typer()


CallId = Annotated[str, typer.Argument(metavar="ID", help="A call's id.")]
Arguments = Annotated[
    str | None,
    typer.Option("--args", metavar="JSON", help="All the arguments: a JSON object, @FILE, or - for stdin."),
]
User = Annotated[str | None, typer.Option("--user", metavar="ID", help="The end user.")]
SessionId = Annotated[str | None, typer.Option("--session", metavar="ID", help="An existing session.")]
RequestId = Annotated[str | None, typer.Option("--request", metavar="ID", help="An existing request.")]


@app.command()
def call(
    name: Annotated[str, typer.Argument(help="The skill.")],
    args: Arguments = None,
    user: User = None,
    session: SessionId = None,
    request: RequestId = None,
    version: Annotated[str | None, typer.Option(help="A version other than the current one.")] = None,
    max_calls: Annotated[int | None, typer.Option(min=1, help="The budget of the whole call tree.")] = None,
    max_depth: Annotated[int | None, typer.Option(min=1, help="How deep the call tree may go.")] = None,
    idempotency_key: Annotated[str | None, typer.Option(help="With the same key, it runs once.")] = None,
    wait: Annotated[
        float | None,
        typer.Option(
            min=0,
            metavar="SECONDS",
            help="Wait this long at most, for an approval too.",
            show_default="until it ends or needs approval",
        ),
    ] = None,
    as_json: AsJson = False,
    home: Home = None,
) -> None:
    """Run a skill and print its result. Exits 1 if it fails, and 3 if it has not ended."""
    if session and request:
        raise Invalid("Give --session or --request, not both: a request already knows its session.")
    arguments = {} if args is None else read_arguments(args)
    key = str(uuid4()) if idempotency_key is None else idempotency_key
    with connect(home) as client:
        scope = (
            client.reopen_session(session)
            if session
            else client.reopen_request(request)
            if request
            else client
        )
        way_back = f"To find it again, repeat the command with --idempotency-key {shlex.quote(key)}"
        try:
            made = scope.submit(
                name,
                arguments,
                version=version,
                idempotency_key=key,
                user_id=user,
                max_calls=max_calls,
                max_depth=max_depth,
            )
            way_back = f"To stop it: skillyard cancel {made.id}"
            if not made.ended and wait != 0:
                made = client.wait(made.id, wait, through_approval=wait is not None)
        except KeyboardInterrupt:
            _note(f"Stopped waiting, but the call may go on. {way_back}")
            raise typer.Exit(EXIT_INTERRUPTED) from None
    if as_json or made.status == "succeeded":
        print_json(made.raw if as_json else made.result)
    raise typer.Exit(_explain(made))


@app.command()
def tree(
    identifier: Annotated[str, typer.Argument(metavar="ID", help="A request's id, or any of its calls'.")],
    as_json: AsJson = False,
    home: Home = None,
) -> None:
    """Draw a request's calls, with their statuses and times."""
    from skillyard.cli.trees import draw_request

    with connect(home) as client:
        request = _find_tree(client, identifier).raw
    if as_json:
        print_json(request)
    else:
        draw(draw_request(request, ids=True))


@app.command()
def calls(
    skill: Annotated[str | None, typer.Option(metavar="NAME", help="The skill.")] = None,
    status: Annotated[Status | None, typer.Option(help="awaiting_approval shows the arguments too.")] = None,
    user: User = None,
    session: SessionId = None,
    request: RequestId = None,
    limit: Annotated[int, typer.Option(min=1, help="How many to show.")] = 50,
    before: Annotated[str | None, typer.Option(metavar="ID", help="Only calls older than this one.")] = None,
    as_json: AsJson = False,
    home: Home = None,
) -> None:
    """List calls, newest first."""
    from skillyard.cli.trees import draw_calls

    with connect(home) as client:
        found = client.calls(
            skill=skill,
            status=status,
            user_id=user,
            session_id=session,
            request_id=request,
            before=before,
            limit=limit,
        )
    if as_json:
        print_json({"calls": [each.raw for each in found]})
    elif found:
        draw(draw_calls([each.raw for each in found]))
    else:
        _note("No calls match.")
    if len(found) == limit:
        _note(f"There may be more: add --before {found[-1].id}")


@app.command()
def show(call_id: CallId, as_json: AsJson = False, home: Home = None) -> None:
    """Show one call: its arguments, its outcome, and each attempt's log and traceback."""
    from skillyard.cli.trees import draw_call

    with connect(home) as client:
        found = client.get(call_id).raw
        try:
            attempts = [attempt.raw for attempt in client.attempts(call_id)]
        except Forbidden as refusal:
            _note(f"Attempts, logs and tracebacks are left out. {refusal}")
            attempts = None
    if as_json:
        print_json({"call": found, "attempts": attempts})
    else:
        draw(draw_call(found, attempts or []))


def _find_tree(client: "Client", identifier: str) -> "Tree":
    try:
        return client.tree(identifier)
    except NotFound:
        pass
    try:
        return client.tree(client.get(identifier).request_id)
    except NotFound:
        raise NotFound(
            f"This key sees no request or call {identifier}. `skillyard calls` lists them."
        ) from None


def _explain(made: "Call") -> int:
    """Says on stderr what a bare result does not, and gives the exit code."""
    if made.status == "succeeded":
        if made.stale:
            _note(
                f"warning: {made.skill} failed, and this is an earlier result. See: skillyard show {made.id}"
            )
        return 0
    if not made.ended:
        if made.needs_approval:
            _note(f"{made.skill} waits for approval. See: skillyard calls --status awaiting_approval")
        _note(f"Call {made.id} is {made.status}. Follow it with: skillyard tree {made.id}")
        return EXIT_NOT_ENDED
    cause = f"{made.error.code}: {made.error.message}" if made.error else made.status
    _note(f"error: {cause}")
    if made.status == "outcome_unknown":
        _note(
            f"Its effect may have happened. Look, then: skillyard resolve {made.id} --happened|--not-happened"
        )
    elif made.status == "failed":
        _note(f"For the log and traceback: skillyard show {made.id}")
    return EXIT_FAILED


def _note(text: str) -> None:
    print(visible(text), file=sys.stderr)
