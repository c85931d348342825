"""The phrases that name a day. A rule gives the date, None if nothing is due then, or raises `Unclear`.

dateutil does the calendar's arithmetic. The phrases are found here, because a general parser fills in
whatever is missing ("at 3" becomes March) where this pack has to ask.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import date, timedelta

from dateutil.parser import parserinfo
from dateutil.relativedelta import relativedelta
from lib.numerals import CHINESE, ENGLISH, number

Rule = Callable[[re.Match[str], date], date | None]

_NAMES = parserinfo()
_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|(?-i:May)|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\b"
)
WEEKDAY = r"(?:(?:mon|tues|wednes|thurs|fri|satur|sun)day|(?-i:Mon|Tues?|Wed|Thu(?:rs?)?|Fri|Sat|Sun))\b"
_WEEK = r"(?:周|星期|礼拜)"
_CHINESE_WEEKDAY = rf"{_WEEK}(?P<weekday>[一二三四五六日天]|[1-7](?![\d:点]))"
_ORDINAL = r"(?P<day>\d{1,2})(?:st|nd|rd|th)?\b(?!:\d| ?[ap]\.?m\b)"
_YEAR = r"(?:,? (?P<year>20\d\d)\b)?"
_DAYS_AHEAD = {"day after tomorrow": 2, "tomorrow": 1, "大后天": 3, "后天": 2, "明": 1}
_WEEKS_AHEAD = {"next": 1, "下": 1, "下下": 2}
# Further back than this, a date with no year can only mean the next one.
_RECENT = timedelta(days=31)


class Unclear(Exception):
    """Its message is the question to ask, with `{}` for the words that were said."""


def weekday_in(match: re.Match[str]) -> int:
    name = match["weekday"]
    if name.isascii() and name.isalpha():
        return int(_NAMES.weekday(name[:3]) or 0)
    return 6 if name in "日天" else number(name) - 1


def _vague(match: re.Match[str], today: date) -> date:
    raise Unclear("Which day is “{}”?")


def _not_due(match: re.Match[str], today: date) -> None:
    return None


def _ahead(day: date, today: date) -> date:
    if day < today:
        raise Unclear(f"“{{}}” is {day}, before the meeting. Which day is meant?")
    return day


def _calendar_date(year: int | None, month: int, day: int, today: date) -> date:
    found = []
    for candidate in [year] if year else [today.year - 1, today.year, today.year + 1]:
        with suppress(ValueError):
            found.append(date(candidate, month, day))
    if not found:
        raise Unclear("“{}” is not in the calendar. Which day is meant?")
    return _ahead(next((each for each in found if each >= today - _RECENT), found[-1]), today)


def _written(match: re.Match[str], today: date) -> date:
    said = match["year"]
    year = {"今": today.year, "明": today.year + 1}.get(said) or (int(said) if said else None)
    month = _NAMES.month(match["month"]) or number(match["month"])
    return _calendar_date(year, month, number(match["day"]), today)


def _numeric(match: re.Match[str], today: date) -> date:
    first, second = int(match["first"]), int(match["second"])
    if first != second and max(first, second) <= 12:
        raise Unclear("Is “{}” day/month or month/day?")
    year = 2000 + int(match["year"]) % 100 if match["year"] else None
    return _calendar_date(year, min(first, second), max(first, second), today)


def _day_of_month(match: re.Match[str], today: date) -> date:
    day, which = number(match["day"]), match["which"]
    later = which.lower() in ("next", "下") if which else day < today.day
    month = today + relativedelta(months=int(later))
    return _calendar_date(month.year, month.month, day, today)


def _end_of_month(match: re.Match[str], today: date) -> date:
    return today + relativedelta(months=int(bool(match["next"])), day=31)


def _in_week(match: re.Match[str], today: date) -> date:
    weeks = _WEEKS_AHEAD.get(match["which"].lower(), 0)
    return _ahead(today + timedelta(weeks=weeks, days=weekday_in(match) - today.weekday()), today)


def coming_weekday(match: re.Match[str], today: date) -> date:
    day = today + relativedelta(weekday=weekday_in(match))
    if day == today and not match[0].lower().startswith("this"):
        raise Unclear("Is “{}” the day of the meeting, or a week later?")
    return day


def _counted(match: re.Match[str], today: date) -> date:
    days = 1 if match["unit"].lower() in ("day", "天") else 7
    return today + timedelta(days=days * number(match["count"]))


def _nearby(match: re.Match[str], today: date) -> date:
    return today + timedelta(days=next((n for word, n in _DAYS_AHEAD.items() if word in match[0].lower()), 0))


# The first rule to match a stretch of text takes it, so the longer phrases come first.
_RULES: list[tuple[str, Rule]] = [
    (rf"\b(?:last|since) (?:{WEEKDAY}|week|month)|(?<![早晚马线])上+个?{_WEEK}[一二三四五六日天]?", _not_due),
    (rf"(?<!by )(?<!before )\b(?:(?:next|this) )?(?:{WEEKDAY}|today|tomorrow|week|month)'s", _not_due),
    (rf"\b(?:every|each|after|(?:weeks?|days?) (?:from|before|after)) (?:next )?(?:{WEEKDAY}|week)", _vague),
    (rf"\b(?:{WEEKDAY}|week) after next|\bweeks? from tomorrow|\bweek of {_MONTH} {_ORDINAL}", _vague),
    (rf"\b{_MONTH} \d\d?(?: ?[-–] ?| or )\d\d?\b(?!:| ?[ap]m)|每个?{_WEEK}[一二三四五六日天]?", _vague),
    (r"(?<!\d)(?P<year>20\d\d)[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)(?!\d)", _written),
    (rf"\b(?P<month>{_MONTH})\.? (?:the )?{_ORDINAL}{_YEAR}", _written),
    (rf"(?<![:\d])\b(?:the )?{_ORDINAL} (?:of )?(?P<month>{_MONTH}){_YEAR}", _written),
    (rf"(?:(?P<year>20\d\d|今|明) ?年 ?)?(?P<month>{CHINESE}) ?月 ?(?P<day>{CHINESE}) ?[日号]", _written),
    (r"(?<![\w./])(?P<first>\d\d?)[-/.](?P<second>\d\d?)[-/.](?P<year>20\d\d|(?<=/)\d\d)\b", _numeric),
    # "24/7" and "1/2 of them" are no dates, so a short one needs a word that announces it.
    (
        r"(?:(?<=\bby )|(?<=\bon )|(?<=due )|(?<=before )|(?<=until )"
        r"|(?<![\w/])(?=[0-3]\d/[0-3]\d|[\d/]{3,5} ?之?前))"
        r"(?P<first>\d\d?)/(?P<second>\d\d?)(?P<year>)(?![\w/]| of\b)",
        _numeric,
    ),
    (rf"\b(?:the )?(?=\d+[a-z]){_ORDINAL} of (?P<which>this|next) month", _day_of_month),
    (rf"(?:(?P<which>[本这下])个?月)?(?P<day>{CHINESE})号(?![楼线房馆厅门机]|会议室)", _day_of_month),
    (r"\b(?:the )?end of (?:the |this |(?P<next>next ))?month", _end_of_month),
    (rf"{CHINESE}月[份初中底]|\b(?:by|in|before|until|early|mid|late|end of)[ -]{_MONTH}", _vague),
    (r"(?:(?P<next>下)个?|本|这个)?月[底末]", _end_of_month),
    (rf"\b(?P<weekday>{WEEKDAY}),? (?:of )?(?P<which>next|this) week", _in_week),
    (rf"\b(?P<which>next|this) week,? (?:on |by )?(?P<weekday>{WEEKDAY})", _in_week),
    (rf"\b(?P<which>next) (?P<weekday>{WEEKDAY})", _in_week),
    (rf"(?P<which>(?<!一)下下?|本|这)个?{_CHINESE_WEEKDAY}", _in_week),
    (rf"\b(?:this )?(?:coming )?(?P<weekday>{WEEKDAY})", coming_weekday),
    (_CHINESE_WEEKDAY, coming_weekday),
    (rf"\bthe (?=\d+[a-z]){_ORDINAL}(?P<which>)(?! (?!at\b|to\b|and\b|so\b)[a-z])", _day_of_month),
    (rf"\b(?:in|within) (?P<count>{ENGLISH}|a) (?P<unit>day|week)s?\b(?! or)", _counted),
    (rf"(?P<count>{CHINESE}) ?个?(?P<unit>天|{_WEEK})[之以]?[后内]", _counted),
    (
        r"\b(?:(?:the )?day after tomorrow|tomorrow|today|tonight|this (?:morning|afternoon|evening))\b",
        _nearby,
    ),
    (r"大?后天|[今明][天日晚早]", _nearby),
    (
        r"\b(?:some ?time |early |late |later |(?:the )?end of )?(?:next|this|the coming) "
        r"(?:week(?:end)?|month|quarter|year|sprint)\b"
        r"|\b(?:the )?end of (?:the )?(?:week|quarter|year|sprint)\b|\bthe weekend\b"
        r"|\b(?:some ?time|soon|asap|as soon as possible|later|eventually|at some point|eow)\b"
        r"|\b(?:in|within) (?:a few|a couple of|\w+) (?:\w+ )?(?:hour|day|week|month)s?\b"
        rf"|(?:下下?|本|这)个?(?:{_WEEK}末?|月|季度)|周末|月初|年底|尽快|回头|改天|稍后|近期|[过这][几两]天",
        _vague,
    ),
]
DAY_RULES = [(re.compile(pattern, re.IGNORECASE | re.ASCII), rule) for pattern, rule in _RULES]
