"""A replayed parent finds its children, steps and memories again, and never starts an effect in place of one."""

import pytest

from skillyard.testing.cluster import wait_until
from support.calls import Skills, ended, outcome, reread, start, submit, tree, until_status

AT_ONCE = {"backoff_seconds": 0}


def test_a_parent_that_timed_out_reattaches_to_its_running_child(skills, ledger, http):
    with skills:
        skills.add(
            "long_send",
            ledger.code("sent", then="wait_for('go')\nreturn 'ok'"),
            effects="once",
            execute=ledger.access,
        )
        relay = 'def run(ctx):\n    return ctx.call("long_send")'
        skills.add(
            "short_parent", relay, uses=["long_send"], retry={"attempts": 5}, execute={"timeout_seconds": 2}
        )
    call = until_status(http, start(http, "short_parent"), "waiting")
    ledger.open("go")
    assert (ended(http, call)["result"], tree(http, call)["calls_used"], ledger.lines()) == (
        "ok",
        2,
        ["sent"],
    )
    assert call["attempts"] >= 2


def test_like_children_are_told_apart_by_occurrence(skills, ledger, http):
    with skills:
        skills.add(
            "ticket", ledger.code("issued", then="return ctx.call_id"), effects="once", execute=ledger.access
        )
        code = "tickets = [ctx.call('ticket') for _ in range(2)]\nnote(tickets)\nassert ctx.attempt > 1\nreturn tickets"
        skills.add(
            "two_tickets", ledger.code(then=code), uses=["ticket"], retry=AT_ONCE, execute=ledger.access
        )
    tickets = submit(http, "two_tickets")["result"]
    assert (len(set(tickets)), ledger.lines()) == (2, ["issued", "issued", str(tickets), str(tickets)])


@pytest.mark.parametrize(
    ("effects", "expected"), [("once", ("failed", "replay_mismatch")), ("none", ("succeeded", None))]
)
def test_a_replay_that_strays_starts_no_new_effect(skills, ledger, http, effects, expected):
    child, parent = f"stamp_{effects}", f"strays_{effects}"
    with skills:
        skills.add(child, ledger.code("ran"), effects=effects, execute=ledger.access)
        code = f"try:\n    ctx.call({child!r}, at=time.time())\nexcept Exception:\n    pass\nassert ctx.attempt > 1"
        skills.add(parent, ledger.code(then=code), uses=[child], retry=AT_ONCE)
    assert outcome(submit(http, parent)) == expected
    assert len(ledger.lines()) == (1 if effects == "once" else 2)


@pytest.mark.parametrize("lag", [0.1, 1.5])
def test_branches_may_reach_their_recorded_children_in_another_order(skills, ledger, http, lag):
    with skills:
        effect, parent = (f"{name}_{lag}".replace(".", "_") for name in ("branch_effect", "branches"))
        skills.add(effect, ledger.code("{arguments['n']}"), effects="once", execute=ledger.access)
        code = """
            import asyncio

            async def run(ctx, effect, lag):
                async def left():
                    await ctx.call(effect, n=1)
                    if ctx.attempt > 1:
                        await ctx.call(effect, n=3)

                async def right():
                    await asyncio.sleep(lag)
                    await ctx.call(effect, n=2)

                await asyncio.gather(left(), right())
                assert ctx.attempt > 1
            """
        skills.add(parent, code, uses=[effect], retry=AT_ONCE)
    call = submit(http, parent, {"effect": effect, "lag": lag})
    assert (call["status"], sorted(ledger.lines())) == ("succeeded", ["1", "2", "3"])


def test_a_parent_suspends_for_another_queue_and_for_a_long_back_off(make_cluster, tmp_path, ledger):
    cluster = make_cluster()
    cluster.start_orchestrator()
    cluster.start_worker(concurrency=1)
    http = cluster.http()
    with Skills(cluster, tmp_path) as skills:
        flaky = "if ctx.attempt == 1:\n    raise Retry(after=1.5)\nreturn 'there'"
        skills.add("far", ledger.code(then=flaky), execute={"queue": "far"})
        skills.add("near", ledger.code(then=flaky))
        both = "ctx.log('run')\nreturn ctx.gather([('far', {'i': i}) for i in range(5)]) + [ctx.call('near')]"
        skills.add("traveller", ledger.code(then=both), uses=["far", "near"])
    calls = [until_status(http, start(http, "traveller"), "waiting") for _ in range(2)]
    cluster.start_worker(queues="far")

    assert [(done["result"], done["attempts"]) for done in (ended(http, call) for call in calls)] == [
        (["there"] * 6, 1)
    ] * 2
    [attempt] = http.get(f"/v1/calls/{calls[0]['id']}/attempts").json()["attempts"]
    assert attempt["log"].count("run") == 3  # woken once for the five, and once for the last


