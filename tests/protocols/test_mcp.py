"""The MCP server, driven by the official client in both revisions."""

import asyncio
import json
import subprocess
import time
from contextlib import suppress

import pytest
from fastapi import Request
from mcp import Client, StdioServerParameters
from mcp.shared.exceptions import MCPError

from skillyard.common.settings import Settings
from skillyard.protocols.mcp.origins import refusal_of
from skillyard.protocols.mcp.resends import TOGETHER_SECONDS
from skillyard.stack.parts import SKILLYARD
from skillyard.stack.ports import free_port
from skillyard.testing.cluster import wait_until
from support.calls import Skills, until_past
from support.forms import by_form
from support.tools import REVISIONS, mcp_client, new_tag

pytestmark = pytest.mark.anyio
both = pytest.mark.parametrize("revision", REVISIONS)

PING = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
EVERY_TOOL = {"skillyard/tools": "all"}  # the shared cluster may hold enough skills to offer search instead
ACCEPT = {"Accept": "application/json, text/event-stream"}


@pytest.fixture
def connect(cluster, ledger, revision):
    return lambda url=cluster.url, **options: mcp_client(url, cluster.api_key, revision, **options)


@pytest.fixture(scope="module")
def second(cluster):
    settings = {
        "SKILLYARD_MCP_ALLOWED_HOSTS": "yard.test",
        "SKILLYARD_MCP_ALLOWED_ORIGINS": "https://app.test",
    }
    orchestrator = cluster.start_orchestrator(settings)
    yield orchestrator
    orchestrator.kill()


async def until(condition):
    return await asyncio.to_thread(wait_until, condition)


def calls_with(cluster, tag):
    return cluster.sql("SELECT id::text, status FROM history.calls WHERE arguments->>'tag' = %s", [tag])


def nobody_waits_for(cluster, tag):
    sql = "SELECT 1 FROM tickets t JOIN calls ON idempotency_key = t.id WHERE arguments LIKE %s AND holder IS NULL"
    return bool(cluster.sql(sql, [f"%{tag}%"]))


async def give_up(cluster, mcp, skill, tag, once):
    calling = asyncio.create_task(mcp.call_tool(skill, {"tag": tag}))
    await until(lambda: [call["status"] for call in calls_with(cluster, tag)] == [once])
    calling.cancel()
    with suppress(asyncio.CancelledError):
        await calling


@both
async def test_tools_have_annotations_structured_output_and_media(connect):
    async with connect() as mcp:
        tools = {tool.name: tool for tool in (await mcp.list_tools(meta=EVERY_TOOL)).tools}
        assert tools["tool_echo"].annotations.read_only_hint
        assert not (
            tools["tool_charge"].annotations.read_only_hint
            or tools["tool_charge"].annotations.idempotent_hint
        )
        assert "tool_inner" not in tools
        exact = {"none": None, "big": 10**30}
        assert (await mcp.call_tool("tool_echo", exact)).structured_content == exact
        assert (await mcp.call_tool("tool_list")).structured_content == {"result": [1, None]}
        media = await mcp.call_tool("tool_media")
        assert [block.type for block in media.content] == ["text", "image", "audio"]
        assert media.structured_content == {"n": 1}


@both
async def test_bad_arguments_are_a_result_and_an_unknown_tool_is_an_error(connect):
    async with connect() as mcp:
        refused = await mcp.call_tool("tool_typed", {"count": "2 hours"})
        assert refused.is_error and "count" in refused.content[0].text
        with pytest.raises(MCPError, match="Did you mean tool_echo") as unknown:
            await mcp.call_tool("tool_ecko")
        assert unknown.value.code == -32602


def test_arguments_sent_as_text_are_repaired(http):
    def call(arguments):
        message = {**PING, "method": "tools/call", "params": {"name": "tool_typed", "arguments": arguments}}
        reply = http.post("/mcp", json=message, headers=ACCEPT)
        return json.loads(reply.text.partition("data: ")[2])["result"]

    assert call("{'count': '5'}")["structuredContent"] == {"count": 5}
    assert call([])["isError"] and call(None)["structuredContent"] == {}


@both
async def test_the_host_names_the_request_and_the_trace(connect, client):
    session, trace = client.session(user_id="ann"), new_tag()
    turn = session.request(max_calls=1)
    async with connect(headers={"Skillyard-Session": session.id}) as mcp:
        meta = {"skillyard/request": turn.id, "traceparent": f"00-{trace}-00f067aa0ba902b7-01"}
        assert not (await mcp.call_tool("tool_echo", meta=meta)).is_error
        assert "budget_exceeded" in (await mcp.call_tool("tool_echo", meta=meta)).content[0].text
        with pytest.raises(MCPError, match="disagree"):
            await mcp.call_tool("tool_echo", meta={"skillyard/session": client.session().id})
    first = turn.tree().calls[0]
    assert (first.user_id, first.trace_id) == ("ann", trace)


