"""Values too large to handle on an event loop arrive whole, and are checked and masked like any other."""

import asyncio
import json
import sys
from dataclasses import replace

import pytest

from skillyard.calls.submissions import Digests, Submission
from skillyard.common import large, offload
from skillyard.common.settings import Settings
from skillyard.sdk.jsonvalues import Unparsed
from skillyard.store.values import PIECE_BYTES
from support.calls import Skills, outcome, submit, tree
from support.console import Visitor

# Pieces end inside its characters. As JSON, EXACT fills its last piece to the byte.
LONG = '"\\\n\0é' + "下🎉" * (PIECE_BYTES // 6)
EXACT = "x" * (PIECE_BYTES - 2)
ROWS = [{"z": n, "a": [10**30, 1.5, None]} for n in range(2000)]
SPELLED = {"long": rf"'\"\\\n\0é' + '下🎉' * {PIECE_BYTES // 6}", "exact": f"'x' * {PIECE_BYTES - 2}"}
TOKEN = "hunter2-hunter2"


@pytest.fixture(scope="module", autouse=True)
def published(cluster, tmp_path_factory):
    run = "def run(ctx, code, **given):\n    from skillyard import Undo\n    return eval(code, locals())"
    secret = {"type": "object", "properties": {"token": {"type": "string", "writeOnly": True}}}
    with Skills(cluster, tmp_path_factory.mktemp("large")) as skills:
        skills.add("big", run, breaker=False)
        skills.add(
            "big_cached", run, cache={"fresh_seconds": 600, "stale_seconds": 7200}, retry={"attempts": 1}
        )
        crash = "import os\ndef run(ctx, n):\n    os._exit(1)"
        skills.add("big_unknown", crash, effects="once", output_schema={"items": {"type": "object"}})
        skills.add(
            "big_typed",
            run,
            breaker=False,
            input_schema={
                **secret,
                "properties": {**secret["properties"], "n": {"type": "integer"}, "unit": {"default": "kg"}},
                "additionalProperties": True,
            },
            output_schema={"type": "array", "items": {"type": "string"}},
        )
        skills.add(
            "big_parent",
            """
            from skillyard import Undo

            def run(ctx, code, fail=False, **given):
                value = eval(code, {"Undo": Undo, **locals()})
                if ctx.attempt == 1 or fail:
                    raise ConnectionError
                return value
            """,
            uses=["big"],
            retry={"attempts": 2},
            breaker=False,
        )


def test_a_large_result_is_whole_wherever_it_is_read(cluster, http):
    first = submit(http, "big", {"code": SPELLED["long"], "rows": ROWS}, idempotency_key="big-1")
    assert (first["result"], first["arguments"]["rows"]) == (LONG, ROWS)
    second = submit(http, "big", {"code": SPELLED["exact"]}, request_id=first["request_id"])
    assert second["result"] == EXACT
    assert submit(http, "big", first["arguments"], idempotency_key="big-1") == first
    assert tree(http, first)["calls"] == [first, second]
    listed = http.get("/v1/calls", params={"request_id": first["request_id"]}).json()["calls"]
    assert listed == [second | {"result": None}, first | {"result": None}]
    body = {"skill": "big", "arguments": {"code": SPELLED["long"]}}
    events = http.post("/v1/calls", json=body, headers={"Accept": "text/event-stream"}).text
    assert json.loads(events.partition("event: result\ndata: ")[2])["result"] == LONG
    with Visitor(cluster.url).sign_in(cluster.api_key) as browser:
        assert browser.get(f"/console/calls/{first['id']}/result.json").json() == LONG
        assert browser.get(f"/console/calls/{first['id']}/arguments.json").json() == first["arguments"]


def test_a_large_result_comes_from_the_cache_fresh_or_stale(cluster, http):
    works = f"{SPELLED['long']} if __import__('time').time() < given['until'] else 1 / 0"
    first, second = (submit(http, "big_cached", {"code": works, "until": 1e12}) for _ in range(2))
    assert [(call["cached"], call["result"]) for call in (first, second)] == [(False, LONG), (True, LONG)]

    failed = submit(http, "big_cached", {"code": works, "until": 0})
    assert (outcome(failed), failed["result"]) == (("failed", "exception"), None)
    # As if the failing call had worked an hour ago.
    cluster.sql(
        """UPDATE cached_results SET stored_at = now() - interval '1 hour',
            key = (SELECT cache_key FROM calls WHERE id = %s)
        WHERE key = (SELECT cache_key FROM calls WHERE id = %s)""",
        [failed["id"], first["id"]],
    )
    stale = submit(http, "big_cached", failed["arguments"])
    assert (stale["stale"], stale["result"]) == (True, LONG)


def test_a_person_resolves_a_call_with_a_large_result(http):
    resolve = f"/v1/calls/{submit(http, 'big_unknown', {'n': 1})['id']}/resolve"
    for last, cause in ((b"1", "does not fit the output_schema"), (b"NaN", "result[2000] is NaN")):
        body = b'{"happened": true, "result": %s, %s]}' % (json.dumps(ROWS)[:-1].encode(), last)
        assert cause in http.post(resolve, content=body).json()["error"]["message"]
    assert http.post(resolve, json={"happened": True, "result": ROWS}).json()["result"] == ROWS


def test_large_arguments_arrive_over_mcp_without_a_repair(http):
    params = {"name": "big", "arguments": {"code": "given['rows'][-1]", "rows": ROWS}}
    body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    events = http.post("/mcp", json=body, headers={"Accept": "application/json, text/event-stream"}).text
    result = json.loads(events.partition("data: ")[2])["result"]
    assert result["structuredContent"] == ROWS[-1]
    call = http.get(f"/v1/calls/{result['_meta']['skillyard/call_id']}").json()
    assert (call["arguments"], call["repairs"]) == (params["arguments"], [])


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"rows": ROWS, "text": "下🎉"}),
        f"```json\n{json.dumps({'rows': ROWS})}\n```",
        json.dumps(ROWS),
        json.dumps({"rows": [*ROWS, float("nan")]}),
        json.dumps({"rows": ROWS})[:-1],
        '{"n": 1' + " " * large.INLINE_BYTES + "}",
    ],
    ids=["object", "fenced", "list", "nan", "cut_off", "padded"],
)
def test_a_helper_reads_large_arguments_as_the_event_loop_would(text):
    """Above all their fingerprint, by which a resend finds a call that an earlier release stored."""
    settings, digests = Settings(), Digests(b"key")
    here = Submission(skill="big", arguments=text).read(settings)
    sent = Submission(skill="big", arguments=text)
    apart, fingerprint = asyncio.run(sent.identify(settings, digests, ["u-17"], "owner"))
    assert fingerprint == digests.of([*here.identity, "u-17"])
    assert replace(apart, arguments=apart.parsed()) == here
    assert isinstance(apart.arguments, Unparsed) == (len(here.text) > large.INLINE_BYTES)


