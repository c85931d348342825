"""`effects` decides what is tried again, and a fault costs its own call alone."""

import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from skillyard.testing.cluster import wait_until
from support.calls import Ledger, Skills, ended, outcome, reread, start, statuses, submit, tree, until_status

FAULTS = """
    how = arguments["how"]
    if how == "exception":
        raise TimeoutError("the reply from https://bank.example never came")
    if how == "skill_error":
        raise SkillError("Give a date in the future.")
    if how == "retry":
        raise Retry()
    if how == "segfault":
        __import__("ctypes").string_at(0)
    if how == "exit":
        os._exit(3)
    if how == "sys_exit":
        __import__("sys").exit(0)
    if how == "memory":
        hoard = [b"x" * 2**20 + bytes([i % 256]) for i in range(2000)]
        time.sleep(5)
    if how == "print":
        for _ in range(100):
            print("x" * 2**20)
    return "fine"
"""


@pytest.fixture(scope="module")
def faults(cluster, tmp_path_factory):
    ledger = Ledger(tmp_path_factory.mktemp("faults") / "ledger")
    with Skills(cluster, tmp_path_factory.mktemp("faults")) as skills:
        for effects in ("none", "idempotent", "once"):
            skills.add(
                f"fault_{effects}",
                ledger.code("{ctx.call_id} {ctx.idempotency_key}", then=FAULTS),
                effects=effects,
                breaker=False,
                retry={"attempts": 2, "backoff_seconds": 0.01},
                execute={**ledger.access, "memory_mb": 200},
            )
        relay = 'def run(ctx, **arguments):\n    return ctx.call("fault_once", **arguments)'
        skills.add("fault_parent", relay, uses=["fault_once"])
        skills.add("bystanding", ledger.code("standing", then="wait_for('over')"), execute=ledger.access)
    return ledger


@pytest.mark.parametrize(
    ("effects", "how", "status", "code", "runs"),
    [
        ("none", "exception", "failed", "exception", 2),
        ("none", "exit", "failed", "crashed", 2),
        ("none", "skill_error", "failed", "skill_error", 1),
        ("idempotent", "exception", "outcome_unknown", "exception", 2),
        ("idempotent", "retry", "failed", "exception", 2),
        ("idempotent", "skill_error", "failed", "skill_error", 1),
        ("idempotent", "exit", "outcome_unknown", "crashed", 2),
        ("once", "exception", "outcome_unknown", "exception", 1),
        ("once", "exit", "outcome_unknown", "crashed", 1),
        ("once", "skill_error", "failed", "skill_error", 1),
        ("once", "retry", "failed", "exception", 2),
    ],
)
def test_effects_decide_the_attempts_and_the_status(faults, http, effects, how, status, code, runs):
    call = submit(http, f"fault_{effects}", {"how": how})
    mine = [line for line in faults.lines() if line.startswith(call["id"])]
    assert (*outcome(call), call["attempts"], len(mine), len(set(mine))) == (status, code, runs, runs, 1)


def test_an_exception_reaches_the_caller_as_its_type_and_the_history_with_its_traceback(
    cluster, faults, http
):
    call = submit(http, "fault_none", {"how": "exception"})
    assert "TimeoutError" in call["error"]["message"]
    assert "bank.example" not in str(call)
    attempts = cluster.sql("SELECT * FROM history.attempts WHERE call_id = %s ORDER BY number", [call["id"]])
    assert [(a["number"], a["error_code"], "bank.example" in a["traceback"]) for a in attempts] == [
        (1, "exception", True),
        (2, "exception", True),
    ]


def test_a_crash_costs_that_call_alone(cluster, faults, http):
    beside = start(http, "bystanding")
    faults.wait_for("standing")
    hows = ["segfault", "exit", "sys_exit", "memory", "print"] * 2
    with ThreadPoolExecutor(5) as threads:
        calls = list(threads.map(lambda how: submit(http, "fault_none", {"how": how}), hows))
    assert [outcome(call)[1] for call in calls] == [
        "crashed",
        "crashed",
        "crashed",
        "out_of_memory",
        None,
    ] * 2

    others = [start(http, "bystanding") for _ in range(7)]
    faults.wait_for("standing", times=8)  # both workers still have all four slots
    faults.open("over")
    assert {outcome(ended(http, call)) for call in [beside, *others]} == {("succeeded", None)}
    [longest] = cluster.sql(
        "SELECT max(length(log)) AS n FROM history.attempts WHERE call_id = %s", [calls[4]["id"]]
    )
    assert longest["n"] < 70_000


