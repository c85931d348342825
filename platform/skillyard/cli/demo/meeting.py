"""The meeting that the demo processes: the sample, or the user's own."""

import datetime as dt
from dataclasses import dataclass
from pathlib import Path
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from tzlocal import get_localzone_name

from skillyard.errors import Invalid, TooLarge

SAMPLE = Path(__file__).with_name("sample_meeting.txt")
# A Wednesday. On another day the sample's "by Friday" could rightly come back as a question.
SAMPLE_DAY = dt.date(2027, 1, 6)
SAMPLE_ZONE = "Asia/Singapore"
MAX_CHARACTERS = 200_000


@dataclass(frozen=True)
class Meeting:
    title: str
    transcript: str
    meeting_date: str
    timezone: str


def read_meeting(file: Path | None, day: dt.date | None, zone: str | None) -> Meeting:
    try:
        zone = zone or (get_localzone_name() or "UTC" if file else SAMPLE_ZONE)
        today = dt.datetime.now(ZoneInfo(zone)).date()
    except (ZoneInfoNotFoundError, ValueError, OSError):
        problem = f"{zone!r} is not a time zone" if zone else "This machine's time zone is unclear"
        raise Invalid(f"{problem}. Give --timezone a name such as Europe/London.") from None
    if file:
        return Meeting(file.stem, _read(file), str(day or today), zone)
    return Meeting("Atlas weekly", _read(SAMPLE), str(day or SAMPLE_DAY), zone)


def _read(file: Path) -> str:
    try:
        with file.open(encoding="utf-8-sig") as opened:
            text = opened.read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise Invalid(f"Cannot read {file} ({error.strerror}). Give --transcript a text file.") from None
    except UnicodeDecodeError:
        raise Invalid(f"{file} is not UTF-8 text. Save it as UTF-8, and try again.") from None
    if not text.strip():
        raise Invalid(f"{file} is empty. Give --transcript a meeting's transcript or notes.")
    if len(text) > MAX_CHARACTERS:
        raise TooLarge(f"{file} has more than {MAX_CHARACTERS:,} characters. Give one meeting at a time.")
    return text
