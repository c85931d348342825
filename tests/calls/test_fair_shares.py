"""Limits by user, tenant or caller, and how slots are shared when there are too few."""

from collections import Counter

import pytest
import redis

from skillyard.manifest.model import Manifest
from skillyard.store.shares import Rotation, Share
from skillyard.testing.cluster import wait_until
from skillyard_worker.fair_shares import divide
from support.calls import Ledger, Skills, ended, outcome, start, submit

ANN, ACME_ANN = {"user_id": "ann"}, {"tenant_id": "acme", "user_id": "ann"}
# Calls by (caller, ids), and for each `per`, which of them find the limit used up by an earlier one.
PEOPLE = [
    ("one", ACME_ANN),
    ("one", ACME_ANN),
    ("one", {"tenant_id": "acme", "user_id": "bob"}),
    ("one", {"tenant_id": "acme"}),
    ("one", ANN),
    ("one", {}),
    ("one", {}),
    ("two", ACME_ANN),
]
SECOND = {"user": [1, 6], "tenant": [1, 2, 3, 5, 6], "caller": [1, 2, 3, 4, 5, 6]}


@pytest.fixture(scope="module")
def callers(cluster):
    return {name: cluster.http(cluster.key(f"limited-{name}")) for name in ("one", "two")}


@pytest.mark.parametrize("per", SECOND)
def test_a_rate_is_counted_for_each(skills, callers, per):
    with skills:
        daily = {"calls": 1, "per_seconds": 86_400, "per": per}
        skills.add(f"daily_{per}", "def run(ctx): pass", rate_limit=daily)
    calls = [submit(callers[caller], f"daily_{per}", **ids) for caller, ids in PEOPLE]

    refused = ("rejected", "rate_limited")
    assert [outcome(call) for call in calls] == [
        refused if n in SECOND[per] else ("succeeded", None) for n in range(len(PEOPLE))
    ]
    assert f"limit for this {per}" in calls[1]["error"]["message"]
    assert 86_000 < calls[1]["error"]["details"]["retry_after_seconds"] <= 86_400


@pytest.mark.parametrize("per", SECOND)
def test_concurrency_is_counted_for_each_and_those_held_hold_up_nobody(cluster, skills, ledger, callers, per):
    skill = f"single_{per}"
    with skills:
        code = ledger.code("{ctx.call_id}", then="wait_for('go')")
        skills.add(skill, code, max_concurrency={"calls": 1, "per": per}, execute=ledger.access)
    calls, is_settled = [], "SELECT 1 FROM calls WHERE id = %(id)s AND published_at IS NULL"
    for caller, ids in PEOPLE:
        calls.append(start(callers[caller], skill, **ids))
        wait_until(lambda: cluster.sql(is_settled, calls[-1]))

    held = cluster.sql(
        "SELECT id::text FROM calls WHERE skill = %s AND status = 'queued' ORDER BY id", [skill]
    )
    assert [row["id"] for row in held] == [calls[n]["id"] for n in SECOND[per]]
    ledger.open("go")
    for (caller, _), call in zip(PEOPLE, calls, strict=True):
        assert ended(callers[caller], call)["status"] == "succeeded"
    assert ledger.lines().index(calls[1]["id"]) > ledger.lines().index(calls[0]["id"])


def hold_in_order(cluster, http, skill, users):
    calls = []
    for user in users:
        calls.append(start(http, skill, user_id=user))
        wait_until(
            lambda: cluster.sql("SELECT FROM calls WHERE id = %(id)s AND published_at IS NULL", calls[-1])
        )
    return calls


def test_users_take_turns_at_a_shared_concurrency_limit(cluster, skills, ledger, http):
    with skills:
        code = ledger.code("{ctx.call_id}", then="wait_for('go')")
        skills.add("shared_permit", code, max_concurrency=1, execute=ledger.access)
    calls = hold_in_order(cluster, http, "shared_permit", "aaaaaabbc")
    ledger.open("go")
    ids = [ended(http, call)["id"] for call in calls]
    assert [ids.index(line) for line in ledger.lines()] == [0, 1, 2, 6, 8, 3, 7, 4, 5]


def test_a_flood_gives_up_its_turns_under_a_shared_rate(cluster, skills, http):
    with skills:
        skills.add("shared_rate", "def run(ctx): pass", rate_limit={"calls": 1, "per_seconds": 800})
    calls = hold_in_order(cluster, http, "shared_rate", "aaaaaabcd")  # five turns come within the deadline

    booked = cluster.sql("SELECT call_id::text FROM rate_turns WHERE skill = 'shared_rate' ORDER BY at")
    assert [row["call_id"] for row in booked[:5]] == [calls[n]["id"] for n in (0, 1, 6, 7, 8)]
    assert outcome(ended(http, calls[5])) == ("rejected", "rate_limited")
    cluster.sql("UPDATE calls SET run_at = now() WHERE id = %(id)s", calls[2])
    assert outcome(ended(http, calls[2])) == ("rejected", "rate_limited")
    for call in calls:
        http.post(f"/v1/calls/{call['id']}/cancel")


