"""The short chaos run, and the proof that its checker can fail."""

import os
import pickle
import textwrap
from types import SimpleNamespace

import pytest

from chaos import checker, evidence, workload
from chaos.faults import KINDS, Duplicator
from chaos.run import run_chaos
from skillyard.testing.cluster import wait_until
from support.calls import start
from support.code import RUN_CODE

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return run_chaos(tmp_path_factory.mktemp("chaos"), seed=1, calls=600, faults=len(KINDS))


def test_every_promise_is_kept_while_every_part_fails(run):
    assert checker.breaches(run) == {}
    assert len(run.faults) == len(KINDS)


def test_without_the_claim_guard_an_effect_happens_twice_and_the_checker_says_so(make_cluster, tmp_path):
    patch = """
        import sys

        if "worker" in sys.orig_argv:
            from skillyard.store import transitions

            transitions._CLAIM = transitions._CLAIM.replace("c.status = 'queued'", "true")
        """
    (tmp_path / "patch").mkdir()
    (tmp_path / "patch" / "sitecustomize.py").write_text(textwrap.dedent(patch))
    path = os.pathsep.join(filter(None, [str(tmp_path / "patch"), os.environ.get("PYTHONPATH")]))

    (ledger := tmp_path / "outside" / "ledger").parent.mkdir()
    ledger.touch()
    patient = {"charge": {"effects": "once", "execute": {"timeout_seconds": 300}}}
    cluster = make_cluster()
    cluster.start_orchestrator()
    cluster.start_worker(2, env={"PYTHONPATH": path})
    cluster.publish(workload.write_pack(tmp_path / "skills", patient, ledger))

    def breaches():
        so_far = SimpleNamespace(**evidence.read_history(cluster), ledger=evidence.read_ledger(ledger))
        return list(checker.no_once_effect_happened_twice(so_far))

    # It hangs after its effect, so the duplicate is sure to find it running.
    call = start(cluster.http(), "charge", {"tag": "one", "seconds": 0, "mishaps": ["hang"]})
    wait_until(lambda: "effect" in ledger.read_text())
    assert breaches() == []
    Duplicator(cluster).send_some()
    assert wait_until(breaches) == ["one took effect 2 times"]
    cluster.http().post(f"/v1/calls/{call['id']}/cancel")


def a_call(run, skill=None, status="succeeded"):
    """By default a plain leaf, which every check applies to."""
    calls = (call for call in run.calls if call["status"] == status and "repeated" not in call["arguments"])
    return next(call for call in calls if call["skill"] in ([skill] if skill else workload.LEAVES))


def a_child(run):
    return next(call for call in run.calls if call["parent_id"] and not call["undoes"])


def a_waking(run, kind):
    return next(entry for entry in run.ledger if entry["event"] == "woke" and entry["kind"] == kind)


def entries_of(run, call):
    return [entry for entry in run.ledger if entry["call_id"] == call["id"]]


def an_undone_trip(run):
    undone = {entry["tag"] for entry in run.ledger if entry["event"] == "effect"}
    trips = (call for call in run.calls if (call["skill"], call["status"]) == ("trip", "failed"))
    return next(call for call in trips if f"{workload.tag_of(call)}.0.undo" in undone)


def forget(run, suffix):
    tag = an_undone_trip(run)["arguments"]["tag"] + suffix
    run.ledger[:] = [entry for entry in run.ledger if entry["tag"] != tag]


def a_lookup(run, flag):
    return next(call for call in run.calls if call[flag])


def age_the_cache(run):
    for request in run.requests:
        request["created_at"] = "2999-01-01T00:00Z"


def start_all_at_once(run):
    for attempt in run.attempts:
        attempt["started_at"] = run.attempts[0]["started_at"]


