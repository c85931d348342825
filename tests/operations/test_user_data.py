"""A user's data is exported whole, and erased from every table without repeating or hiding an effect."""

import asyncio
import html
import io
import json
import re
from contextlib import contextmanager
from uuid import uuid4

import psycopg
import pytest

from skillyard import AsyncClient
from skillyard.errors import Conflict, Forbidden, NotFound
from skillyard.store import user_data
from skillyard.testing.cluster import wait_until
from support.calls import Ledger, outcome, start, submit, until_status
from support.console import Visitor
from support.provider import Provider, browse
from support.tools import chat_call, post_batch

ECHO = "def run(ctx, **arguments): return arguments"
NOTE = """
def run(ctx, text, pin=None):
    print(text)
    ctx.spend("0.25")
    ctx.emit(text)
    ctx.step(text, lambda: text)
    for scope in ("user", "session") if ctx.session_id else ("user",):
        ctx.memory.set(text, text, scope=scope)
    return text
"""
TRIP = """
ctx.call("book", Undo("unbook", **arguments), **arguments)
note("booked")
wait_for("never")
"""
ASKER = """
from skillyard import Retry

def run(ctx, text):
    if ctx.attempt == 1:
        raise Retry(after=0)  # Only a replay leaves keys.
    return ctx.ask(text)
"""
PIN = {
    "type": "object",
    "properties": {"text": {"type": "string"}, "pin": {"type": "string", "writeOnly": True}},
}
PERSONAL = {holding.table.name for holding in user_data.HOLDINGS}


@pytest.fixture(scope="module")
def ledger(tmp_path_factory):
    return Ledger(tmp_path_factory.mktemp("erasure") / "ledger")


@pytest.fixture(scope="module")
def provider(alone):
    with Provider() as provider:
        provider.register(alone.http)
        yield provider


@pytest.fixture(scope="module")
def cluster(alone, ledger, provider):
    acts = {"execute": ledger.access, "effects": "once"}
    with alone.skills as skills:
        skills.add("echo", ECHO, cache={"fresh_seconds": 600})
        per_user = {"calls": 100, "per_seconds": 600, "per": "user"}
        skills.add("note", NOTE, effects="idempotent", input_schema=PIN, rate_limit=per_user)
        skills.add("scarce", ECHO, rate_limit={"calls": 1, "per_seconds": 86_400})
        skills.add("broken", "def run(ctx, text): raise OSError(text)", retry={"attempts": 1})
        skills.add("refund", ECHO, approval=True)
        skills.add("calendar", ECHO, execute={"connections": {provider.name: ["write"]}})
        skills.add("book", ledger.code("book"), **acts)
        skills.add("unbook", ledger.code("unbook", then="wait_for(arguments['text'])"), **acts)
        skills.add("send", ledger.code("send", then="wait_for('never')"), **acts)
        trip = "from skillyard import Undo\n" + ledger.code(then=TRIP)
        skills.add("trip", trip, uses=["book", "unbook"], execute=ledger.access)
        skills.add("report", "def run(ctx, text): return ctx.files.save(text.encode(), name=text)")
        skills.add("asker", ASKER)
        skills.add("large", "def run(ctx): return 'é\\x00' * 400_000")
    for per in ("user", "caller"):
        alone.cluster.client().set_quota(per, per=per, period="month", calls=10_000)
    return alone.cluster


@pytest.fixture
def backend(cluster):
    """A key of its own, so that no test has another's users."""
    return cluster.key(f"backend-{uuid4().hex[:8]}")


def tables(cluster):
    found = cluster.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'skillyard'")
    return {row["tablename"] for row in found}


def tables_with(cluster, text):
    """Reads every row of every table as text, in which bytes are written in hex."""
    has = "strpos(lower(t::text), %(text)s) + strpos(t::text, %(hex)s) > 0"
    sql = " UNION ".join(f"SELECT '{name}' AS name FROM {name} t WHERE {has}" for name in tables(cluster))
    return {row["name"] for row in cluster.sql(sql, {"text": text, "hex": text.encode().hex()})}


def sizes(cluster):
    return {name: cluster.sql(f"SELECT count(*) FROM {name}")[0]["count"] for name in PERSONAL}


@contextmanager
def without_roll_up(cluster):
    with psycopg.connect(cluster.database_url) as connection:
        connection.execute("SELECT pg_advisory_xact_lock(hashtext('skillyard.roll_up'))")
        yield


def test_no_table_is_forgotten(cluster):
    """A new table goes into `HOLDINGS` or `NOT_PERSONAL`. The next test must then fill it, if it is a holding."""
    others = [table for group in user_data.NOT_PERSONAL.values() for table in group]
    assert sorted([*PERSONAL, *(table.name for table in others)]) == sorted(tables(cluster))
    for table in others:
        refers_to = {key.column.table.name for key in table.foreign_keys}
        assert table.name == "erasures" or not ("user_id" in table.c or refers_to & PERSONAL), table.name


