"""The promises, each held against the evidence of a run. A check yields one line for each breach."""

import itertools
import json
from collections import Counter, defaultdict
from datetime import datetime
from decimal import Decimal

from chaos.workload import CACHE, EFFECTS, LEAVES, PERMITS, PRICES, QUOTA, RATE, SCRIPT, TOOLS, TRIP, tag_of
from support.code import RUN_CODE

# What `skill_code` spends.
ESTIMATE, ACTUAL, PARENTS_SHARE = 0.005, 0.003, 0.001

# Of the rejections that a run can meet, those made at admission. They cost nothing, and hold no key.
_NOT_ADMITTED = {"budget_exceeded", "quota_exceeded", "depth_exceeded"}
_NO_EFFECT = {"rejected", "failed", "cancelled"}
_MUST_OCCUR = (
    "calls that lost a worker",
    "calls retried",
    "parents replayed",
    "programs replayed",
    "programs that answered",
    *(f"successes of {skill}" for skill in (*TOOLS, "trip")),
    "steps undone",
    "duplicate messages",
    "client resends",
    "answers from the cache",
    "stale answers",
    "approvals",
    "sleeps",
    "events taken",
    "questions answered",
    "waits timed out",
    "budget refusals",
    "calls refused for money",
    "refunds",
    "twins refused",
    "unknown outcomes settled by a resend",
    "unknown outcomes resolved",
    "unknown outcomes that had their effect",
)


def every_accepted_call_ended(run):
    recorded = {call["id"] for call in run.calls}
    for call_id in {call["id"] for call in run.shown if _was_admitted(call)} - recorded:
        yield f"{call_id} was accepted, and is not in the history"
    for call_id in {entry["call_id"] for entry in run.ledger} - recorded:
        yield f"{call_id} ran, and is not in the history"
    yield from (f"{_name(call)} never ended" for call in run.calls if not call["finished_at"])


def no_once_effect_happened_twice(run):
    once = {call["id"] for call in run.calls if EFFECTS[call["skill"]] == "once"}
    tags = Counter(e["tag"] for e in run.ledger if e["event"] == "effect" and e["call_id"] in once)
    yield from (f"{tag} took effect {count} times" for tag, count in tags.items() if count > 1)


def every_effect_had_one_key(run):
    """A service tells a repeat from a new order by the idempotency key alone."""
    keys = defaultdict(set)
    for entry in run.ledger:
        if entry["event"] == "effect":
            keys[entry["tag"]].add(entry["key"])
    yield from (f"{tag} took effect under {len(each)} keys" for tag, each in keys.items() if len(each) > 1)


def every_success_has_its_effect(run):
    effects = run.entries("effect")
    succeeded = {tag_of(call): call for call in run.calls if call["status"] == "succeeded"}
    for tag, call in succeeded.items():
        if call["skill"] in (RUN_CODE, "lookup"):
            continue
        result = json.loads(call["result"]["stdout"]) if call["skill"] == SCRIPT else call["result"]
        if not (effects[call["id"]] or call["skill"] == "trip") or result["tag"] != tag:
            yield f"{_name(call)} has no effect, or another call's result"
        for child in (child for child in result.get("children", ()) if child not in succeeded):
            yield f"{_name(call)} was given a result of {child}, which did not succeed"


def every_program_took_one_path(run):
    """However often it was replayed, it drew one number, and it answered from its own calls and past no limit."""
    below = defaultdict(list)
    for call in run.calls:
        below[call["parent_id"]].append(call)
    for program in (call for call in run.calls if call["skill"] == RUN_CODE):
        children = below[program["id"]]
        nonces = {child["arguments"]["nonce"] for child in children}
        if program["status"] == "succeeded":
            value = program["result"]["value"]
            nonces.add(value["nonce"])
            if sorted(value["children"]) != sorted(tag_of(c) for c in children if c["status"] == "succeeded"):
                yield f"{_name(program)} answered {value}, which is not what its calls gave"
            if any(
                c["status"] == "outcome_unknown" or c["error_code"] == "budget_exceeded" for c in children
            ):
                yield f"{_name(program)} went on after an unknown outcome or a spent budget"
        elif program["error_code"] == "skill_error" and "child" not in program["error_details"]:
            is_short_of_budget = "the request's budget has" in program["error_message"]
            if not is_short_of_budget:
                yield f"{_name(program)} failed by itself: {program['error_message']}"
        if len(nonces) > 1:
            yield f"{_name(program)} saw {nonces}"


