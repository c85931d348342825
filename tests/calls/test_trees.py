"""Nested calls: they never deadlock, and one budget and one depth limit cover the whole tree."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.calls import Skills, ended, statuses, submit
from support.forms import by_form

RELAY = "def run(ctx, **arguments):\n    return [{name!r}, ctx.call({child!r}, **arguments)]"


def add_chain(skills, *names):
    for name, child in zip(names, names[1:], strict=False):  # noqa: RUF007
        skills.add(name, RELAY.format(name=name, child=child), uses=[child])
    skills.add(names[-1], "def run(ctx, **arguments):\n    return arguments")


@pytest.fixture(scope="module")
def one_slot(module_cluster, tmp_path_factory):
    module_cluster.start_orchestrator()
    module_cluster.start_worker(concurrency=1)
    with Skills(module_cluster, tmp_path_factory.mktemp("skills")) as skills:
        add_chain(skills, "a", "b", "c")
        skills.add(
            "fan",
            'def run(ctx, n):\n    return ctx.gather([("c", {"i": i}) for i in range(n)])',
            uses=["c"],
            execute={"timeout_seconds": 170},  # Through a pooler, 10,000 refusals take several times as long.
        )
        skills.add(
            "async_fan",
            """
            import asyncio
            async def run(ctx):
                return await asyncio.gather(*(ctx.call("b", i=i) for i in range(3)))
            """,
            uses=["b"],
        )
        skills.add(
            "second_try",
            """
            from skillyard import Retry
            def run(ctx):
                if ctx.attempt == 1:
                    raise Retry(after=1.5)
                return ctx.attempt
            """,
        )
        skills.add("middle", RELAY.format(name="middle", child="second_try"), uses=["second_try"])
        skills.add("top_once", RELAY.format(name="top", child="middle"), uses=["middle"], effects="once")
    return module_cluster


def test_a_chain_of_three_finishes_in_one_slot(one_slot):
    assert one_slot.client().call("a", x=1) == ["a", ["b", {"x": 1}]]


def test_ten_chains_at_once_finish_in_one_slot(one_slot):
    client = one_slot.client()
    with ThreadPoolExecutor(10) as threads:
        results = list(threads.map(lambda x: client.call("a", x=x), range(10)))
    assert results == [["a", ["b", {"x": x}]] for x in range(10)]


@pytest.mark.parametrize("n", [0, 8, 20])
def test_a_gather_finishes_in_one_slot_with_results_in_order(one_slot, n):
    assert one_slot.client().call("fan", n=n) == [{"i": i} for i in range(n)]


def test_an_async_parent_may_call_from_several_tasks(one_slot):
    assert one_slot.client().call("async_fan") == [["b", {"i": i}] for i in range(3)]


def test_a_long_back_off_under_a_once_parent_finishes_in_one_slot(one_slot):
    assert one_slot.client().call("top_once") == ["top", ["middle", 2]]


def test_exactly_the_budget_runs_when_two_workers_race_for_it(cluster, skills, ledger):
    with skills:
        skills.add("budget_leaf", ledger.code("leaf"), execute=ledger.access)
        skills.add(
            "budget_child",
            ledger.code("child", then='return ctx.call("budget_leaf", **arguments)'),
            uses=["budget_leaf"],
            execute=ledger.access,
        )
        fan = 'return len(ctx.gather([("budget_child", {"i": i}) for i in range(8)], return_errors=True))'
        skills.add("budget_root", ledger.code("root", then=fan), uses=["budget_child"], execute=ledger.access)
    http = cluster.http()

    root = submit(http, "budget_root", max_calls=9)
    request = http.get(f"/v1/requests/{root['request_id']}").json()
    ran = "SELECT count(*) AS n FROM history.calls WHERE request_id = %s AND started_at IS NOT NULL"
    assert len(ledger.lines()) == request["calls_used"] == cluster.sql(ran, [request["id"]])[0]["n"] == 9
    assert statuses(request, "budget_leaf") == [("rejected", "budget_exceeded")] * 8

    # Root calls of one request go to both workers, whose children then compete with them.
    shared = http.post("/v1/requests", json={"max_calls": 9}).json()["id"]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda i: submit(http, "budget_child", {"i": i}, request_id=shared), range(8)))
    [used] = cluster.sql("SELECT calls_used FROM history.requests WHERE id = %s", [shared])
    assert len(ledger.lines()) - 9 == used["calls_used"] == cluster.sql(ran, [shared])[0]["n"] == 9


def test_a_chain_of_four_stops_at_depth_four(cluster, skills):
    with skills:
        add_chain(skills, "deep1", "deep2", "deep3", "deep4")
    http = cluster.http()
    root = submit(http, "deep1")
    calls = http.get(f"/v1/requests/{root['request_id']}").json()["calls"]

    assert [(c["depth"], c["status"], c["error"]["code"]) for c in calls] == [
        (1, "failed", "depth_exceeded"),
        (2, "failed", "depth_exceeded"),
        (3, "failed", "depth_exceeded"),
        (4, "rejected", "depth_exceeded"),
    ]
    assert [c["parent_id"] for c in calls] == [None, *(c["id"] for c in calls[:3])]
    assert root["error"]["details"]["child"] == {"id": calls[1]["id"], "skill": "deep2"}
    assert submit(http, "deep1", max_depth=4)["status"] == "succeeded"


def test_a_call_outside_uses_is_undeclared_and_costs_nothing(cluster, skills):
    with skills:
        skills.add("bystander", "def run(ctx):\n    return 1")
        skills.add("trespasser", 'def run(ctx):\n    return ctx.call("bystander")')
    http = cluster.http()
    root = submit(http, "trespasser")
    request = http.get(f"/v1/requests/{root['request_id']}").json()
    assert (root["error"]["code"], request["calls_used"]) == ("undeclared_call", 1)
    assert statuses(request, "bystander") == [("rejected", "undeclared_call")]


def test_a_parent_that_fails_lists_what_its_children_did(cluster, skills):
    with skills:
        skills.add("did_send", "def run(ctx):\n    return 'sent'", effects="once")
        skills.add(
            "then_breaks",
            'def run(ctx):\n    ctx.call("did_send")\n    1 / 0',
            uses=["did_send"],
            retry={"backoff_seconds": 0},
        )
    call = submit(cluster.http(), "then_breaks")
    error = call["error"]

    assert (call["status"], call["attempts"], error["code"], error["retryable"]) == (
        "failed",
        3,
        "exception",
        False,
    )
    assert [(effect["skill"], effect["status"]) for effect in error["details"]["effects"]] == [
        ("did_send", "succeeded")
    ]
    assert "did_send" in error["message"]


def test_the_widest_gather_hears_of_its_budget_and_leaves_a_bounded_record(one_slot):
    call = ended(
        one_slot.http(), submit(one_slot.http(), "fan", {"n": by_form(short=1000, long=10_000)}, max_calls=3)
    )
    assert (call["error"]["code"], call["attempts"]) == ("budget_exceeded", 1)
    children = statuses(one_slot.http().get(f"/v1/requests/{call['request_id']}").json(), "c")
    assert children == [("succeeded", None)] * 2 + [("rejected", "budget_exceeded")] * 100


def test_a_wide_gather_runs_in_its_parents_slot(one_slot):
    call = submit(one_slot.http(), "fan", {"n": 40}, max_calls=50)
    assert call["result"] == [{"i": i} for i in range(40)]
    assert one_slot.sql("SELECT claims FROM calls WHERE id = %(id)s", call) == [{"claims": 1}]