def leave_traces(cluster, http, provider, ledger, port, whose, text):
    """Every way in that a user's id or text has."""
    said, admin = {"text": text}, cluster.http()

    def opened(kind, **body):
        return http.post(f"/v1/{kind}", json=body).raise_for_status().json()["id"]

    def search(**where):
        return http.get("/v1/tools", params={"format": "openai", "query": text, **where}).json()["route_id"]

    own = opened("sessions", **whose, context={"token": "made-up-context"})
    submit(http, "note", said | {"pin": "made-up-pin"}, session_id=own, idempotency_key=f"key-{text}")
    submit(admin, "broken", said, session_id=opened("sessions", **whose))
    shared = opened("sessions")
    submit(http, "note", said, session_id=shared, **whose)
    search(session_id=shared)
    opened("requests", **whose)
    feedback = {"correct": False, "comment": text, "expected": ["echo"]}
    http.post(f"/v1/routes/{search(session_id=own)}/feedback", json=feedback).raise_for_status()
    submit(http, "echo", said, route_id=search(), **whose)
    submit(http, "broken", said, **whose)
    submit(http, "report", said, callback_url=f"http://127.0.0.1:{port}/{text}", **whose)
    http.post("/v1/files", params={"name": text, **whose}, content=text).raise_for_status()
    calls = [
        chat_call(f"invented_{text}", said),
        chat_call("skillyard_search_tools", {"query": text}, "call_1"),
    ]
    post_batch(http, calls, idempotency_key=f"batch-{text}", **whose)
    for decision, body in [("approve", {"arguments": {}}), ("deny", {"reason": text})]:
        admin.post(f"/v1/calls/{submit(http, 'refund', said, **whose)['id']}/{decision}", json=body)
    submit(http, "refund", said, **whose)
    tokens = {"access_token": "made-up-token", "refresh_token": "made-up-refresh", "scopes": ["read"]}
    cluster.client(http.headers["authorization"].split()[1]).connect(
        provider=provider.name, **whose, **tokens
    )
    link = until_status(http, start(http, "calendar", said, **whose), "waiting")["waiting_for"]["url"]
    browse(provider.callback(link, "made-up"))  # tokens that await confirmation
    browse(link)  # and a consent that has only begun
    until_status(http, start(http, "asker", said, **whose), "waiting")
    http.post("/v1/events", json={"name": text, "data": said, **whose}).raise_for_status()
    schedule = {"cron": "@yearly", "skill": "echo", "arguments": said, **whose}
    http.put(f"/v1/schedules/{text}", json=schedule).raise_for_status()
    cluster.sql("UPDATE schedules SET next_at = now()")
    wait_until(lambda: http.get(f"/v1/schedules/{text}").json()["last_status"] == "succeeded")
    ledger.open(text)
    start(http, "trip", said, **whose)
    ledger.wait_for("booked", ledger.lines().count("unbook") + 1)