def every_failed_workflow_was_undone_in_order(run):
    """By the ledger. A workflow that is left to a person may have stopped part of the way."""
    first = {}
    for place, entry in enumerate(run.ledger):
        if entry["event"] == "effect":
            first.setdefault(entry["tag"], place)
    for call in (call for call in run.calls if call["skill"] == "trip"):
        steps = [f"{tag_of(call)}.{number}" for number, (_, undo) in enumerate(TRIP) if undo]
        done = [step for step in steps if step in first]
        undone = [step for step in steps if f"{step}.undo" in first]
        latest_first = sorted(undone, key=lambda step: first[f"{step}.undo"])
        if latest_first != done[::-1][: len(undone)]:
            yield f"{_name(call)} did {done}, and undid {latest_first}"
        elif any(first[f"{step}.undo"] < first[done[-1]] for step in undone):
            yield f"{_name(call)} went on after it had begun to undo"
        if call["status"] == "succeeded" and undone:
            yield f"{_name(call)} undid {undone}"
        if call["status"] in _NO_EFFECT and undone != done:
            yield f"{_name(call)} did {done}, and undid only {undone}"


def the_cache_gave_only_the_users_own_recent_answers(run):
    lookups = {call["id"]: call for call in run.calls if call["skill"] == "lookup"}
    asked = {request["id"]: _moment(request["created_at"]) for request in run.requests}
    begun, effects = run.entries("begin"), run.entries("effect")
    for call in (call for call in lookups.values() if call["status"] == "succeeded"):
        source = lookups.get(call["result"]["by"])
        if not (source and effects[source["id"]] and source["result"] == call["result"]):
            yield f"{_name(call)} has a result that no call gave"
        elif (source["user_id"], tag_of(source)) != (call["user_id"], tag_of(call)):
            yield f"{_name(call)} has the result of another user or question"
        elif (source is not call) != (call["cached"] or call["stale"]):
            yield f"{_name(call)} does not say where its result came from"
        elif source is not call:
            age = asked[call["request_id"]] - _moment(source["finished_at"])
            if age > CACHE["stale_seconds" if call["stale"] else "fresh_seconds"]:
                yield f"{_name(call)} has a result that was {age:.1f} s old"
            if begun[call["id"]] and not call["stale"]:
                yield f"{_name(call)} ran all the same"


def no_tool_ran_more_often_than_the_record_says(run):
    begun, reruns = run.entries("begin"), _reruns(run)
    for call in (call for call in run.calls if call["skill"] in TOOLS):
        if len(begun[call["id"]]) > call["attempts"] + reruns[call["id"]]:
            yield f"{_name(call)} ran {len(begun[call['id']])} times in {call['attempts']} attempts"


def what_is_said_not_to_have_happened_did_not(run):
    begun, effects = run.entries("begin"), run.entries("effect")
    for call in run.calls:
        if call["status"] == "rejected" and begun[call["id"]]:
            yield f"{_name(call)} ran"
        acts = EFFECTS[call["skill"]] == "once" or (
            EFFECTS[call["skill"]] != "none" and (call["skill"] in LEAVES or call["skill"] in TOOLS)
        )
        if call["status"] in _NO_EFFECT and acts and effects[call["id"]]:
            yield f"{_name(call)} took effect"


def resends_and_replays_made_no_second_call(run):
    tags = Counter(
        tag_of(call) for call in run.calls if _was_admitted(call) and "repeated" not in call["arguments"]
    )
    yield from (f"{tag} is {count} calls" for tag, count in tags.items() if count > 1)
    yield from (f"{_name(call)} strayed" for call in run.calls if call["error_code"] == "replay_mismatch")


def _reruns(run):
    """How often the record says that a worker in trouble had a call run again within one attempt."""
    return Counter(
        attempt["call_id"]
        for attempt in run.attempts
        for _ in range(attempt["log"].count("skillyard: to be run again"))
    )


def attempts_took_turns_under_one_key(run):
    entries, reruns = defaultdict(list), _reruns(run)
    for entry in run.ledger:
        entries[entry["call_id"]].append(entry)
    for call in run.calls:
        own = entries[call["id"]]
        numbers = [entry["attempt"] for entry in own]
        starts = [entry["attempt"] for entry in own if entry["event"] == "begin"]
        repeats = len(starts) - len(set(starts)) - reruns[call["id"]]
        if numbers != sorted(numbers) or (call["skill"] in LEAVES and repeats > 0):
            yield f"{_name(call)} had attempts that overlap: {numbers}"
        if max(numbers, default=0) > call["attempts"] or call["attempts"] > (
            5 if call["skill"] == RUN_CODE else 3
        ):
            yield f"{_name(call)} had {call['attempts']} attempts on record, and ran {starts}"
        if len({entry["key"] for entry in own}) > 1:
            yield f"{_name(call)} changed its idempotency key"


