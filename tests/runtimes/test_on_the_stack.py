import sys
from pathlib import Path

import pytest

from support import mcp_server
from support.calls import outcome, submit
from support.existing_tools import write_files, write_tool
from support.web import Web, reply

SKILL = "---\nname: stack-notes\ndescription: Takes notes.\n---\n"


@pytest.fixture(scope="module")
def web():
    with Web() as web:
        yield web


@pytest.fixture(scope="module")
def http(cluster, web, tmp_path_factory):
    pack, notes = tmp_path_factory.mktemp("pack"), str(tmp_path_factory.mktemp("notes"))
    once = {"effects": "once", "retry": {"attempts": 2, "backoff_seconds": 0}, "breaker": False}
    exits = {
        "runtime": "command",
        "argv": ["sh", "-c", 'echo why >&2; exit "$0"', "${args.code}"],
        "error_codes": [2],
    }
    write_tool(pack, "stack_exit", exits, {"code": {"type": "integer"}}, **once)
    write_tool(pack, "stack_absent", {"runtime": "command", "argv": ["no-such-program"]}, **once)
    post = {"runtime": "http", "method": "POST", "url": web.url, "headers": {"Key": "${ctx.idempotency_key}"}}
    write_tool(
        pack, "stack_post", post | {"body": "${args}"}, {"pin": {"type": "string", "writeOnly": True}}, **once
    )
    server = {
        "runtime": "mcp",
        "tool": "act",
        "command": [sys.executable, "s.py", notes],
        "write_paths": [notes],
    }
    files = {"s.py": Path(mcp_server.__file__).read_bytes()}
    write_tool(pack, "stack_mcp", server, {"do": {"type": "string"}}, files=files, **once)
    cluster.publish(pack)
    return cluster.http()


def test_a_once_command_has_a_known_outcome_only_where_its_manifest_says_so(http):
    calls = [submit(http, "stack_exit", {"code": code}) for code in (0, 2, 3)] + [
        submit(http, "stack_absent")
    ]
    assert [outcome(call) for call in calls] == [
        ("succeeded", None),
        ("failed", "skill_error"),
        ("outcome_unknown", "exception"),
        ("failed", "exception"),
    ]
    assert "exited with code 3: why" in calls[2]["error"]["message"]


def test_a_once_request_is_sent_again_when_told_to_and_never_after_a_lost_reply(http, web):
    web.replies += [reply(429, Retry_After="0"), reply(400, b"Wrong pin 48151623."), None]
    refused = submit(http, "stack_post", {"pin": "48151623"})
    assert refused["error"]["message"] == "The server answered 400: Wrong pin ***."
    assert [request.headers["Key"] for request in web.requests] == [refused["id"]] * 2
    lost = submit(http, "stack_post", {"pin": "48151623"})
    assert outcome(lost) == ("outcome_unknown", "exception") and len(web.requests) == 3


def test_an_mcp_tools_calls_are_in_sql(http, cluster):
    submit(http, "stack_mcp", {"do": "say"})
    rows = cluster.sql("SELECT status, arguments, result FROM history.calls WHERE skill = 'stack_mcp'")
    assert rows == [{"status": "succeeded", "arguments": {"do": "say"}, "result": "007"}]


def test_removing_the_last_script_retires_its_skill_until_it_is_put_back(http, cluster, tmp_path):
    files = {"SKILL.md": SKILL.replace("stack-notes", "stack-chores"), "scripts/hi.py": "print('hi')"}

    def is_live():
        cluster.publish(tmp_path)
        reply = http.post(
            "/v1/calls", json={"skill": "stack-chores-run", "arguments": {"script": "scripts/hi.py"}}
        )
        return reply.json().get("status") == "succeeded"

    write_files(tmp_path, files)
    assert is_live()
    (tmp_path / "scripts/hi.py").unlink()
    assert not is_live()
    write_files(tmp_path, files)
    assert is_live()


def test_publishing_an_edit_to_a_skill_md_or_undoing_one_makes_it_live(http, cluster, tmp_path):
    def publish(text):
        cluster.publish(write_files(tmp_path, {"SKILL.md": SKILL + text}))
        return submit(http, "stack-notes")["result"]["instructions"]

    assert [publish(text) for text in ("One.", "Two.", "One.")] == ["One.", "Two.", "One."]
    assert len(cluster.sql("SELECT 1 FROM history.skill_versions WHERE skill = 'stack-notes'")) == 2