def test_an_export_has_it_all_and_an_erasure_leaves_nothing(cluster, backend, provider, ledger, closed_port):
    http, client = cluster.http(backend), cluster.client(backend)
    user_id, text = "../zoë/export", "wombat"
    whose = {"tenant_id": "acme", "user_id": user_id}
    namesake = submit(http, "note", {"text": "theirs"}, tenant_id="other", user_id=user_id + "2")
    wait_until(lambda: not cluster.sql("SELECT FROM endings"))
    before = sizes(cluster)
    leave_traces(cluster, http, provider, ledger, closed_port, whose, text)
    # As version 0.1.0 stored it, for a call that has been pruned since.
    cluster.sql("INSERT INTO cached_results VALUES ('old', %s, now(), now() + '1 day')", [json.dumps(text)])
    wait_until(lambda: sizes(cluster)["usage"] > before["usage"] and cluster.sql("SELECT FROM alerts"))
    with without_roll_up(cluster):
        submit(http, f"invented_{text}", **whose)
        assert {name for name, size in sizes(cluster).items() if size <= before[name]} == set()
        totals = """
            SELECT (SELECT sum(cost) FROM history.usage) AS cost, sum(calls) AS calls, sum(cost) AS charged
            FROM quota_counters WHERE quota = 'caller'"""
        [spent] = cluster.sql(totals)

        export = client.export_user(**whose)
        assert (export["user_id"], export["tenant_id"]) == (user_id, "acme")
        assert {name for name, rows in export.items() if not rows} == set()
        for name in ("calls", "approvals", "memories", "routes", "cached_results", "files"):
            assert text in json.dumps(export[name]), name
        assert len(export["calls"]) == sizes(cluster)["calls"] - before["calls"]
        assert [one["owner"].split()[1].partition(":")[0] for one in export["memories"]] == [
            "user",
            "session",
        ]
        with_logs = cluster.client().export_user(**whose, caller=export["caller"])
        assert with_logs.keys() - export.keys() == {"attempts", "steps"}
        assert f"{text}\n" in [attempt["log"] for attempt in with_logs["attempts"]]
        assert "made-up" not in json.dumps(with_logs) and "theirs" not in json.dumps(with_logs)

        erasure = client.erase_user(**whose, timeout=0)
        wait_until(lambda: client.erasure(erasure.id).deleted.get("cached_results") == 2)
        assert client.erasure(erasure.id).status == "erasing"  # `endings` still has the invented name
    wait_until(lambda: client.erasure(erasure.id).ended)
    # The admin's call in the user's session is on the admin's own account.
    cluster.client().erase_user(**whose, caller="admin")

    assert tables_with(cluster, text) == set()
    assert tables_with(cluster, f"{user_id}2") >= {"calls", "memories", "usage"}
    assert http.get(f"/v1/calls/{namesake['id']}").json()["result"] == "theirs"
    client.erase_user(user_id + "2", tenant_id="other")
    assert tables_with(cluster, "zoë") == set()
    # What names no user stays: a session, the breaker that everyone shares, and totals.
    assert {name for name, size in sizes(cluster).items() if size} == {
        "sessions",
        "breakers",
        "usage",
        "quota_counters",
    }
    assert cluster.sql(totals) == [spent | {"calls": spent["calls"] + 1}]  # with the undo
    [entry] = cluster.sql("SELECT * FROM history.audit WHERE subject = %s", [erasure.id])
    assert (entry["action"], entry["actor"]) == ("erase_user", export["caller"])
    assert entry["details"]["deleted"]["calls"] == len(export["calls"]) + 1  # with the undo


def test_an_erasure_neither_repeats_nor_hides_an_effect(cluster, backend, ledger):
    http, client, whose = cluster.http(backend), cluster.client(backend), {"user_id": "quokka"}
    noted, session = len(ledger.lines()), client.session(**whose)
    session.call("scarce")
    booking = {"arguments": {"text": "quokka"}, "idempotency_key": "quokka-1", **whose}
    submit(http, "book", **booking)
    batch = {
        "format": "openai",
        "tool_calls": [chat_call("book", {})],
        "idempotency_key": "quokka-2",
        **whose,
    }
    http.post("/v1/tool-calls", json=batch).raise_for_status()
    sending = start(http, "send", **whose)
    start(http, "trip", {"text": "gate"}, **whose)
    wait_until(lambda: {"send", "booked"} <= set(ledger.lines()[noted:]))

    erasure = client.erase_user(**whose, timeout=0)
    wait_until(lambda: "unbook" in ledger.lines()[noted:])
    wait_until(lambda: http.post("/v1/requests", json=whose).status_code == 409)
    with pytest.raises(Conflict, match="being erased"):
        client.session(**whose)
    assert client.submit("echo", user_id="bob", wait=60).status == "succeeded"
    waiting = client.erase_user(**whose, timeout=1.2)
    assert (waiting.id, waiting.status, waiting.open_calls, waiting.deleted) == (erasure.id, "erasing", 2, {})
    ledger.open("gate")
    wait_until(lambda: cluster.sql("SELECT FROM erasures WHERE id = %s AND user_id IS NULL", [erasure.id]))

    [unresolved] = client.erasure(erasure.id).unresolved
    assert (unresolved["call_id"], unresolved["skill"]) == (sending["id"], "send")
    [entry] = cluster.sql("SELECT * FROM history.audit WHERE subject = %s", [sending["id"]])
    assert (entry["action"], entry["details"]["erasure"]) == ("erase_unresolved_call", erasure.id)
    resent = submit(http, "book", **booking)
    assert outcome(resent) == ("rejected", "idempotency_conflict") and "erased" in resent["error"]["message"]
    for more in ({}, {"request_id": client.request(user_id="bob").id, "user_id": "bob"}):
        refusal = http.post("/v1/tool-calls", json=batch | more).json()
        assert "has since been erased" in refusal["error"]["message"]
    with pytest.raises(NotFound, match="no session"):
        session.call("echo")
    assert tables_with(cluster, "quokka") == set()
    assert outcome(submit(http, "send", **whose)) == ("rejected", "unresolved_outcome")
    assert sorted(ledger.lines()[noted:]) == ["book", "book", "book", "booked", "send", "unbook"]
    assert outcome(submit(http, "scarce", user_id="bob")) == ("rejected", "rate_limited")


