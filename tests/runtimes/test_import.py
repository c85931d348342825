import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from skillyard.cli.main import app
from skillyard.errors import Conflict, Invalid, SkillyardError
from skillyard.manifest.schemas import InputSchema
from skillyard.packs.importing import manifests, servers
from skillyard.packs.importing.manifests import publishable
from skillyard_worker.isolation.preflight import can_confine
from support import mcp_server
from support.existing_tools import write_files

SERVER = {"runtime": "mcp", "command": ["server"]}
BACKTRACKING = {"type": "string", "pattern": r"^(a)\1$"}


@pytest.fixture
def run_import(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SKILLYARD_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("NOTES_TOKEN", "t0ps3cret")
    return lambda *words: CliRunner().invoke(app, ["import", "mcp", *words], catch_exceptions=False).stdout


def test_imported_tools_work_first_time_and_hold_no_secret(run_import, tools, tmp_path):
    write_files(tmp_path, {"code/server.py": Path(mcp_server.__file__).read_bytes(), "notes/calls": ""})
    said = run_import(
        "--prefix", "my", "--secret", "NOTES_TOKEN", "--", sys.executable, "code/server.py", "./notes"
    )
    assert f"may write {tmp_path / 'notes'}" in said and "SKILLYARD_SECRET_NOTES_TOKEN" in said
    text = (tmp_path / "imported/my_notes_look_up/skill.yaml").read_text()
    assert "t0ps3cret" not in text and "# The server's hints: readOnlyHint: true." in text
    assert "# Left for the server to check: properties.twice.pattern" in text

    skills = tools.load(tmp_path / "imported")
    assert {name: skill.manifest.effects for name, skill in skills.items()} == {
        "my_act": "once",
        "my_notes_look_up": "once",
    }
    skill, given = (
        skills["my_notes_look_up"],
        {"email": "ada@example.com", "twice": "aa", "pair": ["a", "007"]},
    )
    result = tools.result(skill, skill.input.check(given), secrets={"NOTES_TOKEN": "workers"})
    assert result.items() >= {"tool": "notes/look.up", "token": "workers", **given}.items()
    with pytest.raises(SkillyardError, match="email"):
        skill.input.check({"email": ".ada@example.com"})


@pytest.mark.skipif(not can_confine(), reason="needs Landlock")
def test_a_server_that_the_sandbox_would_stop_is_found_out_at_import(run_import, tmp_path):
    (tmp_path / "settings").write_text("")
    with pytest.raises(SkillyardError, match=r"(?s)Permission denied.*--read or --write"):
        run_import("--", "sh", "-c", f"cat {tmp_path}/settings")
    assert not (tmp_path / "imported").exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "either the server's command"),
        (["--", "no-such-server"], "no program no-such-server"),
        (["--secret", "UNSET_TOKEN", "--", "cat"], "SKILLYARD_SECRET_UNSET_TOKEN"),
        (["--secret", "TOKEN=hunter2", "--", "cat"], "never its value"),
        (["--env", "API_KEY=hunter2", "--", "cat"], "--secret NAME"),
        (["--env", "DB=postgres://ada:hunter2@db/x", "--", "cat"], "--secret NAME"),
        (["--", "cat", "--api-key", "hunter2"], "shown by ps"),
        (["--url", "http://127.0.0.1/mcp?token=hunter2"], "hold a credential"),
        (["--url", "http://127.0.0.1/mcp", "--header", "Authorization: Bearer hunter2"], "single quotes"),
    ],
)
def test_bad_options_and_written_out_credentials_are_refused(run_import, words, cause):
    with pytest.raises(Invalid, match=cause) as raised:
        run_import(*words)
    assert "hunter2" not in str(raised.value)


def test_a_header_names_its_secret(tmp_path):
    options = servers.Options(
        (), "https://example.com/mcp", (), (), ["Authorization: Bearer ${secrets.T}"], (), ()
    )
    execute = servers.execute_for(options, tmp_path)
    assert (execute["headers"], execute["secrets"]) == ({"Authorization": "Bearer ${secrets.T}"}, ["T"])


