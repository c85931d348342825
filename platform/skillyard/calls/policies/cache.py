"""Results of read-only skills: served while fresh, and after that only in place of a failure."""

import hashlib

from skillyard.errors import Code
from skillyard.manifest.model import Cache
from skillyard.registry.catalog import Resolved
from skillyard.sdk.jsonvalues import dumps
from skillyard.sdk.statuses import Status
from skillyard.store.database import Queries
from skillyard.store.records import Call, Outcome
from skillyard.store.values import if_small

# Not a skill's own refusal, a denial or a cancellation: an old answer would hide those.
_COVERED = {
    Code.EXCEPTION,
    Code.INVALID_OUTPUT,
    Code.TIMEOUT,
    Code.CRASHED,
    Code.OUT_OF_MEMORY,
    Code.WORKER_LOST,
    Code.DEADLINE_EXCEEDED,
    Code.CIRCUIT_OPEN,
    Code.RATE_LIMITED,
}


def key_for(call: Call, resolved: Resolved) -> bytes:
    # Without a user, a session is the best sign of who is asking.
    asker = ["user", call.user_id] if call.user_id is not None else ["session", str(call.session_id)]
    versions = sorted(skill.id for skill in resolved.reach)
    identity = dumps([call.caller, asker, call.version_id, versions])
    return hashlib.sha256(identity.encode() + call.arguments_digest).digest()


async def fresh(queries: Queries, call: Call, policy: Cache) -> Outcome | None:
    """A large result is not read: Postgres copies it from the cache when it records the call."""
    sql = f"""
        SELECT {if_small("result")} AS result FROM cached_results
        WHERE key = %(key)s AND stored_at > now() - make_interval(secs => %(seconds)s)"""
    row = await queries.fetch_one(sql, {"key": call.cache_key, "seconds": policy.fresh_seconds})
    return Outcome(Status.SUCCEEDED, row["result"]) if row else None


async def apply(queries: Queries, call: Call, outcome: Outcome, policy: Cache) -> Outcome:
    """Keep a result, or give a kept one for a failure."""
    if outcome.status == Status.SUCCEEDED and not outcome.stale:
        sql = """
            INSERT INTO cached_results (key, result, expires_at)
            VALUES (%(key)s, %(result)s, now() + make_interval(secs => %(seconds)s))
            ON CONFLICT (key) DO UPDATE
            SET result = excluded.result, stored_at = now(), expires_at = excluded.expires_at"""
        seconds = max(policy.fresh_seconds, policy.stale_seconds)
        await queries.fetch(sql, {"key": call.cache_key, "result": outcome.result, "seconds": seconds})
    elif outcome.error and outcome.error.code in _COVERED and policy.stale_seconds:
        sql = f"SELECT {if_small('result')} AS result FROM cached_results WHERE key = %(key)s AND expires_at > now()"
        if row := await queries.fetch_one(sql, {"key": call.cache_key}):
            return Outcome(Status.SUCCEEDED, row["result"], stale=True)
    return outcome


async def drop_expired(queries: Queries) -> None:
    """Not at once: a call that has just found a result may be about to copy it."""
    await queries.fetch("""
        DELETE FROM cached_results WHERE key IN (
            SELECT key FROM cached_results WHERE expires_at < now() - interval '2 minutes'
            LIMIT 1000 FOR UPDATE SKIP LOCKED)""")
