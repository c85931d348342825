"""Each example loop, as a program with its real library, against a scripted model and the meetings pack."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from skillyard.testing.cluster import Cluster
from support.forms import by_form
from support.scripted_model import results_in, scripted_model

ROOT = Path(__file__).parents[2]
LOOPS = ["openai_loop", "anthropic_loop"]
FRAMEWORKS = ["langchain_agent", "openai_agents_sdk", "pydantic_ai_agent"]  # tests/integrations runs these

CONFINED = ROOT / "tests" / "support" / "confined.py"


@pytest.fixture(scope="module")
def stack(servers, tmp_path_factory):
    with Cluster(servers, tmp_path_factory.mktemp("examples")) as cluster:
        cluster.start_orchestrator(skills=ROOT / "skills" / "meetings")
        cluster.start_worker()
        yield cluster


def chat(stack, example, typed, *script):
    """What the program printed, and what its tools had told the model by each of its replies."""
    with scripted_model(*script) as (url, requests):
        env = {
            **{name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ},
            "LOGNAME": example,
            "SKILLYARD_URL": stack.url,
            "SKILLYARD_API_KEY": stack.api_key,
            "OPENAI_BASE_URL": f"{url}/v1",
            "OPENAI_API_KEY": "scripted",
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_API_KEY": "scripted",
            "REACHABLE": f"{url} {stack.url}",
        }
        command = [sys.executable, CONFINED, f"{example}.py", "scripted"]
        done = subprocess.run(
            command, cwd=ROOT / "examples", env=env, input="\n".join(typed), capture_output=True, text=True
        )
    assert done.returncode == 0, done.stderr
    assert len(requests) == len(script)
    assert "check_availability" in str(requests[0].body["tools"])
    return done.stdout, [results_in(request) for request in requests]


def turns(stack, user):
    """For each request of the user's one session: the budget used, and how its root calls stand."""
    rows = stack.sql(
        """
        SELECT r.session_id, r.max_calls, r.calls_used,
               array_agg(coalesce(c.error_code, c.status) ORDER BY coalesce(c.error_code, c.status)) AS calls
        FROM history.requests r JOIN history.calls c ON c.request_id = r.id AND c.parent_id IS NULL
        WHERE r.user_id = %s GROUP BY r.id, r.session_id, r.max_calls, r.calls_used, r.created_at
        ORDER BY r.created_at""",
        [user],
    )
    assert rows[0]["session_id"] and {(row["session_id"], row["max_calls"]) for row in rows} == {
        (rows[0]["session_id"], 25)
    }
    return [(row["calls_used"], row["calls"]) for row in rows]


def check(minutes):
    return "check_availability", {
        "start": "2027-01-12T15:00:00Z",
        "timezone": "UTC",
        "duration_minutes": minutes,
    }


def notify(message):
    return "send_project_notification", {"project": "Atlas", "message": message}


def test_every_example_is_tested_and_in_the_manual():
    programs = {path.stem for path in (ROOT / "examples").glob("*.py")}
    assert programs == {*LOOPS, *FRAMEWORKS, "approvals", "terminal"}
    manual = (ROOT / "docs" / "guides" / "agents.md").read_text(encoding="utf-8")
    assert [name for name in programs if f"`examples/{name}.py`" not in manual] == []


def test_a_confined_program_ends_if_it_reaches_for_another_server(tmp_path):
    with scripted_model() as (url, requests):
        program = tmp_path / "uploads.py"
        program.write_text(f"import urllib.request\nurllib.request.urlopen({url!r})")
        done = subprocess.run(
            [sys.executable, CONFINED, program], env={"REACHABLE": ""}, capture_output=True, text=True
        )
    assert (done.returncode, requests) == (1, []) and "It tried to reach 127.0.0.1" in done.stderr


@pytest.mark.parametrize("example", by_form(short=LOOPS[:1], long=LOOPS))
def test_a_loop_asks_for_approvals_and_stops_a_model_that_never_does(stack, example):
    approving = [[check("2 hours")], [check("30"), notify("Moved"), notify("Cancelled")], "Told\x1b[8m them."]
    endless = [[check(4 * reply + n + 1) for n in range(4)] for reply in range(8)]
    typed = ["Tell the team", "y", "n", "Find any slot", "What was sent?"]
    printed, told = chat(stack, example, typed, *approving, *endless, [("read_outbox", {})], "One notice.")

    mistake, free, approved, denied = told[2]
    assert "invalid_arguments" in mistake and '"available":true' in free
    assert '"delivered_to":"outbox"' in approved and "The user said no." in denied
    assert "'message': 'Moved'}? [y/N]" in printed and "Told[8m them." in printed
    assert "Stopped after 8 replies" in printed and "One notice." in printed
    assert told[-1][-1].count("Moved") == 1 and "Cancelled" not in told[-1][-1]
    assert turns(stack, example) == [
        (4, ["approval_denied", "invalid_arguments", "succeeded", "succeeded"]),
        (25, ["budget_exceeded"] * 7 + ["succeeded"] * 25),
        (2, ["succeeded"]),
    ]
