"""A host that names no request still has a budget and a loop guard, over a sliding window."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.tools import new_tag

BUDGET = 12


@pytest.fixture(scope="module")
def call(cluster, ledger):
    orchestrator = cluster.start_orchestrator({"SKILLYARD_MCP_WINDOW_CALLS": str(BUDGET)})
    http = cluster.http()

    def call(user, name, arguments, **meta):
        """The error, or None."""
        meta = {f"skillyard/{key}": value for key, value in {"user": user, **meta}.items()}
        params = {"name": name, "arguments": arguments, "_meta": meta}
        message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        reply = http.post(
            f"{orchestrator.url}/mcp", json=message, headers={"Accept": "application/json, text/event-stream"}
        )
        result = json.loads(reply.text.partition("data: ")[2])["result"]
        return json.loads(result["content"][0]["text"])["error"] if result.get("isError") else None

    yield call
    orchestrator.kill()


def codes(errors):
    return [error and error["code"] for error in errors]


def let_pass(cluster, minutes):
    cluster.sql("UPDATE recent_uses SET at = at - make_interval(mins => %s) RETURNING 1", [minutes])


def test_each_user_has_a_budget_that_refills(cluster, call, http):
    ann = new_tag()
    with ThreadPoolExecutor(8) as threads:
        errors = list(
            filter(None, threads.map(lambda n: call(ann, "tool_echo", {"n": n}), range(BUDGET + 4)))
        )
    assert codes(errors) == ["budget_exceeded"] * 4
    assert "refill in 60 minutes" in errors[0]["message"]

    assert call(new_tag(), "tool_echo", {}) is None
    assert call(ann, "skillyard_search_tools", {"query": "echo"}) is None
    assert (
        call(ann, "tool_echo", {}, request=http.post("/v1/requests", json={"user_id": ann}).json()["id"])
        is None
    )

    let_pass(cluster, 45)
    assert "refill in 15 minutes" in call(ann, "tool_echo", {})["message"]
    let_pass(cluster, 16)
    assert call(ann, "tool_echo", {}) is None


@pytest.mark.parametrize(
    ("name", "arguments", "code"),
    [
        ("tool_echo", {}, None),
        ("tool_typed", {"count": "many"}, "invalid_arguments"),
        ("skillyard_search_tools", {"query": "echo"}, None),
    ],
)
def test_a_loop_is_stopped_for_a_while(cluster, call, name, arguments, code):
    ann = new_tag()
    assert codes(call(ann, name, arguments) for _ in range(5)) == [code] * 3 + ["repeated_call"] * 2
    assert codes([call(new_tag(), name, arguments)]) == [code]
    let_pass(cluster, 6)
    assert codes([call(ann, name, arguments)]) == [code]
