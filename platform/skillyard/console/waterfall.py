"""Places a request's calls on one time axis, in percent of its width."""

from bisect import bisect_right
from dataclasses import dataclass
from datetime import datetime
from itertools import accumulate, pairwise

from skillyard.console import formats
from skillyard.store.records import Call

# An hour's wait for a person would squeeze everything else into a hairline, so such a stretch is folded.
FOLD_SECONDS = 10
FOLD_SHARE = 0.12


@dataclass(frozen=True, slots=True)
class Span:
    left: float
    width: float


@dataclass(frozen=True, slots=True)
class Bar:
    call: Call
    waiting: Span | None
    running: Span | None


@dataclass(frozen=True, slots=True)
class Waterfall:
    bars: list[Bar]
    folds: list[tuple[Span, str]]
    seconds: float


def waterfall(calls: list[Call]) -> Waterfall:
    """Each call comes after its parent, and siblings in the order they were made."""
    moments = sorted({moment for call in calls for moment in _moments(call) if moment})
    gaps = [(later - earlier).total_seconds() for earlier, later in pairwise(moments)]
    unfolded = sum(gap for gap in gaps if gap <= FOLD_SECONDS)
    folded = {at for at, gap in enumerate(gaps) if gap > max(FOLD_SECONDS, 5 * unfolded)}
    folded = {at for at in folded if not _was_running(calls, moments[at], moments[at + 1])}
    rest = sum(gap for at, gap in enumerate(gaps) if at not in folded)
    widths = [FOLD_SHARE * (rest or 1) if at in folded else gap for at, gap in enumerate(gaps)]
    scale = 100 / (sum(widths) or 1)
    places = [place * scale for place in accumulate(widths, initial=0.0)]

    def span(start: datetime, end: datetime) -> Span:
        left, right = (places[bisect_right(moments, moment) - 1] for moment in (start, end))
        width = max(right - left, 0.8)
        return Span(round(min(left, 100 - width), 2), round(width, 2))

    bars = []
    for call in sorted(calls, key=lambda call: (*call.ancestors, call.id)):
        created, started, ended = _moments(call)
        bars.append(Bar(call, span(created, started or ended), span(started, ended) if started else None))
    folds = [(span(moments[at], moments[at + 1]), formats.duration(gaps[at])) for at in sorted(folded)]
    return Waterfall(bars, folds, sum(gaps))


def _moments(call: Call) -> tuple[datetime, datetime | None, datetime]:
    return call.created_at, call.started_at, call.finished_at or call.read_at


def _was_running(calls: list[Call], start: datetime, end: datetime) -> bool:
    """Whether a call was running in this stretch, other than one that waited for its children."""
    spanning = [call for call in calls if call.created_at <= start and _moments(call)[2] >= end]
    parents = {call.parent_id for call in spanning}
    return any(call.started_at and call.started_at <= start and call.id not in parents for call in spanning)
