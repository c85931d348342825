import base64
import json
import re

import pytest

from skillyard.drafts import sources
from skillyard.manifest import bundle
from skillyard.testing.cluster import wait_until
from support.calls import Ledger, Skills, ended, outcome, start, submit, tree
from support.console import Visitor
from support.history import counted
from support.web import Web, reply
from support.workflows import add_workflow, workflow

ECHO = """
    if arguments.get("fail"):
        raise SkillError("As asked.")
    if arguments.get("crash"):
        os._exit(1)
    return arguments
"""
BOMB = "${args.n.map(a, args.n.map(b, args.n.map(c, args.n.exists(d, d < 0)))).size()}"
WORKFLOWS = {
    "w_flow": """
        - {id: start, set: {total: 0}}
        - id: each
          for_each: ${args.items}
          as: item
          steps:
            - id: is_big
              if: ${item > 10}
              then: [{id: add, set: {total: "${vars.total + item}"}}]
              else: [{id: small, call: w_echo, with: {n: "${item}", note: "${args.note}"}}]
          collect: "${has(steps.small) ? steps.small : item_index}"
        - id: both
          parallel:
            - [{id: left, call: w_echo, with: {text: "sum ${vars.total}, $${kept}"}}]
            - [{id: right, set: {side: right}}]
        - {id: done, return: ["${steps.each}", "${steps.left.text}", "${vars.side}"]}
    """,
    "w_exact": """
        - {id: echo, call: w_echo, with: {value: "${args.value}"}}
        - {id: done, return: ["${steps.echo.value}", "${[steps.echo.value].filter(x, true)[0]}"]}
    """,
    "w_fallback": """
        - id: first
          call: w_echo
          with: {fail: "${args.fail}", crash: "${args.crash}"}
          fallback: {call: w_echo, with: {after: "${error.code}"}}
        - {id: done, return: "${steps.first}"}
    """,
    "w_values": """
        - id: done
          return:
            - ${timestamp(args.at).getHours('Asia/Tokyo')}
            - ${size(args.name)} ${args.name.matches('^...$')}
            - ${args.rows.filter(n, n > 0).map(n, 1).sum()}
    """,
    "w_before": """
        - {id: first, call: w_echo, with: {n: "${args.n + 1}"}}
        - {id: each, for_each: "${args.items}", as: i, steps: [{id: one, call: w_echo, with: {i: "${i}"}}]}
        - {id: pause, call: w_guarded}
        - {id: done, return: "${steps.first}"}
    """,
    "w_denied": "- {id: first, call: w_guarded, fallback: {value: went round}}",
    "w_twins": """
        - id: both
          parallel:
            - [{id: slow, call: w_slow}, {id: a, call: w_ticket}]
            - [{id: b, call: w_ticket}, {id: release, call: w_release}]
        - {id: pause, call: w_guarded}
        - {id: done, return: {a: "${steps.a}", b: "${steps.b}"}}
    """,
    "w_calls": "- {id: all, for_each: '${args.n}', as: i, steps: [{id: one, call: w_echo, fallback: {value: 0}}]}",
}
RUNAWAYS = {
    "w_expression": f"- {{id: all, return: '{BOMB}'}}",
    "w_loops": """
        - {id: a, for_each: "${args.n}", as: i, steps: [
            {id: b, for_each: "${args.n}", as: j, steps: [{id: c, for_each: "${args.n}", as: k, steps: []}]}]}
    """,
    "w_doubling": """
        - {id: a, set: {text: x}}
        - {id: b, for_each: "${args.n}", as: i, steps: [{id: c, set: {text: "${vars.text + vars.text}"}}]}
    """,
}
HTTP = """
    - id: post
      http:
        method: POST
        url: URL/users/${args.user}
        query: {page: 2, note: "${args.note}"}
        headers: {Idempotency-Key: "${ctx.idempotency_key}"}
        body: {user: "${args.user}", twice: "${args.n * 2}", plain: "$${x}"}
    - {id: pause, call: w_guarded}
    - {id: done, return: "${steps.post.ok}"}
"""


@pytest.fixture(scope="module")
def web():
    with Web() as web:
        yield web


