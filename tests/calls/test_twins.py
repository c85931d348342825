"""A call that repeats one with an unknown outcome runs under that one's key, or does not run."""

import pytest

from support.calls import ended, outcome, reread, start, submit, until_status
from support.console import Visitor
from support.existing_tools import write_tool

# A payment service that records the refund, and then answers as the open gates say.
SERVICE = """
    if is_open("refuses"):
        raise SkillError("The token has expired.")
    if not is_open("answers"):
        raise TimeoutError
    return {"refunded": arguments}
"""
QUICKLY = {"attempts": 2, "backoff_seconds": 0.01}
UNRESOLVED = ("rejected", "unresolved_outcome")


@pytest.fixture
def add(skills, ledger):
    def add(name, effects, then=SERVICE, retry=QUICKLY, **manifest):
        with skills:
            code = ledger.code("{ctx.idempotency_key}", then=then)
            skills.add(name, code, effects=effects, retry=retry, execute=ledger.access, **manifest)

    return add


def with_currency(default):
    return {"type": "object", "properties": {"amount": {}, "currency": {"default": default}}}


def test_a_model_is_not_told_both_to_resend_and_not_to(add, http):
    add("refund_for_a_model", "idempotent")
    body = {"format": "anthropic", "tool_calls": [{"name": "refund_for_a_model", "input": {"amount": 5}}]}
    [told] = http.post("/v1/tool-calls", json=body).json()["results"]
    assert "outcome_unknown" in told["content"] and "Sending the same call again" in told["content"]
    assert "Do not" not in told["content"]


def test_a_resend_runs_under_the_first_key_and_settles_it(cluster, add, ledger, http):
    add("refund", "idempotent")
    first, second = (submit(http, "refund", {"amount": 5}, user_id="ann") for _ in range(2))
    for call in (first, second):
        assert (*outcome(call), call["error"]["retryable"]) == ("outcome_unknown", "exception", True)
        assert "Sending the same call again" in call["error"]["message"]

    add("refund", "idempotent", version="1.0.1", input_schema=with_currency("EUR"))
    ledger.open("answers")
    third = submit(http, "refund", {"amount": 5.0}, user_id="ann")
    assert set(ledger.lines()) == {first["id"]}
    for call in (first, second):
        assert (reread(http, call)["status"], reread(http, call)["result"]) == ("succeeded", third["result"])
    rows = cluster.sql("SELECT resend_of::text FROM history.calls WHERE skill = 'refund' ORDER BY created_at")
    assert [row["resend_of"] for row in rows] == [None, first["id"], first["id"]]
    assert third["resend_of"] == cluster.client().get(third["id"]).resend_of == first["id"]
    assert first["id"] in cluster.cli("show", third["id"]).stdout
    with Visitor(cluster.url).sign_in(cluster.api_key) as browser:
        page = browser.get(f"/console/requests/{third['request_id']}").text
    assert f'href="/console/calls/{first["id"]}"' in page

    fourth = submit(http, "refund", {"amount": 5}, user_id="ann")
    assert ledger.lines()[-1] == fourth["id"]  # nothing is in doubt now, so this is a second refund


def test_only_the_same_call_from_the_same_asker_within_a_day_is_a_resend(cluster, add, ledger, http):
    add("rebate", "idempotent", breaker=False)
    first = submit(http, "rebate", {"amount": 5}, user_id="ann")
    ledger.open("answers")
    others = [
        submit(http, "rebate", {"amount": 6}, user_id="ann"),
        submit(http, "rebate", {"amount": 5}, user_id="bob"),
        submit(cluster.http(cluster.key("other-shop")), "rebate", {"amount": 5}, user_id="ann"),
    ]
    assert ledger.lines()[2:] == [call["id"] for call in others]
    assert reread(http, first)["status"] == "outcome_unknown"

    # The service may have forgotten a key this old.
    cluster.sql(
        "UPDATE calls SET created_at = now() - interval '25 h' WHERE id = %s RETURNING 1", [first["id"]]
    )
    assert outcome(submit(http, "rebate", {"amount": 5}, user_id="ann")) == UNRESOLVED