def test_a_launcher_gets_its_installation_and_a_home_and_a_folder_can_be_kept_read_only(tmp_path):
    write_files(tmp_path, {"node/bin/npx": "#!/bin/sh\n", "node/lib/a": "", "docs/a": "", "out/a": ""})
    (npx := tmp_path / "node/bin/npx").chmod(0o755)
    command = [str(npx), "-y", "notes", f"{tmp_path}/docs", f"--out={tmp_path}/out"]
    found = servers.grants_for(command, [tmp_path / "docs"], (), tmp_path)
    assert found.read == {tmp_path / path for path in ("node/bin", "node/lib", "docs")}
    assert found.write == {tmp_path / "out", Path(found.env["HOME"])}


def test_nothing_is_overwritten_silently(tmp_path):
    first, second = skills = [
        manifests.describe(tool, tmp_path / name / "skill.yaml", SERVER, version="1.0.0", effects="once")
        for name, tool in zip("ab", mcp_server.TOOLS, strict=True)
    ]
    manifests.write([second], force=False)
    manifests.write([second], force=False)
    second.file.write_text("edited")
    with pytest.raises(Conflict, match="--force"):
        manifests.write(skills, force=False)
    assert second.file.read_text() == "edited" and not first.file.exists()
    manifests.write(skills, force=True)
    assert second.file.read_text() == second.text


def test_tools_are_chosen_by_name():
    assert manifests.choose(mcp_server.TOOLS, ["act"]) == mcp_server.TOOLS[:1]
    with pytest.raises(Invalid, match="Did you mean act"):
        manifests.choose(mcp_server.TOOLS, ["acts"])


def test_names_are_valid_and_distinct(tools, tmp_path):
    offered = [
        {"name": name, "inputSchema": {}}
        for name in ("a.b", "a_b", "A_b", "../x", "3d", "查询", "搜索", "x" * 99)
    ]
    names = manifests.skill_names(offered, "")
    for tool in offered:
        file = tmp_path / names[tool["name"]] / "skill.yaml"
        manifests.write(
            [manifests.describe(tool, file, SERVER, version="1.0.0", effects="once")], force=False
        )
    assert {skill.manifest.execute.tool: name for name, skill in tools.load(tmp_path).items()} == names


@pytest.mark.parametrize(
    ("field", "value"),
    [
        (BACKTRACKING, "aa"),
        ({"type": "string", "pattern": r"(?<!x)y"}, "y"),
        ({"oneOf": [BACKTRACKING, {"type": "string", "pattern": "^b$"}]}, "b"),
        ({"not": BACKTRACKING}, "b"),
        ({"patternProperties": {r"^(a)\1$": {}}, "additionalProperties": False}, {"aa": 1}),
        ({"$ref": "https://example.com/note.json"}, 1),
        ({"type": "array", "items": [{"type": "string"}]}, ["a"]),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, 1),
        ({"type": "any", "required": True}, 1),
        ("string", "a"),
    ],
)
def test_a_schema_that_cannot_be_published_is_loosened_and_the_rest_is_kept(field, value):
    schema, left_out = publishable({"properties": {"not": field, "count": {"type": "integer"}}})
    assert InputSchema(schema).check({"not": value}) == {"not": value}
    assert left_out and schema["properties"]["count"] == {"type": "integer"}


@pytest.mark.parametrize(
    "text", ["007", "1e3", "null", "a: b #c", "\u00a0x: 1\n\u3000y: 2", "\x1b[0m\x85", "- \r\n"]
)
def test_a_servers_words_stay_words_in_the_manifest(tools, tmp_path, text):
    tool = {
        "name": "t",
        "description": f"a\n{text}\nb",
        "inputSchema": {"properties": {text: {"const": text}}},
    }
    file = tmp_path / "t/skill.yaml"
    manifests.write([manifests.describe(tool, file, SERVER, version="1.0.0", effects="once")], force=False)
    manifest = tools.load(file)["t"].manifest
    assert (manifest.description, manifest.input_schema["properties"]) == (
        tool["description"],
        {text: {"const": text}},
    )