@pytest.fixture(scope="module", autouse=True)
def ledger(cluster, tmp_path_factory, web):
    folder = tmp_path_factory.mktemp("runtime")
    ledger = Ledger(folder / "ledger")
    once = {"effects": "once", "execute": ledger.access, "breaker": False}
    release = f"open({str(ledger.folder / 'go')!r}, 'w').close()"
    with Skills(cluster, folder) as skills:
        skills.add("w_echo", ledger.code(then=ECHO), **once)
        skills.add("w_guarded", ledger.code(), approval=True, **once)
        skills.add("w_ticket", ledger.code(then="return ctx.call_id"), **once)
        skills.add("w_slow", ledger.code(then="wait_for('go')"), **once)
        skills.add("w_release", ledger.code(then=release), **once)
        for name, steps in WORKFLOWS.items():
            add_workflow(skills, name, steps)
        for name, steps in RUNAWAYS.items():
            limits = {"memory_mb": 128} if name == "w_doubling" else {"timeout_seconds": 0.5}
            add_workflow(skills, name, steps, execute=limits, retry={"attempts": 1})
        add_workflow(skills, "w_post", HTTP.replace("URL", web.url), execute={"hosts": ["127.0.0.1"]})
        get = f"- {{id: get, http: {{url: '{web.url}/', headers: {{X-Key: k}}}}}}"
        add_workflow(skills, "w_one_host", get, execute={"hosts": ["127.0.0.1"]})
        add_workflow(skills, "w_two_hosts", get, execute={"hosts": ["127.0.0.1", "localhost"]})
    return ledger


def decide(http, call, decision):
    """Once the workflow has given up its runner, so that it must be replayed."""

    def suspended():
        calls = tree(http, call)["calls"]
        return calls[0]["status"] == "waiting" and calls[-1]["status"] == "awaiting_approval" and calls[-1]

    http.post(f"/v1/calls/{wait_until(suspended)['id']}/{decision}").raise_for_status()
    return ended(http, call)


def test_steps_branch_loop_set_and_run_in_parallel(http):
    call = submit(http, "w_flow", {"items": [20, 3, 30]})
    assert call["result"] == [[0, {"n": 3}, 2], "sum 50, ${kept}", "right"]
    assert [one["step"] for one in tree(http, call)["calls"]] == [None, "small[1]", "left"]


def test_values_pass_through_exactly_and_are_never_evaluated(http):
    value = {"z": 10**40, "a": [-(2**70), 1.0, None], "${1 + 1}": "${secrets.X}", "m": {"y": 1, "b": "\0"}}
    assert json.dumps(submit(http, "w_exact", {"value": value})["result"]) == json.dumps([value, value])


def test_time_zones_patterns_and_long_lists_work_in_the_sandbox(http):
    arguments = {"at": "2030-01-01T15:00:00-05:00", "name": "张三é", "rows": list(range(40_000))}
    assert submit(http, "w_values", arguments)["result"] == [5, "3 true", 39_999]


def test_a_failing_expression_names_its_step(http):
    error = submit(http, "w_flow", {"items": [20, "x"]})["error"]
    assert (error["code"], error["message"].split(":")[0]) == ("skill_error", "Step is_big[1] failed")


def test_a_fallback_covers_a_failure_but_not_an_unknown_outcome_or_a_denial(http):
    assert submit(http, "w_fallback", {"fail": True})["result"] == {"after": "skill_error"}
    assert outcome(submit(http, "w_fallback", {"crash": True})) == ("outcome_unknown", "crashed")
    assert outcome(decide(http, start(http, "w_denied"), "deny")) == ("failed", "approval_denied")


def test_identical_calls_in_parallel_branches_keep_their_results_on_replay(http):
    call = decide(http, start(http, "w_twins"), "approve")
    tickets = [(one["step"], one["id"]) for one in tree(http, call)["calls"] if one["skill"] == "w_ticket"]
    assert [step for step, _ in tickets] == ["b", "a"]
    assert call["result"] == dict(tickets)


