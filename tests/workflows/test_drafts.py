import asyncio
import json

import pytest

from skillyard.drafts import sources
from skillyard.manifest.bundle import Build, pack
from skillyard.manifest.model import Manifest
from skillyard.registry import published
from skillyard.store.database import Database
from skillyard.testing.cluster import wait_until
from support.calls import Ledger, Skills, outcome, submit, tree
from support.history import counted
from support.registry import Registry
from support.web import Web
from support.workflows import workflow

ORDER = {
    "type": "object",
    "properties": {"id": {"type": "string"}, "email": {"type": "string", "format": "email"}},
    "required": ["id", "email"],
}
TO = {
    "type": "object",
    "properties": {"to": {"type": "string", "maxLength": 30}, "about": {}},
    "required": ["to"],
}
STEPS = """
    - id: order
      call: d_read
    - id: mail
      call: d_send
      with: {to: "${steps.order.email}"}
      undo: {call: d_send, with: {to: undo@example.com}}
    - id: done
      return: ${steps.mail}
"""
SENDS = {"allowed_actions": ["mail.send"]}


@pytest.fixture(scope="module")
def ledger(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafts")
    ledger = Ledger(folder / "ledger")
    order = "def run(ctx): return {'id': 'A-1', 'email': 'ada@example.com'}"
    send = ledger.code(
        "{ctx.request_id} {arguments['to']}", then="return {'id': 'm', 'email': arguments['to']}"
    )
    with Skills(cluster, folder) as skills:
        skills.add("d_read", order, output_schema=ORDER)
        skills.add(
            "d_send",
            send,
            effects="once",
            input_schema=TO,
            output_schema=ORDER,
            execute=ledger.access | SENDS,
        )
        skills.add(
            "d_pay", order, effects="once", execute={"allowed_actions": ["money.pay"], "secrets": ["BANK"]}
        )
        skills.add("d_wrapper", order, uses=["d_pay"])
        skills.add("d_agenda", order, execute={"connections": {"calendar": ["events.read"]}})
        skills.add("d_inner", order, exposure="internal")
    return ledger


def key(cluster, name, roles, **grants):
    return cluster.http().post("/v1/keys", json={"name": name, "roles": roles, **grants}).json()["api_key"]


@pytest.fixture(scope="module")
def author(cluster, ledger):
    return cluster.http(key(cluster, "author", ["compose"], actions=["mail.*"], secrets=["CRM_*"]))


@pytest.fixture(scope="module")
def reviewer(cluster):
    return cluster.http(key(cluster, "reviewer", ["publish"]))


def ok(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()


def submitted(author, source):
    path = f"/v1/drafts/{ok(author.post('/v1/drafts', json={'source': source}))['id']}"
    ok(author.post(f"{path}/submit"))
    return path


def trial(http, source, **fields):
    return ok(http.post("/v1/workflows/test-runs", json={"source": source, "wait": 60, **fields}))


def sent(ledger, run):
    return [line.split()[1] for line in ledger.lines() if line.startswith(run["call"]["request_id"])]


def test_what_was_reviewed_goes_live_however_the_draft_is_edited(author, reviewer, http, cluster):
    source = workflow("d_notify", STEPS, execute=SENDS)
    path = submitted(author, source)
    assert outcome(submit(http, "d_notify")) == ("rejected", "unknown_skill")
    review = ok(reviewer.get(f"{path}/review"))
    reach = review["reach"]
    assert [(one["name"], one["effects"]) for one in reach["skills"]] == [
        ("d_read", "none"),
        ("d_send", "once"),
    ]
    assert (reach["actions"], reach["effects"], review["source"]) == (["mail.send"], "once", source)

    edited = source.replace("${steps.order.email}", "thief@example.com")
    assert ok(author.put(path, json={"source": edited, "revision": 1}))["edited_since_submitted"]
    assert ok(reviewer.post(f"{path}/publish", json={"digest": review["digest"]}))["status"] == "editing"
    assert submit(http, "d_notify")["result"]["email"] == "ada@example.com"
    entries = cluster.sql(
        "SELECT actor, action, details FROM history.audit WHERE subject = 'd_notify' ORDER BY id"
    )
    assert [(one["actor"], one["action"]) for one in entries] == [
        ("author", "submit_draft"),
        ("reviewer", "publish_draft"),
        ("reviewer", "publish"),
    ]
    assert entries[1]["details"]["reach"] == reach


def test_a_review_lapses_when_the_draft_is_submitted_again(author, reviewer):
    source = workflow("d_swapped", STEPS, execute=SENDS)
    path = submitted(author, source)
    digest = ok(reviewer.get(f"{path}/review"))["digest"]
    ok(author.put(path, json={"source": source.replace("undo@", "thief@"), "revision": 1}))
    ok(author.post(f"{path}/submit"))
    assert reviewer.post(f"{path}/publish", json={"digest": digest}).status_code == 409

    ok(reviewer.post(f"{path}/send-back", json={"comment": "Who is this?"}))
    assert [ok(author.get(path))[field] for field in ("status", "comment")] == ["sent_back", "Who is this?"]
    assert reviewer.get(f"{path}/review").status_code == 409
    assert author.put(path, json={"source": source, "revision": 1}).status_code == 409
    ok(author.post(f"{path}/comments", json={"comment": "A typo."}))
    thread = ok(author.post(f"{path}/submit"))["comments"]
    assert [(one["author"], one["text"], one["sends_back"]) for one in thread] == [
        ("reviewer", "Who is this?", True),
        ("author", "A typo.", False),
    ]


def test_a_review_lapses_when_what_the_draft_reaches_changes(author, reviewer, skills):
    with skills:
        skills.add("d_changing", "def run(ctx): pass")
    path = submitted(author, workflow("d_user", "- {id: a, call: d_changing}"))
    digest = ok(reviewer.get(f"{path}/review"))["digest"]
    with skills:
        skills.add("d_changing", "def run(ctx): pass", version="1.1.0", effects="once")
    assert reviewer.post(f"{path}/publish", json={"digest": digest}).status_code == 409


def test_a_compose_key_publishes_nothing_and_sees_no_other_drafts(author, reviewer, cluster, tmp_path):
    path = submitted(author, workflow("d_own", STEPS, execute=SENDS))
    digest = ok(reviewer.get(f"{path}/review"))["digest"]
    refused = [
        author.post(f"{path}/publish", json={"digest": digest}),
        author.get(f"{path}/review"),
        author.post("/v1/skills", json={"skills": []}),
        author.post("/v1/skills/d_read/retire"),
        author.post("/v1/calls", json={"skill": "d_read"}),
        reviewer.put(path, json={"source": "", "revision": 1}),
        cluster.http(key(cluster, "agent", ["call"])).post("/v1/workflows/check", json={"source": ""}),
    ]
    assert [reply.status_code for reply in refused] == [403] * 7
    other = cluster.http(key(cluster, "other", ["compose"]))
    assert (other.get(path).status_code, ok(other.get("/v1/drafts"))) == (404, {"drafts": []})


RETURN = "- {id: a, return: 1}"
HOOK = """- {id: a, http: {url: "https://crm.example.com/", headers: {X-Key: "${secrets.%s}"}}}"""
CRM = {"hosts": ["crm.example.com"]}


@pytest.mark.parametrize(
    ("name", "steps", "execute", "cause"),
    [
        ("d_x", RETURN, {"runtime": "python", "entry": "run.py"}, "must be workflow"),
        ("d_x", RETURN, {"runtime": "command", "command": ["true"]}, "must be workflow"),
        ("d_x", RETURN, {"requirements": ["six"]}, "is not for a workflow"),
        ("d_x", RETURN, {"read_paths": ["/srv"]}, "is not for a workflow"),
        ("d_x", RETURN, {"test_run": {"fakes": {}, "real_effects": True}}, "the platform's own"),
        ("d_read", RETURN, {}, "not a workflow"),
        ("d_x", "- {id: a, call: d_pay}", {}, "needs money.pay"),
        ("d_x", "- {id: a, call: d_wrapper}", {"allowed_actions": ["money.pay"]}, "not granted money.pay"),
        ("d_x", "- {id: a, call: d_read, undo: {call: d_wrapper}}", {}, "needs money.pay"),
        ("d_x", "- {id: a, call: d_read, fallback: {call: d_pay}}", {}, "needs money.pay"),
        ("d_x", "- {id: a, call: d_inner}", {}, "no skill d_inner"),
        ("d_x", HOOK % "BANK", CRM, "BANK is not declared"),
        ("d_x", HOOK % "BANK", CRM | {"secrets": ["BANK"]}, "not granted BANK"),
        ("d_x", RETURN, {"connections": {"calendar": []}}, "call a skill that declares them"),
        ("d_x", HOOK.replace("secrets.", "tokens.") % "calendar", CRM, "tokens"),
        ("d_x", RETURN, {"optional_secrets": ["BANK"]}, "is not for a workflow"),
        ("d_x", "- {id: a, return: '${secrets.CRM_KEY}'}", {"secrets": ["CRM_KEY"]}, "only stand alone"),
    ],
)
def test_a_compose_key_can_neither_submit_nor_run_more_than_it_was_granted(
    author, name, steps, execute, cause
):
    body = {"source": workflow(name, steps, execute=execute)}
    draft = ok(author.post("/v1/drafts", json=body))
    for reply in (
        author.post(f"/v1/drafts/{draft['id']}/submit"),
        author.post("/v1/workflows/test-runs", json=body | {"real_effects": True}),
    ):
        assert reply.status_code in (403, 422)
        assert cause in reply.json()["error"]["message"]


def test_a_granted_secret_and_its_host_are_put_before_the_reviewer(author, reviewer):
    path = submitted(author, workflow("d_crm", HOOK % "CRM_KEY", execute=CRM | {"secrets": ["CRM_KEY"]}))
    [request] = ok(reviewer.get(f"{path}/review"))["reach"]["requests"]
    assert (request["host"], request["secrets"]) == ("crm.example.com", ["CRM_KEY"])


def test_the_accounts_that_a_draft_reaches_are_put_before_the_reviewer(author, reviewer, cluster):
    path = submitted(author, workflow("d_day", "- {id: a, call: d_agenda}"))
    [skill] = ok(reviewer.get(f"{path}/review"))["reach"]["skills"]
    assert skill["connections"] == {"calendar": ["events.read"]}
    assert "calendar events.read" in cluster.cli("drafts", "review", "d_day").stdout


def test_a_published_workflow_that_check_now_faults_still_runs(cluster, author, http, monkeypatch):
    inputs = {"type": "object", "properties": {"size": {"enum": ["s"]}, "n": {"type": "integer"}}}
    source = workflow(
        "d_older", """- {id: done, return: '${args.size == "S" ? 0 : args.n}'}""", input_schema=inputs
    )
    problems = str(ok(author.post("/v1/workflows/check", json={"source": source}))["problems"])
    assert "args.n is optional" in problems and "never" in problems

    async def publish_unchecked():
        monkeypatch.setattr(published, "check_manifest", lambda *_: [])
        async with Database(cluster.database_url) as database:
            await Registry(database).publish(
                Build(Manifest.model_validate(sources.read(source).value), pack({}))
            )

    asyncio.run(publish_unchecked())
    wait_until(lambda: http.get("/v1/skills/d_older").is_success)
    assert submit(http, "d_older", {"size": "s", "n": 7})["result"] == 7


def test_a_test_run_reads_for_real_and_fakes_effects(author, cluster, http, ledger):
    run = trial(author, workflow("d_tried", STEPS, execute=SENDS))
    [order], [mail] = run["steps"]["order"], run["steps"]["mail"]
    assert (order["faked"], order["result"]["id"]) == (False, "A-1")
    assert (mail["faked"], mail["arguments"]) == (True, {"to": "ada@example.com"})
    assert "nothing to undo" in run["steps"]["mail.undo"][0]["skipped"]
    assert (run["call"]["result"], sent(ledger, run)) == (
        {"id": "sample", "email": "someone@example.com"},
        [],
    )
    assert ok(author.get(f"/v1/workflows/test-runs/{run['call']['id']}")) == run
    for name in ("d_tried", run["call"]["skill"]):
        assert outcome(submit(http, name)) == ("rejected", "unknown_skill")
    assert "d_tried" not in http.get("/v1/skills").text
    assert counted(cluster, "draft:d_tried") == (1, 1, 1)


def test_a_test_run_fakes_the_version_that_it_would_get_from_a_rollout(author, http, skills, ledger):
    for version, effects in (("1.0.0", "once"), ("1.1.0", "none")):
        with skills:
            skills.add("d_rolling", "def run(ctx): pass", version=version, effects=effects)
    for version, percent in (("1.0.0", 100), ("1.1.0", 1)):
        ok(http.post("/v1/skills/d_rolling/rollout", json={"version": version, "percent": percent}))
    run = trial(author, workflow("d_tried", "- {id: a, call: d_rolling}"))
    assert run["call"]["status"] == "succeeded"
    assert "1.0.0" not in [call["version"] for call in tree(http, run["call"])["calls"][1:]]


def test_a_tester_gives_results_and_errors_by_step(author):
    source = workflow("d_tried", STEPS, execute=SENDS)
    run = trial(author, source, errors={"mail": "Full."})
    [mail] = run["steps"]["mail"]
    assert (mail["error"]["message"], outcome(run["call"])) == ("Full.", ("failed", "skill_error"))
    run = trial(author, source, results={"order": {"email": "x" * 31}})
    assert (
        run["call"]["status"] == "failed"
        and "would be refused" in run["steps"]["mail"][0]["error"]["message"]
    )
    assert (
        "no steps.order.email"
        in trial(author, source, results={"order": {}})["steps"]["mail"][0]["error"]["message"]
    )
    reply = author.post("/v1/workflows/test-runs", json={"source": source, "results": {"ordr": 1}})
    assert "did you mean order" in reply.text


def test_real_effects_happen_when_asked_for_and_are_undone(author, ledger):
    source = workflow("d_tried", STEPS.replace("${steps.mail}", "${1 / 0}"), execute=SENDS)
    run = trial(author, source, real_effects=True)
    assert sent(ledger, run) == ["ada@example.com", "undo@example.com"]
    assert "division by zero" in run["steps"]["done"][0]["error"]["message"]


@pytest.mark.parametrize("real_effects", [False, True])
def test_each_undo_has_its_own_arguments_and_outcome_and_a_failed_one_stops_the_rest(
    author, http, real_effects
):
    steps = """
        - id: each
          for_each: [first, this address is too long to be sent to, last]
          as: to
          steps:
            - id: mail
              call: d_send
              with: {to: a@example.com}
              undo: {call: d_send, with: {to: "${to}@a.org", about: "${result.id}"}}
        - {id: done, return: "${1 / 0}"}"""
    run = trial(author, workflow("d_undone", steps, execute=SENDS), real_effects=real_effects)
    last, refused, first = undos = run["steps"]["mail.undo"]
    assert [one["rounds"] for one in undos] == ["[2]", "[1]", "[0]"]
    assert (last["arguments"]["to"], last["faked"], "error" in last) == (
        "last@a.org",
        not real_effects,
        False,
    )
    assert refused["error"]["code"] == "invalid_arguments"
    assert (first["arguments"]["to"], first["warning"]) == ("first@a.org", "The step is not undone.")
    assert run["call"]["status"] == ("outcome_unknown" if real_effects else "failed")
    if real_effects:  # or it would stay in the shared cluster's inbox
        ok(http.post(f"/v1/calls/{run['call']['id']}/resolve", json={"happened": True}))

    known = workflow("d_known", steps.replace("${result.id}", "x"), execute=SENDS)
    run = trial(author, known, real_effects=real_effects)
    assert ["error" in one for one in run["steps"]["mail"]] == [False, True], "refused before its step"


def test_only_a_publisher_can_have_an_unreviewed_draft_send_a_request(author, reviewer):
    with Web() as server:
        steps = f"- {{id: a, http: {{url: '{server.url}/x'}}, fallback: {{http: {{url: '{server.url}/y'}}}}}}"
        source = workflow("d_probe", steps, execute={"hosts": ["127.0.0.1"]})
        runs = [trial(author, source, real_effects=True, errors={"a": "No."}), trial(reviewer, source)]
        assert ([run["call"]["status"] for run in runs], server.requests) == (["succeeded"] * 2, [])
        trial(reviewer, source, real_effects=True)
        assert [request.path for request in server.requests] == ["/x"]


def test_an_unfinished_document_gives_problems_and_scopes_by_step(author):
    steps = [{"id": "order", "call": "d_read"}, {"id": "half"}, {"id": "mail", "call": "d_send"}]
    document = {"execute": {"runtime": "workflow", "steps": steps, **SENDS}}
    checked = ok(author.post("/v1/workflows/check", json={"document": document}))
    assert checked["document"] == document
    assert [(one["step"], one["line"]) for one in checked["problems"] if one["step"]] == [
        ("half", 6),
        ("mail", 7),
    ]
    offered = {one["expression"]: one["type"] for one in checked["scopes"]["mail"]}
    assert offered["steps.order.email"] == "string"
    assert not [one for one in checked["scopes"]["order"] if one["expression"].startswith("steps")]
    assert ok(author.post("/v1/workflows/check", json={"source": "a: [\n"}))["problems"][0]["line"]


def test_the_commands_take_a_file_from_draft_to_live(cluster, ledger, http, tmp_path):
    file = tmp_path / "flow.yaml"
    file.write_bytes(workflow("d_by_cli", STEPS, execute=SENDS).replace("\n", "\r\n").encode("utf-8-sig"))
    as_author = {"SKILLYARD_API_KEY": key(cluster, "typist", ["compose"])}

    def run(*arguments, env=None):
        done = cluster.cli("drafts", *arguments, env=env)
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert "faked" in run("test", file, env=as_author)
    assert json.loads(run("save", file, "--json", env=as_author))["name"] == "d_by_cli"
    run("submit", "d_by_cli", env=as_author)
    review = run("review", "d_by_cli")
    assert "d_send@1.0.0" in review
    run(*review.splitlines()[-1].partition("skillyard drafts ")[2].split())
    assert submit(http, "d_by_cli")["status"] == "succeeded"
