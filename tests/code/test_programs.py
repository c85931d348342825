"""Programs as models write them, through a running stack."""

import json
import socket

import pytest

from skillyard.testing.cluster import wait_until
from support.calls import Skills
from support.code import RUN_CODE, add_skills, run
from support.console import Visitor
from support.forms import by_form
from support.history import counted
from support.tools import ask, code_of, new_tag


def message_of(answer):
    return answer["error"]["message"]


def test_a_program_sums_fifty_lookups_and_only_its_answer_is_shown(client, cluster):
    turn = client.request(max_calls=51, max_depth=1)
    code = """
        orders = await asyncio.gather(*[code_order(id=n) for n in range(50)])
        print(len(orders), "orders")
        sum(order["total"] for order in orders)
        """
    assert run(turn, code) == {"value": 12250, "printed": "50 orders\n"}
    assert turn.tree().calls_used == 51
    [row] = cluster.sql("SELECT * FROM history.programs WHERE request_id = %s", [turn.id])
    assert (row["calls"], row["value"], row["printed"]) == (50, 12250, "50 orders\n")
    assert row["code"].endswith("for order in orders)")


def test_programs_are_counted_under_their_own_name_and_not_among_invented_ones(client, cluster):
    before = counted(cluster, RUN_CODE)
    run(client, "await code_order(id=1)")
    assert counted(cluster, RUN_CODE) == tuple(count + 1 for count in before)
    assert client.send("GET", "/v1/stats", params={"skill": RUN_CODE})["versions"][0]["calls"] > 0


def test_a_request_that_is_opened_for_a_program_has_the_larger_budget(client, cluster):
    def budget(call_id):
        return client.tree(client.get(call_id).request_id).max_calls

    capped = cluster.client(cluster.key("code_capped"))
    assert cluster.http().post("/v1/keys/cap", json={"key": "code_capped", "max_calls": 40}).is_success
    assert budget(run(client, "1 / 0")["call_id"]) == 100
    assert budget(client.submit(RUN_CODE, {"code": "1"}).id) == 100
    assert budget(client.submit(RUN_CODE, {"code": "1"}, max_calls=3).id) == 3
    assert budget(capped.submit(RUN_CODE, {"code": "1"}).id) == 40
    assert budget(client.submit("code_echo").id) == 25


def test_a_round_past_the_budget_is_not_begun_even_after_a_pause(client, sent):
    tag, turn = new_tag(), client.request(max_calls=7)
    code = f"""
        await asyncio.gather(code_echo(), code_echo(), code_pay(text="{tag} paid"))
        await asyncio.gather(*[code_send(text="{tag} " + n) for n in "abcd"])
        """
    paused = run(turn, code)
    client.approve(next(call.id for call in turn.tree().calls if call.skill == "code_pay"))
    error = client.wait(paused["call_id"]).error
    assert "line 2: It awaits 4 calls at once, and the request's budget has 3 left" in error.message
    assert [line for line in sent.lines() if tag in line] == [f"{tag} paid"]
    assert run(turn, "await asyncio.gather(code_echo(), code_echo())") == {"value": [{}, {}]}


def test_a_program_is_no_level_and_adds_none(client):
    chain = "await code_top(then='code_middle')"
    assert run(client.request(max_depth=3), chain)["value"]["total"] == 10
    assert code_of(run(client.request(max_depth=2), chain)) == "depth_exceeded"


