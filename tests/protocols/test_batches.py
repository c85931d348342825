"""A batch gives one result for each call, under one budget, and a resend runs nothing again."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from skillyard import AsyncClient
from support.tools import ask, chat_call, code_of, new_tag, post_batch, said


def test_five_fates_give_five_results_that_say_what_to_do(client):
    asked = [
        ("tool_echo", {"a": 1}),
        ("tool_ecko", {}),
        ("tool_echo", '{"amount": 10'),
        ("tool_hang", {}),
        ("tool_pay", {"tag": new_tag()}),
    ]
    turn = client.request()
    results = turn.run([chat_call(*one, id=f"c{number}") for number, one in enumerate(asked)])
    assert [result["tool_call_id"] for result in results] == ["c0", "c1", "c2", "c3", "c4"]
    success, unknown, cut_off, timeout, approval = map(said, results)
    assert success == {"a": 1}
    assert "Did you mean tool_echo" in unknown["error"]["message"]
    assert (
        code_of(cut_off) == "invalid_arguments" and "Send the whole call again" in cut_off["error"]["message"]
    )
    assert code_of(timeout) == "timeout" and "try once more" in timeout["error"]["message"]
    assert approval["status"] == "awaiting_approval" and "skillyard_get_call" in approval["message"]

    client.approve(approval["call_id"])
    assert ask(turn, "skillyard_get_call", {"call_id": approval["call_id"]}) == asked[4][1]


def test_a_stale_result_and_an_unknown_outcome_say_so(client, ledger):
    tag = new_tag()
    assert client.call("tool_flaky", tag=tag) == "sunny"
    ledger.open(tag)
    stale, unknown = client.run([chat_call("tool_flaky", {"tag": tag}), chat_call("tool_lost", {})])
    assert stale["content"].startswith("sunny\n") and "out of date" in stale["content"]
    [over_mcp] = client.run([{"name": "tool_flaky", "arguments": {"tag": tag}}], format="mcp")
    assert over_mcp["structuredContent"]["result"] == "sunny"
    assert "out of date" in over_mcp["structuredContent"]["skillyard/note"]
    assert said(unknown)["status"] == "outcome_unknown" and "Do not try again" in unknown["content"]


def test_800_calls_under_a_budget_of_20_run_the_first_20(cluster, ledger):
    turn = cluster.client(cluster.key("tools-flood")).request(max_calls=20)
    answers = list(map(said, turn.run([chat_call("tool_echo", {"n": n}) for n in range(800)])))
    assert answers[:20] == [{"n": n} for n in range(20)]
    assert [code_of(answer) for answer in answers[20:]] == ["budget_exceeded"] * 780
    assert turn.tree().calls_used == 20


def test_identical_calls_are_distinct_and_run_side_by_side(client, ledger):
    tag = new_tag()
    with ThreadPoolExecutor() as threads:
        running = threads.submit(
            client.run, [chat_call("tool_charge", {"tag": tag}, id=f"c{n}") for n in range(5)]
        )
        ledger.wait_for(tag, times=2)
        ledger.open(tag)
    assert len({said(result)["call"] for result in running.result()}) == 5


@pytest.mark.parametrize("key", [None, "twice"])
def test_an_entry_that_a_batch_holds_twice_runs_once(http, ledger, key):
    tag, other = new_tag(), new_tag()
    entry, respelled = (
        chat_call("tool_note", text, id="c1") for text in ({"tag": tag}, f'{{ "tag" : "{tag}" }}')
    )
    without_id = chat_call("tool_note", {"tag": other}, None)
    entries = [entry, chat_call("tool_note", {"tag": other}, id="c1"), respelled, without_id, without_id]
    results = post_batch(http, entries, idempotency_key=key and new_tag())["results"]
    assert [said(result)["tag"] for result in results] == [tag, other, tag, other, other]
    assert (ledger.lines().count(tag), ledger.lines().count(other)) == (1, 3)


def test_malformed_entries_each_get_their_result(http):
    entries = [None, "x", {"id": "a"}, {"id": "a", "function": {"name": 3}}, chat_call("tool_echo", {}, None)]
    results = post_batch(http, entries)["results"]
    assert [result["tool_call_id"] for result in results] == ["", "", "a", "a", ""]
    assert [code_of(said(result)) for result in results] == ["invalid_arguments"] * 4 + [None]


def test_a_client_can_have_one_call_refused(http):
    entry = {"id": "a", "function": {"name": "tool_echo", "skillyard/problem": "It was rounded."}}
    refused, ran = post_batch(http, [entry, chat_call("tool_echo", {})])["results"]
    assert (said(refused)["error"]["message"], code_of(said(ran))) == ("It was rounded.", None)


@pytest.mark.parametrize("has_request", [False, True])
def test_a_resent_batch_runs_nothing_again(cluster, http, ledger, has_request):
    tag, key = new_tag(), new_tag()
    sent = {"idempotency_key": key}
    if has_request:
        sent["request_id"] = http.post("/v1/requests", json={"user_id": "u-1"}).json()["id"]
        # A batch that is refused whole leaves its key unused.
        refused = {"format": "openai", "tool_calls": [chat_call("tool_note", {"tag": tag})], "user_id": "u-2"}
        assert http.post("/v1/tool-calls", json=refused | sent).status_code == 422
    calls = [
        chat_call("tool_note", {"tag": tag}),
        chat_call("tool_nope", {}),
        chat_call("tool_note", {"tag": tag}, id="call_1"),
    ]
    with ThreadPoolExecutor() as threads:
        first, *others = threads.map(lambda _: post_batch(http, calls, **sent), range(3))
    recorded = len(http.get(f"/v1/requests/{first['request_id']}").json()["calls"])
    assert [*others, post_batch(http, calls, **sent)] == [first] * 3
    assert ledger.lines().count(tag) == 2
    assert len(http.get(f"/v1/requests/{first['request_id']}").json()["calls"]) == recorded

    other = {"format": "openai", "tool_calls": calls[:1], "idempotency_key": key}
    assert http.post("/v1/tool-calls", json=other | sent).status_code == 409
    assert len(http.get(f"/v1/requests/{first['request_id']}").json()["calls"]) == recorded
    assert cluster.http(cluster.key("tools-other")).post("/v1/tool-calls", json=other).status_code == 200


def test_a_models_reused_ids_are_no_idempotency_key(client, ledger):
    turn, tag = client.request(), new_tag()
    for _ in range(2):
        ask(turn, "tool_note", {"tag": tag})
    assert ledger.lines().count(tag) == 2


def test_a_batch_past_the_limit_is_refused_whole(http):
    reply = http.post("/v1/tool-calls", json={"format": "openai", "tool_calls": [{}] * 2001})
    assert reply.status_code == 413 and "2,000" in reply.text


def test_a_call_that_outlasts_the_wait_is_fetched_later_even_with_the_budget_spent(client, ledger):
    turn, tag = client.request(max_calls=1), new_tag()
    pending = ask(turn, "tool_charge", {"tag": tag}, wait=0)
    assert "Do not send it again" in pending["message"]
    ledger.open(tag)
    assert ask(turn, "skillyard_get_call", {"call_id": pending["call_id"]}) == {"call": pending["call_id"]}


def test_a_model_reads_only_its_own_users_calls(cluster, client):
    handle = {"call_id": ask(client.session(user_id="ann"), "tool_rows", {"n": 999})["call_id"]}
    strangers = [
        client.session(user_id="bob"),
        client,
        cluster.client(cluster.key("tools-nosy")).session(user_id="ann"),
    ]
    for tool in ("skillyard_get_call", "skillyard_read_result"):
        assert code_of(ask(client.session(user_id="ann"), tool, handle)) is None
        assert [code_of(ask(scope, tool, handle)) for scope in strangers] == ["invalid_arguments"] * 3
    guarded = {"call_id": client.submit("tool_guarded", wait=30).id}
    assert code_of(ask(client.session(actions=["mail.*"]), "skillyard_get_call", guarded)) == "forbidden"


def test_a_loop_on_built_in_tools_is_stopped(client):
    turn = client.request()
    page = chat_call("skillyard_read_result", {"call_id": ask(turn, "tool_rows", {"n": 999})["call_id"]})
    pages = turn.run([page | {"id": n} for n in "abcd"])
    assert [code_of(said(result)) for result in pages] == [None] * 3 + ["repeated_call"]
    guesses = turn.run([chat_call("skillyard_get_call", {"call_id": str(n)}) for n in range(101)])
    assert [code_of(said(result)) for result in guesses] == ["invalid_arguments"] * 100 + ["budget_exceeded"]


def test_only_marked_results_are_content_and_oversized_media_becomes_a_file(http):
    lookalike = {"content": [{"type": "text", "text": "hi"}]}
    calls = [{"name": "tool_echo", "input": lookalike}, {"name": "tool_media", "input": {"size": 4_000_000}}]
    plain, large = post_batch(http, calls, "anthropic")["results"]
    assert said(plain) == lookalike
    assert '"name":"image.png","type":"image/png","size":4000000}' in large["content"]


@pytest.mark.parametrize("stray", [None, "", 5])
def test_a_media_block_with_a_stray_text_field_arrives(http, stray):
    image = {"type": "image", "data": "R0lGODlh", "mimeType": "image/png", "text": stray}
    call = {"name": "tool_value", "input": {"value": {"skillyard/content": True, "content": [image]}}}
    [result] = post_batch(http, [call], "anthropic")["results"]
    assert [part["source"]["data"] for part in result["content"]] == ["R0lGODlh"]


@pytest.mark.parametrize(("text", "arguments"), [("{'a': 1,}", {"a": 1}), ('{"a": 1}', {"a": 1}), ("", {})])
def test_arguments_passed_through_the_calling_tool_are_repaired_on_record(client, text, arguments):
    turn = client.request()
    assert ask(turn, "skillyard_call_tool", {"name": "tool_echo", "arguments": text}) == arguments
    assert "read the arguments from a JSON string" in turn.tree().calls[0].repairs


@pytest.mark.parametrize("prefix", ["functions.", "default_api:", "mcp__skillyard__"])
def test_a_name_with_a_hosts_prefix_suggests_the_skill_and_keeps_its_secret(client, prefix):
    turn = client.request()
    refused = ask(turn, f"{prefix}tool_typed", {"token": "hunter2"})
    assert "Did you mean tool_typed" in refused["error"]["message"]
    assert turn.tree().calls[0].arguments == {"token": "***"}


def test_progress_streams_while_the_call_runs(http, ledger):
    tag, events = new_tag(), []
    body = {"skill": "tool_report", "arguments": {"tag": tag}}
    with http.stream("POST", "/v1/calls", json=body, headers={"Accept": "text/event-stream"}) as reply:
        for chunk in reply.iter_text():
            events += chunk.strip().split("\n")
            ledger.open(tag)
    assert (events[0], events[-2]) == ("event: progress", "event: result")
    assert json.loads(events[-1].removeprefix("data: "))["result"] == "done"


@pytest.mark.anyio
async def test_both_clients_report_progress(cluster, client, ledger):
    seen = []

    def opening(tag):
        return lambda progress: (seen.append(progress), ledger.open(tag))

    one, two, three = new_tag(), new_tag(), new_tag()
    assert client.submit("tool_report", {"tag": one}, wait=None, on_progress=opening(one)).result == "done"
    assert client.result(client.submit("tool_report", {"tag": two}).id, on_progress=opening(two)) == "done"
    async with AsyncClient(cluster.url, cluster.api_key) as awaited:
        [message] = await awaited.run([chat_call("tool_report", {"tag": three})], on_progress=opening(three))
    assert message["content"] == "done"
    assert [(each["done"], each["total"], each["message"]) for each in seen] == [(1, 2, "half\u2028way")] * 3
    assert seen[2]["tool_call_id"] == "call_0"