def test_a_refusal_does_not_clear_the_doubt_about_earlier_attempts(add, ledger, http):
    add("credit", "idempotent", then="raise TimeoutError if ctx.attempt == 1 else SkillError('Expired.')")
    assert outcome(submit(http, "credit")) == ("outcome_unknown", "skill_error")

    add("debit", "idempotent")
    first = submit(http, "debit")
    ledger.open("refuses")
    resend = submit(http, "debit")
    assert outcome(resend) == ("failed", "skill_error")
    assert "may still have taken effect" in resend["error"]["message"]
    assert reread(http, first)["status"] == "outcome_unknown"


def test_a_person_who_confirms_one_call_under_a_key_confirms_all(add, http):
    add("transfer", "idempotent")
    first, second = submit(http, "transfer"), submit(http, "transfer")
    http.post(f"/v1/calls/{second['id']}/resolve", json={"happened": True, "result": 7}).raise_for_status()
    assert (reread(http, first)["status"], reread(http, first)["result"]) == ("succeeded", 7)


def test_a_resend_needs_no_second_approval_unless_the_first_was_edited(add, ledger, http):
    add("payout", "idempotent", approval=True)
    plain, edited = submit(http, "payout", {"amount": 5}), submit(http, "payout", {"amount": 900})
    http.post(f"/v1/calls/{plain['id']}/approve", json={})
    http.post(f"/v1/calls/{edited['id']}/approve", json={"arguments": {"amount": 9}})
    assert [ended(http, call)["status"] for call in (plain, edited)] == ["outcome_unknown"] * 2
    ledger.open("answers")

    assert submit(http, "payout", {"amount": 5})["status"] == "succeeded"
    again = submit(http, "payout", {"amount": 900})
    assert again["status"] == "awaiting_approval"
    http.post(f"/v1/calls/{again['id']}/approve", json={"arguments": {"amount": 9}})
    assert ended(http, again)["status"] == "succeeded"
    assert set(ledger.lines()) == {plain["id"], edited["id"]}


@pytest.mark.parametrize("edited", [0, 1], ids=["the first", "the resend"])
def test_calls_that_an_edit_has_made_differ_never_share_a_key(skills, add, ledger, http, edited):
    add(f"grant_{edited}", "idempotent")
    if edited:  # so that the resend is asked about, and the first was not
        first = submit(http, "grant_1", {"to": "ann"})
    add(f"grant_{edited}", "idempotent", version="1.1.0", approval=True)
    if not edited:
        first = submit(http, "grant_0", {"to": "ann"})
        http.post(f"/v1/calls/{first['id']}/approve", json={"arguments": {"to": "bob"}})
    assert ended(http, first)["status"] == "outcome_unknown"
    ledger.open("answers")
    resend = submit(http, f"grant_{edited}", {"to": "ann"})
    http.post(f"/v1/calls/{resend['id']}/approve", json={"arguments": {"to": "bob"}} if edited else {})
    assert (outcome(ended(http, resend)), reread(http, first)["status"]) == (UNRESOLVED, "outcome_unknown")


def test_a_childs_error_does_not_clear_the_doubt_about_its_parent(skills, add, http):
    with skills:
        skills.add("no_stock", "from skillyard import SkillError\ndef run(ctx): raise SkillError('None.')")
    add("buy", "idempotent", then="assert ctx.attempt > 1; ctx.call('no_stock')", uses=["no_stock"])
    assert outcome(submit(http, "buy")) == ("outcome_unknown", "skill_error")


def test_a_resend_above_an_unknown_child_is_not_settled_with_the_first(add, ledger, http):
    add("ship", "once")
    add(
        "order",
        "idempotent",
        then="assert ctx.call_id != ctx.idempotency_key; ctx.call('ship')",
        uses=["ship"],
    )
    first, resend = submit(http, "order"), submit(http, "order")
    http.post(f"/v1/calls/{first['id']}/resolve", json={"happened": True}).raise_for_status()
    assert (resend["resend_of"], reread(http, resend)["status"]) == (first["id"], "outcome_unknown")