WRITTEN = [
    ("```python\nawait code_order(id=2)\n```", {"total": 20, "note": None}),
    ("return (await code_order(id=2))['total']", 20),
    ("await code-route(from='Oslo', max_stops=1)", {"from": "Oslo", "max-stops": 1}),
    ("await code_route(**{'from': 'a=b'})", {"from": "a=b"}),
    ('order = await code_order(id=1)\nf"{order["total"]:,.2f}"', "10.00"),
    ("order = await code_order(id=1)\norder['tax'] = 2\norder['tax']", 2),
    ("order = await code_echo(note='a')\nnote: str | None = order['note']\nnote.upper()", "A"),
    ("for state in 'open paid'.split():\n    await code_order(id=1, state=state)\nstate", "paid"),
    ("look_up = code_order\n(await look_up(id=3))['total']", 30),
    (
        "import asyncio, json\nasync def main():\n    return await code_echo(n=1)\njson.dumps(asyncio.run(main()))",
        '{"n": 1}',
    ),
    (
        "from asyncio import gather\n"
        "[str(one) for one in await gather(code_order(id=-1), code_echo(), return_exceptions=True)]",
        ["skill_error: code_order: No such order.", "{}"],
    ),
    (
        "import asyncio as aio\nlimit = aio.Semaphore(2)\nasync def one(n):\n    async with limit:\n"
        "        await aio.sleep(0.01 * n)\n        return await code_echo(n=n)\n"
        "await aio.gather(*[aio.create_task(one(n)) for n in (1, 0)])",
        [{"n": 1}, {"n": 0}],
    ),
    (
        "import math\nfrom datetime import date\n"
        "await code_echo(day=date(2030, 1, 2), ids={3, 1}, x=(math.floor(1.5),))",
        {"day": "2030-01-02", "ids": [1, 3], "x": [1]},
    ),
    ("import uuid\n[len(str(uuid.uuid4())), len((await code_echo(id_=uuid.uuid4()))['id_'])]", [36, 36]),
    (
        "from datetime import datetime, timezone\ndatetime.now(timezone.utc).year > 2020, {1: 1e999}",
        [True, {"1": "inf"}],
    ),
    ("list(map(str, filter(None, [0, 1]))), hasattr([], 'x'), format(2, '.1f')", [["1"], False, "2.0"]),
    (
        "from __future__ import annotations\nfrom datetime import datetime\ndatetime.utcnow().year > 2020",
        True,
    ),
    ("from re import search as code_order\ncode_order('b+', 'abb').group(0)", "bb"),
    ("code_order = lambda n: n + 1\ncode_order(1)", 2),
    ("def apply(code_order):\n    return code_order([1])\napply(len)", 1),
    ("def code_order(n):\n    return sum(n)\ncode_order(n for n in (2, 3))", 5),
    ("code_order = await code_order(id=1)\ncode_order['total']", 10),
    (
        "from decimal import Decimal\nDecimal('0.30'), Decimal('12345678901234567.89')",
        [0.3, "12345678901234567.89"],
    ),
    ("await code_echo(text2='import asyncio, from=1')", {"text2": "import asyncio, from=1"}),
]


def test_programs_run_as_models_write_them(client):
    assert [run(client, code) for code, _ in WRITTEN] == [{"value": value} for _, value in WRITTEN]


REFUSED = [
    ("await code_ordr(id=1)", "Did you mean code_order"),
    ("await code_order()", "required parameter `id`"),
    ("await code_order(id=1, colour='red')", "`colour`"),
    ("await code_order(1)", "`id`"),
    ("await code_order(id='one')", "Expected `int`"),
    ("await code_order(id=1, state='lost')", '"open", "paid"'),
    ("(await code_order(id=1))['totl']", 'did you mean "total"'),
    ("(await code_order(id=1)).total", 'write ["total"]'),
    ("code_order(id=1)", "not awaited"),
    ("code_order(id=1)['total']", "not awaited"),
    ("code_order(id=1).get('total')", "not awaited"),
    ("import requests", "no module requests"),
    ("await asyncio.wait_for(code_echo(), 1)", "no member `wait_for`"),
    ("for x in", "SyntaxError"),
    ("await code_inner()", "not defined"),
    ("await skillyard_run_code(code='1')", "not defined"),
]


def test_a_program_is_checked_before_anything_runs(client, sent):
    tag = new_tag()
    for code, expected in REFUSED:
        message = message_of(run(client, f"await code_send(text={tag!r})\n{code}"))
        assert "did not run" in message and "line 2: " in message and expected in message, (code, message)
    assert tag not in sent.lines()


