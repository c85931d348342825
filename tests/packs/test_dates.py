from datetime import date
from zoneinfo import ZoneInfo

import pytest

from support.packs import load

WEDNESDAY = date(2026, 12, 30)


def when(words, today=WEDNESDAY, zone="Asia/Shanghai"):
    return load("meetings", "lib/when.py").find_when(words, today, ZoneInfo(zone))


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("next Tuesday at 3 pm", "2027-01-05 15:00"),
        ("at 3 p.m. on Tuesday next week", "2027-01-05 15:00"),
        ("next Friday", "2027-01-08"),
        ("by Friday", "2027-01-01"),
        ("this Wednesday at noon", "2026-12-30 12:00"),
        ("tomorrow 10:30", "2026-12-31 10:30"),
        ("tomorrow at 3:30pm", "2026-12-31 15:30"),
        ("tomorrow at 10.30 am", "2026-12-31 10:30"),
        ("tomorrow at 12 am", "2026-12-31 00:00"),
        ("tomorrow afternoon at three", "2026-12-31 15:00"),
        ("tonight at 8", "2026-12-30 20:00"),
        ("the day after tomorrow at 14:00", "2027-01-01 14:00"),
        ("Jan 5th", "2027-01-05"),
        ("Jan. 5 at 9 am", "2027-01-05 09:00"),
        ("the 5th of March", "2027-03-05"),
        ("Friday, 8 January 2027", "2027-01-08"),
        ("December 30", "2026-12-30"),
        ("2027-02-03 09:15", "2027-02-03 09:15"),
        ("by 13/02", "2027-02-13"),
        ("on 2/13/2027", "2027-02-13"),
        ("by the 15th", "2027-01-15"),
        ("in two weeks", "2027-01-13"),
        ("by the end of next month", "2027-01-31"),
        ("by EOD", "2026-12-30"),
        ("by EOD Friday", "2027-01-01"),
        ("Monday's figures by Thursday", "2026-12-31"),
        ("the bug from last Friday by tomorrow", "2026-12-31"),
        ("下周二下午三点", "2027-01-05 15:00"),
        ("下下周一", "2027-01-11"),
        ("明天上午十点半", "2026-12-31 10:30"),
        ("明天１０：３０", "2026-12-31 10:30"),
        ("明晚八点一刻", "2026-12-31 20:15"),
        ("后天中午一点", "2027-01-01 13:00"),
        ("星期五下午3:30", "2027-01-01 15:30"),
        ("周五十五点二十分", "2027-01-01 15:20"),
        ("1月5日", "2027-01-05"),
        ("一月二十五号", "2027-01-25"),
        ("2027年3月1日上午9点", "2027-03-01 09:00"),
        ("下个月5号", "2027-01-05"),
        ("三天后", "2027-01-02"),
        ("月底前", "2026-12-31"),
        ("明天早一点到3号会议室", "2026-12-31"),
        ("确认一下周五的安排", "2027-01-01"),
        ("北京时间明天下午两点", "2026-12-31 14:00"),
    ],
)
def test_a_clear_phrase_is_resolved_against_the_meetings_day(words, expected):
    found = when(words)
    assert found.questions == []
    assert (f"{found.at:%Y-%m-%d %H:%M}" if found.at else str(found.date)) == expected


@pytest.mark.parametrize(
    ("words", "asks"),
    [
        ("sometime next week", "Which day is “sometime next week”?"),
        ("at 3", "a.m. or p.m."),
        ("tomorrow at 3:30", "a.m. or p.m."),
        ("at 3 pm", "On which day"),
        ("01/02", "day/month or month/day"),
        ("by 1/2 at 3 pm", "day/month or month/day"),
        ("03.04.2027", "day/month or month/day"),
        ("on Wednesday", "or a week later"),
        ("February 30", "not in the calendar"),
        ("December 21", "before the meeting"),
        ("Thursday, January 8", "2026-12-31 or 2027-01-08"),
        ("Thursday or Friday", "2026-12-31 or 2027-01-01"),
        ("a week from Friday", "Which day"),
        ("every Monday at 9 am", "Which day"),
        ("the week of January 11", "Which day"),
        ("by March", "Which day"),
        ("not on Friday", "Which day"),
        ("fix what we found on Monday", "when something happened"),
        ("tomorrow at 3 pm PST", "in Asia/Shanghai"),
        ("tomorrow at half past 3 pm", "What time exactly"),
        ("tomorrow at midnight", "start of that day"),
        ("tomorrow at 25:00", "not a time of day"),
        ("下周找个时间", "Which day is “下周”?"),
        ("明天三点", "a.m. or p.m."),
        ("明天晚上十二点", "a.m. or p.m."),
        ("本周一", "before the meeting"),
        ("下个月底或者周五", "Which day"),
        ("周五之后", "Which day"),
    ],
)
def test_an_unclear_phrase_becomes_a_question_and_no_time(words, asks):
    found = when(words)
    assert found.at is None
    assert len(found.questions) == 1
    assert asks in found.questions[0]


@pytest.mark.parametrize(
    "words",
    [
        "look at 3 options",
        "24/7 support",
        "1/2 of the users",
        "version 1.2",
        "we may 2x it",
        "快一点，有三点建议",
    ],
)
def test_a_number_that_is_no_date_is_left_alone(words):
    found = when(words)
    assert (found.date, found.questions) == (None, [])


@pytest.mark.parametrize(
    ("words", "start", "minutes"),
    [
        ("tomorrow 2-3 pm", "14:00", 60),
        ("tomorrow from 11 to 1 pm", "11:00", 120),
        ("tomorrow 14:00–14:45", "14:00", 45),
        ("tomorrow 2:30-3:00 pm", "14:30", 30),
        ("明天下午两点到三点半", "14:00", 90),
    ],
)
def test_a_stretch_gives_its_start_and_length(words, start, minutes):
    found = when(words)
    assert (f"{found.at:%H:%M}", found.minutes) == (start, minutes)


def test_the_offset_is_that_of_the_day_named_and_a_skipped_hour_is_asked_about():
    friday = date(2027, 3, 12)
    assert when("Monday at 9 am", friday, "America/New_York").at.isoformat() == "2027-03-15T09:00:00-04:00"
    assert "clocks change" in when("Sunday at 2:30 am", friday, "America/New_York").questions[0]