@both
async def test_a_large_result_comes_small_and_its_pages_rebuild_it(connect, client, revision):
    size = by_form(short=24_000, long=55_000) if revision == "2026-07-28" else 1000
    async with connect(headers={"Skillyard-Request": client.request().id}) as mcp:
        reply = await mcp.call_tool(
            "tool_rows", {"n": size}
        )  # the client checks it against the output schema
        assert not reply.is_error and len(reply.model_dump_json()) < 8000
        handle, pages, offset = reply.structured_content["call_id"], [], 0
        while offset is not None:
            page = await mcp.call_tool("skillyard_read_result", {"call_id": handle, "offset": offset})
            assert len(page.content[0].text) <= 25_000
            pages.append(page.structured_content["text"])
            offset = page.structured_content["next_offset"]
    assert len("".join(pages).encode()) > size * 95
    assert json.loads("".join(pages)) == client.result(handle)


async def test_a_client_that_gives_up_after_5_s_and_resends_causes_one_effect(cluster, ledger):
    async def impatient(revision):
        tag = new_tag()
        async with mcp_client(cluster.url, cluster.api_key, revision) as mcp:
            with pytest.raises(MCPError, match=r"[Tt]imed out"):
                await mcp.call_tool("tool_charge", {"tag": tag}, read_timeout_seconds=5)
            asyncio.get_running_loop().call_later(1, ledger.open, tag)
            joined = await mcp.call_tool("tool_charge", {"tag": tag})
            assert not joined.is_error and ledger.lines().count(tag) == 1
            # Its result was delivered, so the same call is now meant as a new one.
            again = await mcp.call_tool("tool_charge", {"tag": tag})
            assert again.structured_content != joined.structured_content and ledger.lines().count(tag) == 2

    await asyncio.gather(*map(impatient, REVISIONS))


@both
async def test_a_resend_finds_a_call_that_ended_meanwhile_on_another_orchestrator(
    cluster, connect, ledger, second
):
    tag = new_tag()
    async with connect() as mcp:
        await give_up(cluster, mcp, "tool_charge", tag, once="running")
        await until(lambda: nobody_waits_for(cluster, tag))
    ledger.open(tag)
    await until(lambda: calls_with(cluster, tag)[0]["status"] == "succeeded")
    async with connect(second.url) as mcp:
        result = await mcp.call_tool("tool_charge", {"tag": tag})
    assert [result.structured_content["call"]] == [call["id"] for call in calls_with(cluster, tag)]
    assert "did not run a second time" in result.content[-1].text


def test_a_resend_joins_a_call_whose_first_stream_was_never_seen_to_close(cluster, http, ledger, second):
    """As when an orchestrator dies, or a proxy holds its side open."""
    tag = new_tag()
    message = {**PING, "method": "tools/call", "params": {"name": "tool_charge", "arguments": {"tag": tag}}}
    with http.stream("POST", f"{second.url}/mcp", json=message, headers=ACCEPT):
        ledger.wait_for(tag)
        second.freeze()
        try:
            until_past(time.monotonic() + TOGETHER_SECONDS)
            ledger.open(tag)
            resent = http.post("/mcp", json=message, headers=ACCEPT)
        finally:
            second.thaw()
    assert "did not run a second time" in resent.text and ledger.lines().count(tag) == 1


@both
async def test_identical_calls_from_one_reply_both_run(connect, ledger):
    tag = new_tag()
    async with connect() as mcp:
        calls = asyncio.gather(*(mcp.call_tool("tool_charge", {"tag": tag}) for _ in range(2)))
        await asyncio.to_thread(ledger.wait_for, tag, 2)
        ledger.open(tag)
        assert len({result.structured_content["call"] for result in await calls}) == 2


@both
async def test_cancelling_stops_what_can_be_stopped_without_doubt(cluster, connect):
    async with connect() as mcp:
        for skill, status in (("tool_read", "running"), ("tool_queued", "queued")):
            await give_up(cluster, mcp, skill, tag := new_tag(), once=status)
            await until(lambda tag=tag: calls_with(cluster, tag)[0]["status"] == "cancelled")