@pytest.mark.parametrize(
    ("replayed", "expected", "result"),
    [
        ({"n": 5, "items": ["a"]}, ("succeeded", None), {"n": 2}),
        ({"n": 1, "items": ["b"]}, ("failed", "replay_mismatch"), None),
    ],
)
def test_a_step_that_ran_is_not_run_again_if_its_values_change(cluster, http, replayed, expected, result):
    """As they may when an upgrade corrects a function, or brings new rules for a time zone."""
    call = start(http, "w_before", {"n": 1, "items": ["a"]})
    wait_until(lambda: tree(http, call)["calls"][0]["status"] == "waiting")
    cluster.sql("UPDATE calls SET arguments = %s WHERE id = %s", [json.dumps(replayed), call["id"]])
    call = decide(http, call, "approve")
    assert (outcome(call), call["result"]) == (expected, result)
    assert [one["step"] for one in tree(http, call)["calls"]] == [None, "first", "one[0]", "pause"]


def test_an_http_step_is_a_call_of_its_own_that_a_replay_does_not_send_again(cluster, http, web):
    web.requests.clear()
    call = decide(http, start(http, "w_post", {"user": "a/b?${c}", "n": 4}), "approve")
    [request], sent = web.requests, tree(http, call)["calls"][1]
    assert (call["result"], sent["skill"], sent["result"]) == (True, "w_post.post", {"ok": True})
    assert (request.path, request.headers["Idempotency-Key"]) == (
        "/users/a%2Fb%3F%24%7Bc%7D?page=2",
        sent["id"],
    )
    assert json.loads(request.body) == {"user": "a/b?${c}", "twice": 8, "plain": "${x}"}
    for name in ("w_post.post", ".post"):
        assert outcome(submit(http, name)) == ("rejected", "unknown_skill")
    assert counted(cluster, "w_post.post") == (1, 0, 1)  # its usage is the workflow's


def test_an_http_step_has_effects_of_its_own(cluster, http, web):
    web.requests.clear()
    web.replies[:] = [None]
    assert submit(http, "w_post", {"user": "u", "n": 1})["status"] == "outcome_unknown"
    with Visitor(cluster.url).sign_in(cluster.api_key) as admin:
        overview = admin.get("/").text
    assert "w_post.post" in overview and "/console/skills/w_post.post" not in overview  # It has no page.
    web.replies[:] = [None]
    assert submit(http, "w_one_host")["status"] == "succeeded"
    assert [request.method for request in web.requests] == ["POST", "GET", "GET"]
    assert http.get("/v1/skills/w_one_host").json()["read_only"]


def test_a_redirect_is_followed_only_to_a_declared_host_and_takes_no_header(http, web):
    with Web() as other:
        web.replies[:] = [reply(302, Location=other.url.replace("127.0.0.1", "localhost"))] * 2
        assert "may not reach" in submit(http, "w_one_host")["error"]["message"]
        assert other.requests == []
        assert submit(http, "w_two_hosts")["status"] == "succeeded"
        assert [request.headers["X-Key"] for request in other.requests] == [None]


@pytest.mark.parametrize(
    ("skill", "code"),
    [
        ("w_expression", "timeout"),
        ("w_loops", "timeout"),
        ("w_doubling", "out_of_memory"),
        ("w_calls", "budget_exceeded"),
    ],
)
def test_what_would_run_away_is_stopped_by_the_ordinary_limits(http, skill, code):
    call = submit(http, skill, {"n": list(range(2000))}, max_calls=5)
    assert outcome(call) == ("failed", code)
    assert tree(http, call)["calls_used"] <= 5


def test_the_server_checks_a_workflow_whatever_the_client_did(cluster, http, tmp_path):
    (tmp_path / "skill.yaml").write_text(
        workflow("w_bad", "- {id: a, call: w_echo}\n- {id: b, call: w_ecko}")
    )
    for command in ("check", "publish"):
        assert re.findall(r"skill.yaml:(\d+): step (\w+)", cluster.cli(command, tmp_path).stderr) == [
            ("4", "b")
        ]

    manifest = sources.read(workflow("w_bad", "- {id: a, call: w_echo}")).value
    execute = manifest["execute"]
    for changes, cause in [
        ({"execute": execute | {"steps": [{"id": "a", "return": "${steps.b}"}]}}, "there is no step b"),
        ({"execute": execute | {"test_run": {}}}, "the platform's own"),
        ({"uses": ["w_echo", "w_guarded"]}, "worked out from the steps"),
        ({"cache": {"fresh_seconds": 1}}, "is not read-only"),
    ]:
        upload = {"manifest": manifest | changes, "bundle": base64.b64encode(bundle.pack({})).decode()}
        assert cause in http.post("/v1/skills", json={"skills": [upload]}).json()["error"]["message"]
