import asyncio
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from uuid import uuid4

import pytest
from opentelemetry.sdk.trace import TracerProvider

from skillyard import AsyncClient, CallFailed, Client, errors
from skillyard.client import ApprovalPending, CallPending, waiting
from support.client_skills import publish_client_skills
from support.scripted_server import HANG_UP, scripted_server


@pytest.fixture(scope="module")
def client(cluster):
    publish_client_skills(cluster)
    return cluster.client()


def test_arguments_of_any_name_come_back_exactly(client):
    arguments = {"wait": 10**30, "name": "会议 🎉\0", "version": None, "self": {"b": 1, "a": [1.5]}}
    result = client.call("client_echo", **arguments)
    assert repr(result) == repr(arguments)
    assert client.call("client_echo", day=date(2030, 1, 2)) == {"day": "2030-01-02"}


@pytest.mark.parametrize(
    ("skill", "status", "code"),
    [("client_refuses", "failed", "skill_error"), ("client_missing", "rejected", "unknown_skill")],
)
def test_a_call_without_a_result_raises_its_cause(client, skill, status, code):
    with pytest.raises(CallFailed) as raised:
        client.call(skill)
    assert (raised.value.status, raised.value.code) == (status, code)
    assert client.get(raised.value.call_id).error.message == raised.value.message


def test_other_failures_raise_the_matching_exception(cluster, client):
    with pytest.raises(errors.Unauthenticated):
        cluster.client("wrong").call("client_echo")
    with pytest.raises(errors.NotFound):
        client.get(uuid4())
    with pytest.raises(errors.Invalid, match="not a call id"):
        client.cancel("../keys")
    with pytest.raises(errors.Invalid, match="max_calls"):
        client.request(max_calls=-1)


def test_a_call_outlasts_many_http_waits(client, monkeypatch):
    monkeypatch.setattr(waiting, "HTTP_WAIT_SECONDS", 0.05)
    assert client.call("client_sleeps", seconds=0.5) == "rested"


def test_a_wait_can_give_up_and_the_call_can_be_cancelled(client):
    call = client.submit("client_sleeps", {"seconds": 25})
    with pytest.raises(CallPending) as raised:
        client.result(call.id, timeout=0.1)
    assert raised.value.call_id == call.id
    client.cancel(call.id)
    assert client.wait(call.id).status == "cancelled"


def test_a_lost_reply_does_not_run_the_call_twice(cluster, client):
    http, user = cluster.http(), str(uuid4())

    def lose_the_first_reply(request):
        reply = http.request(request.method, request.path, json=request.body)
        return HANG_UP if len(received) == 1 else (reply.status_code, reply.content)

    with scripted_server(lose_the_first_reply) as (url, received):
        call = Client(url, cluster.api_key).submit("client_echo", {"n": 1}, user_id=user, wait=None)
    assert len(received) >= 2
    assert call.unwrap() == {"n": 1}
    assert [found.id for found in client.calls(user_id=user)] == [call.id]


def test_a_request_shares_one_budget_within_its_session(client):
    session = client.reopen_session(client.session(user_id="u-17").id)
    turn = session.request(max_calls=2)
    assert turn.call("client_parent", child="client_echo") == {}
    with pytest.raises(CallFailed, match="budget_exceeded"):
        client.reopen_request(turn.id).call("client_echo")
    tree = turn.tree()
    parent, child, refused = tree.calls
    assert (tree.calls_used, tree.session_id, session.user_id) == (2, session.id, "u-17")
    assert (child.parent_id, child.user_id, refused.status) == (parent.id, "u-17", "rejected")
    assert parent.created_at <= child.started_at <= parent.finished_at
    assert session.submit("client_echo").session_id == session.id


def test_an_approval_below_a_call_is_raised_and_can_be_waited_out(client):
    with pytest.raises(ApprovalPending) as raised:
        client.call("client_parent", child="client_guarded", amount=5)
    root = client.get(raised.value.call_id)
    [asking] = client.calls(request_id=root.request_id, status="awaiting_approval")
    assert asking.arguments == {"amount": 5}
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(client.result, root.id, timeout=60)
        client.approve(asking.id, {"amount": 3})
        assert result.result() == {"amount": 3}


def test_a_call_continues_the_programs_trace(client):
    with TracerProvider().get_tracer("agent").start_as_current_span("turn") as span:
        call = client.submit("client_echo")
    assert call.trace_id == f"{span.get_span_context().trace_id:032x}"


def test_threads_sharing_a_client_each_get_their_own_answer(client):
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda n: client.call("client_echo", n=n)["n"], range(40)))
    assert results == list(range(40))


def test_the_async_client_does_the_same(cluster, client):
    async def converse():
        async with AsyncClient(cluster.url, cluster.api_key) as agent:
            turn = await (await agent.session(user_id="u-18")).request(max_calls=8)
            results = await asyncio.gather(*(turn.call("client_echo", n=n) for n in range(8)))
            with pytest.raises(CallFailed, match="budget_exceeded"):
                await turn.call("client_echo")
            return results, await turn.tree()

    results, tree = asyncio.run(converse())
    assert results == [{"n": n} for n in range(8)]
    assert tree.calls_used == 8
