"""What raises an alert. A finding names skills and calls; it never holds arguments, results or messages."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from skillyard.monitoring.statistics import load, slas
from skillyard.store.database import Queries, Row

# Long enough for workers to restart, or to come back after Postgres has.
NO_WORKER_SECONDS = 30
# A burst may fill a worker's memory for a moment.
PAUSED_SECONDS = 30


@dataclass(frozen=True, slots=True)
class Finding:
    summary: str
    skill: str | None = None
    owner: str | None = None
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Condition:
    """`holding` is SQL for each `subject` in trouble now, with the `seconds` that it must last."""

    kind: str
    holding: str
    describe: Callable[[list[str]], Awaitable[dict[str, Finding]]]
    parameters: Row = field(default_factory=dict)


async def missed_slas(queries: Queries, live: list[slas.LiveSkill]) -> Condition:
    standings = await slas.standings(queries, live)

    def finding(name: str) -> Finding:
        if (standing := standings.get(name)) is None:
            return Finding(f"{name} has no SLA any more.")
        recent, sla = standing.recent, standing.sla
        summary = {
            "missed": f"{name} misses its SLA: {'; '.join(standing.misses)}.",
            "met": f"{name} meets its SLA again.",
            "too few calls": f"{name} has too few calls now to miss its SLA.",
        }[standing.state]
        details = {
            "state": standing.state,
            "calls": recent.calls,
            "success_rate": recent.sla_success_rate,
            "p95_seconds": recent.p95_ms and recent.p95_ms / 1000,
            "window_seconds": sla.window.total_seconds(),
            "target": {"success_rate": sla.success_rate, "p95_seconds": sla.p95_seconds},
        }
        return Finding(summary, name, standing.owner, details)

    missed = {name: one.sla.alert_after_seconds for name, one in standings.items() if one.misses}
    return _listed("sla", missed, finding)


async def queues_without_workers(queries: Queries, live: list[slas.LiveSkill]) -> Condition:
    queues = {queue.name: queue for queue in await load.queues(queries, slas.needed_queues(live))}

    def finding(name: str) -> Finding:
        if (queue := queues.get(name)) is None:
            return Finding(f"No skill needs the queue {name} any more.", details={"queue": name})
        owners = sorted({skill.owner for skill in live if skill.queue == name and skill.owner})
        summary = f"No worker serves the queue {name}. Run `skillyard worker --queues {name}`."
        return Finding(
            f"The queue {name} has a worker again." if queue.workers else summary,
            owner=owners[0] if len(owners) == 1 else None,
            details={"queue": name, "queued_calls": queue.backlog + queue.held, "owners": owners[:100]},
        )

    idle = {name: float(NO_WORKER_SECONDS) for name, queue in queues.items() if not queue.workers}
    return _listed("no_worker", idle, finding)


async def paused_workers(queries: Queries) -> Condition:
    workers = {worker["name"]: worker for worker in await load.workers(queries)}

    def finding(name: str) -> Finding:
        if (worker := workers.get(name)) is None:
            return Finding(f"The worker {name} has stopped.")
        reason = worker["paused_for"]
        state = f"takes no calls: {reason}" if reason else "takes calls again"
        details = {key: worker[key] for key in ("queues", "paused_for", "memory_used", "memory_budget")}
        return Finding(f"The worker {name} {state}.", details=details)

    paused = {name: float(PAUSED_SECONDS) for name, worker in workers.items() if worker["paused_for"]}
    return _listed("worker_paused", paused, finding)


def waiting_approvals(queries: Queries) -> Condition:
    def summary(call: Row) -> str:
        if call["status"] == "awaiting_approval":
            return f"A call of {call['skill']} awaits approval. Run `skillyard approve {call['id']}`, or deny it."
        return f"The approval of a call of {call['skill']} is settled: {call['decision']}."

    return _of_calls(queries, "approval", "status = 'awaiting_approval'", summary)


def unknown_outcomes(queries: Queries) -> Condition:
    def summary(call: Row) -> str:
        if call["undoing"] == "under_way":
            return f"The steps of a call of {call['skill']} are being undone again."
        if call["status"] == "outcome_unknown":
            return (
                f"A call of {call['skill']} may or may not have taken effect. "
                f"Check, and run `skillyard resolve {call['id']}`."
            )
        return f"The outcome of a call of {call['skill']} is known now: it {call['status']}."

    # A parent that is unknown only because of its child is settled along with it.
    # One that is undoing its steps needs nobody, until it pauses again.
    own = """status = 'outcome_unknown' AND undoing IS DISTINCT FROM 'under_way' AND NOT EXISTS (
        SELECT FROM calls child WHERE child.parent_id = calls.id AND child.status = 'outcome_unknown')"""
    return _of_calls(queries, "unknown_outcome", own, summary)


def _listed(kind: str, seconds: dict[str, float], finding: Callable[[str], Finding]) -> Condition:
    async def describe(subjects: list[str]) -> dict[str, Finding]:
        return {subject: finding(subject) for subject in subjects}

    holding = "SELECT * FROM unnest(%(subjects)s::text[], %(seconds)s::float8[])"
    return Condition(kind, holding, describe, {"subjects": list(seconds), "seconds": list(seconds.values())})


def _of_calls(queries: Queries, kind: str, chosen: str, summary: Callable[[Row], str]) -> Condition:
    async def describe(subjects: list[str]) -> dict[str, Finding]:
        sql = """
            SELECT c.id::text, c.request_id::text, c.skill, c.version, c.caller, c.status, c.error_code,
                c.undoing, v.owner, a.decision, to_json(a.expires_at) AS expires_at
            FROM calls c LEFT JOIN skill_versions v ON v.id = c.version_id
            LEFT JOIN approvals a ON a.call_id = c.id
            WHERE c.id = ANY(%(ids)s::uuid[])"""
        found = {subject: Finding(f"The call {subject} has ended, and is pruned.") for subject in subjects}
        own = ("decision", "expires_at") if kind == "approval" else ("error_code",)
        for call in await queries.fetch(sql, {"ids": subjects}):
            details = {name: call[name] for name in ("request_id", "version", "caller", "status", *own)}
            found[call["id"]] = Finding(
                summary(call), call["skill"], call["owner"], {"call_id": call["id"], **details}
            )
        return found

    return Condition(kind, f"SELECT id::text, 0 FROM calls WHERE {chosen}", describe)