def test_a_program_that_fails_may_have_acted(cluster, ledger, http, tmp_path):
    script = f'echo "$0" >> {ledger.folder}/lines; exit 22'
    execute = {"runtime": "command", "argv": ["sh", "-c", script, "${ctx.idempotency_key}"], **ledger.access}
    write_tool(tmp_path / "pack", "curled", execute, effects="idempotent", retry=QUICKLY)
    cluster.publish(tmp_path / "pack")
    first, _ = submit(http, "curled"), submit(http, "curled")
    assert (first["status"], ledger.lines()) == ("outcome_unknown", [first["id"]] * 4)


def test_a_parent_may_resend_its_child_but_is_not_itself_safe_to_resend(skills, add, ledger, http):
    add("twin_book", "idempotent", then="if ctx.call_id == ctx.idempotency_key: raise TimeoutError")
    code = """
        from skillyard import CallFailed, Undo
        def run(ctx, again, undone=False):
            undo = [Undo("twin_book", undo=True)] if undone else []
            try:
                return ctx.call("twin_book", *undo, again=again, undone=undone)
            except CallFailed as failure:
                if not (again and failure.retryable):
                    raise
                return ctx.call("twin_book", *undo, again=again, undone=undone)
        """
    with skills:
        skills.add("trip", code, uses=["twin_book"])
    assert submit(http, "trip", {"again": True})["status"] == "succeeded"
    assert len(set(ledger.lines())) == 1

    for arguments in ({"again": False}, {"again": True, "undone": True}):
        parent = submit(http, "trip", arguments)
        assert (parent["status"], parent["error"]["retryable"]) == ("outcome_unknown", False)
        assert "is safe" not in parent["error"]["message"]
        assert outcome(submit(http, "trip", arguments)) == UNRESOLVED
    assert outcome(submit(http, "twin_book", {"again": True, "undone": True})) == UNRESOLVED


@pytest.mark.parametrize("effects", ["once", "idempotent"])
def test_twins_that_were_already_queued_have_no_effect_of_their_own(add, ledger, http, effects):
    add(
        f"queued_{effects}",
        effects,
        then="wait_for('go'); raise TimeoutError",
        retry={"attempts": 1},
        max_concurrency=1,
    )
    first = until_status(http, start(http, f"queued_{effects}"), "running")
    twins = [start(http, f"queued_{effects}") for _ in range(2)]
    ledger.open("go")
    expected = UNRESOLVED if effects == "once" else ("outcome_unknown", "exception")
    assert [outcome(ended(http, call)) for call in twins] == [expected] * 2
    assert ledger.lines() == [first["id"]] * (1 if effects == "once" else 3)


def test_a_twin_that_is_approved_later_does_not_run(add, ledger, http):
    add("wire", "once", approval=True)
    calls = [submit(http, "wire") for _ in range(2)]
    for call in calls:
        http.post(f"/v1/calls/{call['id']}/approve", json={})
        ended(http, call)
    assert [outcome(reread(http, call)) for call in calls] == [("outcome_unknown", "exception"), UNRESOLVED]
    assert len(ledger.lines()) == 1


def test_a_new_version_does_not_lift_the_guard(add, ledger, http):
    add("mail", "once", input_schema=with_currency("EUR"))
    assert submit(http, "mail", {"amount": 1})["status"] == "outcome_unknown"
    assert outcome(submit(http, "mail", {"amount": 1, "currency": "EUR"})) == UNRESOLVED
    add("mail", "idempotent", version="2.0.0", input_schema=with_currency("USD"))
    assert outcome(submit(http, "mail", {"amount": 1})) == UNRESOLVED
    assert len(ledger.lines()) == 1
