"""Every change of a call's status. Each names the status that it leaves and the claim that it belongs to, so a
late or repeated one changes nothing.

                 ┌── await_approval ──┐
                 │                    ▼
    admit ──▶ queued ◀── approve ── awaiting_approval ◀── admit
              │  ▲ ▲
        claim │  │ └── wait is over ── waiting
              ▼  │ requeue               ▲
             running ───── suspend ──────┘  (a queued call that lacks a connection is suspended too)

    any of those ── end ──▶ succeeded · failed · rejected · cancelled · outcome_unknown
    outcome_unknown ── settle ──▶ succeeded · failed · cancelled

A parent with steps to undo takes the long way. `undoing` is in brackets:

    queued · running · waiting ── hold_outcome ──▶ waiting (under_way) ── end ──▶ as above (over)
                                                      │ end
                                                      ▼
                 outcome_unknown (paused) ◀── set_undoing ──▶ outcome_unknown (under_way) ── settle ──▶

Rows are locked from the root down, a request's row after its calls', and quotas' counters last.
"""

from dataclasses import dataclass
from datetime import datetime
from typing import Any
from uuid import UUID

from skillyard.sdk.statuses import Status
from skillyard.store import chunks, waits
from skillyard.store.database import Queries, Row, Transaction
from skillyard.store.lookups import find
from skillyard.store.records import COLUMNS, AttemptEnd, Call, Outcome, Undoing

# The channels that a change is announced on. Most are ends of root calls, which no other worker needs to hear.
# A call's `listener`, if it has one, is added to that name.
ROOTS_ENDED = "skillyard_roots_ended"
CHANGES = "skillyard_changes"

# A notification is a call's id. For a short result it holds the rest too, which saves the caller a query.
_SUCCESS_NOTICE = """CASE WHEN progress IS NULL AND cost = 0 AND %(brief_result)s::text IS NOT NULL
    THEN json_build_array(attempts, started_at, finished_at, %(brief_result)s::text)::text ELSE '' END"""
_BRIEF_CHARACTERS = 1000  # a notification holds 8,000 bytes

_OPEN_REQUEST = """
    INSERT INTO requests (id, caller, session_id, tenant_id, user_id, context, revision, max_calls, max_depth,
                          max_cost, deadline_seconds, traceparent, calls_used, rejections)
    VALUES (%(request_id)s, %(caller)s, %(session_id)s, %(tenant_id)s, %(user_id)s, %(context)s, %(revision)s,
            %(max_calls)s, %(max_depth)s, %(max_cost)s, %(deadline_seconds)s, %(traceparent)s, %(counted)s::int,
            1 - %(counted)s::int)
    RETURNING id, traceparent"""

_CHARGE_REQUEST = """
    UPDATE requests SET calls_used = calls_used + %(counted)s::int, rejections = rejections + 1 - %(counted)s::int,
        calls_reserved = calls_reserved + %(reserve)s::int, traceparent = coalesce(traceparent, %(traceparent)s)
    WHERE id = %(request_id)s
      AND CASE WHEN %(counted)s::int = 1 THEN calls_used + calls_reserved + %(reserve)s::int < max_calls
                    AND (cancelled_by IS NULL OR %(parent_id)s::uuid IS NOT NULL)
                    AND (%(undoes)s::uuid IS NOT NULL OR coalesce(cost_used <= max_cost, true))
               ELSE %(is_undo)s OR rejections < %(max_rejections)s END
      AND (%(parent_id)s::uuid IS NULL OR EXISTS (
          SELECT FROM calls WHERE id = %(parent_id)s AND claims = %(parent_claims)s
            AND CASE WHEN %(is_undo)s THEN undoing = 'under_way' ELSE status = 'running' END
          FOR NO KEY UPDATE))
    -- A resend must fail here. Its insert would wait, holding the request, for whoever is changing the first call,
    -- and they may need the request next. A function sees even a call that was committed after this statement began.
    RETURNING id, traceparent, require_unused_key(%(caller)s, %(idempotency_key)s)"""

