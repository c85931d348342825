"""Keys, roles and actions."""

from collections import defaultdict

import pytest

from skillyard.testing.cluster import wait_until
from support.calls import Skills, ended, outcome, start, submit, tree


@pytest.fixture(scope="module", autouse=True)
def published(cluster, tmp_path_factory):
    with Skills(cluster, tmp_path_factory.mktemp("access")) as skills:
        mail = "def run(ctx, action='email.send'):\n    ctx.require(action)\n    return 'sent'"
        skills.add("mailer", mail, execute={"allowed_actions": ["email.send"]})
        skills.add("newsletter", "def run(ctx):\n    return ctx.call('mailer')", uses=["mailer"])
        skills.add("backroom", "def run(ctx):\n    return 'inner'", exposure="internal")
        skills.add("front_desk", "def run(ctx):\n    return ctx.call('backroom')", uses=["backroom"])
        skills.add("asks_first", "def run(ctx): pass", approval=True)


def listed(http, **query):
    return {skill["name"] for skill in http.get("/v1/skills", params=query).json()["skills"]}


def test_every_route_but_the_health_checks_needs_a_key(cluster, http):
    paths = http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path] if path.startswith("/v1")]
    assert len(routes) > 15
    stranger = cluster.http("sky_wrong")
    for method, path in routes:
        concrete = path.replace("{name}", "mailer").format_map(defaultdict(lambda: "0" * 32))
        assert (path, stranger.request(method, concrete).status_code) == (path, 401)
    del stranger.headers["Authorization"]
    assert [stranger.get(path).status_code for path in ("/v1/calls", "/healthz", "/readyz")] == [
        401,
        200,
        200,
    ]


def test_a_caller_sees_and_uses_only_its_own(cluster):
    mine, theirs = (cluster.http(cluster.key(name)) for name in ("mine", "theirs"))
    session = mine.post("/v1/sessions", json={"user_id": "ann"}).json()["id"]
    call = submit(mine, "front_desk", session_id=session)
    for path in (f"calls/{call['id']}", f"requests/{call['request_id']}", f"sessions/{session}"):
        assert (mine.get(f"/v1/{path}").status_code, theirs.get(f"/v1/{path}").status_code) == (200, 404)
    for scope in ({"request_id": call["request_id"]}, {"session_id": session}):
        assert theirs.post("/v1/calls", json={"skill": "front_desk", **scope}).status_code == 404
    assert theirs.post("/v1/requests", json={"id": call["request_id"]}).status_code == 409
    assert theirs.get("/v1/calls", params={"request_id": call["request_id"]}).json() == {"calls": []}
    assert mine.get(f"/v1/calls/{call['id']}/attempts").status_code == 403
    assert cluster.http(cluster.key("mine")).get(f"/v1/calls/{call['id']}").json() == call  # a rotated key
    assert (
        cluster.http(cluster.key("only-approves", ["approve"]))
        .post("/v1/calls", json={"skill": "x"})
        .status_code
        == 403
    )


def test_a_call_cannot_loosen_its_request_or_change_its_user(http):
    session = http.post("/v1/sessions", json={"user_id": "ann"}).json()["id"]
    request = http.post("/v1/requests", json={"session_id": session, "max_calls": 1}).json()["id"]
    for scope in (
        {"request_id": request, "max_calls": 9},
        {"request_id": request, "user_id": "bob"},
        {"session_id": session, "user_id": "bob"},
    ):
        assert http.post("/v1/calls", json={"skill": "mailer", **scope}).status_code == 422


def test_a_key_without_an_action_cannot_reach_it_through_a_composite(cluster):
    limited = cluster.http(cluster.key("limited", actions=["calendar.*"]))
    for name in ("mailer", "newsletter"):
        call = submit(limited, name)
        assert (*outcome(call), call["attempts"], len(tree(limited, call)["calls"])) == (
            "rejected",
            "forbidden",
            0,
            1,
        )
    assert listed(limited) & {"mailer", "newsletter", "front_desk"} == {"front_desk"}
    assert "mailer" not in submit(limited, "mailers")["error"]["details"]["suggestions"]
    assert submit(cluster.http(cluster.key("mails", actions=["email.*"])), "newsletter")["result"] == "sent"


def test_a_session_narrows_its_key_and_cannot_widen_it(cluster, http):
    limited = cluster.http(cluster.key("narrow", actions=["calendar.*"]))
    for via, actions in ((http, ["calendar.*"]), (http, []), (limited, ["*"])):
        session = via.post("/v1/sessions", json={"actions": actions}).json()["id"]
        assert outcome(submit(via, "newsletter", session_id=session)) == ("rejected", "forbidden")


def test_require_refuses_what_the_manifest_does_not_declare(http):
    call = submit(http, "mailer", {"action": "email.delete"})
    assert (*outcome(call), "allowed_actions" in call["error"]["message"]) == ("failed", "forbidden", True)


def test_an_internal_skill_is_for_other_skills_alone(http):
    assert outcome(submit(http, "backroom")) == ("rejected", "unknown_skill")
    assert submit(http, "front_desk")["result"] == "inner"


def test_a_revoked_key_is_refused_and_its_waiting_call_never_starts(cluster, http):
    doomed = cluster.http(cluster.key("doomed"))
    call = start(doomed, "asks_first")
    http.post("/v1/keys/revoke", json={"key": "doomed"}).raise_for_status()
    wait_until(lambda: doomed.get("/v1/calls").status_code == 401)
    http.post(f"/v1/calls/{call['id']}/approve")
    assert outcome(ended(http, call)) == ("rejected", "forbidden")


def test_an_author_reads_the_attempts_of_any_callers_call_but_not_the_call(cluster, http):
    call, author = submit(http, "mailer"), cluster.http(cluster.key("author", ["publish"]))
    assert [a["number"] for a in author.get(f"/v1/calls/{call['id']}/attempts").json()["attempts"]] == [1]
    assert author.get(f"/v1/calls/{call['id']}").status_code == 403


def test_a_loop_of_forbidden_calls_is_stopped_like_any_other(cluster):
    http = cluster.http(cluster.key("persistent", actions=["calendar.*"]))
    request = http.post("/v1/requests").json()["id"]
    codes = [outcome(submit(http, "mailer", request_id=request))[1] for _ in range(4)]
    assert codes == ["forbidden"] * 3 + ["repeated_call"]