def test_a_key_reaches_its_own_users_and_a_forgotten_tenant_is_refused(cluster, backend):
    client, admin, stranger = (
        cluster.client(backend),
        cluster.client(),
        cluster.client(cluster.key("stranger")),
    )
    for tenant_id in ("acme", "globex"):
        client.session(tenant_id=tenant_id, user_id="numbat")
    caller = client.export_user("nobody")["caller"]
    for use in (client.erase_user, client.export_user):
        with pytest.raises(Conflict, match=r"Nothing was done.*'acme'.*'globex'"):
            use("numbat")
    with pytest.raises(Conflict, match=f"{caller} in the tenant 'acme'. Name the tenant and the caller"):
        admin.erase_user("numbat", tenant_id="acme")
    for use in (
        lambda: stranger.erase_user("numbat", tenant_id="acme"),
        lambda: client.erase_user("numbat", tenant_id="acm"),
    ):
        with pytest.raises(NotFound, match="No such user is stored"):
            use()
    for use in (stranger.erase_user, stranger.export_user):
        with pytest.raises(Forbidden):
            use("numbat", tenant_id="acme", caller=caller)
    assert stranger.export_user("numbat", tenant_id="acme")["sessions"] == []

    client.session(user_id="numbat")
    done = cluster.cli("users", "erase", "numbat", "--caller", caller, "--yes")
    assert done.stdout.splitlines() == [
        "Erased sessions: 1.",
        *(
            f"Not erased: the user with the same id for {caller} in the tenant {name}."
            for name in ("acme", "globex")
        ),
    ]
    [erasure] = cluster.sql("SELECT id FROM erasures WHERE caller = %s", [caller])
    with pytest.raises(NotFound):
        stranger.erasure(erasure["id"])
    assert len(client.export_user("numbat", tenant_id="acme")["sessions"]) == 1


def test_many_calls_and_large_values_cross_pages_whole(cluster, backend, tmp_path):
    client, whose = cluster.client(backend), {"tenant_id": 'a"\\é', "user_id": "bilby"}
    first = client.submit("note", {"text": "x"}, wait=60, **whose)
    client.submit("large", wait=60, **whose)
    names = [
        row["column_name"]
        for row in cluster.sql(
            "SELECT column_name FROM information_schema.columns WHERE table_schema = 'skillyard'"
            " AND table_name = 'calls' AND column_name NOT IN ('id', 'idempotency_key')"
        )
    ]
    columns = ", ".join(names)
    cluster.sql(
        f"INSERT INTO calls (id, {columns}) SELECT gen_random_uuid(), {columns} FROM calls, generate_series(1, 1200)"
        " WHERE id = %s",
        [first.id],
    )

    async def streamed():
        async with AsyncClient(cluster.url, backend) as client:
            await client.export_user_to(file := io.BytesIO(), **whose)
            return json.loads(file.getvalue())

    export = asyncio.run(streamed())
    assert len({call["id"] for call in export["calls"]}) == len(export["calls"]) == 1202
    assert [call["result"] for call in export["calls"] if call["skill"] == "large"] == ["é\0" * 400_000]
    whom = ("bilby", "--tenant", whose["tenant_id"], "--caller", export["caller"])
    assert (
        cluster.cli("users", "export", *whom, "--output", (saved := tmp_path / "bilby.json")).returncode == 0
    )
    assert json.loads(saved.read_bytes())["calls"] == export["calls"] and saved.stat().st_mode & 0o077 == 0
    assert cluster.cli("users", "export", "bilby", "--output", saved).returncode == 1
    assert json.loads(saved.read_bytes())["calls"] and list(tmp_path.iterdir()) == [saved]

    assert client.erase_user(**whose).deleted["calls"] == 1202
    assert tables_with(cluster, "bilby") == set()


def test_the_console_exports_and_erases(cluster, backend):
    whose = {"tenant_id": "acme", "user_id": "<b>dingo</b>&x"}
    cluster.client(backend).submit("echo", {"text": "hello"}, wait=60, **whose)
    with Visitor(cluster.url).sign_in(backend) as visitor:
        page = visitor.get("/console/usage", params=whose).text
        export, erase = (
            html.unescape(re.search(f'"(/console/user/{verb}.*?)"', page)[1]) for verb in ("export", "erase")
        )
        assert "<b>dingo" not in page
        assert visitor.get(export).json()["calls"][0]["result"] == {"text": "hello"}
        assert visitor.post(erase).status_code == 403
        progress = visitor.submit(erase).url
        wait_until(lambda: "The user is erased" in visitor.get(progress).text)
    assert tables_with(cluster, "dingo") == set()
