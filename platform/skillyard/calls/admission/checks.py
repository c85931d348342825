"""Which version a call gets, and whether it may go that deep, with its undo."""

from dataclasses import replace

from skillyard.calls import arguments, permissions
from skillyard.calls.admission.case import Case
from skillyard.calls.requests import Request
from skillyard.calls.submissions import Submission
from skillyard.calls.undo import undos
from skillyard.common.scrubbing import Scrubber
from skillyard.errors import Code, Rejection
from skillyard.registry.catalog import Resolved
from skillyard.sdk.undo import Plan


async def resolve(case: Case) -> Resolved:
    call, catalog = case.call, case.engine.catalog
    parent = case.parent.skill if case.parent else None
    try:
        if draft := case.submission.unpublished:
            resolved = await catalog.resolve_unpublished(draft, case.request.pin)
        else:
            resolved = await catalog.resolve(
                call.skill, case.request.pin, version=case.submission.version, parent=parent
            )
    except Rejection as rejection:
        if rejection.code != Code.UNKNOWN_SKILL or parent or case.submission.version:
            raise
        nearest = await permissions.nearest_skills(catalog, call.skill, case.key, case.request)
        advice = f"Did you mean {' or '.join(nearest)}?" if nearest else "Use only the tools you were given."
        raise Rejection(rejection.code, f"{rejection} {advice}", suggestions=nearest) from None
    skill, manifest = resolved.skill, resolved.skill.manifest
    call.skill = skill.name
    call.version_id, call.version, call.effects = skill.id, skill.version, manifest.effects
    call.read_only, call.timeout_seconds = resolved.read_only, manifest.execute.timeout_seconds
    call.limited = bool(manifest.rate_limit or manifest.max_concurrency)
    return resolved


def require_depth(what: str, depth: int, request: Request) -> None:
    if depth > request.max_depth:
        message = f"{what} would run at depth {depth}, and this request allows {request.max_depth}."
        raise Rejection(Code.DEPTH_EXCEEDED, message, max_depth=request.max_depth)


async def reserve_undo(case: Case, plan: Plan) -> undos.Reservation:
    """A step is admitted only if its undo could be too."""
    assert case.parent
    call, request = case.call, case.request
    undo = await case.engine.catalog.resolve(plan["skill"], request.pin, parent=case.parent.skill)
    permissions.require_actions(plan["skill"], undo.actions, case.key, request)
    units, levels = undos.extent(undo)
    require_depth(f"The undo of {call.skill}", call.depth + levels - 1, request)
    if not plan["from_result"]:
        submission = Submission(skill=plan["skill"], arguments=plan["arguments"])
        try:
            await arguments.attach(
                case.engine, replace(call), submission.read(case.engine.settings), undo.skill, Scrubber()
            )
        except Rejection as rejection:
            raise Rejection(rejection.code, f"Its undo, {plan['skill']}, would fail: {rejection}") from None
    # Any more is refused all the same, and might not fit the column.
    return undos.Reservation(undos.seal(plan, case.inherited), min(units, request.max_calls))