def no_answer_was_taken_back(run):
    recorded = {call["id"]: call for call in run.calls}
    for shown in run.shown:
        if shown["finished_at"] and shown["status"] != "outcome_unknown" and shown["id"] in recorded:
            call = recorded[shown["id"]]
            if (shown["status"], shown["result"]) != (call["status"], call["result"]):
                yield f"{_name(call)} was shown as {shown['status']}"


def no_budget_was_passed(run):
    admitted = defaultdict(list)
    # They are no level.
    programs = {tag_of(call) for call in run.calls if call["skill"] == RUN_CODE}
    for call in filter(_was_admitted, run.calls):
        admitted[call["request_id"]].append(call)
    for request in run.requests:
        calls = admitted[request["id"]]
        if not len(calls) == request["calls_used"] <= request["max_calls"]:
            yield f"{request} admitted {len(calls)} calls"
        for call in calls:
            if call["depth"] - (".".join(tag_of(call).split(".")[:2]) in programs) > request["max_depth"]:
                yield f"{_name(call)} is too deep"


def the_money_adds_up_within_its_limits(run):
    """No skill here settles for more than it reserved, so only an undo, which is never refused, may pass a limit."""
    charged, by_request, by_user, of_undos = (defaultdict(Decimal) for _ in range(4))
    admitted = Counter()
    for charge in run.charges:
        charged[charge["call_id"]] += _exact(charge["cost"])
    for call in run.calls:
        if _exact(call["cost"]) != charged[call["id"]]:
            yield f"{_name(call)} cost {call['cost']}, and was charged {charged[call['id']]}"
        of_undo = _exact(call["cost"] if call["undoes"] else 0)
        by_request[call["request_id"]] += _exact(call["cost"])
        of_undos[call["request_id"]] += of_undo
        if call["tenant_id"] == QUOTA["tenant_id"]:
            by_user[call["user_id"]] += _exact(call["cost"])
            of_undos[call["user_id"]] += of_undo
            admitted[call["user_id"]] += _was_admitted(call)
    for request in run.requests:
        if (
            not by_request[request["id"]]
            == _exact(request["cost_used"])
            <= _exact(request["max_cost"] or "inf") + of_undos[request["id"]]
        ):
            yield f"{request} has calls that cost {by_request[request['id']]}"
    counted = {row["user_id"]: (row["calls"], _exact(row["cost"])) for row in run.quota_usage}
    for user, cost in by_user.items():
        most = _exact(QUOTA["cost"]) + of_undos[user]
        if counted.get(user, (0, 0)) != (admitted[user], cost) or cost > most:
            yield f"{user} made {admitted[user]} calls for {cost}, and the quota counted {counted.get(user)}"


def every_run_was_paid_for_and_no_replay_was(run):
    begun, spent, reruns = run.entries("begin"), run.entries("spend"), _reruns(run)
    for call in run.calls:
        price, runs = _exact(PRICES.get(call["skill"], 0)), call["attempts"] + reruns[call["id"]]
        if call["skill"] in LEAVES:
            least = price * len(begun[call["id"]]) + _exact(ACTUAL) * len(spent[call["id"]])
            most = (price + _exact(ESTIMATE)) * runs
        else:
            least = price * len({entry["attempt"] for entry in begun[call["id"]]})
            most = (price + _exact(PARENTS_SHARE)) * runs
        if not least <= _exact(call["cost"]) <= most:
            yield f"{_name(call)} cost {call['cost']}, and should have cost from {least} to {most}"


def no_child_outlasted_its_parent(run):
    ends = {call["id"]: _moment(call["finished_at"]) for call in run.calls}
    for call in run.calls:
        if call["undoes"] and _moment(call["created_at"]) > ends[call["parent_id"]]:
            continue  # The parent was left to a person, and undoing went on once its step was resolved.
        if call["parent_id"] and ends[call["id"]] > ends[call["parent_id"]]:
            yield f"{_name(call)} was open after its parent had ended"


def only_what_was_approved_ran(run):
    approved = {each["call_id"]: each for each in run.approvals if each["decision"] == "approved"}
    begun, effects = run.entries("begin"), run.entries("effect")
    for call in run.calls:
        if call["skill"] == "payout" and begun[call["id"]]:
            amount = 7 if call["arguments"]["decision"] == "edit" else 100
            if call["id"] not in approved or any(each["amount"] != amount for each in effects[call["id"]]):
                yield f"{_name(call)} ran unapproved, or with other arguments"


