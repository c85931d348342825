"""A parent with no effects goes on while its child's result is being written, and nothing gets ahead of that."""

import os
import signal
from contextlib import contextmanager

import psycopg
import pytest

from skillyard.testing.cluster import wait_until
from skillyard_worker.waiting import BRANCHES_SETTLE_SECONDS
from support.calls import ended, outcome, reread, start, statuses, submit, tree

CANCEL = """
    UPDATE skillyard.calls SET status = 'cancelled', finished_at = now(), lease_until = NULL, error_code = 'cancelled',
        error = '{"code": "cancelled", "message": "Stopped.", "retryable": false, "details": {}}'
    WHERE request_id = %s AND parent_id IS NOT NULL"""
BLOCKED = """
    SELECT 1 FROM pg_locks
    WHERE NOT granted AND %s = ANY(pg_blocking_pids(pid)) AND waitstart < now() - make_interval(secs => %s)"""
NEXT_STEPS = {
    "child": 'ctx.call("{name}_send", value=value)',
    "step": 'ctx.step("keep", lambda: note(f"step {{value}}") or value)',
    "chunk": "ctx.emit(value)",
    "progress": "ctx.progress(1, message=value)",
    "end": "pass",
}


def publish(skills, ledger, name, then="pass", *, result='"found"', parent="none", child="none"):
    code = f"""
        note(os.getpid())
        try:
            value = ctx.call("{name}_read")
        except CallFailed as failure:
            value = failure.code
        note(f"got {{value[:20]}}")
        {then.format(name=name)}
        return value
        """
    read = ledger.code("reading", then=f'wait_for("read")\nreturn {result}')
    with skills:
        skills.add(f"{name}_read", read, effects=child, execute=ledger.access)
        skills.add(
            f"{name}_send", ledger.code('sent {arguments["value"]}'), effects="once", execute=ledger.access
        )
        uses = [f"{name}_read", f"{name}_send"]
        skills.add(name, ledger.code(then=code), uses=uses, effects=parent, execute=ledger.access)


@contextmanager
def write_held_up(cluster, ledger, root, seconds=0.1):
    """The child's code has ended, and its end waits for this transaction."""
    ledger.wait_for("reading")
    with psycopg.connect(cluster.database_url) as connection:
        children = "SELECT FROM skillyard.calls WHERE parent_id = %s FOR UPDATE"
        connection.execute(children, [root["id"]])
        [(pid,)] = connection.execute("SELECT pg_backend_pid()")
        ledger.open("read")
        wait_until(lambda: cluster.sql(BLOCKED, [pid, seconds]))
        yield connection


def test_a_parent_goes_on_and_its_effect_waits_for_the_write(cluster, http, skills, ledger):
    publish(skills, ledger, "early", NEXT_STEPS["child"])
    root = start(http, "early")
    with write_held_up(cluster, ledger, root):
        ledger.wait_for("got found")
        assert [call["status"] for call in tree(http, root)["calls"]] == ["running", "running"]
    assert ended(http, root)["result"] == "found"
    assert ledger.lines()[1:] == ["reading", "got found", "sent found"]


@pytest.mark.parametrize("step", NEXT_STEPS)
def test_nothing_comes_of_a_result_that_is_never_recorded(cluster, http, skills, ledger, step):
    publish(skills, ledger, name := f"early_{step}", NEXT_STEPS[step])
    root = start(http, name)
    with write_held_up(cluster, ledger, root) as connection:
        ledger.wait_for("got found")
        assert reread(http, root)["progress"] is None
        connection.execute(CANCEL, [root["request_id"]])

    root = ended(http, root)
    assert (outcome(root), root["result"], root["attempts"]) == (("succeeded", None), "cancelled", 1)
    assert [line for line in ledger.lines() if "found" in line] == ["got found"]
    assert statuses(tree(http, root), f"{name}_send") == [("succeeded", None)] * (step == "child")
    chunks = cluster.sql("SELECT data FROM chunks WHERE call_id = %s", [root["id"]])
    assert chunks == [{"data": '"cancelled"'}] * (step == "chunk")


@pytest.mark.parametrize(
    ("parent", "child"), [("idempotent", "none"), ("once", "none"), ("none", "idempotent")]
)
def test_where_either_has_effects_the_parent_waits_for_the_write(
    cluster, http, skills, ledger, parent, child
):
    publish(skills, ledger, name := f"early_{parent}_{child}", parent=parent, child=child)
    root = start(http, name)
    with write_held_up(cluster, ledger, root):
        assert ledger.lines()[1:] == ["reading"]
    assert ended(http, root)["result"] == "found"


BRANCHES = """
    import asyncio
    from skillyard import CallFailed

    async def run(ctx):
        async def read_and_nap():
            try:
                await ctx.call("{name}_read")
            except CallFailed:
                pass
            else:
                await ctx.sleep(0.01)
            await ctx.call("{name}_send", value="on")

        await asyncio.gather(read_and_nap(), ctx.wait_for("never", 3600))
    """


@pytest.mark.parametrize("is_recorded", [True, False])
def test_a_branch_goes_on_after_a_slow_write_while_another_waits_long(
    cluster, http, skills, ledger, is_recorded
):
    publish(skills, ledger, name := f"early_branch_{is_recorded:d}")
    with skills:
        skills.add(f"{name}_top", BRANCHES.format(name=name), uses=[f"{name}_read", f"{name}_send"])
    root = start(http, f"{name}_top")
    with write_held_up(cluster, ledger, root, BRANCHES_SETTLE_SECONDS + 0.3) as connection:
        if not is_recorded:
            connection.execute(CANCEL, [root["request_id"]])
    ledger.wait_for("sent on")
    http.post(f"/v1/calls/{root['id']}/cancel").raise_for_status()


@pytest.mark.parametrize("effects", ["none", "idempotent"])
def test_progress_just_before_the_end_is_kept(http, skills, effects):
    name = f"early_last_{effects}"
    with skills:
        skills.add(f"{name}_read", "def run(ctx): pass")
        code = f"def run(ctx):\n    ctx.call('{name}_read')\n    ctx.progress(1)"
        skills.add(name, code, effects=effects, uses=[f"{name}_read"])
    assert [submit(http, name)["progress"]["done"] for _ in range(10)] == [1] * 10


LARGE = '"".join(f"{n}é🎉" for n in range(500_000))'  # Its pieces end inside characters.


def test_a_large_result_is_given_early_too(cluster, http, skills, ledger):
    publish(skills, ledger, "early_large", "value = value == " + LARGE.replace("{n}", "{{n}}"), result=LARGE)
    root = start(http, "early_large")
    with write_held_up(cluster, ledger, root):
        wait_until(lambda: ledger.lines()[-1].startswith("got 0é🎉1é🎉"))
    root = ended(http, root)
    assert (root["result"], root["attempts"]) == (True, 1)


def test_a_parent_that_reads_slowly_gets_the_rest_from_the_record(cluster, http, skills, ledger):
    publish(skills, ledger, "early_slow", "value = value == " + LARGE.replace("{n}", "{{n}}"), result=LARGE)
    root = start(http, "early_slow")
    ledger.wait_for("reading")
    os.kill(runner := int(ledger.lines()[0]), signal.SIGSTOP)
    try:
        ledger.open("read")
        sql = "SELECT 1 FROM calls WHERE parent_id = %s AND status = 'succeeded'"
        wait_until(lambda: cluster.sql(sql, [root["id"]]))
    finally:
        os.kill(runner, signal.SIGCONT)
    root = ended(http, root)
    assert (root["result"], root["attempts"]) == (True, 1)
