"""Undoes the finished steps of a parent that did not succeed: the latest first, one at a time.

All that it knows is in Postgres, so any process may take the next move, and two may try at once.
"""

from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING

from skillyard.auth.keys import Key
from skillyard.calls import effects
from skillyard.calls.admission import Parent
from skillyard.calls.edits import Edit, editing
from skillyard.calls.requests import DEFAULT_DEADLINE_SECONDS
from skillyard.calls.submissions import Submission
from skillyard.calls.undo import undos
from skillyard.common.scrubbing import Scrubber
from skillyard.sdk.statuses import Status
from skillyard.store import lookups
from skillyard.store.records import Call, Outcome, Undoing

if TYPE_CHECKING:
    from skillyard.server.engine import Engine

_WAIT_FOR_A_PERSON = "Do not try again: tell the user that a person must settle it."


async def advance(engine: "Engine", call: Call) -> tuple[Call, list[Call]]:
    """Take the moves that can be taken now. Gives the call, and the open children that it waits for."""
    while True:
        async with editing(engine, call) as edit:
            if edit.call.undoing != Undoing.UNDER_WAY:
                return edit.call, []
            children = await lookups.where(edit.transaction, "parent_id = %(id)s", {"id": call.id})
            if waited_for := [child for child in children if not child.has_ended]:
                return edit.call, waited_for
            move = await _next_move(edit, children)
            if isinstance(move, Call):
                return move, []
            plan = await undos.plan_of(edit.transaction, move)
        # The step's result may be large, so it is read with no lock held.
        step, limit = await lookups.brief(engine.database, move.id), engine.settings.max_arguments_bytes
        submission, secrets = await undos.submission_for(engine.database, step, plan, limit)
        if not (undo := await _admit(engine, edit.call, submission, secrets)).has_ended:
            return edit.call, [undo]


async def _next_move(edit: Edit, children: list[Call]) -> undos.Step | Call:
    """The step to undo or, if there is none that can be, the call once it has been ended."""
    assert edit.call.held_outcome
    outcome = Outcome.parse(edit.call.held_outcome)
    if outcome.error is None:
        return await edit.finish_undoing(outcome)
    by_id = {str(child.id): child for child in children}
    cause = by_id.get(outcome.error.details.get("child", {}).get("id"))
    if outcome.status == Status.OUTCOME_UNKNOWN and cause and cause.status != Status.OUTCOME_UNKNOWN:
        outcome = effects.after_child_settled(edit.call, outcome.error, cause)

    steps = await undos.finished_steps(edit.transaction, edit.call)
    step = next((step for step in steps if not step.undone), None)
    doubtful = [child for child in children if child.status == Status.OUTCOME_UNKNOWN]
    unknown = max(doubtful, key=lambda child: child.held_outcome is not None, default=None)
    # With no undos of its own, it still passes a child's pause up, or an outer step would be undone first.
    if unknown and (unknown.held_outcome or await undos.any_under(edit.transaction, edit.call)):
        trouble = f"Undoing is paused until the outcome of {unknown.skill}, call {unknown.id}, is resolved."
    elif step and step.undo_id:
        error = by_id[str(step.undo_id)].error
        assert error
        trouble = (
            f"{step.undo_skill} could not undo {step.skill} ({error.code}). Undoing is paused until that step "
            "is reversed by hand and this call is resolved as not having happened."
        )
    else:
        return step or await edit.finish_undoing(undos.reported(outcome, steps))
    assert outcome.error
    stuck = Outcome(Status.OUTCOME_UNKNOWN, error=replace(outcome.error, retryable=False))
    return await edit.pause_undoing(undos.reported(stuck, steps, f"{trouble} {_WAIT_FOR_A_PERSON}"))


async def _admit(engine: "Engine", call: Call, submission: Submission, secrets: Scrubber) -> Call:
    assert call.version_id
    request = await engine.requests.get(call.request_id)
    # A revoked key's undo is refused like any of its calls, which puts it on record for a person.
    key = await engine.keys.get(call.key_id) or Key(call.key_id, call.caller, frozenset(), ())
    # The deadline may be the very thing that ended the parent.
    seconds = max(request.deadline_seconds, DEFAULT_DEADLINE_SECONDS)
    with_time = replace(call, deadline=call.read_at + timedelta(seconds=seconds))
    parent = Parent(with_time, await engine.catalog.version(call.version_id), secrets, start_by=None)
    undo = await engine.admission.admit(key, request, submission, parent)
    if undo.status == Status.QUEUED and undo.published_at:
        engine.broker.publish(undo)
    return undo
