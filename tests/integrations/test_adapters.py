"""Each adapter, from the slim package, with its real framework, a scripted model and a key that cannot approve."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from uuid import uuid4

import pytest
from uv import find_uv_bin

from support.calls import Skills
from support.forms import by_form
from support.scripted_model import results_in, scripted_model

ROOT = Path(__file__).parents[2]
EXAMPLES = {
    "langchain": "langchain_agent",
    "openai_agents": "openai_agents_sdk",
    "pydantic_ai": "pydantic_ai_agent",
}
APPROVE = ["approve", None]
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
ECHO = "def run(ctx, **arguments): return arguments"
TRIP = """
def run(ctx):
    ctx.call("adapted_note", text="Planning")
    nights = ctx.ask("How many nights?", {"type": "integer"})
    return [ctx.call("adapted_pay", amount=100 * nights), ctx.call("adapted_pay", amount=70)]
"""

each_framework = pytest.mark.parametrize("framework", EXAMPLES)


def mostly_shared(framework):
    """For what the adapters do in common code, the short form tries one framework."""
    return pytest.mark.parametrize("framework", by_form(short=[framework], long=EXAMPLES))


@pytest.fixture(scope="module")
def keys(cluster, tmp_path_factory):
    urls = {"authorize_url": cluster.url, "token_url": cluster.url, "client_id": "never used"}
    cluster.http().put("/v1/providers/adapted_diary", json=urls).raise_for_status()
    with Skills(cluster, tmp_path_factory.mktemp("adapted")) as skills:

        def add(name, code, **manifest):
            skills.add(f"adapted_{name}", code, category="adapted", **{"exposure": "hot"} | manifest)

        amount = {"type": "object", "properties": {"amount": {"type": "integer"}}, "required": ["amount"]}
        add("pay", ECHO, effects="once", approval={"when": "args.amount > 50"}, input_schema=amount)
        add("note", ECHO, effects="once")
        add("trip", TRIP, uses=["adapted_note", "adapted_pay"])
        add("who", "def run(ctx): return [ctx.tenant_id, ctx.user_id, ctx.context['plan'].upper()]")
        add("nap", "def run(ctx, seconds): ctx.sleep(seconds); return 'rested'")
        add("diary", "def run(ctx): return 'read'", execute={"connections": {"adapted_diary": ["read"]}})
        add("orchid", ECHO, exposure="cold", description="Tell when to water an orchid.")
        image = f"Image(base64.b64decode({PIXEL!r}), 'image/png')"
        add(
            "plot", f"import base64\nfrom skillyard import *\ndef run(ctx): return Content('Sales.', {image})"
        )
    return SimpleNamespace(
        agent=cluster.key("adapted-agent"), approver=cluster.key("adapted-clerk", ["approve"])
    )


@pytest.fixture(scope="module")
def backends(cluster, keys, tmp_path_factory):
    folder = tmp_path_factory.mktemp("backends")
    build = [find_uv_bin(), "pip", "install", "--python", sys.executable, "--no-deps", "--target", folder]
    subprocess.run([*build, ROOT / "clients" / "python"], check=True, capture_output=True)
    env = {
        **{name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ},
        "PYTHONPATH": str(folder),
        "SKILLYARD_URL": cluster.url,
        "OPENAI_API_KEY": "scripted",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "LANGSMITH_TRACING": "false",
        "OTEL_SDK_DISABLED": "true",
        "REACHABLE": "",
    }
    command = [sys.executable, ROOT / "tests/support/confined.py", Path(__file__).with_name("backends.py")]
    with subprocess.Popen(
        command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:

        def send(function, arguments, script, *, env=None, exit=False, **habits):
            with scripted_model(*script, **habits) as (url, requests):
                env = {"SKILLYARD_API_KEY": keys.agent, **(env or {})}
                env |= {"OPENAI_BASE_URL": f"{url}/v1", "REACHABLE": f"{url} {cluster.url}"}
                line = json.dumps({"function": function, "arguments": arguments, "env": env, "exit": exit})
                print(line, file=process.stdin, flush=True)
                reply = SimpleNamespace(**json.loads(process.stdout.readline()), requests=requests)
            if hasattr(reply, "error"):
                raise RuntimeError(reply.error)
            assert len(requests) == len(script) and Path(reply.package).is_relative_to(folder)
            return reply

        yield send


class Chat:
    """One user's conversation. Each step builds the agent and its adapter anew."""

    def __init__(self, cluster, backends, framework, file, approver_key):
        self.cluster, self._send, self.user = cluster, backends, f"u-{uuid4()}"
        self.options = {"user_id": self.user, "category": "adapted"}
        self.setup = {"framework": framework, "file": str(file), "approver_key": approver_key}

    def say(self, message, *script, **how):
        return self._send("step", {**self.setup, "options": self.options, "message": message}, script, **how)

    def resume(self, decisions, *script, **how):
        return self._send(
            "step", {**self.setup, "options": self.options, "decisions": decisions}, script, **how
        )

    def calls(self):
        """For each request: its calls, each with its arguments and how it stands."""
        rows = self.cluster.sql(
            """SELECT request_id, skill, arguments, coalesce(error_code, status) AS state FROM history.calls
            WHERE user_id = %s ORDER BY created_at""",
            [self.user],
        )
        turns = {}
        for row in rows:
            words = [
                row["skill"].removeprefix("adapted_"),
                *map(str, row["arguments"].values()),
                row["state"],
            ]
            turns.setdefault(row["request_id"], []).append(" ".join(words))
        return [sorted(calls) for calls in turns.values()]

    def sessions(self):
        sql = "SELECT count(DISTINCT session_id) AS n FROM history.requests WHERE user_id = %s"
        return self.cluster.sql(sql, [self.user])[0]["n"]


