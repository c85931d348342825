"""Commands over the routing log."""

import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any
from uuid import UUID

import typer

from skillyard.cli.options import AsJson, Home, print_json
from skillyard.cli.server import send_patiently
from skillyard.cli.terminal import one_line
from skillyard.sdk.jsonvalues import shorten

app = typer.Typer()
routes = typer.Typer(help="See what searches offered and what was then called.", no_args_is_help=True)
app.add_typer(routes, name="routes")

_PAGE = 1000
_PROPOSED_EXAMPLES = 10
_EXAMPLE_CHARACTERS = 200


class Export(StrEnum):
    CASES = "cases"
    EXAMPLES = "examples"


@routes.command("list")
def list_routes(
    limit: Annotated[int, typer.Option(min=1, max=_PAGE)] = 20, as_json: AsJson = False, home: Home = None
) -> None:
    """List recent searches, newest first."""
    listed = send_patiently(home, "GET", "/v1/routes", params={"limit": limit})
    if as_json:
        print_json(listed)
        return
    for route in listed["routes"]:
        verdict = {True: "  (correct)", False: "  (incorrect)", None: ""}[route["correct"]]
        print(
            one_line(
                f"{route['id']}  {_brief(route['query'])} -> {', '.join(route['called']) or 'no call'}{verdict}"
            )
        )
    if not listed["routes"]:
        print("No searches are on record. GET /v1/tools?query= makes one.", file=sys.stderr)


@routes.command()
def report(
    days: Annotated[float, typer.Option(help="How far back to look.")] = 7,
    limit: Annotated[int, typer.Option(min=1, max=1000, help="Rows in each list.")] = 20,
    as_json: AsJson = False,
    home: Home = None,
) -> None:
    """Show skills offered but never chosen, queries that led to no call, and pairs that get confused."""
    found = send_patiently(home, "GET", "/v1/routes/report", params={"days": days, "limit": limit})
    if as_json:
        print_json(found)
        return
    print(
        "Searches: {routes:,}; led to a call: {led_to_a_call:,}; correct: {correct:,}; incorrect: {incorrect:,}".format(
            **found
        )
    )
    sections = {
        "Offered but never chosen": [f"{one['offered']:6}  {one['skill']}" for one in found["never_chosen"]],
        "Led to no call": [f"{one['count']:6}  {_brief(one['query'])}" for one in found["no_call"]],
        "Confused": [
            f"{one['count']:6}  {one['instead']} in place of {one['wanted']}, as for {_brief(one['query'])}"
            for one in found["confused"]
        ],
    }
    for heading, lines in sections.items():
        print(f"\n{heading}", *map(one_line, lines or ["  none"]), sep="\n")


@routes.command()
def feedback(
    route_id: UUID,
    correct: Annotated[
        bool, typer.Option("--correct/--incorrect", help="Whether it led to the right skills.")
    ],
    expected: Annotated[
        list[str] | None, typer.Option(metavar="SKILL", help="A skill that was right.")
    ] = None,
    comment: str | None = None,
    as_json: AsJson = False,
    home: Home = None,
) -> None:
    """Say whether a search led to the right skills."""
    body = {"correct": correct, "expected": expected, "comment": comment}
    route = send_patiently(home, "POST", f"/v1/routes/{route_id}/feedback", json=body)
    if as_json:
        print_json(route)
    else:
        print(f"Recorded. The right skills: {', '.join(route['expected'] or ['not known'])}")


@routes.command()
def export(
    kind: Annotated[
        Export, typer.Argument(help="Cases for `eval`, or proposed `examples` by skill.")
    ] = Export.CASES,
    as_json: AsJson = False,
    home: Home = None,
) -> None:
    """Print the searches whose right skills were confirmed. They are users' words: read them before sharing."""
    latest: dict[str, dict[str, Any]] = {}
    for route in _confirmed(home):
        latest.setdefault(route["query"], route)
    confirmed = list(latest.values())
    if not confirmed:
        print("No search is confirmed yet. See `skillyard routes feedback`.", file=sys.stderr)
    cases = [{"query": route["query"], "expected": route["expected"]} for route in confirmed]
    if as_json:
        print_json(cases if kind == Export.CASES else _proposals(confirmed))
    elif kind == Export.CASES:
        for case in cases:
            print(_json_line(case))
    else:
        for name, examples in _proposals(confirmed).items():
            print(
                f"{_json_line(name)}:\n  examples:",
                *(f"    - {_json_line(one)}" for one in examples),
                sep="\n",
            )


def _confirmed(home: Path | None) -> Iterator[dict[str, Any]]:
    params: dict[str, Any] = {"confirmed": True, "limit": _PAGE}
    while page := send_patiently(home, "GET", "/v1/routes", params=params)["routes"]:
        yield from page
        params["before"] = page[-1]["id"]


def _proposals(confirmed: list[dict[str, Any]]) -> dict[str, list[str]]:
    """Short messages that needed one skill. Those for which it was not ranked first teach the most."""
    examples = defaultdict(list)
    for route in sorted(confirmed, key=lambda route: route["offered"][:1] == route["expected"]):
        if len(route["expected"]) == 1 and len(route["query"]) <= _EXAMPLE_CHARACTERS:
            examples[route["expected"][0]].append(route["query"])
    return {name: examples[name][:_PROPOSED_EXAMPLES] for name in sorted(examples)}


def _json_line(value: Any) -> str:
    return one_line(json.dumps(value, ensure_ascii=False))


def _brief(query: str) -> str:
    return f'"{shorten(" ".join(query.split()), 80)}"'