_INSERT = """
    INSERT INTO calls (
        id, request_id, session_id, parent_id, ancestors, caller, key_id, user_id, skill, version_id, version,
        effects, read_only, traceparent, arguments, secrets, repairs, arguments_digest, fingerprint,
        occurrence, idempotency_key, cache_key, status, lane, limited, connects, start_by, result, error_code, error,
        cached, timeout_seconds, step, undoes, resend_of, sent_digest, deadline, run_at, published_at,
        finished_at, tenant_id, picked, retry_of, span_attributes, listener)
    SELECT %(id)s, request.id, %(session_id)s, %(parent_id)s, %(ancestors)s, %(caller)s, %(key_id)s,
        %(user_id)s, %(skill)s, %(version_id)s, %(version)s, %(effects)s, %(read_only)s,
        -- A request's trace is that of its first call, which may have come since the request was read.
        CASE WHEN %(parent_id)s::uuid IS NULL AND left(request.traceparent, 35) <> left(%(traceparent)s, 35)
            THEN request.traceparent ELSE %(traceparent)s END,
        %(arguments)s, %(secrets)s, %(repairs)s, %(arguments_digest)s, %(fingerprint)s, %(occurrence)s,
        %(idempotency_key)s, %(cache_key)s, %(status)s::text, %(lane)s, %(limited)s, %(connects)s, %(start_by)s,
        coalesce(%(result)s, (SELECT result FROM cached_results WHERE %(cached)s AND key = %(cache_key)s)),
        %(error_code)s, %(error)s, %(cached)s, %(timeout_seconds)s, %(step)s, %(undoes)s,
        %(resend_of)s, %(sent_digest)s,
        coalesce(%(deadline)s, now() + make_interval(secs => %(deadline_seconds)s)),
        now() + make_interval(secs => %(approval_seconds)s),
        CASE WHEN %(status)s::text = 'queued' THEN now() END,
        CASE WHEN %(status)s::text IN ('rejected', 'succeeded') THEN now() END, %(tenant_id)s, %(picked)s,
        %(retry_of)s, %(span_attributes)s, %(listener)s
    FROM request
    RETURNING created_at, deadline, run_at, published_at, finished_at, traceparent"""

_ADMIT_WITH_NEW_REQUEST = f"WITH request AS ({_OPEN_REQUEST}) {_INSERT}"
_ADMIT = f"WITH request AS ({_CHARGE_REQUEST}) {_INSERT}"


async def admit(
    queries: Queries,
    call: Call,
    request: Row,
    parent: Call | None,
    idempotency_key: str | None = None,
    approval_seconds: float | None = None,
    reserve: int = 0,
    max_rejections: int = 0,
) -> bool:
    """Charge the request and record the call, or do neither. `reserve` is kept back for its undo.

    False means that the budget is spent or overrun, that the request holds enough rejections already, or that the
    parent's attempt is over.
    """
    parameters = request | vars(call)
    parameters.update(
        _error_columns(Outcome(call.status, call.result, call.error)),
        parent_id=call.parent_id,
        parent_claims=parent and parent.claims,
        counted=int(call.status != Status.REJECTED),
        idempotency_key=idempotency_key,
        approval_seconds=approval_seconds,
        max_rejections=max_rejections,
        reserve=reserve,
        is_undo=parent is not None and call.undoes != parent.undoes,
    )
    row = await queries.fetch_one(_ADMIT if request["created_at"] else _ADMIT_WITH_NEW_REQUEST, parameters)
    if row is None:
        return False
    for name, value in row.items():
        setattr(call, name, value)
    call.read_at = call.created_at
    return True


_CLAIM = """
    UPDATE calls c SET
        status = 'running', claims = claims + 1, attempts = attempts + (NOT resuming)::int, resuming = false,
        worker = %(worker)s, code_started = true, held_for = NULL, run_at = NULL, published_at = NULL, picked = false,
        claimed_at = clock_timestamp(), started_at = coalesce(started_at, clock_timestamp()),
        lease_until = clock_timestamp() + make_interval(secs => %(lease)s),
        stops_by = clock_timestamp() + make_interval(secs => %(lease)s + timeout_seconds)
    WHERE c.id = %(id)s AND (c.status = 'queued') IS NOT FALSE  -- keeps the planner on the primary key
      AND coalesce(c.run_at <= clock_timestamp(), true)
      AND least(c.start_by, c.deadline) > clock_timestamp()
      AND NOT EXISTS (SELECT FROM skills WHERE name = c.skill AND disabled)
      AND EXISTS (SELECT FROM api_keys WHERE id = c.key_id AND revoked_at IS NULL)
      AND NOT ({unless})
    RETURNING {columns}, c.arguments, c.secrets, ({flag}) AS is_flagged,
        (SELECT context FROM requests WHERE id = c.request_id)"""


