"""Wrote `dump.sql` and `known.json`, which must not change. It is kept to show what they hold.

It runs only with a checkout of commit 80f175e and that commit's dependencies:

    PYTHONPATH=OLD/tests OLD/.venv/bin/python write.py
"""

import json
import subprocess
import tempfile
from pathlib import Path

from skillyard.stack.binaries import server_binaries
from skillyard.testing.cluster import Cluster, Servers, wait_until
from support.calls import Skills, reread, start, submit, until_status

HERE = Path(__file__).parent
CARD = {"type": "object", "properties": {"card": {"type": "string", "writeOnly": True}, "amount": {}}}
NOTES = """
    def run(ctx, text=None):
        if text:
            ctx.memory.set("note", text)
        return ["VERSION", ctx.memory.get("note")]
    """
TRIP = """
    import uuid
    from skillyard import Undo

    def run(ctx, card, amount):
        order = ctx.step("order", lambda: uuid.uuid4().hex)
        seat = ctx.call("reserve", Undo("release", seat=Undo.result["seat"]), order=order)
        return {"seat": seat["seat"], "paid": ctx.call("pay", card=card, amount=amount)}
    """
FLOW = """\
name: {name}
version: 1.0.0
description: Reserves a seat, and then pays for it.
input_schema: {{type: object, properties: {{amount: {{type: integer}}}}, required: [amount]}}
execute:
  runtime: workflow
  steps:
    - id: seat
      call: reserve
      with: {{order: "for ${{args.amount}}"}}
    - id: paid
      call: pay
      with: {{card: "4000000000000002", amount: "${{args.amount * 2}}"}}
"""
FLAKY = """
    from skillyard import Retry

    def run(ctx):
        raise TimeoutError if ctx.attempt == 1 else Retry()
    """


def publish(cluster, folder):
    skills = Skills(cluster, folder)
    with skills:
        skills.add("notes", NOTES.replace("VERSION", "1.0.0"), effects="idempotent")
        skills.add("reserve", "def run(ctx, order): return {'seat': '12A'}", effects="once")
        skills.add("release", "def run(ctx, seat): return f'released {seat}'", effects="once")
        pay = "def run(ctx, card, amount): return [sum(map(int, card)), amount]"
        skills.add("pay", pay, effects="once", input_schema=CARD, approval={"when": "args.amount > 100"})
        skills.add("trip", TRIP, uses=["reserve", "release", "pay"], input_schema=CARD)
        skills.add("mail", "def run(ctx, to): raise TimeoutError", effects="once")
        skills.add("refund", FLAKY, effects="idempotent", retry={"attempts": 2, "backoff_seconds": 200})
        skills.add("broken", "def run(ctx): 1 / 0", retry={"attempts": 1}, breaker={"failures": 1})
        skills.add(
            "slow", "import time\ndef run(ctx): time.sleep(20 * (ctx.attempt == 1)); return ctx.attempt"
        )
        skills.add("echo", "def run(ctx, **arguments): return arguments")
    (folder / "flow").mkdir()
    (folder / "flow" / "skill.yaml").write_text(FLOW.format(name="flow"))
    cluster.publish(folder / "flow")
    return skills


def use(cluster, folder):
    cluster.start_orchestrator()
    worker, http, skills = cluster.start_worker(), cluster.http(), publish(cluster, folder)
    session = http.post("/v1/sessions", json={"user_id": "ann"}).json()["id"]
    submit(http, "notes", {"text": "靠窗 seat"}, session_id=session)
    with skills:
        skills.add("notes", NOTES.replace("VERSION", "1.1.0"), effects="idempotent", version="1.1.0")
    http.post("/v1/drafts", json={"source": FLOW.format(name="sketch")}).raise_for_status()
    trip = {"card": "4242424242424242", "amount": 500}
    calls = {
        "unknown": submit(http, "mail", {"to": "ann@example.com"}, user_id="ann"),
        "to_approve": until_status(http, start(http, "trip", trip, user_id="ann"), "waiting"),
        "to_deny": until_status(http, start(http, "trip", trip, user_id="bob"), "waiting"),
        "workflow": until_status(http, start(http, "flow", {"amount": 300}), "waiting"),
        "tripped": submit(http, "broken"),
        "retrying": start(http, "refund"),
    }
    wait_until(lambda: (now := reread(http, calls["retrying"]))["attempts"] and now["status"] == "queued")
    calls["running"] = until_status(http, start(http, "slow"), "running")
    worker.kill()
    calls["queued"] = start(http, "echo", {"big": 10**30}, idempotency_key="first")
    cluster.close()
    return {
        "key": cluster.api_key,
        "session": session,
        "calls": {name: call["id"] for name, call in calls.items()},
    }


with tempfile.TemporaryDirectory() as name, Servers(Path(name) / "servers") as servers:
    cluster = Cluster(servers, Path(name) / "parts")
    known = use(cluster, Path(name))
    # The host's name is no part of the format.
    cluster.sql("DELETE FROM workers")
    for table in ("calls", "attempts"):
        cluster.sql(f"UPDATE {table} SET worker = split_part(worker, '@', 1)")
    cluster.sql("UPDATE attempts SET traceback = regexp_replace(traceback, 'File \"[^\"]*/', 'File \"', 'g')")
    views = [
        row["viewname"] for row in cluster.sql("SELECT viewname FROM pg_views WHERE schemaname = 'history'")
    ]
    known["written_at"] = cluster.sql("SELECT now()::text")[0]["now"]
    known["history"] = {
        view: [row["row"] for row in cluster.sql(f"SELECT to_jsonb(v) AS row FROM history.{view} v")]
        for view in views
    }
    options = ["--no-owner", "--no-privileges", "--inserts", "--dbname", cluster.database_url]
    dump = subprocess.check_output([server_binaries() / "pg_dump", *options], text=True)
    (HERE / "dump.sql").write_text(
        "".join(line for line in dump.splitlines(True) if not line.startswith("\\"))
    )
    (HERE / "known.json").write_text(json.dumps(known, ensure_ascii=False) + "\n")
