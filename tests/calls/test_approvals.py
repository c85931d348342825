"""What the approver sees is what runs, once, and only then."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.calls import Ledger, Skills, ended, outcome, reread, submit, tree

PAYMENT = {
    "type": "object",
    "properties": {"amount": {"type": "number", "default": 5000}, "to": {"type": "string"}},
}


@pytest.fixture(scope="module")
def paid(cluster, tmp_path_factory):
    ledger = Ledger(tmp_path_factory.mktemp("approvals") / "ledger")
    pay = ledger.code("{arguments.get('to')} {arguments['amount']}")
    with Skills(cluster, tmp_path_factory.mktemp("approvals")) as skills:
        common = {"effects": "once", "input_schema": PAYMENT, "execute": ledger.access}
        skills.add("pay", pay, approval={"when": "args.amount > 1000"}, **common)
        skills.add("pay_soon", pay, approval={"expires_seconds": 0.5}, **common)
        skills.add("pay_vaguely", pay, approval={"when": "args.to == 'abroad'"}, **common)
        skills.add(
            "pay_via", 'def run(ctx, **arguments):\n    return ctx.call("pay", **arguments)', uses=["pay"]
        )
        both = 'def run(ctx, names):\n    return ctx.gather([("pay_via", {"to": name}) for name in names])'
        skills.add("pay_all", both, uses=["pay_via"])
    return lambda name: [line for line in ledger.lines() if line.startswith(f"{name} ")]


def decide(http, call, verb, **body):
    return http.post(f"/v1/calls/{call['id']}/{verb}", json=body)


def test_of_three_waiting_only_the_one_approved_twice_at_once_runs_once(cluster, paid, http):
    first, second, third = (submit(http, "pay", {"to": name}) for name in ("one", "two", "three"))
    with ThreadPoolExecutor(2) as threads:
        answers = list(threads.map(lambda _: decide(http, second, "approve").status_code, range(2)))
    denied = decide(http, first, "deny", reason="Wrong account; use 4711.").json()

    assert sorted(answers) == [200, 409]
    assert outcome(ended(http, second)) == ("succeeded", None)
    assert outcome(denied) == ("rejected", "approval_denied")
    assert "Wrong account; use 4711." in denied["error"]["message"]
    assert reread(http, third)["status"] == "awaiting_approval"
    assert (paid("one"), paid("two"), paid("three")) == ([], ["two 5000"], [])
    sql = "SELECT decision, decided_by FROM history.approvals WHERE call_id = ANY(%s::uuid[]) ORDER BY requested_at"
    decisions = cluster.sql(sql, [[first["id"], second["id"], third["id"]]])
    assert [tuple(row.values()) for row in decisions] == [
        ("denied", "admin"),
        ("approved", "admin"),
        (None, None),
    ]


@pytest.mark.parametrize(
    ("skill", "arguments", "status"),
    [
        ("pay", {"amount": "5000"}, "awaiting_approval"),
        ("pay", {}, "awaiting_approval"),
        ("pay", {"amount": None}, "awaiting_approval"),
        ("pay", {"amount": 1000.5}, "awaiting_approval"),
        ("pay", {"amount": 10**30}, "awaiting_approval"),
        ("pay", {"amount": 1000}, "succeeded"),
        ("pay_vaguely", {}, "awaiting_approval"),
        ("pay_vaguely", {"to": "home"}, "succeeded"),
    ],
)
def test_the_condition_sees_the_final_arguments_and_asks_when_in_doubt(paid, http, skill, arguments, status):
    assert submit(http, skill, arguments)["status"] == status


def test_edits_are_validated_and_the_original_is_kept(cluster, paid, http):
    call = submit(http, "pay", {"to": "edited"})
    refused = decide(http, call, "approve", arguments={"to": "edited", "amount": "lots"})
    assert (refused.status_code, reread(http, call)["status"]) == (422, "awaiting_approval")

    decide(http, call, "approve", arguments={"to": "edited", "amount": 2000})
    assert (ended(http, call)["arguments"]["amount"], paid("edited")) == (2000, ["edited 2000"])
    [row] = cluster.sql("SELECT original_arguments FROM history.approvals WHERE call_id = %s", [call["id"]])
    assert row["original_arguments"]["amount"] == 5000


def test_a_key_cannot_approve_its_own_calls_even_after_rotation(cluster, paid):
    own, rotated = (cluster.http(cluster.key("self-approver", ["call", "approve"])) for _ in range(2))
    call = submit(own, "pay", {"to": "own"})
    assert [decide(http, call, "approve").status_code for http in (own, rotated)] == [403, 403]
    assert decide(cluster.http(cluster.key("another-caller")), call, "approve").status_code == 403
    assert decide(cluster.http(cluster.key("approver", ["approve"])), call, "approve").status_code == 200


def test_an_approval_expires(paid, http):
    call = submit(http, "pay_soon", {"to": "expired"})
    assert outcome(ended(http, call)) == ("rejected", "approval_expired")
    assert (decide(http, call, "approve").status_code, paid("expired")) == (409, [])


def test_the_version_that_was_shown_is_the_one_that_runs(skills, http):
    with skills:
        skills.add("shown", "def run(ctx):\n    return 'old'", approval=True)
    call = submit(http, "shown")
    with skills:
        skills.add("shown", "def run(ctx):\n    return 'new'", approval=True, version="1.1.0")
    decide(http, call, "approve")
    assert ended(http, call)["result"] == "old"


def test_parents_suspend_for_a_person_and_that_time_does_not_count(cluster, paid, http):
    root = submit(http, "pay_all", {"names": ["left", "right"]}, deadline_seconds=120)
    assert (root["status"], root["needs_approval"]) == ("waiting", True)
    left, right = (call for call in tree(http, root)["calls"] if call["skill"] == "pay")

    # An hour passes.
    earlier = "created_at = created_at - interval '1 hour', deadline = deadline - interval '1 hour'"
    cluster.sql(f"UPDATE calls SET {earlier} WHERE request_id = %s", [root["request_id"]])
    decide(http, left, "approve")
    ended(http, {"id": left["parent_id"]})
    decide(http, right, "approve")

    done, request = ended(http, root), tree(http, root)
    assert (*outcome(done), [each["to"] for each in done["result"]]) == ("succeeded", None, ["left", "right"])
    assert (request["calls_used"], {call["attempts"] for call in request["calls"]}) == (5, {1})
    assert (paid("left"), paid("right")) == (["left 5000"], ["right 5000"])


def test_disabling_a_skill_stops_its_calls_that_wait(cluster, skills, http):
    with skills:
        skills.add("stopped_asking", "def run(ctx): pass", approval=True)
        skills.add("stopped_queued", "def run(ctx): pass", execute={"queue": "nobody"})
    for name in ("stopped_asking", "stopped_queued"):
        call = submit(http, name, wait=0)
        http.post(f"/v1/skills/{name}/disable").raise_for_status()
        assert outcome(ended(http, call)) == ("rejected", "skill_disabled")


def test_an_orchestrator_with_one_connection_ends_a_call_whose_version_it_has_not_seen(
    make_cluster, tmp_path
):
    cluster = make_cluster({"SKILLYARD_DATABASE_CONNECTIONS": "1"})
    orchestrator = cluster.start_orchestrator()
    with Skills(cluster, tmp_path) as skills:
        skills.add("asks", "def run(ctx): pass", approval=True)
    call = submit(cluster.http(), "asks")
    with Skills(cluster, tmp_path / "later") as skills:  # live versions may be loaded for other reasons
        skills.add("asks", "def run(ctx): pass", approval=True, version="1.0.1")
    orchestrator.restart()
    denied = cluster.http().post(f"/v1/calls/{call['id']}/deny").json()
    assert outcome(denied) == ("rejected", "approval_denied")