@pytest.fixture
def chat(cluster, backends, keys, framework, tmp_path):
    return Chat(cluster, backends, framework, tmp_path / "state", keys.approver)


def pay(amount):
    return "adapted_pay", {"amount": amount}


def note(text):
    return "adapted_note", {"text": text}


def told(step):
    return results_in(step.requests[-1])


def offered(step):
    return {tool.get("function", tool)["name"] for tool in step.requests[0].body["tools"]}


def only(pauses, **expected):
    [pause] = pauses
    assert {name: pause.get(name) for name in expected} == expected
    return pause


@each_framework
def test_it_pauses_for_approvals_and_resumes_in_another_process_within_the_same_budget(chat):
    chat.options["max_calls"] = 6
    first = chat.say("Pay them", [note("a"), pay(5), pay(100), pay(200), pay(300)], exit=True)
    assert [(one["kind"], one["skill"], one["arguments"]) for one in first.pauses] == [
        ("approval", *pay(amount)) for amount in (100, 200, 300)
    ]
    waiting = [f"pay {amount} awaiting_approval" for amount in (100, 200, 300)]
    assert chat.calls() == [["note a succeeded", *waiting, "pay 5 succeeded"]]
    assert "skillyard_answer" not in offered(first)

    decisions = [APPROVE, ["edit", {"amount": 20}], ["reject", "Too dear."]]
    second = chat.resume(decisions, [note("b")], [note("c")], "Paid.")
    assert (second.pauses, second.answer) == ([], "Paid.") and second.pid != first.pid
    _, _, approved, edited, denied, _, refused = told(second)
    assert approved == '{"amount":100}' and "budget_exceeded" in refused
    assert edited.startswith('{"amount":20}') and "a person changed the arguments" in edited
    assert "approval_denied" in denied and "Too dear." in denied

    chat.say("Once more", [note("a")], "Noted.")
    notes = ["note a succeeded", "note b succeeded", "note c budget_exceeded"]
    payments = ["pay 100 succeeded", "pay 20 succeeded", "pay 300 approval_denied", "pay 5 succeeded"]
    assert chat.calls() == [notes + payments, ["note a succeeded"]] and chat.sessions() == 1


STYLES = [
    (name, style) for name in EXAMPLES for style in by_form(short=["async"], long=["sync", "async", "stream"])
]


@pytest.mark.parametrize(
    ("framework", "style"),
    [*STYLES, ("langchain", "graph"), *by_form(short=[], long=[("langchain", "graph async")])],
)
def test_one_call_may_pause_many_times_and_a_decision_reaches_only_what_was_shown(chat, keys, style):
    chat.setup["style"] = style
    step = chat.say("Book a trip", [note("a"), ("adapted_trip", {})])
    only(step.pauses, kind="question", question="How many nights?", schema={"type": "integer"}, problem=None)
    assert "integer" in only(chat.resume([["answer", "several"]]).pauses, kind="question")["problem"]

    step = chat.resume([["answer", "2"]])
    parent = {"skill": "adapted_trip", "arguments": {}}
    only(step.pauses, kind="approval", arguments={"amount": 200}, called_by=parent, problem=None)
    pause = only(chat.resume([["edit", {"amount": "a lot"}]]).pauses, arguments={"amount": 200})
    assert "amount" in pause["problem"]

    chat.cluster.client(keys.approver).approve(pause["call_id"])  # as in the console
    only(chat.resume([APPROVE]).pauses, arguments={"amount": 70}, problem=None)
    assert "pay 70 awaiting_approval" in chat.calls()[0]

    booked = told(chat.resume([["edit", {"amount": 60}]], "Booked."))[1]
    assert booked.startswith('[{"amount":200},{"amount":60}]') and booked.count("a person changed") == 1
    done = ["note Planning", "note a", "pay 200", "pay 60", "trip"]
    assert chat.calls() == [[f"{call} succeeded" for call in done]]


