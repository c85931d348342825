"""Commands that run and inspect calls, and by which a person stops, approves, denies or settles one."""

import json
import shlex
import sys
from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING, Annotated
from uuid import uuid4

import typer

from skillyard.cli.common import (
    AsJson,
    Home,
    Tenant,
    User,
    connect,
    exit_with_json,
    print_json,
    print_reply,
    read_arguments,
    read_json,
)
from skillyard.cli.terminal import draw, visible
from skillyard.errors import Forbidden, Invalid, NotFound
from skillyard.sdk.statuses import Status

if TYPE_CHECKING:
    from skillyard.client import Call, Client, Tree

EXIT_FAILED, EXIT_NOT_ENDED, EXIT_INTERRUPTED = 1, 3, 130

app = typer.Typer()


CallId = Annotated[str, typer.Argument(metavar="ID", help="A call's id.")]
Arguments = Annotated[
    str | None,
    typer.Option("--args", metavar="JSON", help="All the arguments: a JSON object, @FILE, or - for stdin."),
]
CallbackUrl = Annotated[str | None, typer.Option(metavar="URL", help="Told when it ends or needs someone.")]
SessionId = Annotated[str | None, typer.Option("--session", metavar="ID", help="An existing session.")]
RequestId = Annotated[str | None, typer.Option("--request", metavar="ID", help="An existing request.")]


def _moment(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text).astimezone()
    except ValueError:
        raise typer.BadParameter("Write YYYY-MM-DDTHH:MM, perhaps with an offset such as +02:00.") from None


@app.command()
def call(
    name: Annotated[str, typer.Argument(help="The skill.")],
    args: Arguments = None,
    user: User = None,
    tenant: Tenant = None,
    context: Annotated[
        str | None,
        typer.Option(metavar="JSON", help="For skills to read: a JSON object, @FILE, or - for stdin."),
    ] = None,
    session: SessionId = None,
    request: RequestId = None,
    version: Annotated[str | None, typer.Option(help="A version other than the current one.")] = None,
    run_at: Annotated[
        datetime | None,
        typer.Option(
            metavar="TIME",
            parser=_moment,
            help="Start it then, within 366 days: YYYY-MM-DDTHH:MM, in this machine's time zone unless it names one.",
        ),
    ] = None,
    max_calls: Annotated[int | None, typer.Option(min=1, help="The budget of the whole call tree.")] = None,
    max_depth: Annotated[int | None, typer.Option(min=1, help="How deep the call tree may go.")] = None,
    max_cost: Annotated[
        str | None, typer.Option(metavar="AMOUNT", help="What the whole call tree may spend.")
    ] = None,
    idempotency_key: Annotated[str | None, typer.Option(help="With the same key, it runs once.")] = None,
    callback_url: CallbackUrl = None,
    wait: Annotated[
        float | None,
        typer.Option(
            min=0,
            metavar="SECONDS",
            help="Wait this long at most, for a person too.",
            show_default="until it ends or needs a person",
        ),
    ] = None,
    as_json: AsJson = False,
    home: Home = None,
) -> None:
    """Run a skill and print its result as JSON, or with --json the whole call.

    It waits until the call ends or needs a person. It exits with 0 if the call
    succeeded, 1 if it did not or could not be made, 2 if the command was
    mistyped, and 3 if the call has not ended.
    """
    if session and request:
        raise Invalid("Give --session or --request, not both: a request already knows its session.")
    arguments = {} if args is None or args == "null" else read_arguments(args)
    key = str(uuid4()) if idempotency_key is None else idempotency_key
    with connect(home) as client:
        outer = client.reopen_session(session) if session else client
        scope = client.reopen_request(request) if request else outer
        hint = f"To find it again, repeat the command with --idempotency-key {shlex.quote(key)}"
        try:
            made = scope.submit(
                name,
                arguments,
                version=version,
                run_at=run_at,
                idempotency_key=key,
                tenant_id=tenant,
                user_id=user,
                context=None if context is None else read_arguments(context, "--context"),
                max_calls=max_calls,
                max_depth=max_depth,
                max_cost=max_cost,
                callback_url=callback_url,
            )
            hint = f"To stop it: skillyard cancel {made.id}"
            if not made.ended and wait != 0 and (wait or not run_at):
                made = client.wait(made.id, wait, through_approval=wait is not None)
        except KeyboardInterrupt:
            _note(f"Stopped waiting, but the call may go on. {hint}")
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
        exit_with_json(request)
    draw(draw_request(request, ids=True))