def test_an_unknown_outcome_blocks_the_same_call_until_it_is_resolved(cluster, faults, http):
    def send(**more):
        return submit(http, "fault_once", {"how": "exception", "order": 1}, **{"user_id": "ann", **more})

    first, again = send(), send()
    assert "Do not try again" in first["error"]["message"]
    assert not first["error"]["retryable"]
    assert (*outcome(again), again["error"]["details"]["call_id"]) == (
        "rejected",
        "unresolved_outcome",
        first["id"],
    )
    assert outcome(send(user_id="bob")) == ("outcome_unknown", "exception")

    denied = cluster.http(cluster.key("mere-caller")).post(
        f"/v1/calls/{first['id']}/resolve", json={"happened": False}
    )
    assert denied.status_code == 403
    resolved = http.post(f"/v1/calls/{first['id']}/resolve", json={"happened": False}).json()
    assert (resolved["status"], resolved["error"]["retryable"]) == ("failed", True)
    assert http.post(f"/v1/calls/{first['id']}/resolve", json={"happened": True}).status_code == 409

    third = send()
    resolved = http.post(
        f"/v1/calls/{third['id']}/resolve", json={"happened": True, "result": {"id": 7}}
    ).json()
    assert (*outcome(resolved), resolved["result"]) == ("succeeded", None, {"id": 7})
    assert cluster.sql("SELECT actor FROM history.audit WHERE subject = %s", [third["id"]]) == [
        {"actor": "admin"}
    ]


def test_an_unknown_child_makes_its_parent_unknown_until_the_child_is_resolved(faults, http):
    parent = submit(http, "fault_parent", {"how": "exit", "order": 2})
    assert (*outcome(parent), parent["attempts"]) == ("outcome_unknown", "crashed", 1)
    for happened in (False, True):
        refused = http.post(f"/v1/calls/{parent['id']}/resolve", json={"happened": happened})
        assert (refused.status_code, "Resolve its child first" in refused.text) == (409, True)

    http.post(f"/v1/calls/{parent['error']['details']['child']['id']}/resolve", json={"happened": True})
    after = reread(http, parent)
    assert (after["status"], after["error"]["retryable"]) == ("failed", False)
    assert [effect["status"] for effect in after["error"]["details"]["effects"]] == ["succeeded"]


def test_a_once_skill_that_cannot_be_loaded_has_a_known_outcome(skills, http):
    with skills:
        skills.add(
            "unloadable", "import no_such_module\ndef run(ctx): pass", effects="once", retry={"attempts": 1}
        )
    assert outcome(submit(http, "unloadable")) == ("failed", "exception")


def test_a_timeout_ends_the_calls_children_and_their_processes(skills, ledger, http):
    with skills:
        spawn = "note(__import__('subprocess').Popen(['sleep', '100'], start_new_session=True).pid)\ntime.sleep(100)"
        skills.add("lingering", ledger.code(then=spawn), execute=ledger.access)
        relay = 'def run(ctx):\n    return ctx.call("lingering")'
        skills.add("impatient", relay, uses=["lingering"], effects="once", execute={"timeout_seconds": 3})
    call = submit(http, "impatient")
    assert outcome(call) == ("outcome_unknown", "timeout")
    assert statuses(tree(http, call), "lingering") == [("cancelled", "cancelled")]
    wait_until(lambda: not any(psutil.pid_exists(int(pid)) for pid in ledger.lines()))


def test_cancelling_reaches_the_whole_tree(cluster, skills, ledger, http):
    with skills:
        for name, effects in (("stuck_read", "none"), ("stuck_write", "once")):
            skills.add(
                name,
                ledger.code("{os.getpid()}", then="wait_for('never')"),
                effects=effects,
                execute=ledger.access,
            )
        skills.add("stuck_asking", "def run(ctx): pass", approval=True)
        skills.add("stuck_queued", "def run(ctx): pass", execute={"queue": "nobody"})
        uses = ["stuck_read", "stuck_write", "stuck_asking", "stuck_queued"]
        skills.add(
            "stuck_parent", f"def run(ctx):\n    ctx.gather([(name, {{}}) for name in {uses}])", uses=uses
        )
    call = start(http, "stuck_parent")
    wait_until(lambda: len(ledger.lines()) == 2)

    assert cluster.http(cluster.key("stranger")).post(f"/v1/calls/{call['id']}/cancel").status_code == 404
    cancelled = http.post(f"/v1/calls/{call['id']}/cancel").json()
    assert [c["status"] for c in tree(http, call)["calls"]] == [
        "cancelled",
        "cancelled",
        "outcome_unknown",
        "cancelled",
        "cancelled",
    ]
    assert "stuck_write (outcome unknown)" in cancelled["error"]["message"]
    wait_until(lambda: not any(psutil.pid_exists(int(pid)) for pid in ledger.lines()))
    assert http.post(f"/v1/calls/{call['id']}/cancel").json() == cancelled

    # Once its worker has seen it stop, a person need not wait out the timeout.
    unknown = tree(http, call)["calls"][2]
    wait_until(
        lambda: http.post(f"/v1/calls/{unknown['id']}/resolve", json={"happened": False}).is_success,
        timeout=10,
    )