def test_a_mistake_gives_its_line_and_what_took_effect_and_is_not_repeated(client, sent):
    tag, session = new_tag(), client.session(user_id="ada")
    code = f"await code_send(text={tag!r})\nprint('sent')\n1 / len([])"
    answer = run(session, code)
    for part in (
        "line 3: ZeroDivisionError",
        "1 / len([])",
        "printed: sent",
        f'line 1: code_send {{"text":"{tag}"}}',
    ):
        assert part in message_of(answer)
    assert not answer["error"]["retryable"] and client.get(answer["call_id"]).attempts == 1
    again = run(session, code)
    assert code_of(again) == "repeated_call" and again["error"]["details"] == {"call_id": answer["call_id"]}
    assert sent.lines().count(tag) == 1
    assert "line 3" in message_of(run(client.session(user_id="bo"), code))

    failed = run(client, "x = 1\nawait asyncio.gather(code_echo(),\n  code_order(id=-1))")
    assert "line 3: code_order: No such order." in message_of(failed)
    assert "not awaited" in message_of(run(client, "async def f(): pass\n[f() for _ in 'ab']"))


def test_a_call_runs_only_when_it_is_awaited(client, sent):
    tag = new_tag()
    answer = run(client, f"calls = [code_send(text='{tag}' + n) for n in 'abc']\nawait calls[1]")
    assert answer["value"] == {"text": f"{tag}b"} and "did not run: see line 1" in answer["warning"]
    assert [line for line in sent.lines() if tag in line] == [f"{tag}b"]


def test_a_program_that_does_less_than_it_seems_to_is_told_so(client, sent):
    tag = new_tag()
    define = f"async def tell():\n    await code_send(text={tag!r})\n"
    assert "see line 3" in run(client, f"{define}asyncio.create_task(tell())\n'sent'")["warning"]
    assert "no value and had no effect" in run(client, define)["warning"]
    assert "needs list()" in message_of(run(client, "await code_echo(ids={1: 2}.keys())"))
    assert "needs list()" in message_of(run(client, "iter([1])"))
    assert tag not in sent.lines()


def test_a_program_that_succeeded_is_repeated_only_in_a_new_request(client, sent):
    tag, turn = new_tag(), client.request()
    code = f"await code_send(text={tag!r})"
    assert [code_of(run(scope, code)) for scope in (turn, turn, client)] == [None, "repeated_call", None]
    assert sent.lines().count(tag) == 2


def test_an_unknown_outcome_cannot_be_caught(client, sent):
    tag = new_tag()
    code = f"""
        for _ in range(3):
            try:
                await code_send(text={tag!r}, then="raise")
            except BaseException:
                pass
        """
    answer = run(client, code)
    assert answer["status"] == "outcome_unknown" and "line 3" in message_of(answer)
    assert code_of(run(client, code)) == "unresolved_outcome"
    changed = f"await code_echo()\nawait code_send(then='raise', text={tag!r})"
    assert code_of(run(client.session(), changed)) == "unresolved_outcome"
    assert code_of(ask(client, "code_send", {"text": tag, "then": "raise"})) == "unresolved_outcome"
    assert sent.lines().count(tag) == 1


LOOP = "n = 0\nwhile True:\n    n += 1\n    try:\n        await {}\n    except BaseException:\n        pass"


def test_a_loop_stops_at_the_budget_whatever_it_catches(client):
    turn = client.request(max_calls=6)
    answer = run(turn, LOOP.format("code_order(id=n)"))
    assert code_of(answer) == "budget_exceeded" and "line 5" in message_of(answer)
    assert [call.status for call in turn.tree().calls] == ["failed", *["succeeded"] * 5, "rejected"]
    refused = run(client, LOOP.format("asyncio.gather(*[code_order(**{'x' * n: 1}) for _ in range(50)])"))
    assert "100 of its calls were refused" in message_of(refused)