def claim_statement(unless: list[str], flag: list[str]) -> str:
    """For `claim`. It leaves a call `c` that meets a condition in `unless`, and reports one in `flag`."""
    either = [
        " OR ".join(f"({one.replace('%', '%%')})" for one in conditions) or "false"
        for conditions in (unless, flag)
    ]
    return _CLAIM.format(unless=either[0], flag=either[1], columns=COLUMNS)


async def claim(
    queries: Queries, statement: str, call_id: UUID, worker: str, lease: float
) -> tuple[Call | None, bool]:
    """Take a queued call, and say whether it is flagged. Of any number of deliveries, one succeeds."""
    row = await queries.fetch_one(statement, {"id": call_id, "worker": worker, "lease": lease})
    is_flagged = bool(row and row.pop("is_flagged"))
    return _call(row), is_flagged


async def mark_resend(transaction: Transaction, call: Call, first: UUID) -> None:
    await transaction.fetch(
        "UPDATE calls SET resend_of = %(first)s WHERE id = %(id)s", {"id": call.id, "first": first}
    )


async def hold(
    transaction: Transaction, call: Call, reason: str | None, until: datetime | None
) -> Call | None:
    """Keep a queued call back until a moment or, with none, until it is released."""
    sql = f"""
        UPDATE calls c SET held_for = %(reason)s, run_at = %(until)s, published_at = NULL
        WHERE id = %(id)s AND status = 'queued' RETURNING {COLUMNS}"""
    return _call(await transaction.fetch_one(sql, {"id": call.id, "reason": reason, "until": until}))


_HELD = "id = %(id)s AND status = 'running' AND claims = %(claims)s"


async def mark_code_started(queries: Queries, call: Call, started: bool, lease: float) -> bool:
    """A claim records the code as started. A worker that must load it first takes that back, and then restores it."""
    sql = f"""
        UPDATE calls c SET code_started = %(started)s,
            lease_until = now() + make_interval(secs => %(lease)s),
            stops_by = now() + make_interval(secs => %(lease)s + timeout_seconds)
        WHERE {_HELD} RETURNING 1"""
    parameters = {**_fence(call), "started": started, "lease": lease}
    return await queries.fetch_one(sql, parameters) is not None


async def disown(queries: Queries, call_id: UUID, worker: str) -> None:
    """A claim whose answer was lost may have been committed. Its code never started, so it can be tried again."""
    sql = "UPDATE calls SET code_started = false WHERE id = %(id)s AND status = 'running' AND worker = %(worker)s"
    await queries.fetch(sql, {"id": call_id, "worker": worker})


async def drop_listener(queries: Queries, call: Call) -> bool:
    """Every orchestrator is to be told of the call's end. False if it has ended already."""
    sql = "UPDATE calls SET listener = NULL WHERE id = %(id)s AND finished_at IS NULL RETURNING 1"
    return await queries.fetch_one(sql, {"id": call.id}) is not None


async def report_progress(queries: Queries, call: Call, progress: str) -> None:
    sql = f"UPDATE calls SET progress = %(progress)s WHERE {_HELD} RETURNING pg_notify('{chunks.OUTPUT}', %(topic)s)"
    await queries.fetch(sql, {**_fence(call), "progress": progress, "topic": str(chunks.topic(call))})


# An attempt that suspends has several runs, whose logs are joined. A late report fills in what a
# reconciler could not know.
_RECORD_ATTEMPT = """
    INSERT INTO attempts AS a (call_id, number, worker, started_at, finished_at, error_code, traceback, log)
    SELECT id, attempts, worker, claimed_at, CASE WHEN NOT resuming THEN clock_timestamp() END,
           %(attempt_code)s, %(traceback)s, %(log)s
    FROM changed WHERE %(ran)s
    ON CONFLICT (call_id, number) DO UPDATE SET
        worker = excluded.worker, finished_at = excluded.finished_at, error_code = excluded.error_code,
        traceback = excluded.traceback, log = right(a.log || excluded.log, 1000000)"""

_LEAVE_WORKER = "lease_until = NULL, code_started = false"
# Whether its code has started since its last restart, in this claim or before it suspended.
HAS_RUN = "code_started OR coalesce(suspended_at_restart = restarts, false)"

