import base64
import json

import pytest

from skillyard.errors import Invalid
from skillyard.packs import locking
from skillyard.sdk.content import Image
from support.existing_tools import write_files

PNG = b"\x89PNG\r\n\x1a\n\0"
LONG = "".join(f"línea {number}\n" for number in range(4000))
SKILL = """\
---
name: shout
description: Use when: a text must be louder, as in issue #12.
allowed-tools: Bash(*) Read
argument-hint: [file] [volume]
---

# Shout
Run scripts/shout.py.
"""
FILES = {
    "SKILL.md": SKILL,
    "references/long.md": LONG,
    "assets/logo.png": PNG,
    "assets/mark.txt": "!",
    "core/voice.py": "def loud(text): return text.upper()\n",
    "scripts/shout.py": """\
        import os, pathlib, shutil, sys
        from core.voice import loud

        text = pathlib.Path(sys.argv[2]).read_text() + sys.stdin.read() + open("assets/mark.txt").read()
        pathlib.Path("loud.txt").write_text(loud(text))
        if sys.argv[1] == "--logo":
            shutil.copy("assets/logo.png", "logo.png")
            os.symlink("/etc/passwd", "link")
            pathlib.Path("huge.bin").write_bytes(bytes(9 * 2**20))
        print("shouted")
        """,
    "scripts/fail.sh": b"echo usage >&2\r\nexit 2\r\n",
}


@pytest.fixture(scope="module")
def skills(tools, tmp_path_factory):
    return tools.load(write_files(tmp_path_factory.mktemp("shout"), FILES))


@pytest.fixture
def read(tools, skills):
    return lambda **given: tools.result(skills["shout"], given)


@pytest.fixture
def run(tools, skills):
    return lambda **given: tools.run(skills["shout-run"], {"script": "scripts/shout.py", **given})


def test_reading_is_no_effect_and_running_is_one_and_neither_is_granted_anything(skills):
    reader, runner = skills["shout"].manifest, skills["shout-run"].manifest
    assert (reader.effects, runner.effects) == ("none", "once")
    assert reader.description.startswith("Use when: a text must be louder, as in issue #12. Call this")
    assert runner.input_schema["properties"]["script"]["enum"] == ["scripts/fail.sh", "scripts/shout.py"]
    assert not (runner.uses or runner.execute.allowed_actions or runner.execute.read_paths)


def test_the_instructions_come_with_the_files_and_the_way_to_run_them(read):
    loaded = read()
    assert loaded["instructions"] == "# Shout\nRun scripts/shout.py.\n"
    assert set(loaded["files"]) == FILES.keys() - {"SKILL.md"} and "call shout-run" in loaded["note"]


def test_pages_rebuild_a_long_file(read):
    pages = [read(file="./references/long.md")]
    while "next_offset" in pages[-1]:
        pages.append(read(file="references/long.md", offset=pages[-1]["next_offset"]))
    assert len(pages) > 1 and "".join(page["text"] for page in pages) == LONG


def test_an_image_is_content_and_a_folder_is_listed(read):
    assert read(file="assets/logo.png") == Image(PNG, "image/png")
    assert read(file="assets/")["text"] == "assets/logo.png\nassets/mark.txt"


@pytest.mark.parametrize("path", ["/etc/passwd", "../" * 12 + "etc/passwd", "assets/../../x", "a\0b"])
def test_no_path_leads_out_of_the_skill(tools, skills, path):
    report = tools.run(skills["shout"], {"file": path})
    assert report.kind == "skill_error" and "has no file" in report.message


def test_files_go_in_and_what_was_made_comes_back(run):
    report = run(args=["--plain", "in/a.txt"], stdin=" you", files=[{"path": "in/a.txt", "text": "hé"}])
    made = [{"path": "loud.txt", "bytes": 8, "text": "HÉ YOU!"}]
    assert json.loads(report.result) == {"exit_code": 0, "stdout": "shouted\n", "stderr": "", "files": made}


