"""The registry and keys as people reach them: over HTTP and from the command line."""

import base64
import json

import pytest

from skillyard.testing.cluster import Cluster, wait_until
from support.registry import build, takes
from support.skills import write_skill

CODE = "def run(ctx): return 1"


@pytest.fixture(scope="module")
def server(servers, tmp_path_factory):
    """An orchestrator alone, since nothing here runs a skill."""
    with Cluster(servers, tmp_path_factory.mktemp("registry")) as cluster:
        cluster.start_orchestrator()
        yield cluster


def upload(one):
    return {"manifest": one.manifest.model_dump(mode="json"), "bundle": base64.b64encode(one.bundle).decode()}


def publish(server, *builds):
    server.http().post("/v1/skills", json={"skills": list(map(upload, builds))}).raise_for_status()


def listed(http, prefix, **params):
    skills = http.get("/v1/skills", params=params).raise_for_status().json()["skills"]
    return {skill["name"]: skill for skill in skills if skill["name"].startswith(prefix)}


def run(server, *arguments, env=None):
    done = server.cli(*arguments, env=env)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_key_sees_only_what_it_may_call(server):
    publish(
        server,
        build("see_mail", execute={"allowed_actions": ["email.send"]}),
        build("see_digest", "see_mail"),
        build("see_agenda", "see_helper"),
        build("see_helper", exposure="internal", execute={"allowed_actions": ["calendar.read"]}),
        build("see_stopped"),
        build("see_plain"),
    )
    server.http().post("/v1/skills/see_stopped/disable").raise_for_status()
    http = server.http(server.key("calendar", actions=["calendar.*"]))

    assert list(listed(http, "see_")) == ["see_agenda", "see_plain"]
    assert len(listed(server.http(), "see_")) == 6
    for hidden in ("see_mail", "see_digest", "see_helper", "see_stopped"):
        assert http.get(f"/v1/skills/{hidden}").status_code == 404
        assert http.get("/v1/graph", params={"skill": hidden}).status_code == 404
        for path in ("/v1/skills", "/v1/skills/see_agenda", "/v1/graph"):
            assert hidden not in http.get(path).raise_for_status().text

    narrowed = http.post("/v1/sessions", json={"actions": ["email.*"]}).json()["id"]
    assert list(listed(http, "see_", session_id=narrowed)) == ["see_plain"]
    assert (
        server.http(server.key("other")).get("/v1/skills", params={"session_id": narrowed}).status_code == 404
    )


def test_a_session_lists_the_versions_and_schemas_that_it_began_with(server):
    first = takes(z={"maximum": 10**30 + 1}, a={"const": "\0纪要"})
    publish(server, build("kept", input_schema=first), build("kept_retired"))
    http = server.http(server.key("agent"))
    session = http.post("/v1/sessions", json={}).json()["id"]
    publish(server, build("kept@2.0.0"), build("kept_new"))
    server.http().post("/v1/skills/kept_retired/retire").raise_for_status()

    old, new = listed(http, "kept", session_id=session), listed(http, "kept", retired=True)
    assert (list(old), list(new)) == (["kept", "kept_retired"], ["kept", "kept_new"])
    assert (old["kept"]["version"], new["kept"]["version"]) == ("1.0.0", "2.0.0")
    assert json.dumps(old["kept"]["input_schema"]) == json.dumps(first)
    assert "kept_retired" not in listed(server.http(), "kept")
    assert listed(server.http(), "kept", retired=True)["kept_retired"]["status"] == "retired"


def test_changes_need_the_publish_role_and_keys_need_an_admin(server):
    caller, publisher = (server.http(server.key(role, roles=[role])) for role in ("call", "publish"))
    body = {"skills": [upload(build("guarded"))]}
    assert caller.post("/v1/skills", json=body).status_code == 403
    assert publisher.post("/v1/skills", json=body).status_code == 200
    for action in ("enable", "disable", "retire", "rollout", "rollback"):
        assert caller.post(f"/v1/skills/guarded/{action}").status_code == 403
    assert publisher.get("/v1/keys").status_code == 403
    assert publisher.post("/v1/keys", json={"name": "mine", "roles": ["admin"]}).status_code == 403
    assert publisher.post("/v1/keys/revoke", json={"key": "admin"}).status_code == 403
    assert server.sql("SELECT actor, action FROM history.audit WHERE subject = 'guarded'") == [
        {"actor": "publish", "action": "publish"}
    ]