def every_wait_had_one_timely_outcome(run):
    began, seen = {}, defaultdict(set)
    takers = {event["name"]: event["call_id"] for event in run.events}
    for entry in run.ledger:
        if entry["event"] == "wait":
            began.setdefault(entry["name"], entry["at"])
        elif entry["event"] == "woke":
            name, got = entry["name"], entry["got"]
            seen[name].add(got)
            if got not in (None, name):
                yield f"{name} was given what was meant for {got}"
            if got is None and entry["at"] < began[name] + entry["seconds"]:
                yield f"{name} ended before its time"
            if entry["kind"] == "event" and takers.get(name) != (got and entry["call_id"]):
                yield f"{name} got {got}, and its event was taken by {takers.get(name)}"
    yield from (f"the runs of {name} saw {outcomes}" for name, outcomes in seen.items() if len(outcomes) > 1)
    sent = Counter(event["name"] for event in run.events)
    yield from (f"the event {name} was accepted {count} times" for name, count in sent.items() if count > 1)


def the_rate_limit_held(run):
    metered = {call["id"] for call in run.calls if call["skill"] == "metered"}
    starts = sorted(_moment(each["started_at"]) for each in run.attempts if each["call_id"] in metered)
    # A start is stamped just after its turn, so a window may open with one whose turn came before it.
    for first, last in zip(starts, starts[RATE + 1 :], strict=False):
        if last - first < 1:
            yield f"{RATE + 2} calls started within {last - first:.3f} s at {first}"


def the_concurrency_limit_held(run):
    """By the skills' own clocks, over the attempts that kept their permits to the end."""
    won = {
        (c["id"], c["attempts"]) for c in run.calls if (c["skill"], c["status"]) == ("narrow", "succeeded")
    }
    reruns = _reruns(run)
    steps = [
        {"begin": 1, "end": -1}.get(entry["event"], 0)
        for entry in run.ledger
        if (entry["call_id"], entry["attempt"]) in won and not reruns[entry["call_id"]]
    ]
    if (most := max(itertools.accumulate(steps), default=0)) > PERMITS:
        yield f"{most} calls ran at once"


def only_effects_are_in_doubt(run):
    for call in run.calls:
        has_a_cause = EFFECTS[call["skill"]] != "none" or {"child", "undo"} & {*(call["error_details"] or ())}
        if call["status"] == "outcome_unknown" and not has_a_cause:
            yield f"{_name(call)} has no effect to be in doubt about"


def no_process_was_left(run):
    return run.leftovers


def no_part_failed_by_itself(run):
    return run.problems


def the_run_proves_something(run):
    """A stack on which nothing runs, or faults that hit nothing, would keep every other promise."""
    figures = run.figures()
    if figures.get("  succeeded", 0) < figures["calls"] / 4:
        yield "fewer than a quarter of the calls succeeded"
    yield from (f"there were no {name}" for name in _MUST_OCCUR if not figures[name])


CHECKS = [
    every_accepted_call_ended,
    no_once_effect_happened_twice,
    every_effect_had_one_key,
    every_success_has_its_effect,
    every_program_took_one_path,
    every_failed_workflow_was_undone_in_order,
    the_cache_gave_only_the_users_own_recent_answers,
    no_tool_ran_more_often_than_the_record_says,
    what_is_said_not_to_have_happened_did_not,
    resends_and_replays_made_no_second_call,
    attempts_took_turns_under_one_key,
    no_answer_was_taken_back,
    no_budget_was_passed,
    the_money_adds_up_within_its_limits,
    every_run_was_paid_for_and_no_replay_was,
    no_child_outlasted_its_parent,
    only_what_was_approved_ran,
    every_wait_had_one_timely_outcome,
    the_rate_limit_held,
    the_concurrency_limit_held,
    only_effects_are_in_doubt,
    no_process_was_left,
    no_part_failed_by_itself,
    the_run_proves_something,
]


def breaches(run):
    """By the name of the promise. Empty if all were kept."""
    return {check.__name__: found for check in CHECKS if (found := list(check(run)))}


def _was_admitted(call):
    code = call["error_code"] if "error_code" in call else (call["error"] or {}).get("code")
    if code == "unresolved_outcome":  # at admission, or at its claim
        return call["finished_at"] != call["created_at"]
    return call["status"] != "rejected" or code not in _NOT_ADMITTED


def _exact(amount):
    return Decimal(str(amount))


def _name(call):
    return f"{call['skill']} {tag_of(call)} ({call['id']}, {call['status']}, {call['error_code']})"


def _moment(text):
    return datetime.fromisoformat(text).timestamp() if text else float("inf")