@mostly_shared("langchain")
def test_without_an_approver_a_resume_can_refuse_a_call_but_not_approve_it(chat, keys):
    chat.setup["approver_key"] = None
    chat.say("Pay them", [pay(100), pay(200)])
    pause = only(chat.resume([APPROVE, ["reject", "Too dear."]]).pauses, arguments={"amount": 100})
    assert f"skillyard approve {pause['call_id']}" in pause["problem"]
    chat.setup["approver_key"] = keys.agent
    assert "approve" in only(chat.resume([APPROVE]).pauses)["problem"]
    assert chat.calls() == [["pay 100 awaiting_approval", "pay 200 cancelled"]]

    chat.cluster.client(keys.approver).approve(pause["call_id"])
    chat.setup["approver_key"] = None
    paid, refused = told(chat.resume([["reject", "Too late."]], "Paid."))
    assert paid == '{"amount":100}' and "cancelled" in refused and "Too dear." in refused


@mostly_shared("pydantic_ai")
def test_the_same_state_resumed_twice_runs_nothing_twice(chat, tmp_path):
    chat.say("Pay them", [note("a"), pay(100)])
    saved = {file: file.read_bytes() for file in tmp_path.glob("state*")}
    first = told(chat.resume([APPROVE], "Paid."))
    for file, content in saved.items():
        file.write_bytes(content)
    assert told(chat.resume([APPROVE], "Paid.")) == first == ['{"text":"a"}', '{"amount":100}']
    assert chat.calls() == [["note a succeeded", "pay 100 succeeded"]]


@mostly_shared("openai_agents")
def test_a_program_pauses_for_each_approval_and_is_shown_with_it(chat):
    chat.options |= {"code": True, "search": True}
    code = "await adapted_note()\nsum([(await adapted_pay(amount=n))['amount'] for n in (5, 100, 200)])"
    program = {"skill": "skillyard_run_code", "arguments": {"code": code}}
    step = chat.say("Pay them", [tuple(program.values())])
    assert "skillyard_run_code" in offered(step) and "adapted_pay" not in offered(step)
    assert "budget of 100 calls" in str(step.requests[0].body["tools"])
    only(step.pauses, skill="adapted_pay", arguments={"amount": 100}, called_by=program)
    only(chat.resume([APPROVE]).pauses, arguments={"amount": 200})
    assert "305" in told(chat.resume([APPROVE], "Paid."))[0]
    [calls] = chat.calls()
    assert calls[:-1] == [f"{call} succeeded" for call in ("note", "pay 100", "pay 200", "pay 5")]


@mostly_shared("openai_agents")
def test_a_connection_pauses_with_its_link(chat, keys):
    step = chat.say("Read my diary", [("adapted_diary", {})])
    assert only(step.pauses, kind="connection", provider="adapted_diary")["url"].startswith("http")
    only(chat.resume([APPROVE]).pauses, problem="The account is not connected yet.")
    chat.cluster.client(keys.agent).connect(
        chat.user, "adapted_diary", access_token="made up", scopes=["read"]
    )
    assert told(chat.resume([APPROVE], "Done.")) == ["read"]