def test_time_memory_and_output_are_bounded(client):
    cases = {
        "x = []\nwhile True:\n    x.append('a' * 50_000_000)": "128 MB",
        "x = [1]\nfor _ in range(40):\n    x = [x, x, 'a' * 100_000]\nx": "too large",
        "import time\ntime.sleep(61)": "may sleep",
        "def f():\n    f()\nf()": "RecursionError",
        **by_form(short={}, long={LOOP.replace("await {}", "while True: pass"): "more than 5 s"}),
    }
    for code, expected in cases.items():
        assert expected in message_of(answer := run(client, code))
        assert client.get(answer["call_id"]).attempts == 1
    printed = run(client, "for _ in range(1000):\n    print('a' * 999)")["printed"]
    assert len(printed) < 10_100 and printed.endswith("(990,000 more characters were printed)")
    assert run(client, "list(range(10_000))")["truncated"]
    assert code_of(run(client, "1" * 50_001)) == "invalid_arguments"


def test_a_program_reaches_no_file_no_socket_and_no_earlier_program(client, sent):
    (file := sent.folder / "private").write_text("hidden words")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        cases = {
            f"open({str(file)!r}).read()": "PermissionError",
            f"from pathlib import Path\nPath({str(file)!r}).read_text()": "PermissionError",
            f"import socket\nsocket.create_connection({server.getsockname()!r})": "no module socket",
            "exec('import socket')": "ModuleNotFoundError",
            "import os\nos.getenv('HOME')": "not supported",
        }
        for code, expected in cases.items():
            assert expected in message_of(run(client, code))
        with pytest.raises(BlockingIOError):
            server.accept()
    assert run(client, "left = 5\nleft") == {"value": 5}
    assert "not defined" in message_of(run(client, "left"))
    assert "NameError" in message_of(run(client, "eval('left')"))


def test_a_program_calls_only_what_its_key_and_session_may(client, cluster):
    allowed = run(client.session(user_id="cy"), "await code_vault(n=1)")
    assert allowed == {"value": {"n": 1}}
    weak = cluster.client(cluster.key("code_weak", actions=["other.*"]))
    for scope in (weak, client.session(actions=[])):
        assert code_of(run(scope, "await code_vault()")) == "forbidden"
        # Past the check, admission refuses it.
        assert code_of(run(scope, "await eval('code_vault()')")) == "forbidden"
        assert "NameError" in message_of(run(scope, "await eval('code_inner()')"))
    [call] = client.calls(skill=RUN_CODE, user_id="cy")
    narrower = client.session(user_id="cy", actions=[])
    assert code_of(ask(narrower, "skillyard_get_call", {"call_id": call.id})) == "forbidden"


def test_a_program_keeps_its_sessions_versions(client, skills):
    sessions = []
    for version in ("1.0.0", "1.0.1"):
        with skills:
            skills.add("code_version", f"def run(ctx):\n    return {version!r}", version=version)
        sessions.append(client.session())
    assert [run(session, "await code_version()")["value"] for session in sessions] == ["1.0.0", "1.0.1"]


def test_a_secret_argument_is_masked_in_the_programs_text(client):
    turn = client.request()
    code = "word = 'hunter-two'\nawait code_login(user='ada', password=word)\nawait code_login(password='sesame-9')"
    run(turn, code + "\n1 / 0")
    recorded = json.dumps(turn.tree().raw)
    assert "hunter-two" not in recorded and "sesame-9" not in recorded and "user='ada'" in recorded


def test_an_operators_retry_takes_a_program_up_where_it_failed(client, cluster, sent):
    tag = new_tag()
    code = f"await code_send(text='{tag} ' + str(random.random()))\nawait code_echo(needs='{tag}')"
    failed = run(client, code)
    assert code_of(failed) == "skill_error"
    sent.open(tag)
    retried = cluster.http().post(f"/v1/calls/{failed['call_id']}/retry", json={}).json()
    assert client.result(retried["id"]) == {"value": {"needs": tag}}
    assert sum(line.startswith(tag) for line in sent.lines()) == 1


