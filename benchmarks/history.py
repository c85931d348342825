"""How fast a long history can be read, and what it costs while nobody does: `python -m benchmarks.history`."""

import asyncio
import json
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Annotated

import httpx2
import psutil
import psycopg
import typer

from benchmarks.report import describe_machine
from skillyard.store.database import Database, Row
from skillyard.store.rollup import roll_up
from skillyard.testing.cluster import Cluster, Servers, wait_until

TARGET_MS = 200
SKILLS = 50

# A * stands for the three periods that the page offers.
PAGES = """
    /v1/requests/{request_id} /v1/calls?user_id={user_id} /v1/calls?session_id={session_id}
    /v1/calls?skill=skill_49 /v1/calls?status=failed /v1/calls?status=queued /v1/stats /metrics
    /?period=* /console/calls /console/calls?user_id={user_id} /console/calls?skill=skill_49&status=trouble
    /console/calls?error_code=worker_lost /console/requests/{request_id} /console/inbox /console/inbox/{asked}
    /console/skills /console/skills/skill_0?period=* /console/skills/skill_0/versions
    /console/skills/skill_0/changes?old=1.0.0&new=1.1.0 /console/skills/skill_0/graph /console/skills/skill_0/try
    /console/routing?period=*
"""
QUERIES = (
    "SELECT * FROM history.calls WHERE request_id = '{request_id}'",
    "SELECT * FROM history.calls WHERE user_id = '{user_id}' ORDER BY created_at DESC LIMIT 50",
    "SELECT * FROM history.calls WHERE created_at > now() - interval '1 hour'",
    "SELECT * FROM history.skill_stats WHERE hour > now() - interval '1 day'",
    "SELECT * FROM history.skill_stats WHERE skill = 'skill_0' AND hour > now() - interval '7 days'",
)


def main(
    calls: Annotated[int, typer.Option(min=1000, help="The size of the history.")] = 1_000_000,
    rounds: Annotated[int, typer.Option(min=1, help="How often each thing is read.")] = 7,
    idle_seconds: Annotated[float, typer.Option(min=0.1, help="How long idle CPU is measured.")] = 20,
) -> None:
    """Read a month of history through the API, the console and SQL. Exits 1 if a median is 200 ms or more."""
    print(describe_machine(["skillyard"]))
    with (
        TemporaryDirectory(prefix="skillyard-bench-") as scratch,
        Servers(Path(scratch, "servers")) as servers,
        Cluster(servers, Path(scratch, "cluster"), env={"SKILLYARD_EMBEDDING_MODEL": "none"}) as cluster,
    ):
        orchestrator = cluster.start_orchestrator()
        cluster.publish(write_skills(Path(scratch, "first"), "1.0.0", SKILLS))
        cluster.publish(write_skills(Path(scratch, "second"), "1.1.0", 1))
        orchestrator.stop()
        sample = fill(cluster, calls)
        orchestrator.start()
        raised = "SELECT 1 FROM alerts WHERE kind = 'approval' HAVING count(*) = %s"
        wait_until(lambda: cluster.sql(raised, [calls // 100]), timeout=300)
        pids = {"orchestrator": orchestrator.pid, "Postgres": servers.postgres.pid}
        print(
            f"Idle, with {calls // 100:,} calls awaiting approval: {cpu_shares(pids, idle_seconds)} of a core"
        )
        print("\n| read | median | slowest | servers' CPU |\n|---|--:|--:|--:|")
        medians = [measure(name, read, rounds, pids.values()) for name, read in _reads(cluster, sample)]
    raise typer.Exit(int(max(medians) >= TARGET_MS))


def write_skills(folder: Path, version: str, count: int) -> Path:
    for number in range(count):
        (skill := folder / f"skill_{number}").mkdir(parents=True)
        manifest = {
            "name": skill.name,
            "version": version,
            "description": "Stands in for a skill with a past.",
            "effects": "none",
            "sla": {"p95_seconds": 2, "success_rate": 0.9, "alert_after_seconds": 7200},
            "input_schema": {"type": "object", "properties": {"city": {"type": "string"}}},
            "execute": {"runtime": "python", "entry": "run.py"},
        }
        (skill / "skill.yaml").write_text(json.dumps(manifest))
        (skill / "run.py").write_text("def run(ctx, city=None):\n    return city\n")
    return folder


def fill(cluster: Cluster, calls: int) -> Row:
    """Gives the ids of things in the middle of the history."""

    async def catch_up() -> None:
        async with Database(cluster.database_url) as database:
            await roll_up(database)

    print(f"Writing {calls:,} calls", file=sys.stderr)
    cluster.sql(f"SET skillyard.calls = {calls}; {Path(__file__).with_suffix('.sql').read_text()}")
    began = time.perf_counter()
    asyncio.run(catch_up())
    print(f"{calls:,} calls, rolled up in {time.perf_counter() - began:.1f} s")
    with psycopg.connect(cluster.database_url, autocommit=True) as connection:
        connection.execute("VACUUM ANALYZE")
    [sample] = cluster.sql("""
        SELECT request_id, session_id, user_id, (SELECT call_id FROM approvals LIMIT 1) AS asked FROM calls
        WHERE parent_id IS NOT NULL AND created_at < now() - interval '15 days' ORDER BY created_at DESC LIMIT 1""")
    return sample


def _reads(cluster: Cluster, sample: Row) -> Iterator[tuple[str, Callable[[], object]]]:
    http = cluster.http()
    token = re.findall(r'name="csrf" value="(\w+)"', http.get("/console/sign-in").text)[0]
    http.post("/console/sign-in", data={"csrf": token, "key": cluster.api_key})
    for page in PAGES.split():
        for path in dict.fromkeys(page.replace("*", period) for period in ("hour", "day", "month")):
            yield f"GET {path}", partial(_get, http, path.format(**sample))
    with psycopg.connect(cluster.database_url, autocommit=True) as connection:
        for query in QUERIES:
            yield query, partial(lambda sql: connection.execute(sql).fetchall(), query.format(**sample))


def _get(http: httpx2.Client, path: str) -> None:
    """A redirect to the sign-in page is an error too."""
    http.get(path).raise_for_status()


def measure(name: str, read: Callable[[], object], rounds: int, servers: Iterable[int]) -> float:
    """CPU time says what a read costs even while other work slows the machine."""
    times, cpu_before = [], sum(map(_cpu_seconds, servers))
    for _ in range(rounds):
        began = time.perf_counter()
        read()
        times.append((time.perf_counter() - began) * 1000)
    cpu_ms = (sum(map(_cpu_seconds, servers)) - cpu_before) * 1000 / rounds
    print(f"| `{name}` | {median(times):.0f} ms | {max(times):.0f} ms | {cpu_ms:.0f} ms |", flush=True)
    return median(times)


def cpu_shares(servers: dict[str, int], seconds: float) -> str:
    before = {name: _cpu_seconds(pid) for name, pid in servers.items()}
    time.sleep(seconds)
    return ", ".join(
        f"{name} {(_cpu_seconds(pid) - before[name]) / seconds:.1%}" for name, pid in servers.items()
    )


def _cpu_seconds(pid: int) -> float:
    """With that of its children, living and dead."""
    root, seconds = psutil.Process(pid), 0.0
    for process in (root, *root.children()):
        with suppress(psutil.NoSuchProcess):
            seconds += sum(process.cpu_times()[:4])
    return seconds


if __name__ == "__main__":
    typer.run(main)