def test_the_fingerprint_is_the_same_when_no_helper_can_start(monkeypatch):
    def fingerprint():
        sent = Submission(skill="big", arguments=json.dumps({"rows": ROWS}))
        return asyncio.run(sent.identify(Settings(), Digests(b"key"), [], "owner"))[1]

    with_helper = fingerprint()
    monkeypatch.setattr(offload, "_idle", [])
    monkeypatch.setattr(sys, "executable", "/nowhere")
    assert fingerprint() == with_helper


def test_large_arguments_over_http_need_no_repair_and_a_bad_one_is_named(http):
    arguments = {"code": "given['rows'][-1]", "rows": ROWS}
    call = submit(http, "big", arguments, idempotency_key="rows")
    assert (call["result"], call["arguments"], call["repairs"]) == (ROWS[-1], arguments, [])
    assert submit(http, "big", arguments, idempotency_key="rows")["id"] == call["id"]
    body = json.dumps({"skill": "big", "arguments": {"rows": [*ROWS, float("nan")]}})
    assert "arguments.rows[2000]" in http.post("/v1/calls", content=body).json()["error"]["message"]


def test_lists_longer_than_a_page_lose_and_repeat_nothing(http):
    code = "ctx.gather([('big', {'code': str(n)}) for n in range(110)])"
    parent = submit(http, "big_parent", {"code": code}, max_calls=111)
    calls = tree(http, parent)["calls"]
    assert [call["result"] for call in calls] == [list(range(110)), *range(110)]
    newest = sorted((call["id"] for call in calls), reverse=True)
    for limit in (50, 105, 500):
        listed = http.get("/v1/calls", params={"request_id": parent["request_id"], "limit": limit})
        assert [call["id"] for call in listed.json()["calls"]] == newest[:limit]


def test_a_replay_gets_large_children_steps_and_memories_back_without_running_them_again(http):
    code = f"""[
        ctx.gather([('big', {{'code': code, 'rows': given['rows']}}) for code in given['codes']], True),
        ctx.step('once', lambda: [ctx.attempt, {SPELLED["long"]}]),
        ctx.memory.set('rows', [ctx.attempt, given['rows']], scope='caller'),
        ctx.memory.get('rows', scope='caller'),
        ctx.memory.search('', scope='caller'),
    ]"""
    codes = [SPELLED["long"], "7", "given['rows']", SPELLED["exact"]]
    parent = submit(http, "big_parent", {"code": code, "codes": codes, "rows": ROWS})
    assert (outcome(parent), parent["attempts"]) == (("succeeded", None), 2)
    assert parent["result"][:2] == [[LONG, 7, ROWS, EXACT], [1, LONG]]
    assert parent["result"][2:] == [None, [1, ROWS], [{"key": "rows", "value": [1, ROWS]}]]
    assert [call["attempts"] for call in tree(http, parent)["calls"][1:]] == [1] * 4