_REQUEUE = f"""
    WITH changed AS (
        UPDATE calls SET status = 'queued', {_LEAVE_WORKER}, cut_off = %(cut_off)s,
            restarts = restarts + ({HAS_RUN})::int,
            run_at = now() + make_interval(secs => %(delay)s)
        WHERE {_HELD} RETURNING *
    ), attempt AS ({_RECORD_ATTEMPT})
    SELECT {COLUMNS} FROM changed c"""


async def requeue(
    queries: Queries, call: Call, attempt: AttemptEnd, delay: float, cut_off: bool
) -> Call | None:
    """End an attempt, and try again after `delay`."""
    return await _change(queries, _REQUEUE, call, attempt, delay=delay, cut_off=cut_off)


# An attempt whose code has run, now or before it suspended, goes on under its number. Any other is forgotten.
_HAND_BACK = f"""
    WITH changed AS (
        UPDATE calls SET status = 'queued', {_LEAVE_WORKER}, cut_off = cut_off OR %(acted)s,
            restarts = restarts + (%(ran)s)::int, hand_backs = hand_backs + 1,
            run_at = now() + make_interval(secs => %(delay)s),
            (resuming, attempts, started_at) = (
                SELECT has_run, attempts - (NOT has_run)::int, CASE WHEN has_run OR attempts > 1 THEN started_at END
                FROM (SELECT %(ran)s OR EXISTS (
                    SELECT FROM attempts a WHERE a.call_id = id AND a.number = calls.attempts) AS has_run) so_far)
        WHERE {_HELD} RETURNING *
    ), attempt AS ({_RECORD_ATTEMPT})
    SELECT {COLUMNS} FROM changed c"""


async def hand_back(
    queries: Queries, call: Call, started: bool, log: str, delay: float, *, refused: bool = False
) -> Call | None:
    """Like `requeue`, for what is not the call's fault: no attempt is spent. A run that `refused` did nothing."""
    attempt = AttemptEnd(log=log) if started else None
    return await _change(queries, _HAND_BACK, call, attempt, delay=delay, acted=started and not refused)


_SUSPEND = f"""
    WITH changed AS (
        UPDATE calls SET {_LEAVE_WORKER}, resuming = resuming OR %(ran)s, awaited = %(missing)s::int,
            suspended_at_restart = CASE WHEN %(ran)s THEN restarts ELSE suspended_at_restart END,
            hand_backs = CASE WHEN %(ran)s THEN 0 ELSE hand_backs END,
            status = CASE WHEN %(missing)s::int > 0 THEN 'waiting' ELSE 'queued' END,
            published_at = CASE WHEN %(missing)s::int <= 0 THEN now() END, run_at = NULL, held_for = NULL,
            picked = false, stops_by = CASE WHEN NOT %(ran)s THEN stops_by END  -- its runner has stopped
        WHERE id = %(id)s AND status = %(was)s AND claims = %(claims)s RETURNING *
    ), attempt AS ({_RECORD_ATTEMPT})
    SELECT {COLUMNS} FROM changed c
    WHERE (SELECT count(pg_notify('{CHANGES}', told::text)) FROM unnest(%(told)s::uuid[] || c.id) told) > 0"""


async def suspend(
    transaction: Transaction, call: Call, missing: int, log: str, *, tell_ancestors: bool
) -> Call | None:
    """Wait without a worker for `missing` more wake-ups. With none missing, queue up again."""
    attempt = AttemptEnd(log=log) if call.status == Status.RUNNING else None
    told = call.ancestors if tell_ancestors else []
    return await _change(transaction, _SUSPEND, call, attempt, was=call.status, missing=missing, told=told)


async def wake(transaction: Transaction, call: Call) -> Call:
    """Queue a waiting call that this transaction has locked."""
    sql = f"""
        UPDATE calls c SET status = 'queued', published_at = now(), awaited = 0
        WHERE id = %(id)s AND status = 'waiting' RETURNING {COLUMNS}"""
    [row] = await transaction.fetch(sql, {"id": call.id})
    return Call.from_row(row)