@each_framework
def test_options_search_odd_arguments_media_and_long_waits(chat):
    chat.options |= {"tenant_id": "acme", "context": {"plan": "gold"}, "search": True, "limit": 1}
    chat.setup["api"] = "responses"
    odd = {"self": 1, "config": 2, "run_manager": 3, "runtime": 4, "state": 5}
    naps = [("adapted_nap", {"seconds": seconds}) for seconds in (0.2, 86_400)]
    calls = [("adapted_who", {}), ("adapted_orchid", odd), pay("x"), *naps]
    step = chat.say("When do I water my orchid?", calls, [pay("y")], [("adapted_plot", {})], "Weekly.")
    assert {"adapted_orchid", "skillyard_search_tools"} <= offered(step)
    who, echoed, mistake, short, long, _ = results_in(step.requests[2])
    assert json.loads(who) == ["acme", chat.user, "GOLD"] and json.loads(echoed) == odd
    assert "invalid_arguments" in mistake and short == "rested" and "skillyard_get_call" in long
    assert f"data:image/png;base64,{PIXEL}" in json.dumps(step.requests[-1].body)
    assert "gold" not in Path(chat.setup["file"]).read_text(errors="replace")

    chat.setup["api"] = "chat"  # It takes no image in a tool's message.
    step = chat.say("Thank you", "Not at all.")
    assert PIXEL not in str([one for one in step.requests[0].body["messages"] if one["role"] == "tool"])


@pytest.mark.parametrize("framework", ["langchain", "pydantic_ai"])
def test_a_model_may_number_its_calls_from_zero_in_every_reply(chat):
    chat.say("Pay twice", [note("a")], [note("a")], [pay(100)], reuses_ids=True)
    only(chat.resume([APPROVE], [pay(100)], reuses_ids=True).pauses, kind="approval")
    chat.resume([["reject", "Once is enough."]], "Paid.")
    assert chat.calls() == [["note a succeeded"] * 2 + ["pay 100 approval_denied", "pay 100 succeeded"]]


@pytest.mark.parametrize("framework", ["openai_agents"])
def test_the_agents_sdk_ends_a_run_that_reuses_a_call_id(chat):
    with pytest.raises(RuntimeError, match="reused a completed tool call ID"):
        chat.say("Note them", [note("a")], [note("b")], reuses_ids=True)
    assert chat.calls() == [["note a succeeded"]]


@pytest.mark.parametrize("framework", ["langchain", "pydantic_ai"])
def test_after_a_search_a_skill_may_be_called_that_is_not_listed(chat):
    chat.options |= {"search": True, "category": "another"}
    step = chat.say("Pay them", [note("a")], [("adapted_not", {})], [pay(100)])
    assert "adapted_note" not in offered(step)
    noted, misspelt, paid = told(chat.resume([APPROVE], "Paid."))
    assert (noted, paid) == ('{"text":"a"}', '{"amount":100}') and "Did you mean" in misspelt


@mostly_shared("pydantic_ai")
def test_a_paused_call_is_resumed_though_its_skill_has_left_the_list(chat, skills, framework):
    name = f"adapted_gone_{framework}"
    with skills:
        skills.add(name, ECHO, category="adapted", approval=True)
    chat.say("Go", [(name, {})])
    chat.cluster.http().post(f"/v1/skills/{name}/disable", json={}).raise_for_status()
    step = chat.resume([["reject", "No."]], "Stopped.")
    assert re.search("approval_denied|skill_disabled", told(step)[0])  # whichever came first
    assert "Does what the test of " + name not in str(step.requests[0].body["tools"])


@pytest.mark.parametrize(("framework", "arguments"), [("langchain", '{"amount": 10'), ("pydantic_ai", "{}")])
def test_a_call_that_was_cut_short_is_refused_though_it_looks_whole(chat, framework, arguments):
    chat.setup["style"] = "stream" if framework == "langchain" else "sync"
    whole, cut = told(chat.say("Go", [note("a"), ("adapted_note", arguments)], "Sorry.", cut_short=True))
    assert whole == '{"text":"a"}' and "invalid_arguments" in cut


@pytest.mark.parametrize("framework", ["openai_agents", "pydantic_ai"])
def test_broken_arguments_are_repaired_or_refused_and_another_user_cannot_resume(chat):
    texts = ["", "{'text': 'a',}", '{"text": "a', '{"text": "a", "text": "b"}', '{"text": NaN}']
    chat.say("Go", [*(("adapted_note", text) for text in texts), pay(100)])
    chat.options["user_id"] = "someone else"
    with pytest.raises(RuntimeError, match="opened for another user_id"):
        chat.resume([APPROVE])
    chat.options["user_id"] = chat.user
    empty, repaired, *refused, _ = told(chat.resume([APPROVE], "Done."))
    assert (empty, repaired) == ("{}", '{"text":"a"}') and all("invalid_arguments" in one for one in refused)


@pytest.mark.parametrize("framework", ["openai_agents"])
def test_a_named_session_is_refused_if_it_grants_other_actions(chat):
    chat.say("Hello", "Hello.")
    chat.options["actions"] = ["read:*"]
    with pytest.raises(RuntimeError, match="has other actions"):
        chat.say("Hello")


