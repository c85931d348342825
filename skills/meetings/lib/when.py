"""Finds the one day and time that a sentence names, or the question that has to be asked."""

import datetime as dt
import re
from dataclasses import dataclass, field
from zoneinfo import ZoneInfo

from dateutil import tz
from lib.clocks import CLOCKS, read_clock
from lib.days import DAY_RULES, Unclear, coming_weekday, weekday_in

_PLAIN = str.maketrans("０１２３４５６７８９：／’", "0123456789:/'")
_DEADLINE_BEFORE = re.compile(r"(?:\b(?:by|before|until|due(?: on)?|no later than):? |最晚|截止到?)$", re.I)
_DEADLINE_AFTER = re.compile(r"(?:上午|中午|下午|晚上|下班)? ?[之以]?前(?![端台往])|(?<=内)")
_END_OF_DAY = re.compile(r"\b(?:(?:the )?end of (?:the )?day|eod|cob)\b|下班前", re.IGNORECASE)
_ABOUT_THE_PAST = re.compile(
    r"\b(?:we|I|you|they|he|she|that|which) (?:\w+(?<!e)ed|agreed|found|saw|had|got|sent|met|was|were)\b",
    re.I,
)
_NOT_THEN = re.compile(r"\b(?:not(?: on)?|instead of|except|after) $", re.IGNORECASE)
_AFTERWARDS = re.compile(r"[之以]后|不行")
_OTHER_ZONE = re.compile(
    r"\b(?:UTC|GMT|BST|CES?T|IST|JST|SGT|AE[SD]T|[ECMP][SD]?T|Eastern|Central|Pacific)\b"
    r"|\b(?:[A-Z]\w+|your|their) time\b|(?:北京|美东|美西|伦敦|纽约|东京|当地)时间"
)
_JOINING_BEFORE = re.compile(
    r"(?:\b(?:due )?(?:by|before|until|due|on|at|for|from|around|no later than):? |最晚|截止到?|定?[在于])$",
    re.I,
)
_JOINING_AFTER = re.compile(
    r"(?: (?:in the )?(?:morning|afternoon|evening|night)\b|上午|中午|下午|晚上|下班)?", re.I
)


@dataclass
class When:
    date: dt.date | None = None
    at: dt.datetime | None = None
    minutes: int | None = None
    deadline: bool = False
    questions: list[str] = field(default_factory=list)
    spans: list[tuple[int, int]] = field(default_factory=list)


def find_when(sentence: str, today: dt.date, zone: ZoneInfo) -> When:
    return _Reading(sentence, today, zone).when


class _Reading:
    def __init__(self, sentence: str, today: dt.date, zone: ZoneInfo) -> None:
        self.sentence = self.unread = sentence.translate(_PLAIN)
        self.when = When()
        self.when.date = self._day(today)
        clock = self._clock()
        if clock and self.when.date:
            self._place(dt.datetime.combine(self.when.date, clock, zone))
        elif clock and not self.when.questions:
            self.when.questions.append(f"On which day at {clock:%H:%M}?")

    def _day(self, today: dt.date) -> dt.date | None:
        days: set[dt.date] = set()
        for pattern, rule in DAY_RULES:
            for match in pattern.finditer(self.unread):
                try:
                    # In "Friday, 8 January" the weekday only confirms the date.
                    confirms = rule is coming_weekday and any(d.weekday() == weekday_in(match) for d in days)
                    day = None if confirms else rule(match, today)
                    if day:
                        self._check_context(match)
                        days.add(day)
                    self._take(match, used=bool(day or confirms))
                except Unclear as unclear:
                    self._ask(unclear, match)
        if closing := _END_OF_DAY.search(self.unread):
            self._take(closing, used=True)
            self.when.deadline = True
            days = days or {today}
        if len(days) > 1:
            self.when.questions.append(f"Which day is it: {' or '.join(map(str, sorted(days)))}?")
        return days.pop() if days and not self.when.questions else None

    def _clock(self) -> dt.time | None:
        clocks: set[dt.time] = set()
        asked = len(self.when.questions)
        for pattern in CLOCKS:
            for match in pattern.finditer(self.unread):
                try:
                    clock, self.when.minutes = read_clock(match, self.sentence)
                    clocks.add(clock)
                    self._take(match, used=True)
                except Unclear as unclear:
                    self._ask(unclear, match)
        if len(clocks) > 1:
            self.when.questions.append(
                f"Which time is it: {' or '.join(f'{c:%H:%M}' for c in sorted(clocks))}?"
            )
        return clocks.pop() if clocks and len(self.when.questions) == asked else None

    def _place(self, at: dt.datetime) -> None:
        named = _OTHER_ZONE.search(self.sentence)
        if named and named[0] != at.tzname() and (named[0], str(at.tzinfo)) != ("北京时间", "Asia/Shanghai"):
            self.when.questions.append(f"What is {at:%H:%M} “{named[0]}” in {at.tzinfo}?")
        elif not tz.datetime_exists(at) or tz.datetime_ambiguous(at):
            self.when.questions.append(f"The clocks change at {at:%H:%M on %Y-%m-%d}. What time is meant?")
        else:
            self.when.at = at

    def _check_context(self, match: re.Match[str]) -> None:
        before = self.sentence[: match.start()]
        if _NOT_THEN.search(before) or _AFTERWARDS.match(self.sentence, match.end()):
            raise Unclear("Which day is it, if not “{}” itself?")
        if _ABOUT_THE_PAST.search(re.split(r"[,;]|'ll|will|let's", before, flags=re.I)[-1]) and not (
            _DEADLINE_BEFORE.search(before) or re.match(r"tomorrow|next|in ", match[0], re.I)
        ):
            raise Unclear("Is “{}” when this is due, or when something happened?")

    def _ask(self, unclear: Unclear, match: re.Match[str]) -> None:
        self.when.questions.append(str(unclear).format(match[0]))
        self._take(match, used=False)

    def _take(self, match: re.Match[str], *, used: bool) -> None:
        """Hide the phrase from later rules and, if it was used, note it with the words that join it on."""
        start, end = match.span()
        self.unread = self.unread[:start] + "\0" * (end - start) + self.unread[end:]
        if not used:
            return
        before = self.sentence[:start]
        due = _DEADLINE_AFTER.match(self.sentence, end)
        self.when.deadline |= bool(due or _DEADLINE_BEFORE.search(before))
        lead, tail = _JOINING_BEFORE.search(before), due or _JOINING_AFTER.match(self.sentence, end)
        self.when.spans.append((lead.start() if lead else start, tail.end() if tail else end))
