"""Reads and writes timestamps and durations, and takes them apart."""

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from fractions import Fraction
from zoneinfo import ZoneInfo

from skillyard.manifest.cel.values import SECOND, CelError, Duration, Timestamp

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_OFFSET = r"([01]\d|2[0-3]):([0-5]\d)"
_RFC_3339 = re.compile(rf"(\d{{4}}-\d\d-\d\d[T ]\d\d:\d\d:\d\d)(?:\.(\d+))?(Z|[+-]{_OFFSET})", re.ASCII)
_UNITS = {"ns": 1, "us": 10**3, "µs": 10**3, "ms": 10**6, "s": SECOND, "m": 60 * SECOND, "h": 3600 * SECOND}
_AMOUNT = rf"([0-9]++\.?[0-9]*+|\.[0-9]++)({'|'.join(_UNITS)})"

TIMESTAMP_PARTS: dict[str, Callable[[datetime], int]] = {
    "getFullYear": lambda time: time.year,
    "getMonth": lambda time: time.month - 1,
    "getDate": lambda time: time.day,
    "getDayOfMonth": lambda time: time.day - 1,
    "getDayOfWeek": lambda time: time.isoweekday() % 7,
    "getDayOfYear": lambda time: time.timetuple().tm_yday - 1,
    "getHours": lambda time: time.hour,
    "getMinutes": lambda time: time.minute,
    "getSeconds": lambda time: time.second,
    "getMilliseconds": lambda time: time.microsecond // 1000,
}
# Each takes a duration's length in nanoseconds. Only the last is a remainder; the others are totals.
DURATION_PARTS: dict[str, Callable[[int], int]] = {
    "getHours": lambda length: length // _UNITS["h"],
    "getMinutes": lambda length: length // _UNITS["m"],
    "getSeconds": lambda length: length // SECOND,
    "getMilliseconds": lambda length: length % SECOND // _UNITS["ms"],
}


def read_timestamp(text: str) -> Timestamp:
    if not (match := _RFC_3339.fullmatch(text.upper())):
        raise CelError("a timestamp is written with its offset, as in 2030-01-31T09:00:00Z")
    seconds = (datetime.fromisoformat(match[1] + match[3]) - _EPOCH) // timedelta(seconds=1)
    return Timestamp(seconds * SECOND + int((match[2] or "")[:9].ljust(9, "0")))


def read_duration(text: str) -> Duration:
    if not re.fullmatch(rf"[+-]?(?:0|(?:{_AMOUNT})+)", text):
        raise CelError("a duration is written in h, m, s, ms, us and ns, as in 1h30m")
    length = sum(int(Fraction(amount) * _UNITS[unit]) for amount, unit in re.findall(_AMOUNT, text))
    return Duration(-length if text[0] == "-" else length)


def write_timestamp(timestamp: Timestamp) -> str:
    whole = _local(timestamp, "UTC").replace(tzinfo=None).isoformat(timespec="seconds")
    return f"{whole}{_fraction(timestamp.nanoseconds)}Z"


def write_duration(duration: Duration) -> str:
    length = abs(duration.nanoseconds)
    return f"{'-' * (duration.nanoseconds < 0)}{length // SECOND}{_fraction(length)}s"


def timestamp_part(name: str, timestamp: Timestamp, zone: str = "UTC") -> int:
    return TIMESTAMP_PARTS[name](_local(timestamp, zone))


def duration_part(name: str, duration: Duration) -> int:
    return DURATION_PARTS[name](abs(duration.nanoseconds)) * (-1 if duration.nanoseconds < 0 else 1)


def _local(timestamp: Timestamp, zone: str) -> datetime:
    time = _EPOCH + timedelta(microseconds=timestamp.nanoseconds // 1000)
    if zone == "UTC":
        return time
    if fixed := re.fullmatch(rf"([+-]?){_OFFSET}", zone, re.ASCII):
        offset = timedelta(hours=int(fixed[2]), minutes=int(fixed[3]))
        return time - offset if fixed[1] == "-" else time + offset
    try:
        return time.astimezone(ZoneInfo(zone))
    except (LookupError, OSError, ValueError, TypeError, ImportError):
        raise CelError("there is no such time zone; write one as Asia/Tokyo or +09:00") from None


def _fraction(nanoseconds: int) -> str:
    return f".{nanoseconds % SECOND:09}".rstrip("0").rstrip(".")