def test_a_plain_max_concurrency_is_stored_as_the_number_that_it_always_was():
    def stored(limit):
        written = {"name": "a", "version": "1.0.0", "description": "A.", "input_schema": {"type": "object"}}
        manifest = Manifest.model_validate(
            {**written, "execute": {"entry": "a.py:a"}, "max_concurrency": limit}
        )
        assert (
            Manifest.from_stored(manifest.model_dump(mode="json")).max_concurrency == manifest.max_concurrency
        )
        return manifest.model_dump(mode="json", exclude_defaults=True)["max_concurrency"]

    assert stored(3) == stored({"calls": 3}) == 3
    assert stored({"calls": 3, "per": "user"}) == {"calls": 3, "per": "user"}


def test_slots_go_to_the_caller_and_then_the_user_with_the_fewest_running():
    waiting = [Share(1, 10, 6, 5), Share(1, 11, 6, 1), Share(1, 12, 6, 0), Share(2, 10, 2, 2)]
    assert divide(4, waiting, Counter(), Rotation(0, 0, {})) == {(2, 10): 4}
    assert divide(10, waiting, Counter(), Rotation(0, 0, {})) == {(2, 10): 7, (1, 12): 2, (1, 11): 1}
    assert divide(1, waiting, Counter({(2, 10): 5}), Rotation(0, 0, {})) == {(1, 12): 1}


def test_equals_take_turns():
    waiting, rotation = [Share(1, user, 0, 0) for user in (-7, 3, 9)], Rotation(5, 5, {})
    assert [user for _ in range(6) for _, user in divide(1, waiting, Counter(), rotation)] == [9, -7, 3] * 2


def test_a_call_that_was_picked_and_never_claimed_goes_back_in_line(cluster, skills, http):
    with skills:
        skills.add("dropped", "def run(ctx): pass", execute={"queue": "nobodys"})
    call = start(http, "dropped")
    cluster.sql(
        "UPDATE calls SET picked = true, published_at = now() - interval '5s' WHERE id = %(id)s", call
    )
    wait_until(lambda: cluster.sql("SELECT 1 FROM calls WHERE id = %(id)s AND NOT picked", call))
    http.post(f"/v1/calls/{call['id']}/cancel").raise_for_status()


def test_floods_share_two_workers_and_a_newcomer_gets_the_next_slot(make_cluster, tmp_path):
    cluster, ledger = make_cluster(), Ledger(tmp_path / "ledger")
    cluster.start_orchestrator()
    with Skills(cluster, tmp_path) as skills:
        code = ledger.code(
            "{ctx.user_id}", then="while not (is_open(ctx.call_id) or is_open('all')): time.sleep(0.01)"
        )
        # The first calls are held for the whole test, and would run again if they timed out.
        skills.add("work", code, execute={**ledger.access, "queue": "shared", "timeout_seconds": 300})
        skills.add(
            "fan", 'def run(ctx):\n    ctx.gather([("work", {"n": n}) for n in range(30)])', uses=["work"]
        )
    one, two = (cluster.http(cluster.key(name)) for name in ("one", "two"))

    def running():
        return cluster.sql("SELECT id::text, user_id FROM calls WHERE skill = 'work' AND status = 'running'")

    def free_a_slot_of(user):
        started = len(ledger.lines())
        ledger.open(next(row["id"] for row in running() if row["user_id"] == user))
        wait_until(lambda: len(ledger.lines()) > started)
        return ledger.lines()[started]

    # Ann floods first, and takes every slot while nobody else wants one.
    for _ in range(40):
        start(one, "work", user_id="ann")
    for queues in ("shared", "shared", "default"):
        cluster.start_worker(concurrency=3, queues=queues)
    ledger.wait_for("ann", times=6)

    # Bob floods through a parent, and Cy under another key. Then all their messages are lost.
    start(one, "fan", user_id="bob", max_calls=50)
    for _ in range(30):
        start(two, "work", user_id="cy")
    broker = redis.Redis.from_url(cluster.broker_url)
    wait_until(lambda: broker.llen("skillyard:shared") >= 94)
    broker.delete("skillyard:shared")

    assert Counter(free_a_slot_of("ann") for _ in range(4)) == {"cy": 3, "bob": 1}
    assert free_a_slot_of("cy") == "cy"
    start(one, "work", user_id="dee")
    assert free_a_slot_of("ann") == "dee"

    ledger.open("all")
    wait_until(lambda: not cluster.sql("SELECT 1 FROM calls WHERE status <> 'succeeded'"), 60)
    assert Counter(ledger.lines()) == {"ann": 40, "bob": 30, "cy": 30, "dee": 1}
    wait_until(lambda: not broker.llen("skillyard:shared"))