FORGERIES = [
    (checker.every_accepted_call_ended, lambda run: a_call(run).update(finished_at=None)),
    (checker.every_accepted_call_ended, lambda run: run.calls.remove(a_call(run))),
    (checker.no_once_effect_happened_twice, lambda run: run.ledger.extend(run.ledger[:])),
    (
        checker.every_effect_had_one_key,
        lambda run: run.ledger.extend([e | {"key": "new"} for e in run.ledger]),
    ),
    (checker.every_success_has_its_effect, lambda run: a_call(run).update(id="another")),
    (checker.every_success_has_its_effect, lambda run: a_call(run)["result"].update(children=["none"])),
    (
        checker.what_is_said_not_to_have_happened_did_not,
        lambda run: a_call(run, "charge").update(status="failed"),
    ),
    (checker.what_is_said_not_to_have_happened_did_not, lambda run: a_call(run).update(status="rejected")),
    (
        checker.every_program_took_one_path,
        lambda run: a_call(run, RUN_CODE)["result"]["value"].update(nonce="new"),
    ),
    (
        checker.every_program_took_one_path,
        lambda run: a_call(run, RUN_CODE)["result"]["value"]["children"].append(""),
    ),
    (checker.every_failed_workflow_was_undone_in_order, lambda run: forget(run, ".0.undo")),
    (checker.every_failed_workflow_was_undone_in_order, lambda run: forget(run, ".0")),
    (checker.every_failed_workflow_was_undone_in_order, lambda run: run.ledger.reverse()),
    (
        checker.every_failed_workflow_was_undone_in_order,
        lambda run: an_undone_trip(run).update(status="succeeded"),
    ),
    *(
        (checker.the_cache_gave_only_the_users_own_recent_answers, forge)
        for forge in (
            lambda run: a_lookup(run, "cached").update(user_id="bob"),
            lambda run: a_lookup(run, "cached")["result"].update(by="nobody"),
            lambda run: a_lookup(run, "stale").update(stale=False),
            lambda run: a_lookup(run, "stale").update(stale=False, cached=True),
            age_the_cache,
        )
    ),
    *(
        (check, lambda run, tool=tool, change=change: a_call(run, tool).update(change))
        for tool in workload.TOOLS
        for check, change in (
            (checker.no_tool_ran_more_often_than_the_record_says, {"attempts": -9}),
            (checker.every_success_has_its_effect, {"id": "another"}),
            (checker.what_is_said_not_to_have_happened_did_not, {"status": "failed"}),
        )
    ),
    (checker.resends_and_replays_made_no_second_call, lambda run: run.calls.append(a_call(run))),
    (
        checker.attempts_took_turns_under_one_key,
        lambda run: run.ledger.extend(entries_of(run, a_call(run, "read"))),
    ),
    (
        checker.attempts_took_turns_under_one_key,
        lambda run: entries_of(run, a_call(run))[0].update(key="new"),
    ),
    (checker.no_answer_was_taken_back, lambda run: run.shown.append(a_call(run) | {"result": None})),
    (checker.no_budget_was_passed, lambda run: run.requests[0].update(max_calls=0)),
    (checker.no_budget_was_passed, lambda run: run.calls.remove(a_call(run))),
    (checker.the_money_adds_up_within_its_limits, lambda run: run.charges.extend(run.charges[:])),
    (checker.the_money_adds_up_within_its_limits, lambda run: run.requests[0].update(cost_used=99)),
    (checker.the_money_adds_up_within_its_limits, lambda run: run.quota_usage.clear()),
    (
        checker.the_money_adds_up_within_its_limits,
        lambda run: [request.update(max_cost=0.0001) for request in run.requests],
    ),
    (checker.every_run_was_paid_for_and_no_replay_was, lambda run: a_call(run, "store").update(cost=0.003)),
    (checker.every_run_was_paid_for_and_no_replay_was, lambda run: a_call(run, "errand").update(cost=1)),
    (checker.no_child_outlasted_its_parent, lambda run: a_child(run).update(finished_at="2999-01-01T00:00Z")),
    (checker.only_what_was_approved_ran, lambda run: run.approvals.clear()),
    (checker.every_wait_had_one_timely_outcome, lambda run: run.events.clear()),
    (checker.every_wait_had_one_timely_outcome, lambda run: a_waking(run, "time").update(at=0)),
    (
        checker.every_wait_had_one_timely_outcome,
        lambda run: run.ledger.extend(a_waking(run, "answer") | {"got": got} for got in (None, "another")),
    ),
    (checker.the_rate_limit_held, start_all_at_once),
    (checker.the_concurrency_limit_held, lambda run: run.ledger.sort(key=lambda entry: entry["event"])),
    (checker.only_effects_are_in_doubt, lambda run: a_call(run, "read").update(status="outcome_unknown")),
    (checker.the_run_proves_something, lambda run: run.attempts.clear()),
]


@pytest.mark.parametrize(("check", "forge"), FORGERIES, ids=[check.__name__ for check, _ in FORGERIES])
def test_each_check_notices_forged_evidence(run, check, forge):
    forged = pickle.loads(pickle.dumps(run))  # a copy, made sooner than by deepcopy
    forge(forged)
    assert list(check(forged))
