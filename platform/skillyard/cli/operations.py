"""`stats`, `prune`, `doctor` and `reader`."""

import re
import sys
from dataclasses import asdict
from datetime import timedelta
from typing import Annotated, Any

import typer

from skillyard.cli import server
from skillyard.cli.options import AsJson, Home, print_json
from skillyard.cli.terminal import one_line, print_table
from skillyard.errors import Invalid

app = typer.Typer()

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_LONGEST = timedelta(days=3650)
_FIGURES = ("calls", "succeeded", "faults", "p50", "p95")


@app.command()
def stats(
    skill: Annotated[str | None, typer.Argument(help="Only this skill.")] = None,
    since: Annotated[str, typer.Option(metavar="AGE", help="Such as 15m, 24h or 30d.")] = "24h",
    as_json: AsJson = False,
    home: Home = None,
) -> None:
    """Show each version's calls, success and speed; each SLA; and each rollout's two versions."""

    if not (window := _age("--since", since)):
        raise Invalid("--since must be more than 0.")
    query = {"window_seconds": window.total_seconds()} | ({"skill": skill} if skill else {})
    with server.connect(home) as client:
        report = client.send("GET", "/v1/stats", params=query)
    if as_json:
        print_json(report)
        return
    if versions := report["versions"]:
        rows = [(one["skill"] or "(unknown)", one["version"] or "-", *_figures(one)) for one in versions]
        print_table(("skill", "version", *_FIGURES), rows)
    else:
        print(one_line(f"No call ended in the last {since}."))
    if report["slas"]:
        print()
        print_table(
            ("SLA of", "owner", "state", "window", "calls", "success", "p95"), map(_sla, report["slas"])
        )
    for rollout in report["rollouts"]:
        _print_rollout(rollout)


@app.command()
def prune(
    older_than: Annotated[str, typer.Option(metavar="AGE", help="Such as 90d.")],
    as_json: AsJson = False,
    home: Home = None,
) -> None:
    """Delete requests that ended longer ago than AGE, with all their calls. It is safe under load."""
    import asyncio

    from skillyard.common.settings import load_settings
    from skillyard.store import pruning
    from skillyard.store.database import Database
    from skillyard.store.schema import require_current_schema

    age, url = _age("--older-than", older_than), load_settings(home=home).address("database_url")

    async def run() -> dict[str, int]:
        async with Database(url, connections=1) as database:
            return await pruning.prune(database, age)

    require_current_schema(url)
    deleted = asyncio.run(run())
    if as_json:
        print_json(deleted)
        return
    print(f"Deleted {', '.join(f'{name}: {count:,}' for name, count in deleted.items())}.")
    if age < pruning.GRACE:
        print("Sessions, opened requests and calls whose idempotency key guards an effect stay for a day.")


@app.command()
def doctor(
    this_worker: Annotated[
        bool, typer.Option("--this-worker", help="Check only that a worker on this host is alive.")
    ] = False,
    as_json: AsJson = False,
    home: Home = None,
) -> None:
    """Check the connections, the schema, each queue's workers and the sandbox. Exits 1 if a check fails."""
    from skillyard.common.settings import load_settings
    from skillyard.monitoring.doctor import diagnose, diagnose_own_worker

    checks = (diagnose_own_worker if this_worker else diagnose)(load_settings(home=home))
    is_well = all(check.state != "failed" for check in checks)
    if as_json:
        print_json({"ok": is_well, "checks": [asdict(check) for check in checks]})
    else:
        print_table(("check", "state", ""), [(check.name, check.state, check.detail) for check in checks])
    raise typer.Exit(0 if is_well else 1)


@app.command()
def reader(
    name: Annotated[str, typer.Argument(help="The login's name. Naming it again replaces its password.")],
    revoke: Annotated[bool, typer.Option("--revoke", help="Remove the login.")] = False,
    as_json: AsJson = False,
    home: Home = None,
) -> None:
    """Make a Postgres login that can read the `history` views and nothing else, and print its URL once."""
    from urllib.parse import quote

    from skillyard.common.settings import load_settings
    from skillyard.store import readers
    from skillyard.store.schema import connect, require_current_schema

    url = load_settings(home=home).address("database_url")
    require_current_schema(url)
    with connect(url) as driver, driver.transaction():
        if revoke:
            readers.drop_login(driver, name)
            made = {"revoked": name}
        else:
            password, server = readers.create_login(driver, name), driver.info
            host = f"[{server.host}]" if ":" in server.host else quote(server.host, safe="")
            place = f"{host}:{server.port}/{quote(server.dbname, safe='')}"
            encryption = "?sslmode=require" if driver.pgconn.ssl_in_use else ""
            made = {"database_url": f"postgresql://{name}:{password}@{place}{encryption}"}
    if as_json:
        print_json(made)
    elif revoke:
        print(f"Removed the reader {name}.")
    else:
        print(made["database_url"])
        print("Keep this URL: its password cannot be shown again.", file=sys.stderr)


def _age(option: str, text: str) -> timedelta:
    if not (found := re.fullmatch(r"([0-9]{1,8}(?:\.[0-9]+)?) ?([smhdw])", text.strip())):
        raise Invalid(f"{option} takes a number and one of s, m (minutes), h, d and w, such as 90d.")
    if (age := timedelta(**{_UNITS[found[2]]: float(found[1])})) > _LONGEST:
        raise Invalid(f"{option} can be {_LONGEST.days}d at most.")
    return age


def _print_rollout(rollout: dict[str, Any]) -> None:
    sides = [(side, rollout[side]["version"], *_figures(rollout[side])) for side in ("live", "candidate")]
    print()
    print_table((f"{rollout['skill']} at {rollout['percent']}%", "version", *_FIGURES), sides)
    print(f"The candidate: {rollout['verdict']}.")


def _figures(one: dict[str, Any]) -> tuple[str, ...]:
    counts = (f"{one['calls']:,}", _share(one["success_rate"]), f"{one['faults']:,}")
    return (*counts, _time(one["p50_ms"]), _time(one["p95_ms"]))


def _sla(one: dict[str, Any]) -> tuple[str, ...]:
    sla = one["sla"]
    least = f" (at least {_share(sla['success_rate'])})" if sla["success_rate"] else ""
    most = f" (at most {_time(sla['p95_seconds'] * 1000)})" if sla["p95_seconds"] else ""
    about = (one["skill"], one["owner"] or "-", one["state"], f"{sla['window_seconds'] / 60:g} min")
    return (*about, f"{one['calls']:,}", _share(one["sla_success_rate"]) + least, _time(one["p95_ms"]) + most)


def _share(rate: float | None) -> str:
    if rate is None:
        return "-"
    # Some failures are never shown as none.
    return f"{rate if rate == 1 else min(rate, 0.9999):.2%}"


def _time(ms: float | None) -> str:
    if ms is None:
        return "-"
    return f"{ms:.3g} ms" if ms < 999.5 else f"{ms / 1000:,.2f} s"