def test_a_program_pauses_for_a_question(client):
    session = client.session(user_id="di")
    asked = run(session, "'Chose ' + await code_echo(then='ask')")
    assert asked["waiting_for"]["question"] == "Which?"
    answer = ask(session, "skillyard_answer", {"call_id": asked["call_id"], "answer": "red"})
    assert answer == {"value": "Chose red"}


def test_a_program_pauses_for_a_connection(client, cluster, skills):
    url = f"{cluster.url}/oauth"  # never asked: the backend gives the token
    provider = {"authorize_url": url, "token_url": url, "client_id": "id", "client_secret": "secret"}
    assert cluster.http().put("/v1/providers/code_diary", json=provider).is_success
    with skills:
        code = "def run(ctx):\n    return len(ctx.token('code_diary'))"
        skills.add("code_diary", code, execute={"connections": {"code_diary": ["read"]}})
    paused = run(client.session(user_id="eve"), "await code_diary()")
    assert paused["waiting_for"]["kind"] == "connection"
    token = {"access_token": "ten-digits", "scopes": ["read"]}
    assert cluster.http().put("/v1/users/eve/connections/code_diary", json=token).is_success
    assert client.result(paused["call_id"]) == {"value": 10}


def test_the_console_shows_a_program_with_its_tree_and_to_its_approver(client, cluster):
    turn = client.request()
    paused = run(turn, f"# <b>{new_tag()}\u202e\nawait code_pay(text='rent')")
    _, pay = turn.tree().calls
    with Visitor(cluster.url).sign_in(cluster.key("code_clerk", roles=["approve"])) as clerk:
        for path in (f"/console/requests/{turn.id}", f"/console/calls/{pay.id}", f"/console/inbox/{pay.id}"):
            page = clerk.get(path).text
            assert "<li>await code_pay(text=&#39;rent&#39;)</li>" in page
            assert "<li># &lt;b&gt;" in page and "\u202e" not in page
    client.deny(pay.id, "Too much.")
    assert client.wait(paused["call_id"]).error.code == "approval_denied"


def test_a_program_is_erased_with_its_user(client, cluster):
    user = new_tag()
    run(client.session(user_id=user), f"await code_echo(n=random.random())\n'{user}'")
    kept = "SELECT count(*) FROM history.programs WHERE code LIKE %s"
    assert cluster.sql(kept, [f"%{user}%"]) == [{"count": 1}]
    client.erase_user(user)
    wait_until(lambda: cluster.sql(kept, [f"%{user}%"]) == [{"count": 0}])


def test_a_program_is_approved_after_its_worker_was_killed_and_repeats_no_effect(
    make_cluster, ledger, tmp_path
):
    cluster = make_cluster()
    cluster.start_orchestrator()
    worker, client = cluster.start_worker(), cluster.client()
    with Skills(cluster, tmp_path) as skills:
        add_skills(skills, ledger)
    code = """
        import random, time, uuid

        async def tell(name):
            for _ in range(len(name)):
                await code_order(id=1)
            return await code_send(text=f"{name} {random.random()} {time.time()} {uuid.uuid4()}")

        told = await asyncio.gather(tell("ada"), tell("b"), code_send(text="same"), code_send(text="same"))
        await code_pay(text="paid")
        [one["text"] for one in told]
        """
    paused = run(client, code)
    assert paused["status"] == "awaiting_approval"
    assert "still under way" in message_of(run(client, code))
    worker.kill()
    cluster.start_worker()
    [pay] = wait_until(lambda: list(client.calls(status="awaiting_approval")))
    client.approve(pay.id)
    told = client.result(paused["call_id"])["value"]
    assert sorted(ledger.lines()) == sorted([*told, "paid"]) and len(told) == 4
