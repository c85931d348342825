"""Commands by which a person stops, approves, denies or settles a call."""

from typing import TYPE_CHECKING, Annotated

import typer

from skillyard.cli.calls import Arguments, CallId
from skillyard.cli.json_input import read_arguments, read_json
from skillyard.cli.options import AsJson, Home, print_json
from skillyard.cli.server import connect
from skillyard.cli.terminal import one_line
from skillyard.errors import Invalid

if TYPE_CHECKING:
    from skillyard.client import Call

app = typer.Typer()


@app.command()
def cancel(call_id: CallId, as_json: AsJson = False, home: Home = None) -> None:
    """Stop a call and all the calls below it."""
    with connect(home) as client:
        _report(client.cancel(call_id), as_json)


@app.command()
def approve(call_id: CallId, args: Arguments = None, as_json: AsJson = False, home: Home = None) -> None:
    """Let a call that awaits approval run, with its own arguments or with yours."""
    arguments = None if args is None else read_arguments(args)
    with connect(home) as client:
        _report(client.approve(call_id, arguments), as_json)


@app.command()
def deny(
    call_id: CallId,
    reason: Annotated[str | None, typer.Option(help="Why not. It reaches the model.")] = None,
    as_json: AsJson = False,
    home: Home = None,
) -> None:
    """Reject a call that awaits approval."""
    with connect(home) as client:
        _report(client.deny(call_id, reason), as_json)


@app.command()
def resolve(
    call_id: CallId,
    happened: Annotated[
        bool, typer.Option("--happened/--not-happened", help="Whether its effect took place.")
    ],
    result: Annotated[
        str | None, typer.Option(metavar="JSON", help="Its result: JSON, @FILE, or - for stdin.")
    ] = None,
    as_json: AsJson = False,
    home: Home = None,
) -> None:
    """Settle a call whose outcome is unknown, after looking at the system that it acts on."""
    if result is not None and not happened:
        raise Invalid("A call that did not happen has no result: leave --result out, or say --happened.")
    value = None if result is None else read_json("--result", result)
    with connect(home) as client:
        _report(client.resolve(call_id, happened=happened, result=value), as_json)


def _report(decided: "Call", as_json: bool) -> None:
    if as_json:
        print_json(decided.raw)
    else:
        print(one_line(f"Call {decided.id} of {decided.skill} is {decided.status}."))