@app.command()
def calls(
    skill: Annotated[str | None, typer.Option(metavar="NAME", help="The skill.")] = None,
    status: Annotated[
        Status | None,
        typer.Option(
            help="Only calls with this status. Those that await approval are shown with all their arguments."
        ),
    ] = None,
    user: User = None,
    tenant: Tenant = None,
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
            tenant_id=tenant,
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
        exit_with_json({"call": found, "attempts": attempts})
    draw(draw_call(found, attempts or []))


def _find_tree(client: "Client", identifier: str) -> "Tree":
    with suppress(NotFound):
        return client.tree(identifier)
    with suppress(NotFound):
        return client.tree(client.get(identifier).request_id)
    raise NotFound(f"This key sees no request or call {identifier}. `skillyard calls` lists them.")


def _explain(made: "Call") -> int:
    """Prints warnings, errors and next steps on stderr, and returns the exit code."""
    if made.status == "succeeded":
        if made.stale:
            _note(
                f"warning: {made.skill} failed, and this is an earlier result. See: skillyard show {made.id}"
            )
        return 0
    if not made.ended:
        if made.needs_approval:
            _note(f"{made.skill} waits for approval. See: skillyard calls --status awaiting_approval")
        if (wait := made.waiting_for) and wait["kind"] == "connection":
            _note(f"{made.skill} waits for its user to connect {wait['provider']} at: {wait['url']}")
        elif wait and wait["kind"] == "answer":
            _note(f"{made.skill} asks: {wait['question']}")
            _note(
                f"The answer must fit {json.dumps(wait['schema'])}. Give it with: skillyard answer {made.id} ..."
            )
        elif wait and "until" in wait:
            _note(f"{made.skill} waits until {wait['until']}.")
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


@app.command()
def cancel(
    identifier: Annotated[str, typer.Argument(metavar="ID", help="A call's id, or a request's.")],
    as_json: AsJson = False,
    home: Home = None,
) -> None:
    """Stop a call and all below it. Given a request, stop all its calls and refuse later ones."""
    from skillyard.cli.trees import draw_request

    with connect(home) as client:
        with suppress(NotFound):
            _print_decided(client.cancel(identifier), as_json)
            return
        try:
            request = client.cancel_request(identifier).raw
        except NotFound:
            raise NotFound(f"There is no call or request {identifier} that this key sees.") from None
    if as_json:
        exit_with_json(request)
    draw(draw_request(request, ids=True))


@app.command()
def answer(
    call_id: CallId,
    text: Annotated[str, typer.Argument(metavar="ANSWER", help="Text, or JSON if the question wants that.")],
    as_json: AsJson = False,
    home: Home = None,
) -> None:
    """Answer the question that a call is waiting on."""
    with connect(home) as client:
        _print_decided(client.answer(call_id, text), as_json)


@app.command()
def event(
    name: Annotated[str, typer.Argument(help="What a call waits for.")],
    data: Annotated[str | None, typer.Option(metavar="JSON", help="JSON, @FILE, or - for stdin.")] = None,
    user: User = None,
    tenant: Tenant = None,
    idempotency_key: Annotated[str | None, typer.Option(help="With the same key, it is sent once.")] = None,
    as_json: AsJson = False,
    home: Home = None,
) -> None:
    """Send an event to the call that waits for it, or keep it for the next one."""
    value = None if data is None else read_json("--data", data)
    with connect(home) as client:
        sent = client.send_event(name, value, tenant_id=tenant, user_id=user, idempotency_key=idempotency_key)
    kept = f"No call is waiting for it. It is kept until {sent.expires_at:%Y-%m-%d %H:%M %Z}."
    print_reply(sent.raw, as_json, f"Call {sent.call_id} took it." if sent.call_id else kept)


@app.command()
def approve(call_id: CallId, args: Arguments = None, as_json: AsJson = False, home: Home = None) -> None:
    """Let a call that awaits approval run, with its own arguments or with yours."""
    arguments = None if args is None else read_arguments(args)
    with connect(home) as client:
        _print_decided(client.approve(call_id, arguments), as_json)


@app.command()
def deny(
    call_id: CallId,
    reason: Annotated[str | None, typer.Option(help="Why not. It reaches the model.")] = None,
    as_json: AsJson = False,
    home: Home = None,
) -> None:
    """Reject a call that awaits approval."""
    with connect(home) as client:
        _print_decided(client.deny(call_id, reason), as_json)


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
        _print_decided(client.resolve(call_id, happened=happened, result=value), as_json)


def _print_decided(decided: "Call", as_json: bool) -> None:
    verb = "has" if decided.status in ("succeeded", "failed") else "is"
    print_reply(decided.raw, as_json, f"Call {decided.id} of {decided.skill} {verb} {decided.status}.")


@app.command()
def callback_secret(
    rotate: Annotated[bool, typer.Option("--rotate", help="Make a new one. Both sign for a day.")] = False,
    home: Home = None,
) -> None:
    """Print the secret that signs this caller's callbacks."""
    with connect(home) as client:
        print(client.callback_secret(rotate=rotate))
