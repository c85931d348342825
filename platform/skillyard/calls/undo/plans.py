"""An undo's plan: how much of the budget it needs, the call that it becomes, and how it is reported."""

import json
from dataclasses import replace
from functools import cache, partial
from typing import Any

from skillyard.calls.submissions import Submission
from skillyard.common import offload
from skillyard.common.scrubbing import MASK, Scrubber, Sealed
from skillyard.errors import Invalid
from skillyard.manifest.schemas.nodes import spell
from skillyard.manifest.version import SkillVersion
from skillyard.registry.catalog import Resolved
from skillyard.sdk.jsonvalues import dumps, require_size
from skillyard.sdk.undo import Plan
from skillyard.store import values
from skillyard.store.database import Queries, Row
from skillyard.store.records import Call, Error, Outcome
from skillyard.store.undos import UndoableStep

MAX_STEPS_LISTED = 100


def extent(resolved: Resolved) -> tuple[int, int]:
    """The calls and the levels that a skill takes if each of its steps or `uses`, and theirs, runs once."""
    by_name = {skill.name: skill for skill in resolved.reach}

    @cache
    def below(skill: SkillVersion) -> tuple[int, int]:
        names = (use.partition("@")[0] for use in skill.manifest.execute.derived_uses or skill.manifest.uses)
        children = [below(by_name[name]) for name in names if name in by_name]
        children += [(1, 1)] * len(skill.manifest.execute.parts)
        return 1 + sum(calls for calls, _ in children), 1 + max((deep for _, deep in children), default=0)

    return below(resolved.skill)


async def submission_for(
    queries: Queries, step: Call, row: Row, max_bytes: int
) -> tuple[Submission, Scrubber]:
    """The call that undoes a step, with the step's result put into its arguments."""
    sealed = Sealed.parse(row["plan"])
    plan: Plan = json.loads(sealed.arguments)
    submission = Submission(skill=plan["skill"], arguments=None, undoes=step.id)
    if row["original_arguments"] and (name := _outdated(plan, row["original_arguments"], row["arguments"])):
        submission.problem = (
            f"An approver edited the arguments of {step.skill} after this undo's {name} was fixed, "
            "so it may not reverse what was done."
        )
    elif not plan["from_result"]:
        submission.arguments = plan["arguments"]
    else:
        try:
            filled = await values.from_result(queries, step, partial(_filled, plan, step.skill, max_bytes))
            submission.arguments = json.loads(filled)
        except Invalid as problem:
            submission.problem = f"{problem}."
        except offload.Stopped as stop:
            submission.problem = f"The result of {step.skill} could not be read: {stop}."
    return submission, Scrubber(sealed.values)


def _filled(plan: Plan, skill: str, max_bytes: int, stored: bytes) -> str:
    result = json.loads(stored)
    for place, path in plan["from_result"]:
        try:
            _follow(plan["arguments"], place[:-1])[place[-1]] = _follow(result, path)
        except (LookupError, TypeError):
            raise Invalid(f"The result of {skill} has no {spell(tuple(path))} to undo it by") from None
    require_size(text := dumps(plan["arguments"]), "arguments", max_bytes)
    return text


def reported(outcome: Outcome, steps: list[UndoableStep], trouble: str = "") -> Outcome:
    """The outcome, saying what was undone and what was not."""
    if outcome.error is None or not (steps or trouble):
        return outcome
    sentences = [outcome.error.message, trouble]
    for undone, heading in ((True, "Undone"), (False, "Not undone")):
        if names := dict.fromkeys(step.skill for step in steps if step.undone == undone):
            sentences.append(f"{heading}: {', '.join(names)}.")
    listed = [
        {
            "id": str(step.id),
            "skill": step.skill,
            "undone": step.undone,
            "undo_id": step.undo_id and str(step.undo_id),
            "undone_by": step.undone_by,
        }
        for step in steps[:MAX_STEPS_LISTED]
    ]
    details = {**outcome.error.details, "undo": listed}
    message = " ".join(filter(None, sentences))
    return replace(outcome, error=Error(outcome.error.code, message, outcome.error.retryable, details))


def _outdated(plan: Plan, asked_text: str, approved_text: str) -> str | None:
    """An argument of the undo that may have been worked out from a value that the approver then changed."""
    asked, approved = json.loads(asked_text), json.loads(approved_text)
    if asked == approved and MASK not in approved_text:
        return None
    from_result = [place for place, _ in plan["from_result"]]
    for name, value in plan["arguments"].items():
        is_kept = name in approved and approved[name] == asked.get(name) == value
        if not (is_kept or [name] in from_result):
            return name
    return None


def _follow(value: Any, path: list[str | int]) -> Any:
    for key in path:
        if isinstance(value, str):
            raise TypeError
        value = value[key]
    return value