async def await_approval(transaction: Transaction, call: Call, seconds: float) -> Call | None:
    """For a queued call that a later version's approval binds. None if it has been claimed, or has been asked about."""
    sql = f"""
        WITH changed AS (
            UPDATE calls SET status = 'awaiting_approval', run_at = now() + make_interval(secs => %(seconds)s),
                published_at = NULL, held_for = NULL, cache_key = NULL
            WHERE id = %(id)s AND status = 'queued' AND claims = %(claims)s
              AND least(start_by, deadline) > clock_timestamp()
              AND NOT EXISTS (SELECT FROM approvals WHERE call_id = %(id)s)
            RETURNING *)
        SELECT {COLUMNS} FROM changed c, pg_notify('{CHANGES}', c.id::text)"""
    return _call(await transaction.fetch_one(sql, {**_fence(call), "seconds": seconds}))


async def approve(transaction: Transaction, call: Call) -> Call | None:
    """Queue a call that awaited approval, with the arguments that `call` now holds."""
    sql = f"""
        UPDATE calls c SET status = 'queued', run_at = NULL, published_at = now(), arguments = %(arguments)s,
            secrets = %(secrets)s, arguments_digest = %(digest)s, picked = false,
            resend_of = CASE WHEN arguments_digest = %(digest)s THEN resend_of END
        WHERE id = %(id)s AND status = 'awaiting_approval' AND run_at > now()
        RETURNING {COLUMNS}, c.arguments"""
    edited = {"arguments": call.arguments, "secrets": call.secrets, "digest": call.arguments_digest}
    return _call(await transaction.fetch_one(sql, {"id": call.id, **edited}))


async def restart_clocks(transaction: Transaction, call: Call) -> None:
    """Waiting for a person does not count: give the call and its ancestors the time that they had left."""
    await waits.count_waited(transaction, call)
    sql = """
        UPDATE calls SET deadline = greatest(deadline, now() + (%(deadline)s - %(asked_at)s))
        WHERE id = ANY(%(ids)s) AND finished_at IS NULL"""
    parameters = {"ids": [*call.ancestors, call.id], "deadline": call.deadline, "asked_at": call.created_at}
    await transaction.fetch(sql, parameters)


async def arm(transaction: Transaction, parent: Call) -> None:
    """Note that a child names an undo, so that whoever ends the parent sees to it."""
    await transaction.fetch(f"UPDATE calls SET undoing = 'armed' WHERE {_HELD}", _fence(parent))


_HOLD_OUTCOME = f"""
    WITH changed AS (
        UPDATE calls SET {_LEAVE_WORKER}, resuming = false, status = 'waiting', undoing = 'under_way',
            held_outcome = %(outcome)s, secrets = NULL, run_at = NULL, published_at = NULL, held_for = NULL,
            stops_by = CASE WHEN NOT %(runner_stopped)s THEN stops_by END
        WHERE id = %(id)s AND status = %(was)s AND claims = %(claims)s AND held_outcome IS NULL RETURNING *
    ), attempt AS ({_RECORD_ATTEMPT})
    SELECT {COLUMNS} FROM changed c, pg_notify('{CHANGES}', c.id::text)"""


async def hold_outcome(
    transaction: Transaction, call: Call, outcome: Outcome, attempt: AttemptEnd | None
) -> Call | None:
    """The call's code will never run again, but it stays open while the steps below it are undone."""
    return await _change(transaction, _HOLD_OUTCOME, call, attempt, was=call.status, outcome=outcome.text())


async def set_undoing(transaction: Transaction, call: Call, undoing: Undoing) -> Call:
    """For a call that this transaction has locked."""
    sql = f"""
        UPDATE calls c SET undoing = %(undoing)s::text,
            held_outcome = CASE WHEN %(undoing)s::text <> 'over' THEN held_outcome END
        WHERE id = %(id)s RETURNING {COLUMNS}"""
    [row] = await transaction.fetch(sql, {"id": call.id, "undoing": undoing.value})
    return Call.from_row(row)