def test_a_deadline_reaches_running_suspended_and_queued_calls(skills, http):
    with skills:
        skills.add("late_sleeper", "import time\ndef run(ctx):\n    time.sleep(100)")
        skills.add("late_queued", "def run(ctx): pass", execute={"queue": "nobody"})
        skills.add("late_parent", 'def run(ctx):\n    ctx.call("late_queued")', uses=["late_queued"])
    running, suspended = (start(http, name, deadline_seconds=4) for name in ("late_sleeper", "late_parent"))
    until_status(http, suspended, "waiting")

    assert (*outcome(done := ended(http, running)), done["attempts"]) == ("failed", "deadline_exceeded", 1)
    ended(http, suspended)
    assert [outcome(call) for call in tree(http, suspended)["calls"]] == [("failed", "deadline_exceeded")] * 2


def test_a_once_parent_hears_that_its_child_could_not_start_in_time(skills, http):
    with skills:
        skills.add("unserved", "def run(ctx): pass", execute={"queue": "nobody"})
        relay = 'def run(ctx):\n    ctx.call("unserved")'
        skills.add("cannot_suspend", relay, uses=["unserved"], effects="once", execute={"timeout_seconds": 3})
    call = submit(http, "cannot_suspend")
    assert statuses(tree(http, call), "unserved") == [("rejected", "overloaded")]


def test_retries_back_off_and_hold_no_slot_meanwhile(skills, ledger, http):
    with skills:
        skills.add("busy_upstream", ledger.code(then="raise Retry(after=600)"))
        code = ledger.code("{time.monotonic()}", then="1 / 0")
        skills.add("backing_off", code, retry={"attempts": 3, "backoff_seconds": 0.4}, execute=ledger.access)
    waiting = [start(http, "busy_upstream") for _ in range(9)]  # one more than there are slots
    wait_until(
        lambda: all((now := reread(http, c))["attempts"] == 1 and now["status"] == "queued" for c in waiting)
    )

    submit(http, "backing_off")
    first, second, third = map(float, ledger.lines())
    assert (second - first > 0.3, third - second > 0.6, third < time.monotonic()) == (True, True, True)
    for call in waiting:
        assert outcome(http.post(f"/v1/calls/{call['id']}/cancel").json()) == ("cancelled", "cancelled")


def test_an_idempotent_call_cancelled_in_its_last_attempt_stays_unknown(cluster, skills, ledger, http):
    with skills:
        code = ledger.code("acted", then="wait_for('never')")
        skills.add("last_try", code, effects="idempotent", retry={"attempts": 1}, execute=ledger.access)
    call = start(http, "last_try")
    ledger.wait_for("acted")
    http.post(f"/v1/calls/{call['id']}/cancel")
    reported = "SELECT 1 FROM calls WHERE id = %(id)s AND stops_by IS NULL"
    wait_until(lambda: cluster.sql(reported, {"id": call["id"]}))
    assert outcome(reread(http, call)) == ("outcome_unknown", "cancelled")


def test_a_fault_with_no_time_left_for_its_pause_is_reported_as_it_is(skills, http):
    code = """
        import time
        from skillyard import Retry
        def run(ctx):
            left = ctx.deadline.timestamp() - time.time()
            time.sleep(0.5)
            raise Retry(after=left - 0.25)
        """
    with skills:
        skills.add("too_late", code, execute={"timeout_seconds": 60})
    call = submit(http, "too_late", deadline_seconds=30)
    assert (outcome(call), call["attempts"]) == (("failed", "exception"), 1)
    assert "would come after the request's deadline" in call["error"]["message"]


def test_what_ctx_can_never_do_is_not_tried_again(skills, http):
    schema = {"type": "object", "properties": {"pin": {"type": "string", "writeOnly": True}}}
    with skills:
        skills.add("hoarder", "def run(ctx, pin): ctx.memory.set('pin', pin)", input_schema=schema)
    call = submit(http, "hoarder", {"pin": "correct horse"}, user_id="ann")
    assert (*outcome(call), call["attempts"], call["error"]["retryable"]) == ("failed", "exception", 1, False)
    assert "secret" in call["error"]["message"]


def test_respelling_the_arguments_does_not_get_round_an_unknown_outcome(skills, http):
    with skills:
        skills.add("times_out", "def run(ctx, **arguments): raise TimeoutError", effects="once")
    assert submit(http, "times_out", {"amount": 100, "fee": 0.05})["status"] == "outcome_unknown"
    again = submit(http, "times_out", {"fee": 0.05, "amount": 100.0})
    assert outcome(again) == ("rejected", "unresolved_outcome")
    assert submit(http, "times_out", {"amount": 100.05, "fee": 0.05})["status"] == "outcome_unknown"