def test_large_values_are_converted_checked_and_masked(http):
    given = {"token": TOKEN, "n": "3", "rows": [*ROWS, TOKEN]}
    call = submit(http, "big_typed", {"code": "[f\"{given['token']} {given['n']!r}\"] * 9000", **given})
    assert call["result"] == ["*** 3"] * 9000
    assert call["repairs"] and call["arguments"]["unit"] == "kg" and TOKEN not in json.dumps(call)

    refused = submit(http, "big_typed", {"code": "[]", **given, "n": "three"})
    assert outcome(refused) == ("rejected", "invalid_arguments")
    assert [problem["field"] for problem in refused["error"]["details"]["fields"]] == ["n"]

    wrong = submit(http, "big_typed", {"code": "['text'] * 9000 + [1]"})
    assert outcome(wrong) == ("failed", "invalid_output") and "result[9000]" in wrong["error"]["message"]

    code = "ctx.step('leak', lambda: [given['rows'], given['token']])"
    leak = submit(http, "big_typed", {"code": code, **given})
    assert "holds a secret" in leak["error"]["message"]


@pytest.mark.parametrize(
    "part, undone", [("id", ("succeeded", None)), ("text", ("rejected", "invalid_arguments"))]
)
def test_an_undo_takes_its_arguments_from_a_large_result(http, part, undone):
    step = f"{{'id': 17, 'text': {SPELLED['long']}}}"
    code = f"ctx.call('big', Undo('big', code=\"given['of']\", of=Undo.result['{part}']), code=given['step'])"
    parent = submit(http, "big_parent", {"code": code, "step": step, "fail": True})
    undo = tree(http, parent)["calls"][-1]
    assert undo["undoes"] and outcome(undo) == undone
    assert undo["result"] == 17 if part == "id" else "the limit is 1,048,576" in undo["error"]["message"]


def test_a_large_batch_is_answered_in_order_and_its_resend_runs_nothing(http):
    filler = "é" * 300_000
    inputs = [
        {"code": "len(given['filler'])", "filler": filler},
        {"code": "given['rows'] * 40", "rows": ROWS, "filler": filler},
        {"code": "0", "filler": filler * 2},
    ]
    calls = [{"id": f"t{n}", "name": "big", "input": given} for n, given in enumerate(inputs)]
    body = {"format": "anthropic", "tool_calls": calls, "idempotency_key": "big-batch", "wait": 60}
    reply = http.post("/v1/tool-calls", json=body).json()
    assert [result["tool_use_id"] for result in reply["results"]] == ["t0", "t1", "t2"]
    length, preview, refusal = (json.loads(result["content"]) for result in reply["results"])
    assert length == 300_000 and refusal["error"]["code"] == "invalid_arguments"
    whole = json.dumps(ROWS * 40, separators=(",", ":"))
    assert preview["truncated"] and preview["total_characters"] == len(whole)
    assert http.get(f"/v1/calls/{reply['call_ids'][0]}").json()["repairs"] == []
    assert http.post("/v1/tool-calls", json=body).json() == reply

    page = {
        "name": "skillyard_read_result",
        "input": {"call_id": preview["call_id"], "offset": len(whole) - 99},
    }
    [last] = http.post("/v1/tool-calls", json={"format": "anthropic", "tool_calls": [page]}).json()["results"]
    assert json.loads(last["content"])["text"] == whole[-99:]


def test_turns_bound_what_is_held_and_one_owners_backlog_does_not_come_first():
    async def scene():
        holding, go_on = [], asyncio.Event()

        async def hold(owner, size):
            async with large.turn(owner, size), large.turn(owner, size):  # a holder needs no second turn
                holding.append((owner, size))
                await go_on.wait()

        huge = 16 << 20
        asked = [*[("ann", huge)] * 20, ("bob", huge), ("ann", 100_000), ("ann", 10)]
        tasks = [asyncio.create_task(hold(*one)) for one in asked]
        await asyncio.sleep(0)
        assert holding == [("ann", huge), ("ann", 100_000), ("ann", 10)]
        go_on.set()
        await asyncio.gather(*tasks)
        assert holding[3] == ("bob", huge) and len(holding) == len(asked)

    asyncio.run(scene())
