from datetime import date

import pytest

from skillyard import SkillError
from support.packs import load

TURNS = [
    ("Maya Chen", "Thanks for joining. I'll send the revised budget by Friday."),
    ("Tom", "We decided to ship without exports. Let's hold the design review next Tuesday at 3 pm."),
    ("李娜", "我下周四下午三点前提交测试报告。"),
]


def extract(transcript, zone="Asia/Shanghai"):
    skill = load("meetings", "extract_actionable_items.py").extract_actionable_items
    return skill(None, transcript, date(2027, 1, 6), zone)


def items(transcript):
    return [(item.owner, item.task, item.when()) for item in extract(transcript).items]


def written(form, joint="\n"):
    return joint.join(form.format(n=n, who=who, said=said) for n, (who, said) in enumerate(TURNS, 1))


CLEAN = written("{who}: {said}")


def test_items_come_with_owner_and_date_and_decisions_apart():
    assert items(CLEAN) == [
        ("Maya Chen", "Send the revised budget", "by Fri 2027-01-08"),
        (None, "Hold the design review", "Tue 2027-01-12 15:00"),
        ("李娜", "提交测试报告", "by Thu 2027-01-14 15:00"),
    ]
    assert extract(CLEAN).decisions == ["We decided to ship without exports."]
    assert extract(CLEAN).speakers == ["Maya Chen", "Tom", "李娜"]


SAVED = {
    "bom and crlf": "\ufeff" + written("{who}: {said}", "\r\n"),
    "colour codes and padding": written("\x1b[32m{who}: {said}\x1b[0m\0"),
    "cr": written("{who}: {said}", "\r"),
    "full-width colon": written("{who}：{said}"),
    "bullets": written("• {who}: {said}"),
    "numbered and bold": written("{n}. **{who}:** {said}"),
    "stamp before": written("[00:0{n}:00] {who}: {said}"),
    "bare stamp before": written("10:0{n} {who}: {said}"),
    "stamp after": written("{who} (00:0{n}:00): {said}"),
    "speaker above": written("{who}  0:0{n}\n{said}\n"),
    "wrapped": CLEAN.replace("by Friday", "by\nFriday").replace("design review", "design\nreview"),
    "no-break spaces": CLEAN.replace(" ", "\u00a0"),
    "srt": written("{n}\n00:00:0{n},000 --> 00:00:0{n},900\n{who}: {said}\n"),
    "webvtt": "WEBVTT\n\nNOTE I'll not be read\n\n"
    + written("id-{n}\n00:0{n}.000 --> 00:0{n}.900 align:start\n<v {who}>{said}</v>\n"),
    "a sentence across cues": written("00:0{n}.000 --> 00:0{n}.900\n{who}: {said}\n")
    .replace("next Tuesday", "next\n\n00:02.900 --> 00:03.000\nTom: Tuesday")
    .replace("下午三点", "下午\n\n00:04.000 --> 00:05.000\n三点"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_transcript_gives_the_same_result_however_it_was_saved(form):
    assert extract(SAVED[form]) == extract(CLEAN)


@pytest.mark.parametrize(
    ("transcript", "expected"),
    [
        ("Maya: Tom, can you book the room by Friday?", [("Tom", "Book the room", "by Fri 2027-01-08")]),
        ("Maya: Could you book the room, Tom?", [("Tom", "Book the room", "")]),
        ("Maya: By Friday, I’ll fix the build.", [("Maya", "Fix the build", "by Fri 2027-01-08")]),
        (
            "Maya: I'll draft it today and Tom will review it by Monday.",
            [("Maya", "Draft it", "Wed 2027-01-06"), ("Tom", "Review it", "by Mon 2027-01-11")],
        ),
        ("Tom Ng: Hi.\nMaya: Tom will call Dr. Lee.", [("Tom Ng", "Call Dr. Lee", "")]),
        ("Tom: The demo is on Friday at 2 pm.", [(None, "The demo", "Fri 2027-01-08 14:00")]),
        (
            "Date: 2027-01-06\n## Action items\n- Tom to order laptops\n- Priya: renew the domain by Jan 20",
            [("Tom", "Order laptops", ""), ("Priya", "Renew the domain", "by Wed 2027-01-20")],
        ),
        (
            "王芳：张伟负责更新文档，李娜周五前完成测试。\n李娜：好的。",
            [("张伟", "负责更新文档", ""), ("李娜", "完成测试", "by Fri 2027-01-08")],
        ),
        ("Maya: The report is due Friday.", [(None, "The report", "by Fri 2027-01-08")]),
        ("王芳：赵六下周五前提交预算。", [("赵六", "提交预算", "by Fri 2027-01-15")]),
        ("王芳：明天下午三点开会，大家准时参加。", [(None, "开会，大家准时参加", "Thu 2027-01-07 15:00")]),
        ("王芳：我们下周二下午三点开评审会。", [(None, "开评审会", "Tue 2027-01-12 15:00")]),
        ("王芳：请小张明天上午十点半联系客户。", [("小张", "联系客户", "Thu 2027-01-07 10:30")]),
    ],
)
def test_the_owner_is_whoever_promised_or_was_asked(transcript, expected):
    assert items(transcript) == expected


@pytest.mark.parametrize(
    "said",
    [
        "I won't send it by Friday.",
        "I will not be at the review tomorrow.",
        "Let's not meet tomorrow at 3 pm.",
        "Let's look at the numbers.",
        "Can you hear me?",
        "It will rain on Friday.",
        "I'll be out on Monday.",
        "The demo was on Monday at 3 pm.",
        "Thanks for joining the call today.",
        "明天下午三点的会议取消了。",
        "我昨天已经发了报告。",
    ],
)
def test_talk_that_commits_nobody_is_no_item(said):
    assert items(f"Maya: {said}") == []


def test_an_unclear_date_stays_in_the_task_and_comes_back_as_a_question():
    found = extract("Maya: I'll call the vendor on 01/02. Let's meet on Friday.")
    assert [(item.task, item.date) for item in found.items] == [
        ("Call the vendor on 01/02", None),
        ("Meet", date(2027, 1, 8)),
    ]
    assert [each.question for each in found.questions] == [
        "Is “01/02” day/month or month/day?",
        "At what time on 2027-01-08?",
    ]


@pytest.mark.parametrize(
    ("transcript", "zone", "message"),
    [
        (CLEAN, "Beijing", "not an IANA time zone"),
        (CLEAN, "../Asia", "not an IANA time zone"),
        ("word " * 2000, "UTC", "add punctuation"),
        ("".join(f"Maya: I'll fix bug {n}.\n" for n in range(600)), "UTC", "one meeting at a time"),
    ],
    ids=["city", "path", "endless sentence", "too many items"],
)
def test_input_that_cannot_be_read_is_refused_with_its_remedy(transcript, zone, message):
    with pytest.raises(SkillError, match=message):
        extract(transcript, zone)