_END_CALL = f"""
    changed AS (
        UPDATE calls SET {_LEAVE_WORKER}, resuming = false, status = %(status)s,
            result = coalesce(
                %(result)s, (SELECT result FROM cached_results WHERE %(stale)s AND key = calls.cache_key)),
            error_code = %(error_code)s, error = %(error)s, stale = %(stale)s, secrets = NULL,
            run_at = NULL, published_at = NULL, held_for = NULL, finished_at = clock_timestamp(),
            stops_by = CASE WHEN NOT %(runner_stopped)s THEN stops_by END
        WHERE id = %(id)s AND status = %(was)s AND claims = %(claims)s
          AND undoing IS DISTINCT FROM 'armed'
          AND EXISTS (SELECT FROM parent)  -- lock the parent first
          -- IS TRUE keeps the planner off the index of everyone's open calls.
          AND NOT EXISTS (SELECT FROM calls WHERE parent_id = %(id)s AND (finished_at IS NULL) IS TRUE)
        RETURNING id, attempts, worker, claimed_at, resuming, progress, undoing, started_at, finished_at, cost,
            waited_seconds, CASE WHEN %(runner_stopped)s THEN listener END AS listener
    ), attempt AS ({_RECORD_ATTEMPT})"""

_END_ALONE = f"""
    WITH parent AS (SELECT), {_END_CALL}
    SELECT finished_at, undoing, cost, waited_seconds, NULL AS parent_lane
    FROM changed, pg_notify(concat_ws('_', %(channel)s::text, listener), id::text || {_SUCCESS_NOTICE})"""

# A running parent needs no waking. `_END_AND_WAKE` would do, but Postgres takes time to set up its unused parts.
_END_QUIETLY = f"""
    WITH parent AS MATERIALIZED (
        SELECT FROM calls WHERE id = %(parent_id)s AND (status = 'running') IS TRUE FOR NO KEY UPDATE
    ), {_END_CALL}
    SELECT finished_at, undoing, cost, waited_seconds, NULL AS parent_lane FROM changed"""

_END_AND_WAKE = f"""
    WITH parent AS MATERIALIZED (
        SELECT id, status, undoing FROM calls WHERE id = %(parent_id)s FOR NO KEY UPDATE
    ), {_END_CALL}, woken AS (
        -- If the parent suspended while we waited for its lock, Postgres first checks the constraints on a
        -- row made from its running self, and only then starts over. So that row must hold no lease either.
        UPDATE calls p SET awaited = p.awaited - 1, lease_until = NULL,
            status = CASE WHEN p.awaited > 1 THEN 'waiting' ELSE 'queued' END,
            published_at = CASE WHEN p.awaited <= 1 THEN now() END,
            deadline = greatest(p.deadline, (
                -- Its clock stands still while anything in its tree waits for a person.
                SELECT now() + max(deadline - created_at) FROM calls
                WHERE request_id = p.request_id AND status = 'awaiting_approval'
                  AND ancestors[1] = coalesce(p.ancestors[1], p.id)), (
                SELECT now() + max(w.time_left) FROM {waits.CURRENT}
                WHERE p.awaited <= 1 AND w.line @> ARRAY[coalesce(p.ancestors[1], p.id)]))
        FROM parent, changed
        WHERE p.id = parent.id AND parent.status = 'waiting' AND parent.undoing IS DISTINCT FROM 'under_way'
        RETURNING p.status, p.lane
    )
    SELECT finished_at, undoing, cost, waited_seconds,
        (SELECT lane FROM woken WHERE status = 'queued') AS parent_lane
    FROM changed, pg_notify(%(channel)s, id::text)"""


@dataclass(frozen=True, slots=True)
class Ended:
    call: Call
    parent_lane: str | None  # set if its parent was woken, and must be published there


async def end(
    queries: Queries,
    call: Call,
    outcome: Outcome,
    attempt: AttemptEnd | None,
    *,
    wake_parent: bool = True,
    quietly: bool = False,
) -> Ended | None:
    """End a call that still stands as `call` has it, and has no open child and no undo to see to.

    A child that ends `quietly` tells nobody, and ends only if its parent is running.
    """
    by_its_worker = attempt is not None and attempt.runner_stopped
    is_brief = not outcome.stale and len(outcome.result or "") <= _BRIEF_CHARACTERS
    parameters = {
        **_fence(call),
        **_error_columns(outcome),
        **_attempt_columns(attempt),
        "was": call.status,
        "stale": outcome.stale,
        "parent_id": call.parent_id,
        "brief_result": outcome.result if is_brief else None,
        "channel": ROOTS_ENDED if by_its_worker and not call.ancestors else CHANGES,
    }
    sql = (_END_QUIETLY if quietly else _END_AND_WAKE) if call.parent_id and wake_parent else _END_ALONE
    if (row := await queries.fetch_one(sql, parameters)) is None:
        return None
    ended = call.replace(
        status=outcome.status, result=outcome.result, error=outcome.error, stale=outcome.stale
    )
    ended.finished_at, ended.undoing = row["finished_at"], row["undoing"] and Undoing(row["undoing"])
    ended.code_started, ended.secrets, ended.cost = False, None, row["cost"]
    ended.waited_seconds = row["waited_seconds"]
    return Ended(ended, row["parent_lane"])


