"""Charges a request for a call and records it, or does neither."""

from dataclasses import replace

from skillyard.calls.admission.case import Case
from skillyard.calls.policies import approval
from skillyard.calls.undo import undos
from skillyard.errors import Code, Rejection
from skillyard.sdk.statuses import Status
from skillyard.store import transitions
from skillyard.store.records import Call


class _NotCharged(Exception):
    """Rolls back what was done beside an admission that did not go through."""


async def record(case: Case) -> Call:
    call, parent = case.call, case.parent_call
    if case.reservation or call.undoes:
        await _record_together(case, call)
    else:
        if case.parent and case.parent.on_queueing and call.status == Status.QUEUED:
            case.parent.on_queueing(call)
        key = case.submission.idempotency_key
        if not await transitions.admit(case.engine.pipeline, call, case.request, parent, idempotency_key=key):
            raise await why_not_charged(case)
    if call.has_ended:
        case.engine.announcer.ended(call)
    elif not parent:  # a parent's supervisor decides where its child runs
        case.engine.broker.publish(call)
    return call


async def record_for_approval(case: Case, seconds: float) -> Call:
    call = replace(case.call, status=Status.AWAITING_APPROVAL, needs_approval=True, cache_key=None)
    await _record_together(case, call, approval_seconds=seconds)
    return call


async def why_not_charged(case: Case) -> Rejection:
    request, reserved = case.request, 0
    if case.parent and not request.is_spent:
        now = await case.engine.requests.get(request.id)
        reserved = now.calls_reserved + (case.reservation.units if case.reservation else 0)
        if now.calls_used + reserved < request.max_calls:
            return Rejection(Code.CANCELLED, "The attempt that made this call is over.")
    counting = f", counting {reserved} kept for undos" if reserved else ""
    return Rejection(
        Code.BUDGET_EXCEEDED,
        f"This request has used all of its {request.max_calls} calls{counting}. "
        "Make no more: answer with what you have.",
        max_calls=request.max_calls,
    )


async def _record_together(case: Case, call: Call, approval_seconds: float | None = None) -> None:
    """Record the call with its approval, its undo or its draw on a reservation, or record nothing."""
    parent, plan, reservation = case.parent_call, case.submission.undo, case.reservation
    try:
        async with case.engine.database.transaction() as transaction:
            if parent and reservation:
                await transitions.arm(transaction, parent)
            if parent and call.undoes:
                await transitions.lock(transaction, [parent.id])  # before the request's row
                await undos.draw(transaction, call)
            if not await transitions.admit(
                transaction,
                call,
                case.request,
                parent,
                idempotency_key=case.submission.idempotency_key,
                approval_seconds=approval_seconds,
                reserve=reservation.units if reservation else 0,
            ):
                raise _NotCharged
            if plan and reservation:
                await undos.reserve(transaction, call, plan, reservation)
            if approval_seconds is not None:
                await approval.ask(transaction, call)
    except _NotCharged:
        raise await why_not_charged(case) from None
