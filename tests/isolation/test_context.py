"""`ctx`, from inside real runners, against a stand-in for the supervisor."""

import asyncio
import json

import pytest

from skillyard_worker.isolation.wire import MAX_REQUESTS_IN_FLIGHT


class Supervisor:
    """`echo` returns its arguments; any other child ends with its name as its status."""

    def __init__(self):
        self.requests, self.steps = [], {}

    async def __call__(self, request):
        self.requests.append(request)
        match request:
            case {"op": "call", "calls": calls}:
                return {"value": [self.child(call) for call in calls]}
            case {"op": "step", "name": name} if name in self.steps:
                return {"value": {"recorded": True, "value": self.steps[name]}}
            case {"op": "step"}:
                return {"value": {"recorded": False, "occurrence": 0}}
            case {"op": "record_step", "name": name, "value": value}:
                self.steps[name] = value
            case {"op": "require", "action": "forbidden"}:
                return {"refused": "Not granted."}
            case {"op": "memory", "action": action}:
                return {"value": {"get": {"found": False}, "set": None, "delete": True, "search": []}[action]}
        return {"value": None}

    def child(self, call):
        if call["skill"] == "echo" and "arguments" in call:
            return {"id": "echo", "status": "succeeded", "result": call["arguments"]}
        error = {"code": "timeout", "message": call.get("problem", ""), "retryable": False, "details": {}}
        return {"id": call["skill"], "status": call["skill"], "error": error}


@pytest.fixture(params=["sync", "async"])
def write(request, pool):
    """A skill written with async and await, or the same without them."""
    if request.param == "async":
        return pool.skill
    return lambda code: pool.skill(code.replace("async ", "").replace("await ", ""))


def test_children_give_results_in_order_and_an_unknown_outcome_is_raised_first(pool, write):
    code = """
        async def run(ctx, fail):
            one = await ctx.call("echo", name="名")
            calls = [("failed", {}), ("echo", {"n": 1}), ("outcome_unknown", {}), ("echo", {"n": {1}})]
            first, second, _, last = await ctx.gather(calls, return_errors=not fail)
            return one, first.code, second, last.message, await ctx.gather([]), ctx.user_id, ctx.deadline.year
    """
    skill = write(code)
    problem = "arguments.n is of type set, which is not JSON"
    result = pool.result(skill, {"fail": False}, Supervisor(), deadline=0)
    assert result == [{"name": "名"}, "timeout", {"n": 1}, problem, [], "u-17", 1970]
    report = pool.run(skill, {"fail": True}, Supervisor())
    assert (report.kind, report.child_id) == ("child_failed", "outcome_unknown")


def test_a_step_gives_the_same_value_the_first_time_and_in_a_replay(pool, write):
    skill = write("async def run(ctx): return repr(await ctx.step('clock', lambda: (time.time_ns(),)))")
    supervisor = Supervisor()
    assert pool.result(skill, {}, supervisor) == pool.result(skill, {}, supervisor)
    assert [request["op"] for request in supervisor.requests] == ["step", "record_step", "step"]


def test_memory_and_require_reach_the_supervisor(pool, write):
    code = """
        async def run(ctx):
            ctx.require("granted")
            await ctx.memory.set("k", {"a": 1}, scope="session")
            print(await ctx.memory.get("k", 5), await ctx.memory.delete("k"), await ctx.memory.search("t"))
            ctx.require("forbidden")
    """
    supervisor = Supervisor()
    report = pool.run(write(code), {}, supervisor)
    assert (report.log, report.kind, report.message) == ("5 True []\n", "child_failed", "Not granted.")
    expected = {"op": "memory", "action": "set", "scope": "session", "key": "k", "value": {"a": 1}}
    assert supervisor.requests[1] == expected


def test_progress_is_throttled_and_its_last_value_arrives(pool):
    supervisor = Supervisor()
    pool.result(pool.skill("def run(ctx):\n for n in range(5001): ctx.progress(n, 5000)"), {}, supervisor)
    assert len(supervisor.requests) < 500
    assert supervisor.requests[-1] == {"op": "progress", "done": 5000, "total": 5000, "message": None}


def test_progress_held_back_is_sent_while_the_skill_is_busy(pool):
    skill = pool.skill("def run(ctx): ctx.progress(1); ctx.progress(2); ctx.require('go')")
    arrived = asyncio.Event()

    async def answer(request):
        if request.get("done") == 2:
            arrived.set()
        if request["op"] == "require":
            await arrived.wait()
        return {"value": None}

    assert pool.run(skill, {}, answer).kind == "result"


@pytest.mark.parametrize(
    "code",
    [
        """
        from concurrent.futures import ThreadPoolExecutor
        def run(ctx):
            with ThreadPoolExecutor(100) as threads:
                return list(threads.map(lambda n: ctx.call("echo", n=n), range(300)))
        """,
        """
        import asyncio
        async def run(ctx):
            return await asyncio.gather(*(ctx.call("echo", n=n) for n in range(300)))
        """,
    ],
    ids=["threads", "tasks"],
)
def test_many_requests_at_once_each_get_their_own_reply_within_the_bound(pool, code):
    supervisor, full, open_requests, most = Supervisor(), asyncio.Event(), 0, 0

    async def answer(request):
        nonlocal open_requests, most
        open_requests += 1
        most = max(most, open_requests)
        if open_requests == MAX_REQUESTS_IN_FLIGHT:
            asyncio.get_running_loop().call_later(0.05, full.set)
        await full.wait()
        open_requests -= 1
        return await supervisor(request)

    assert pool.result(pool.skill(code), {}, answer) == [{"n": n} for n in range(300)]
    assert most == MAX_REQUESTS_IN_FLIGHT


def test_an_unfinished_answer_is_cancelled_before_run_returns(pool):
    code = """
        import asyncio
        async def run(ctx):
            asyncio.ensure_future(ctx.call("slow"))
            await asyncio.sleep(0)
            ctx.require("go")
    """
    cancelled = []

    async def answer(request):
        try:
            await asyncio.sleep(600 if request["op"] == "call" else 0)
        except asyncio.CancelledError:
            cancelled.append(request["op"])
            raise
        return {"value": None}

    assert pool.run(pool.skill(code), {}, answer).kind == "result"
    assert cancelled == ["call"]


def test_an_answer_that_fails_ends_the_attempt(pool):
    async def answer(request):
        raise RuntimeError

    report = pool.run(pool.skill("def run(ctx):\n try: ctx.call('x')\n finally: return 1"), {}, answer)
    assert report.kind == "crashed" and "ctx request" in report.message


def test_the_ctx_of_an_ended_call_cannot_speak_in_the_next(pool):
    code = """
        contexts = []
        def run(ctx):
            contexts.append(ctx)
            return contexts[0].call("echo")
    """
    skill, supervisor = pool.skill(code), Supervisor()
    assert pool.result(skill, {}, supervisor) == {}
    assert "This call has ended" in pool.run(skill, {}, supervisor).traceback
    assert json.dumps(supervisor.requests).count("echo") == 1