def test_the_server_checks_a_manifest_itself(server):
    good = upload(build("unchecked"))
    for change, cause in [
        ({"manifest": good["manifest"] | {"sla": {}}}, "unchecked: sla"),
        (
            {"manifest": good["manifest"] | {"input_schema": {"$ref": "other.json"}}},
            "nothing is ever fetched",
        ),
        ({"manifest": good["manifest"] | {"name": "\ud800"}}, "name"),
        ({"manifest": good["manifest"] | {"execute": {"entry": "../run.py"}}}, "leads out"),
        ({"manifest": {}}, "skills[0]: name"),
        ({"bundle": "不是"}, "not base64"),
        ({"lock": "\0"}, "only NAME==VERSION"),
    ]:
        reply = server.http().post("/v1/skills", content=json.dumps({"skills": [good | change]}))
        assert reply.status_code == 422, reply.text
        assert cause in reply.json()["error"]["message"]


def test_a_version_is_published_tried_and_taken_back_from_the_command_line(server, tmp_path):
    write_skill(tmp_path, "cli_top", CODE, uses=["cli_leaf@>=1 <3"], description="[red]纪要\x1b[2J")
    write_skill(tmp_path, "cli_leaf", CODE)
    assert "published  cli_top 1.0.0  (live)" in run(server, "publish", tmp_path)
    write_skill(tmp_path, "cli_leaf", CODE, version="2.0.0")
    output = run(server, "publish", tmp_path, "--percent", "10")
    assert "unchanged  cli_top" in output
    assert "published  cli_leaf 2.0.0  (in rollout" in output
    assert "1.0.0 (60%), 2.0.0 (40%)" in run(
        server, "skills", "rollout", "cli_leaf", "2.0.0", "--percent", "40"
    )

    assert "[red]纪要\\u001b[2J" in run(server, "skills", "list")
    assert run(server, "skills", "graph", "cli_top").splitlines() == [
        "cli_top@1.0.0",
        "├── cli_leaf@1.0.0  (>=1 <3)",
        "└── cli_leaf@2.0.0  (>=1 <3)",
    ]
    assert run(server, "skills", "rollback", "cli_leaf") == "New sessions get cli_leaf 1.0.0.\n"
    assert run(server, "skills", "graph", "cli_top", "--format", "mermaid").splitlines() == [
        "graph TD",
        '    s0["cli_top 1.0.0"]',
        '    s1["cli_leaf 1.0.0"]',
        '    s0 -->|"#62;=1 #60;3"| s1',
    ]
    shown = " ".join(run(server, "skills", "show", "cli_leaf").split())
    assert "used by cli_top@1.0.0" in shown
    assert "2.0.0 rolled_back" in shown

    refused = server.cli("skills", "retire", "cli_leaf")
    assert refused.returncode == 1
    assert "cli_top@1.0.0 uses cli_leaf" in refused.stderr
    assert "Traceback" not in refused.stderr


def test_the_first_admin_key_needs_only_the_database_and_later_ones_only_the_server(server):
    only_database = {"SKILLYARD_URL": "", "SKILLYARD_API_KEY": "", "SKILLYARD_BROKER_URL": ""}
    made = run(server, "keys", "create", "ops", "--role", "admin", "--json", env=only_database)
    only_server = {"SKILLYARD_API_KEY": json.loads(made)["api_key"], "SKILLYARD_DATABASE_URL": ""}
    secret = run(server, "keys", "create", "bot", "--action", "email.*", env=only_server).strip()
    http = server.http(secret)
    assert http.get("/v1/skills").status_code == 200

    table = run(server, "keys", "list", env=only_server)
    (row,) = (line.split() for line in table.splitlines() if line.startswith("bot "))
    assert row[2:4] == ["call", "email.*"]
    assert secret not in table
    assert f"Revoked {row[1]} of bot." in run(server, "keys", "revoke", row[1], env=only_database)
    wait_until(lambda: http.get("/v1/skills").status_code == 401)
    assert server.sql("SELECT actor FROM history.audit WHERE subject = 'bot' ORDER BY id") == [
        {"actor": "ops"},
        {"actor": "(database)"},
    ]


def test_a_served_folder_follows_edits_and_a_restart_keeps_a_rollback(make_cluster, tmp_path):
    write_skill(tmp_path, "served", CODE)
    cluster = make_cluster()
    orchestrator, http = cluster.start_orchestrator(skills=tmp_path), cluster.http()

    def version():
        return http.get("/v1/skills/served").json()["version"]

    assert version() == "1.0.0"
    write_skill(tmp_path, "served", "def run(ctx): return 2")
    wait_until(lambda: "+dev." in version())
    http.post("/v1/skills/served/rollback").raise_for_status()
    orchestrator.restart()
    assert version() == "1.0.0"
