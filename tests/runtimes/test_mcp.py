import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

import pytest

from skillyard.sdk.content import Image
from skillyard.testing.cluster import wait_until
from support import mcp_server
from support.existing_tools import Tools
from support.runners import is_dead
from support.web import Web, reply

SECRETS = {"TOKEN": "t0ps3cret"}
FIELDS = {"do": {"type": "string"}}


def stdio(tools, folder, effects="once", **more):
    execute = {
        "runtime": "mcp",
        "tool": "act",
        "command": [sys.executable, "-S", "server.py", str(folder)],
        "write_paths": [str(folder)],
        **more,
    }
    return tools.tool(execute, FIELDS, FIELDS, effects, {"server.py": Path(mcp_server.__file__).read_bytes()})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("notes")


@pytest.fixture(scope="module")
def act(tools, folder):
    skill = stdio(tools, folder, env={"NOTES_TOKEN": "${secrets.TOKEN}"}, secrets=["TOKEN"], memory_mb=300)
    return lambda do=None, **job: tools.run(skill, {"do": do}, **{"secrets": SECRETS, **job})


def pid(report):
    return json.loads(report.result)["pid"]


def test_the_server_is_kept_between_calls_even_after_an_error(act):
    first = pid(act())
    act("fail"), act("refuse")
    assert pid(act()) == first


def test_a_server_that_died_between_calls_is_started_again_and_asked_once(act, folder):
    os.kill(first := pid(act()), signal.SIGKILL)
    assert pid(act("after")) != first
    assert (folder / "calls").read_text().count("after") == 1


def test_a_server_that_dies_during_a_call_may_have_acted(act, folder):
    report = act("die")
    assert report.kind == "exception" and "request was sent" in report.message
    assert (folder / "calls").read_text().count("die") == 1 and act().kind == "result"


@pytest.mark.parametrize(
    ("do", "job", "kind"), [("hang", {"timeout": 1}, "timeout"), ("hoard", {}, "out_of_memory")]
)
def test_the_server_is_under_the_calls_limits(act, do, job, kind):
    server = pid(act())
    assert act(do, **job).kind == kind and is_dead(server)


def test_a_rotated_secret_reaches_a_new_server(act):
    first = pid(act())
    assert json.loads(act(secrets={"TOKEN": "n3w"}).result)["token"] == "n3w" and is_dead(first)


def test_text_and_media_come_back_as_they_are(act):
    assert json.loads(act("say").result) == "007"
    assert json.loads(act("draw").result) == Image(b"\0\0\0", "image/png")


def test_progress_is_passed_on_while_the_tool_works(act, folder):
    heard = []

    async def answer(request):
        heard.append(request)
        (folder / "heard").touch()
        return {"value": None}

    act("work", answer=answer)
    assert heard == [{"op": "progress", "done": 1, "total": 2, "message": "half"}]


def test_under_once_an_error_does_not_say_that_nothing_happened(act):
    failed, refused = act("fail"), act("refuse")
    assert (failed.kind, failed.message, refused.kind) == ("exception", "No such note.", "skill_error")


def test_a_manifest_can_say_that_errors_change_nothing_and_eviction_ends_the_server(tmp_path):
    with Tools(tmp_path / "pool") as tools:
        (folder := tmp_path / "notes").mkdir()
        skill = stdio(
            tools, folder, errors_change_nothing=True, env={"STRICT": "it exits at an unknown method"}
        )
        assert tools.run(skill, {"do": "fail"}).kind == "skill_error"
        server = pid(tools.run(skill))
        tools.call(tools.runners.evict)
        wait_until(lambda: is_dead(server))


def test_a_server_that_does_not_start_is_known_not_to_have_been_asked(tools, folder):
    script = '[ "$HOW" = slow ] && exec cat 3>&1 >/dev/null; echo no licence >&2'
    skill = stdio(tools, folder, command=["sh", "-c", script], env={"HOW": "${secrets.HOW}"}, secrets=["HOW"])
    report = tools.run(skill, secrets={"HOW": "broken"})
    assert report.kind == "retry" and "no licence" in report.log
    report = tools.run(skill, secrets={"HOW": "slow"}, deadline=time.time() + 1)
    assert report.kind == "retry" and "was not ready" in report.message


def test_a_server_of_the_newest_revision_is_kept_too(tools):
    code = """\
        import os
        from mcp.server.mcpserver import Context, MCPServer

        server = MCPServer("modern")

        @server.tool()
        def act(ctx: Context) -> dict[str, str]:
            return {"pid": str(os.getpid()), "revision": ctx.request_context.protocol_version}

        server.run()
        """
    execute = {"runtime": "mcp", "tool": "act", "command": ["python", "s.py"]}
    skill = tools.tool(execute, files={"s.py": code})
    first = tools.result(skill)
    assert first["revision"] == "2026-07-28" and tools.result(skill) == first


@pytest.fixture(scope="module")
def remote(tools):
    execute = {"runtime": "mcp", "tool": "act", "url": "${secrets.URL}/mcp", "secrets": ["URL", "TOKEN"]}
    skill = tools.tool(execute | {"headers": {"Authorization": "Bearer ${secrets.TOKEN}"}}, effects="once")
    return lambda url: tools.run(skill, secrets=SECRETS | {"URL": url})


@pytest.fixture
def web():
    def answer(request):
        if request.method != "POST":
            return reply(405)
        if "id" not in (message := json.loads(request.body)):
            return reply(202)
        web.methods.append(method := message["method"])
        if method == "tools/call" and web.failures:
            return web.failures.pop()
        said = mcp_server.text("done") if method == "tools/call" else mcp_server.answer(method, {})
        return reply(body={"jsonrpc": "2.0", "id": message["id"], **said}, Mcp_Session_Id="s1")

    with Web() as web:
        web.answer, web.methods, web.failures = answer, [], []
        yield web


def test_an_http_session_is_kept_and_renewed_when_the_server_forgets_it(remote, web):
    assert [remote(web.url).result, remote(web.url).result] == ['"done"', '"done"']
    assert web.methods.count("initialize") == 1
    web.failures.append(reply(404))
    assert remote(web.url).result == '"done"' and web.methods.count("initialize") == 2
    assert {request.headers["Authorization"] for request in web.requests} == {"Bearer t0ps3cret"}


@pytest.mark.parametrize(
    ("answer", "kind", "after"),
    [(None, "exception", None), (reply(502), "exception", None), (reply(429, Retry_After="7"), "retry", 7)],
)
def test_an_http_failure_says_whether_the_tool_may_have_run(remote, web, answer, kind, after):
    web.failures.append(answer)
    report = remote(web.url)
    assert (report.kind, report.retry_after, web.methods.count("tools/call")) == (kind, after, 1)


def test_a_server_that_refuses_the_connection_was_not_asked(remote):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        report = remote(f"http://127.0.0.1:{deaf.getsockname()[1]}")
    assert report.kind == "retry" and "could not be reached" in report.message


@pytest.mark.parametrize(
    ("execute", "cause"),
    [
        ({}, "either `command` or `url`"),
        ({"command": ["server", "${secrets.TOKEN}"]}, "a command line is public"),
        ({"command": ["server"], "env": {"A": "${args.do}"}}, "${args.do} is unknown"),
        ({"url": "https://example.com", "env": {"A": "b"}}, "does nothing here"),
    ],
)
def test_a_server_is_checked_at_publish(tools, execute, cause):
    assert cause in tools.refusal({"runtime": "mcp", "tool": "act", "secrets": ["TOKEN"], **execute}, FIELDS)