@pytest.mark.parametrize("framework", ["langchain", "pydantic_ai"])
def test_a_conversation_gets_a_new_session_when_its_permissions_change(chat):
    chat.say("Hello", "Hello.")
    chat.options["actions"] = ["read:*"]
    chat.say("Hello", "Hello.")
    chat.say("Hello", "Hello.")
    assert chat.sessions() == 2


@pytest.mark.parametrize("framework", ["openai_agents"])
def test_always_approve_covers_the_pauses_of_one_tool_call_and_cannot_loop(chat, keys):
    chat.say("Book a trip", [("adapted_trip", {})])
    chat.resume([["answer", 1]])
    chat.setup["approver_key"] = None
    with pytest.raises(RuntimeError, match="has no `approver`"):
        chat.resume([["always", None]])
    chat.setup["approver_key"] = keys.approver
    only(chat.resume([["always", None]], [pay(80)]).pauses, arguments={"amount": 80})
    assert {"pay 100 succeeded", "pay 70 succeeded", "pay 80 awaiting_approval"} < set(chat.calls()[0])


@pytest.mark.parametrize("framework", ["pydantic_ai"])
def test_a_handler_inside_the_run_may_decide(chat):
    chat.setup |= {
        "style": "inline",
        "decisions": [APPROVE, ["edit", {"amount": 2}], ["reject", "Too dear."]],
    }
    approved, edited, denied = told(chat.say("Pay them", [pay(100)], [pay(200)], [pay(300)], "Paid."))
    assert approved == '{"amount":100}' and edited.startswith('{"amount":2}') and "approval_denied" in denied
    assert chat.calls() == [["pay 100 succeeded", "pay 2 succeeded", "pay 300 approval_denied"]]


@pytest.mark.parametrize("framework", ["pydantic_ai"])
def test_a_history_that_has_lost_its_metadata_is_not_resumed(chat):
    chat.say("Pay them", [pay(100)])
    file = Path(chat.setup["file"])
    file.write_text(json.dumps([one | {"metadata": None} for one in json.loads(file.read_text())]))
    with pytest.raises(RuntimeError, match="has lost the metadata"):
        chat.resume([APPROVE])
    assert chat.calls() == [["pay 100 awaiting_approval"]]


@pytest.mark.parametrize("framework", by_form(short=["pydantic_ai"], long=["pydantic_ai", "openai_agents"]))
def test_a_stored_pause_cannot_be_turned_on_another_users_call(framework, chat, keys):
    own = only(chat.say("Pay them", [pay(100)]).pauses)["call_id"]
    agent = chat.cluster.client(keys.agent)
    other = agent.submit(*pay(900), user_id=f"other-{chat.user}")
    file = Path(chat.setup["file"])
    file.write_text(file.read_text().replace(own, other.id))
    # OpenAI's SDK notices the edit before the adapter does.
    refusal = "reused a tool call ID" if framework == "openai_agents" else "names a call of another turn"
    with pytest.raises(RuntimeError, match=refusal):
        chat.resume([APPROVE])
    assert agent.get(other.id).status == "awaiting_approval"


@mostly_shared("pydantic_ai")
def test_an_earlier_turns_call_pauses_when_it_is_fetched(chat, keys):
    earlier = chat.cluster.client(keys.agent).submit(*pay(100), user_id=chat.user)
    only(
        chat.say("Is it paid?", [("skillyard_get_call", {"call_id": earlier.id})]).pauses, call_id=earlier.id
    )
    assert told(chat.resume([APPROVE], "Paid.")) == ['{"amount":100}']


@each_framework
def test_the_example_program(chat, backends, framework):
    program = str(ROOT / "examples" / f"{EXAMPLES[framework]}.py")
    typed = ["Book a trip", "2", "y", "n", "Note it"]
    script = [[("adapted_trip", {})], "Not booked.", [note("a")], "Noted."]
    env = {"LOGNAME": chat.user, "SKILLYARD_API_KEY": chat.cluster.api_key}
    step = backends("example", {"program": program, "typed": typed}, script, env=env)
    assert "How many nights?" in step.printed and "{'amount': 200}? [y/N]" in step.printed
    assert "Noted." in step.printed and "The user said no." in told(step)[0]
    assert {"pay 200 succeeded", "pay 70 approval_denied"} < set(chat.calls()[0])
    assert chat.calls()[1] == ["note a succeeded"] and chat.sessions() == 1