@pytest.mark.parametrize("revision", ["2026-07-28"])
async def test_a_call_that_awaits_approval_is_asked_for_once(cluster, connect, client, ledger):
    tag = new_tag()
    async with connect() as mcp:
        for _ in range(2):
            assert "awaiting_approval" in (await mcp.call_tool("tool_pay", {"tag": tag})).content[0].text
        [call] = calls_with(cluster, tag)
        client.approve(call["id"])
        fetched = await mcp.call_tool("skillyard_get_call", {"call_id": call["id"]})
        assert fetched.structured_content == {"tag": tag}
        assert "awaiting_approval" in (await mcp.call_tool("tool_pay", {"tag": tag})).content[0].text
    assert ledger.lines().count(tag) == 1


@pytest.mark.parametrize("revision", ["2026-07-28"])
async def test_a_host_may_give_its_own_idempotency_key(connect, ledger):
    tag = new_tag()
    async with connect() as mcp:
        for _ in range(2):
            await mcp.call_tool("tool_note", {"tag": tag}, meta={"skillyard/idempotency_key": tag})
    assert ledger.lines().count(tag) == 1


async def test_clients_hear_that_the_list_changed(cluster, ledger, tmp_path):
    heard = asyncio.Event()

    async def on_message(message):
        if getattr(message, "method", None) == "notifications/tools/list_changed":
            heard.set()

    def publish():
        with Skills(cluster, tmp_path) as skills:
            skills.add("tool_latecomer", "def run(ctx):\n    return 1")

    async with (
        asyncio.timeout(60),
        mcp_client(cluster.url, cluster.api_key, "2025-11-25", message_handler=on_message) as older,
        mcp_client(cluster.url, cluster.api_key, "2026-07-28") as newer,
        newer.listen(tools_list_changed=True) as changes,
    ):
        assert older.server_capabilities.tools.list_changed
        await asyncio.to_thread(publish)
        await asyncio.gather(heard.wait(), anext(changes))
        assert "tool_latecomer" in [tool.name for tool in (await newer.list_tools(meta=EVERY_TOOL)).tools]


def test_keys_hosts_and_origins_are_checked(cluster, http, second):
    def status(url=cluster.url, **headers):
        return http.post(f"{url}/mcp", json=PING, headers=ACCEPT | headers).status_code

    assert status() == status(Origin="http://localhost:6274") == 200
    assert status(Authorization="Bearer wrong") == 401
    assert status(Authorization=f"Bearer {cluster.key('tools-approver', roles=['approve'])}") == 403
    assert (status(Host="yard.test"), status(Origin="https://app.test")) == (421, 403)
    assert status(second.url, Host="yard.test:8443", Origin="https://app.test") == 200
    assert status(second.url, Host="other.test") == 421


@pytest.mark.parametrize(("host", "is_refused"), [(b"yard.test", False), (b"other.test", True)])
async def test_a_proxy_on_loopback_may_pass_on_the_public_name(host, is_refused):
    scope = {"type": "http", "method": "GET", "server": ("127.0.0.1", 8400), "headers": [(b"host", host)]}
    refusal = await refusal_of(Request(scope), Settings(public_url="https://Yard.test:8443/skills"))
    assert (refusal is not None) == is_refused


@both
async def test_the_stdio_bridge_carries_calls_progress_and_cancellation(cluster, client, ledger, revision):
    tag, seen = new_tag(), []

    async def on_progress(*progress):
        seen.append(progress)
        ledger.open(tag)

    command, *arguments = map(str, SKILLYARD)
    bridge = StdioServerParameters(
        command=command, args=[*arguments, "mcp", "--user", "张三"], env=cluster.env
    )
    async with Client(bridge, mode=REVISIONS[revision]) as mcp:
        assert mcp.protocol_version == revision
        result = await mcp.call_tool("tool_report", {"tag": tag}, progress_callback=on_progress)
        await give_up(cluster, mcp, "tool_read", other := new_tag(), once="running")
        await until(lambda: calls_with(cluster, other)[0]["status"] == "cancelled")
    assert (result.content[0].text, seen) == ("done", [(1, 2, "half\u2028way")])
    assert client.get(result.meta["skillyard/call_id"]).user_id == "张三"


def test_the_bridge_says_why_it_has_no_answer(cluster):
    for setting, cause in (
        ({"SKILLYARD_API_KEY": "wrong"}, "unknown or revoked"),
        ({"SKILLYARD_URL": f"http://127.0.0.1:{free_port()}"}, "skillyard up"),
    ):
        lines = json.dumps(PING) + "\n"
        done = subprocess.run(
            [*SKILLYARD, "mcp"], input=lines, env=cluster.env | setting, capture_output=True, text=True
        )
        assert cause in json.loads(done.stdout)["error"]["message"]
