"""The phrases that name a time of day, or a stretch such as "2-3 pm"."""

import re
from datetime import time

from lib.days import WEEKDAY, Unclear
from lib.numerals import CHINESE, ENGLISH, number

_MERIDIEM = r"[ap]\.?m\b\.?"
_MORNING = r"\bmorning\b|上午|早上|早晨|凌晨|[今明]早"
_EVENING = r"\b(?:evening|tonight|night)\b|晚上|傍晚|[今明]晚"
_AFTERNOON = r"\bafternoon\b|下午"
_CHINESE_PERIOD = r"上午|早上|早晨|凌晨|中午|下午|傍晚|晚上"
_CHINESE_MINUTE = rf"半|[一三]刻|{CHINESE}分?|整|钟"
_HOUR = rf"(?<![\w:.])(?P<hour>{ENGLISH})(?:[:.](?P<minute>\d\d)(?::00)?)?"
_UNTIL = r" ?(?:[-–~到至]|to|until) ?"
# A masked day stands for "\0" here: "三点" is a time after a day, and "three points" elsewhere.
_PATTERNS = [
    rf"{_HOUR} ?(?P<period>{_MERIDIEM})?{_UNTIL}(?P<end_hour>\d\d?)(?:[:.](?P<end_minute>\d\d))?"
    rf" ?(?P<end_period>{_MERIDIEM})",
    rf"(?:(?P<period>{_CHINESE_PERIOD}) ?)?(?<![\d:])(?P<hour>\d\d?):(?P<minute>\d\d)(?::00)?"
    rf"(?!\d| ?{_MERIDIEM})(?:{_UNTIL}(?P<end_hour>\d\d?):(?P<end_minute>\d\d))?",
    rf"{_HOUR} ?(?P<period>{_MERIDIEM})",
    rf"(?:(?P<period>{_CHINESE_PERIOD}) ?|(?<=\0)|(?<=\0 )|(?=.{{1,3}}点(?:半|钟|整|之?前|开|见)))"
    rf"(?P<hour>{CHINESE}) ?[点时](?P<minute>{_CHINESE_MINUTE})?"
    rf"(?:{_UNTIL}(?P<end_period>{_CHINESE_PERIOD})?(?P<end_hour>{CHINESE})点(?P<end_minute>{_CHINESE_MINUTE})?)?",
    r"\b(?P<hour>noon|midday|midnight)\b",
    rf"{_HOUR} o'clock",
    rf"(?:(?<=\bat )|(?<=\bby )|(?<=around )|(?<=\0 )){_HOUR}"
    rf"(?=[,.!?]?$|, | \0| (?:on|in|to|for|with|and|or|so|if|then|sharp|{WEEKDAY})\b)",
]
CLOCKS = [re.compile(pattern, re.IGNORECASE | re.ASCII) for pattern in _PATTERNS]
_SPOKEN = re.compile(
    r"\b(?:half|quarter|five|ten|twenty) (?:past|to) $|\b(?:after|between \w+ and|\d or) $", re.IGNORECASE
)


def read_clock(match: re.Match[str], sentence: str) -> tuple[time, int | None]:
    """The time, and the minutes until the end where one was named."""
    said = match.groupdict()
    if _SPOKEN.search(sentence[: match.start()]):
        raise Unclear("What time exactly is meant by “{}” here?")
    if said["hour"].lower() == "midnight":
        raise Unclear("Is “{}” at the start of that day, or at its end?")
    if said["hour"].lower() in ("noon", "midday"):
        return time(12), None
    period = said.get("period") or said.get("end_period") or sentence
    start = _minutes(said["hour"], said["minute"], period)
    if not said.get("end_hour"):
        return time(*divmod(start, 60)), None
    end = _minutes(said["end_hour"], said["end_minute"], said.get("end_period") or period)
    if start > end and not said.get("period") and said.get("end_period"):
        start -= 12 * 60  # "11-1 pm"
    if not 0 <= start < end:
        raise Unclear("When does “{}” start and end?")
    return time(*divmod(start, 60)), end - start


def _minutes(hour_text: str, minute_text: str | None, period: str) -> int:
    hour, minute = number(hour_text), _minute(minute_text)
    if hour > 23 or minute > 59:
        raise Unclear("“{}” is not a time of day. What time is meant?")
    return _hour_of_day(hour, period, hour_text.startswith("0"), minute_text) * 60 + minute


def _minute(text: str | None) -> int:
    named = {"": 0, "整": 0, "钟": 0, "半": 30, "一刻": 15, "三刻": 45}
    text = text or ""
    return named[text] if text in named else number(text.removesuffix("分"))


def _hour_of_day(hour: int, period: str, padded: bool, minute_text: str | None) -> int:
    if hour > 12 or hour == 0:
        return hour
    if re.fullmatch(_MERIDIEM, period, re.IGNORECASE):
        return hour % 12 + (12 if period[0] in "pP" else 0)
    if period == "中午":
        return hour if hour > 10 else hour + 12
    morning, afternoon, evening = (
        bool(re.search(words, period, re.IGNORECASE)) for words in (_MORNING, _AFTERNOON, _EVENING)
    )
    if afternoon and not morning:
        return hour % 12 + 12
    if evening and not morning and 5 <= hour < 12:
        return hour + 12
    if morning and not (afternoon or evening) and hour < 12:
        return hour
    # "10:30" and "03:00" read as a 24-hour clock; "3:30" and "at 10" could be either half of the day.
    if not evening and minute_text not in (None, "整", "钟") and (padded or hour >= 8):
        return hour
    raise Unclear("Is “{}” a.m. or p.m.?")