_REPORT_LATE = f"""
    WITH changed AS (
        UPDATE calls SET stops_by = NULL
        WHERE id = %(id)s AND claims = %(claims)s AND stops_by IS NOT NULL
          AND (finished_at IS NOT NULL OR undoing = 'under_way')
        RETURNING *
    ) {_RECORD_ATTEMPT}"""


async def report_late(queries: Queries, call: Call, attempt: AttemptEnd) -> None:
    """Keep the log of an attempt whose call was ended for it, and note that its runner has stopped."""
    await queries.fetch(_REPORT_LATE, {**_fence(call), **_attempt_columns(attempt)})


async def settle(queries: Queries, call: Call, outcome: Outcome) -> Call | None:
    """Replace an unknown outcome, once: by a person's word or by the attempt's late result."""
    sql = f"""
        UPDATE calls c SET status = %(status)s, result = %(result)s, error_code = %(error_code)s,
            error = %(error)s
        WHERE id = %(id)s AND status = 'outcome_unknown' AND claims = %(claims)s
        RETURNING {COLUMNS}, c.arguments, c.result"""
    return _call(await queries.fetch_one(sql, {**_fence(call), **_error_columns(outcome)}))


async def lock(transaction: Transaction, ids: list[UUID]) -> list[Call]:
    """Lock calls of one line of descent, from the top, and give them as they now stand."""
    sql = f"SELECT {COLUMNS} FROM calls c WHERE id = ANY(%(ids)s) ORDER BY cardinality(ancestors) FOR NO KEY UPDATE"
    return await find(transaction, sql, ids=ids)


async def lock_open_children(transaction: Transaction, parent: Call) -> list[Call]:
    sql = f"SELECT {COLUMNS} FROM calls c WHERE parent_id = %(id)s AND finished_at IS NULL FOR NO KEY UPDATE"
    return await find(transaction, sql, id=parent.id)


async def mark_published(
    queries: Queries, chosen: str, picked: bool = False, waited: float = 0, **parameters: Any
) -> list[Call]:
    """For the store's own modules: note that messages are about to be sent for the calls that `chosen` picks."""
    sql = f"""
        UPDATE calls c SET status = 'queued', run_at = NULL, picked = {picked},
            published_at = now() - interval '{waited} seconds'
        WHERE id IN (SELECT id FROM calls WHERE {chosen} FOR NO KEY UPDATE SKIP LOCKED) RETURNING {COLUMNS}"""
    return await find(queries, sql, **parameters)


async def republish(queries: Queries, call_id: UUID) -> list[Call]:
    """For a call that a worker passes on. It counts as picked, or that worker's next slot would pick it again."""
    chosen = "id = %(id)s AND status = 'queued' AND published_at IS NOT NULL"
    return await mark_published(queries, chosen, picked=True, id=call_id)


async def _change(
    queries: Queries, sql: str, call: Call, attempt: AttemptEnd | None, **more: Any
) -> Call | None:
    return _call(await queries.fetch_one(sql, _fence(call) | _attempt_columns(attempt) | more))


def _call(row: Row | None) -> Call | None:
    return Call.from_row(row) if row else None


def _fence(call: Call) -> dict[str, Any]:
    return {"id": call.id, "claims": call.claims}


def _error_columns(outcome: Outcome) -> dict[str, Any]:
    return {
        "status": outcome.status.value,
        "result": outcome.result,
        "error_code": outcome.error and outcome.error.code.value,
        "error": outcome.error and outcome.error.text(),
    }


def _attempt_columns(attempt: AttemptEnd | None) -> dict[str, Any]:
    run = attempt or AttemptEnd()
    return {
        "ran": attempt is not None,
        "runner_stopped": attempt is not None and attempt.runner_stopped,
        "attempt_code": run.error_code,
        "traceback": run.traceback,
        "log": run.log,
    }