def test_progress_reaches_the_caller_while_the_call_runs(skills, ledger, http):
    with skills:
        skills.add(
            "progressing",
            ledger.code(then="ctx.progress(1, 4, 'reading')\nwait_for('go')"),
            execute=ledger.access,
        )
    call = start(http, "progressing")
    assert wait_until(lambda: reread(http, call)["progress"]) == {"done": 1, "total": 4, "message": "reading"}
    ledger.open("go")


class TestMemory:
    USE = """
        def run(ctx, action, arguments, scope="user"):
            return getattr(ctx.memory, action)(*arguments, scope=scope)
        """

    def test_it_is_scoped_to_caller_skill_and_user_or_session(self, cluster, skills, http):
        with skills:
            skills.add("diary", self.USE)
            skills.add("other_diary", self.USE, retry={"attempts": 1})

        def use(action, *arguments, via=http, skill="diary", scope="user", **context):
            return submit(via, skill, {"action": action, "arguments": arguments, "scope": scope}, **context)[
                "result"
            ]

        first, second = (http.post("/v1/sessions", json={"user_id": "ann"}).json()["id"] for _ in range(2))
        use("set", "k", {"b": "\0", "a": 10**30}, session_id=first)
        use("set", "k", "this conversation", scope="session", session_id=first)

        assert (
            use("get", "k", session_id=second) == use("get", "k", user_id="ann") == {"b": "\0", "a": 10**30}
        )
        assert use("get", "k", scope="session", session_id=first) == "this conversation"
        assert use("get", "k", scope="session", session_id=second) is None
        assert use("get", "k", user_id="bob") is None
        assert use("get", "k", user_id="ann", skill="other_diary") is None
        assert use("get", "k", user_id="ann", via=cluster.http(cluster.key("other-diarist"))) is None
        assert [use("delete", "k", user_id="ann") for _ in range(2)] == [True, False]

        nameless = submit(http, "other_diary", {"action": "get", "arguments": ["k"]})
        assert "user_id or a session" in nameless["error"]["message"]

        for key, value in (
            ("monday", {"topic": "Budget REVIEW"}),
            ("tuesday", ["review"]),
            ("周三", "讨论预算审批"),
        ):
            use("set", key, value, user_id="cy")
        found = {
            text: [hit["key"] for hit in use("search", text, user_id="cy")]
            for text in ("budget review", "预算的事", "%", "")
        }
        assert found == {
            "budget review": ["monday", "tuesday"],
            "预算的事": ["周三"],
            "%": [],
            "": ["周三", "tuesday", "monday"],
        }

    def test_a_replay_reads_what_it_read_and_writes_once(self, skills, http):
        with skills:
            code = """
                def run(ctx):
                    count = ctx.memory.get("count", 0) + 1
                    ctx.memory.set("count", count)
                    assert ctx.attempt == 3
                    return count
                """
            skills.add("counter", code, retry=AT_ONCE)
        assert [submit(http, "counter", user_id="ann")["result"] for _ in range(2)] == [1, 2]


def test_a_memory_search_that_finds_too_much_is_refused(skills, http):
    code = """
        from skillyard.errors import SkillyardError
        def run(ctx):
            for n in range(66):
                ctx.memory.set(str(n), "x" * 260_000)
            try:
                ctx.memory.search("", limit=66)
            except SkillyardError as error:
                return [str(error), [found["key"] for found in ctx.memory.search("", limit=2)]]
        """
    with skills:
        skills.add("replay_hoarder", code, execute={"timeout_seconds": 60})
    refusal, keys = submit(http, "replay_hoarder", user_id="ann")["result"]
    assert ("Lower its limit" in refusal, keys) == (True, ["65", "64"])
