import json
import re
import runpy
from importlib.metadata import version
from pathlib import Path

import pytest

from skillyard.common.settings import Settings
from skillyard.manifest.schemas import InputSchema, OutputSchema
from skillyard.packs import load_builds
from skillyard.sdk.authoring import bind
from support.forks import run_command
from support.skills import write_skill

RUN = "def run(ctx): ..."


@pytest.fixture
def cli(tmp_path):
    return lambda *arguments: run_command(*arguments, cwd=tmp_path)


def test_a_new_skill_passes_check_runs_and_is_never_overwritten(tmp_path, cli):
    assert cli("new", "skills/true").returncode == 0
    checked = cli("check", "skills")
    assert (checked.returncode, checked.stdout, checked.stderr) == (0, "ok  true 0.1.0\n", "")

    code = tmp_path / "skills/true/run.py"
    manifest = load_builds(code, Settings())[0].manifest
    result = bind(runpy.run_path(code)["run"]).prepare(InputSchema(manifest.input_schema).check({}))(None)
    assert result == {"greeting": "Hello, world!"}
    assert OutputSchema(manifest.output_schema).problem(result) is None

    code.write_text("mine")
    assert "already exists" in cli("new", "skills/true").stderr
    assert code.read_text() == "mine"


def test_check_reports_cycles_namesakes_and_doubts_as_json(tmp_path, cli):
    write_skill(tmp_path, "a", RUN, uses=["b", "published_elsewhere"])
    write_skill(tmp_path, "b", RUN, uses=["a"])
    write_skill(tmp_path, "c", RUN, input_schema={"type": "object", "requried": [], "properties": {"n": {}}})
    write_skill(tmp_path / "more", "c", RUN)
    done = cli("check", ".", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"]) == (1, False)
    cycle, namesake = report["problems"]
    assert re.search("a -> b -> a|b -> a -> b", cycle["message"])
    assert (namesake["file"], namesake["line"]) == ("more/c/skill.yaml", 1)
    assert [warning["message"].split(": ")[-1] for warning in report["warnings"]] == [
        "run has no parameter n, which input_schema declares",
        "is no JSON Schema keyword, so it does nothing; did you mean required?",
    ]


@pytest.mark.parametrize(("path", "cause"), [("absent", "does not exist"), (".", "holds no skill")])
def test_check_fails_in_one_line_when_there_is_nothing_to_check(cli, path, cause):
    done = cli("check", path)
    assert done.returncode == 1
    [line] = done.stderr.splitlines()
    assert cause in line


def test_the_skills_in_the_manual_load(tmp_path):
    page = (Path(__file__).parents[2] / "docs/guides/skills.md").read_text(encoding="utf-8")
    for text, path in re.findall(r"```\w+\n(# (\S+)\n.*?)```", page, re.DOTALL):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text, encoding="utf-8")
    names = {build.manifest.name for build in load_builds(tmp_path, Settings())}
    assert names == {"get_weather", "packing_advice", "exchange_rate"}


def test_the_help_has_every_command_in_a_section_and_the_version_is_told():
    listing = run_command("--help").stdout
    assert "Running Skillyard" in listing and "─ Commands ─" not in listing
    assert run_command("--version").stdout == f"skillyard {version('skillyard')}\n"
