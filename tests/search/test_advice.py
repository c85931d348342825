"""What `check` tells authors, and what it leaves alone."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from skillyard.cli.main import app
from skillyard.search import prose
from skillyard.search.advice import advise
from support.registry import build, takes
from support.skills import write_skill

ENGLISH = 'Put a meeting in the calendar, as in "book a review". Not for reminders.'
CHINESE = "把会议加入日历，例如“周二安排评审”。不适用于设置提醒。"


def manifest(name="add_meeting", **fields):
    return build(name, **{"description": ENGLISH, "owner": "team", **fields}).manifest


def rules(*manifests):
    return [finding.rule for finding in advise(manifests)]


@pytest.mark.parametrize(
    ("description", "expected"),
    [
        (ENGLISH, []),
        (CHINESE, []),
        ("This tool books a slot. Use it when the user names a time. Do not use it for trips.", []),
        ("Note down an appointment, e.g. a review; not for reminders.", []),
        ("This is a very useful tool. " + ENGLISH, ["purpose_not_first"]),
        ("Note: needs a login. " + ENGLISH, ["purpose_not_first"]),
        ("Our team moved to Exchange last spring. " + ENGLISH, ["purpose_not_first"]),
        ("Not for trips. " + ENGLISH, ["purpose_not_first"]),
        ("这是一个非常实用的工具。" + CHINESE, ["purpose_not_first"]),
        ("本工具由平台团队维护。" + CHINESE, ["purpose_not_first"]),
        ("Put a meeting in the calendar. Do not use it for trips.", ["no_example"]),
        ("把会议加入日历。", ["no_example", "no_exclusion"]),
        (ENGLISH + " It has many virtues." * 40, ["too_long"]),
        (CHINESE + "它有很多优点。" * 25, ["too_long"]),
    ],
)
def test_descriptions(description, expected):
    assert rules(manifest(description=description)) == expected


@pytest.mark.parametrize(
    ("name", "schema", "expected"),
    [
        ("startDate", {}, "date"),
        ("day", {"description": "As YYYY-MM-DD."}, "date"),
        ("when", {"description": "会议日期"}, "date"),
        ("duration", {}, "duration"),
        ("length", {"description": "会议时长"}, "duration"),
        ("level", {"description": "One of low, normal or high."}, "choice"),
        ("size", {"description": "Either 'small' or 'large'."}, "choice"),
        ("level", {"description": "级别，可选值：高、中、低"}, "choice"),
        ("start_date", {"format": "date"}, None),
        ("priority", {"enum": ["low"]}, None),
        ("duration", {"type": "integer"}, None),
        ("update", {}, None),
        ("time_zone", {}, None),
        ("city", {"description": "A city, such as 'Oslo' or 'Rome'."}, None),
    ],
)
def test_fields(name, schema, expected):
    nested = takes(["slot"], slot=takes(**{name: {"type": "string", **schema}}))
    assert rules(manifest(input_schema=nested)) == ([f"free_text_{expected}"] if expected else [])


def test_counts_of_optional_fields_and_hot_skills():
    fields = {f"field{n}": {"type": "integer"} for n in range(6)}
    assert rules(manifest(input_schema=takes(**fields))) == ["many_optional"]
    assert rules(manifest(input_schema=takes(["field0"], **fields))) == []
    hot = [manifest(f"s{n}", exposure="hot") for n in range(11)]
    assert (rules(*hot).count("many_hot"), rules(*hot[:10]).count("many_hot")) == (1, 0)


def test_skills_that_read_alike_unless_one_points_to_the_other():
    twin = ENGLISH.replace("a meeting", "a new meeting")
    assert rules(manifest(), manifest("twin", description=twin)) == ["reads_alike"]
    assert rules(manifest(description=CHINESE), manifest("twin", description="快" + CHINESE)) == [
        "reads_alike"
    ]
    assert rules(manifest(), manifest("twin", description=twin + " Not for teams: use add_meeting.")) == []
    assert (
        rules(manifest(), manifest("other", description=ENGLISH.replace("Put a meeting in", "Clear"))) == []
    )
    assert rules(manifest(), manifest("twin", exposure="internal", owner=None)) == ["no_owner"]


@pytest.mark.parametrize(
    ("description", "essence"),
    [
        (
            "Add v1.2 notes, e.g. a fix. More.\nIt is not\nfor bugs. End.",
            "Add v1.2 notes, e.g. a fix. It is not for bugs.",
        ),
        (
            'Forecast, as in "will it rain?". Slow. Never use it for tides.',
            'Forecast, as in "will it rain?". Never use it for tides.',
        ),
        ("查询天气。数据较慢。不适用于历史天气。", "查询天气。 不适用于历史天气。"),
        ("No full stop\n\nSecond paragraph", "No full stop"),
    ],
)
def test_a_short_description_keeps_its_first_sentence_and_its_exclusions(description, essence):
    assert prose.essence(description) == essence


def test_advice_shows_the_place_and_the_fix_and_fails_only_when_strict(tmp_path):
    write_skill(tmp_path, "plain", "def run(ctx): ...", description=ENGLISH)
    lenient = CliRunner().invoke(app, ["check", str(tmp_path)])
    assert lenient.exit_code == 0
    assert "skill.yaml:1: plain: nobody is named as its owner. Fix: add `owner" in lenient.stderr
    strict = CliRunner().invoke(app, ["check", str(tmp_path), "--strict", "--json"])
    report = json.loads(strict.stdout)
    assert (strict.exit_code, report["ok"], [one["rule"] for one in report["advice"]]) == (
        1,
        False,
        ["no_owner"],
    )


def test_the_example_packs_and_a_new_skill_pass_strictly(tmp_path):
    CliRunner().invoke(app, ["new", str(tmp_path / "fresh")])
    for folder in (tmp_path, Path(__file__).parents[2] / "skills"):
        done = CliRunner().invoke(app, ["check", str(folder), "--strict"])
        assert done.exit_code == 0, done.exception
