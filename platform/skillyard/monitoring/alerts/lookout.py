"""Turns conditions into alerts. An alert's state and its message commit together, so each is raised once."""

from dataclasses import asdict

import structlog

from skillyard.monitoring.alerts import conditions
from skillyard.monitoring.alerts.conditions import Condition
from skillyard.monitoring.statistics import slas
from skillyard.sdk.jsonvalues import dumps
from skillyard.store.database import Database, Row, Transaction

BATCH = 1000

log = structlog.get_logger()

# A full join is never planned as a nested loop, so thousands of unchanged alerts cost one pass over each side.
_CHANGES = f"""
    SELECT subject, CASE
        WHEN h.seconds IS NULL THEN CASE WHEN a.fired_at IS NULL THEN 'passed' ELSE 'recovered' END
        WHEN coalesce(a.since, now()) + make_interval(secs => h.seconds) <= now() THEN 'firing'
        ELSE 'pending' END AS change
    FROM ({{holding}}) h (subject, seconds)
    FULL JOIN (SELECT subject, since, fired_at FROM alerts WHERE kind = %(kind)s AND recovered_at IS NULL) a
        USING (subject)
    WHERE h.seconds IS NULL OR a.since IS NULL
        OR a.fired_at IS NULL AND a.since + make_interval(secs => h.seconds) <= now()
    LIMIT {BATCH}"""

_RECORD = """
    WITH found AS (
        SELECT * FROM json_to_recordset(%(found)s::json)
            AS f (subject text, change text, skill text, owner text, summary text, details jsonb)
    ), passed AS (
        DELETE FROM alerts a USING found f
        WHERE change = 'passed' AND kind = %(kind)s AND a.subject = f.subject AND recovered_at IS NULL
    ), raised AS (
        INSERT INTO alerts (kind, subject, skill, owner, summary, details, fired_at)
        SELECT %(kind)s, subject, skill, owner, summary, details, CASE WHEN change = 'firing' THEN now() END
        FROM found WHERE change IN ('pending', 'firing')
        ON CONFLICT (kind, subject) WHERE recovered_at IS NULL DO UPDATE SET
            owner = excluded.owner, summary = excluded.summary, details = excluded.details,
            fired_at = excluded.fired_at
        RETURNING id, subject, skill, owner, since
    ), recovered AS (
        UPDATE alerts a SET recovered_at = now() FROM found f
        WHERE change = 'recovered' AND kind = %(kind)s AND a.subject = f.subject AND recovered_at IS NULL
        RETURNING a.id, a.subject, a.skill, a.owner, a.since
    ), told AS (
        SELECT a.id, change, json_build_object(
            'type', %(kind)s || '.' || change, 'timestamp', now(), 'data', json_build_object(
                'alert_id', a.id, 'subject', subject, 'skill', a.skill, 'owner', a.owner,
                'summary', summary, 'since', since, 'details', details)) AS body
        FROM (TABLE raised UNION ALL TABLE recovered) a JOIN found USING (subject) WHERE change <> 'pending'
    ), queued AS (
        INSERT INTO outbox (alert_id, event, body, due_at)
        SELECT id, change, body::text, now() FROM told WHERE %(has_webhook)s
    )
    SELECT change, body FROM told"""


class Lookout:
    def __init__(self, database: Database, *, has_webhook: bool) -> None:
        self._database = database
        self._has_webhook = has_webhook
        self._revision = None
        self._live: list[slas.LiveSkill] = []

    async def look(self) -> None:
        """Does nothing while another orchestrator is looking."""
        while await self._look_once() >= BATCH:
            pass

    async def _look_once(self) -> int:
        told = []
        async with self._database.transaction() as transaction:
            [turn] = await transaction.fetch("""
                SELECT pg_try_advisory_xact_lock(hashtext('skillyard.alerts')) AS is_ours,
                    (SELECT max(id) FROM revisions) AS revision""")
            if not turn["is_ours"]:
                return 0
            if turn["revision"] != self._revision:
                self._live, self._revision = await slas.live_skills(transaction), turn["revision"]
            for condition in (
                await conditions.missed_slas(transaction, self._live),
                await conditions.queues_without_workers(transaction, self._live),
                await conditions.paused_workers(transaction),
                conditions.unknown_outcomes(transaction),
                conditions.waiting_approvals(transaction),
            ):
                told += await self._follow(transaction, condition)
        for message in told:
            say = log.warning if message["change"] == "firing" else log.info
            say(f"alert_{message['change']}", type=message["body"]["type"], **message["body"]["data"])
        return len(told)

    async def _follow(self, transaction: Transaction, condition: Condition) -> list[Row]:
        sql, kind = _CHANGES.format(holding=condition.holding), condition.kind
        if not (changes := await transaction.fetch(sql, {**condition.parameters, "kind": kind})):
            return []
        findings = await condition.describe([change["subject"] for change in changes])
        found = dumps([{**change, **asdict(findings[change["subject"]])} for change in changes])
        return await transaction.fetch(
            _RECORD, {"kind": kind, "found": found, "has_webhook": self._has_webhook}
        )