def test_binary_files_come_back_as_content_within_a_bound(run):
    given = {"path": "a.txt", "base64": base64.b64encode(b"hi").decode()}
    result = json.loads(run(args=["--logo", "a.txt"], files=[given]).result)
    huge, logo, loud = result["structuredContent"]["files"]
    assert "at most" in huge["left_out"] and loud["text"] == "HI!"
    assert result["content"][logo["content_index"]] == Image(PNG, "image/png")["content"][0]


def test_a_scripts_failure_is_a_result_even_if_it_was_saved_on_windows(run):
    result = json.loads(run(script="scripts/fail.sh").result)
    assert (result["exit_code"], result["stderr"]) == (2, "usage\n")


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ({"path": "../a", "text": ""}, "relative path"),
        ({"path": "/tmp/a", "text": ""}, "relative path"),
        ({"path": "scripts/shout.py", "text": "print(1)"}, "the skill's own"),
        ({"path": "a"}, "either text or base64"),
        ({"path": "a", "base64": "not base64!"}, "is not valid"),
    ],
)
def test_a_bad_file_is_refused_before_the_script_runs(run, file, cause):
    report = run(files=[file])
    assert report.kind == "skill_error" and cause in report.message


def test_the_version_is_the_content_however_it_was_saved(tools, tmp_path):
    def version(content):
        [skill] = tools.load(write_files(tmp_path, {"SKILL.md": content}) / "SKILL.md").values()
        return skill.version

    assert (
        version(SKILL) == version(SKILL.replace("\n", "\r\n").encode("utf-8-sig")) != version(f"{SKILL}More.")
    )


def test_a_long_description_is_cut_and_a_name_is_made_valid(tools, tmp_path):
    text = f"---\nname: 3D Printing\ndescription: >\n  {'word ' * 3000}\n---\n"
    [skill] = tools.load(write_files(tmp_path, {"SKILL.md": text})).values()
    assert (skill.name, len(skill.manifest.description)) == ("skill-3D-Printing", 1024)


def test_what_scripts_ask_for_is_locked_together_and_options_come_from_a_file(tools, tmp_path, monkeypatch):
    monkeypatch.setattr(locking, "lock", lambda wanted, _: " ".join(wanted))  # The real one needs an index.
    files = {
        "SKILL.md": SKILL,
        "scripts/a.py": b'# /// script\r\n# dependencies = [\r\n#   "six>=1",\r\n# ]\r\n# ///\r\n',
        "requirements.txt": "# Images\npillow>=10  # any\n",
        "skillyard.yaml": "approval: true\nowner: voice\nexecute: {requirements: [pyyaml], network: false}\n",
    }
    reader, runner = tools.load(write_files(tmp_path, files)).values()
    assert (reader.lock, runner.lock) == (None, "pyyaml pillow>=10 six>=1")
    assert runner.manifest.approval and not reader.manifest.approval and reader.manifest.owner == "voice"


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        ({"SKILL.md": "# Shout\n"}, "SKILL.md:1: must start with front matter"),
        ({"SKILL.md": "---\nname: a\ndescription:\n---\n"}, "SKILL.md:3: description: is required"),
        ({"SKILL.md": SKILL.encode("utf-16")}, "SKILL.md:1: is not UTF-8"),
        (
            {"scripts/a.py": '\n# /// script\n# dependencies = ["./x"]\n# ///\n'},
            "a.py:2: './x' is not a requirement",
        ),
        ({"scripts/a.py": "# /// script\n# dependencies = [\n# ///\n"}, "a.py:1: its `/// script` block"),
        (
            {"scripts/a.py": "", "skillyard.yaml": "\nexecute: {netwrk: false}"},
            "skillyard.yaml:2: execute.netwrk",
        ),
        ({"skillyard.yaml": "version: 1.0.0"}, "skillyard.yaml:1: version: cannot be set"),
    ],
)
def test_a_problem_names_its_file_and_line(tools, tmp_path, files, problem):
    with pytest.raises(Invalid) as raised:
        tools.load(write_files(tmp_path, {"SKILL.md": SKILL, **files}))
    assert problem in str(raised.value)
