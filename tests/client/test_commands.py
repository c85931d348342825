import json
from uuid import uuid4

import pytest
from typer.testing import CliRunner

from skillyard.cli.main import app
from skillyard.errors import Invalid, NotFound
from support.client_skills import publish_client_skills

HOSTILE = "[bold]:smile:[/oops] \x1b[2J\x9b0m\r\u202e"
SHOWN = r"[bold]:smile:[/oops] \u001b[2J\u009b0m\r\u202e"


@pytest.fixture
def run(cluster):
    """Runs a command in this process, which saves half a second on each."""
    publish_client_skills(cluster)

    def run(*arguments, status=0, stdin=None, api_key=cluster.api_key):
        env = {"SKILLYARD_URL": cluster.url, "SKILLYARD_API_KEY": api_key}
        done = CliRunner().invoke(app, arguments, input=stdin, env=env, catch_exceptions=False)
        assert done.exit_code == status, done.output
        assert not set(done.output) & set("\x1b\x9b\r\u202e")
        return done

    return run


def call(run, skill, *options, status=0, **arguments):
    return json.loads(
        run("call", skill, "--args", json.dumps(arguments), "--json", *options, status=status).stdout
    )


def test_the_result_alone_goes_to_stdout_and_a_failure_to_stderr(cluster, run):
    arguments = {"z": "会议", "a": 10**30, "text": HOSTILE}
    assert repr(json.loads(run("call", "client_echo", "--args", json.dumps(arguments)).stdout)) == repr(
        arguments
    )
    failed = cluster.cli("call", "client_refuses", "--args", json.dumps({"message": HOSTILE}))
    assert (failed.returncode, failed.stdout) == (1, "")
    assert f"error: skill_error: {SHOWN}\n" in failed.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_arguments_come_from_a_file_or_stdin_as_people_save_them(run, tmp_path, encoding):
    content = '{\r\n  "city": "北京"\r\n}\r\n'.encode(encoding)
    (tmp_path / "a.json").write_bytes(content)
    from_file = run("call", "client_echo", "--args", f"@{tmp_path / 'a.json'}")
    from_stdin = run("call", "client_echo", "--args", "-", stdin=content)
    assert json.loads(from_file.stdout) == json.loads(from_stdin.stdout) == {"city": "北京"}


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("{city: Oslo}", "not JSON.*column 2.*Quote it"),
        ("[1]", "must be a JSON object"),
        ('{"a": 1, "a": 2}', "'a' is given more than once"),
        ('{"a": NaN}', "arguments.a is NaN"),
        ("@nowhere.json", "nowhere.json cannot be read"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_bad_arguments_are_refused_with_their_cause(run, given, cause):
    with pytest.raises(Invalid, match=cause):
        run("call", "client_echo", "--args", given)


def test_options_place_the_call_and_make_it_safe_to_repeat(cluster, run):
    session = cluster.client().session(user_id="u-19")
    options = ("--session", session.id, "--version", "1.0.0", "--idempotency-key", str(uuid4()))
    first, again = call(run, "client_echo", *options), call(run, "client_echo", *options)
    assert (again["id"], again["user_id"]) == (first["id"], "u-19")
    assert call(run, "client_echo", "--request", first["request_id"])["session_id"] == session.id
    over = call(run, "client_parent", "--max-calls", "1", child="client_echo", status=1)
    assert over["error"]["code"] == "budget_exceeded"


def test_a_tree_is_found_by_any_of_its_ids_and_shows_each_outcome(run):
    root = call(run, "client_parent", child="client_refuses", message=f"{HOSTILE}\nforged", status=1)
    _, child = json.loads(run("tree", root["request_id"], "--json").stdout)["calls"]
    drawn = run("tree", child["id"]).stdout
    assert drawn == run("tree", root["request_id"]).stdout
    assert f"request {root['request_id']}  2 of 25 calls" in drawn
    assert "\n└── client_parent 1.0.0  failed (skill_error)" in drawn
    assert "\n    └── client_refuses 1.0.0  failed (skill_error)" in drawn
    assert f"{SHOWN} forged" in drawn
    with pytest.raises(NotFound, match="no request or call"):
        run("tree", str(uuid4()))


def test_an_approver_sees_all_the_arguments_and_then_decides(cluster, run):
    user, client = f"{HOSTILE}{uuid4()}", cluster.client()
    note = "long " * 500 + HOSTILE
    first, second = (call(run, "client_guarded", "--user", user, status=3, note=note)["id"] for _ in range(2))
    listed = run("calls", "--status", "awaiting_approval", "--user", user).stdout
    assert listed.count("long " * 500 + SHOWN) == 2
    assert listed.index(second) < listed.index(first)
    older = json.loads(run("calls", "--user", user, "--before", second, "--json").stdout)["calls"]
    assert [each["id"] for each in older] == [first]
    run("approve", first, "--args", '{"note": "short"}')
    assert client.result(first, timeout=60) == {"note": "short"}
    assert "rejected" in run("deny", second, "--reason", "Too long.").stdout
    assert "Too long." in client.get(second).error.message


def test_a_call_left_running_exits_3_and_can_be_cancelled(cluster, run):
    running = call(run, "client_sleeps", "--wait", "0.1", seconds=25, status=3)
    run("cancel", running["id"])
    assert cluster.client().wait(running["id"], 60).status == "cancelled"


def test_an_unknown_outcome_is_shown_with_its_evidence_and_resolved(cluster, run):
    doubt = call(run, "client_in_doubt", text=HOSTILE, status=1)
    assert doubt["status"] == "outcome_unknown"
    shown = run("show", doubt["id"]).stdout
    assert f"attempt 1 log\n  {SHOWN}" in shown
    assert "TimeoutError: no reply from the bank" in shown
    run("resolve", doubt["id"], status=2)
    run("resolve", doubt["id"], "--happened", "--result", '{"receipt": 9}')
    assert cluster.client().result(doubt["id"]) == {"receipt": 9}


def test_a_caller_sees_its_own_call_without_the_logs(cluster, run):
    key = cluster.key("client-commands")
    made = cluster.client(key).submit("client_echo", {"n": 1}, wait=None)
    shown = run("show", made.id, "--json", api_key=key)
    assert json.loads(shown.stdout) == {"call": cluster.client(key).get(made.id).raw, "attempts": None}
    assert "left out" in shown.stderr
