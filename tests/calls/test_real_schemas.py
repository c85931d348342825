"""Public tool definitions publish, and real calls to them run. The data is not part of the repository."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.calls import Skills, submit
from support.forms import by_form

DATA = Path(__file__).parents[3] / "shared" / "data"
ECHO = "def run(ctx, /, **arguments):\n    return arguments"

pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="needs the public test data beside the checkout")


def rows(file):
    return [json.loads(line) for line in (DATA / file).read_text(encoding="utf-8").splitlines()]


def test_the_schemas_publish_and_the_calls_run(make_cluster, tmp_path):
    cluster = make_cluster()
    cluster.start_orchestrator()
    cluster.start_worker()
    tools = rows("mcp_github/skills.jsonl") + rows("bfcl/skills.jsonl")
    calls = rows("bfcl/calls_dev.jsonl")
    assert (len(tools), len(calls)) == (117 + 880, 400)
    step = by_form(short=10, long=1)
    tools, calls = tools[::step], calls[::step]
    # A call brings its own schema, which may differ from the catalogue's under that name.
    names = {json.dumps(call["input_schema"]): f"echo_{number}" for number, call in enumerate(calls)}
    with Skills(cluster, tmp_path) as skills:
        for tool in tools:
            skills.add(tool["name"], ECHO, description=tool["description"], input_schema=tool["input_schema"])
        for schema, name in names.items():
            skills.add(name, ECHO, input_schema=json.loads(schema))
    assert len(cluster.sql("SELECT 1 FROM history.skill_versions")) == len(tools) + len(names)

    http = cluster.http()
    with ThreadPoolExecutor(4) as threads:
        done = threads.map(
            lambda call: submit(http, names[json.dumps(call["input_schema"])], call["arguments"]), calls
        )
    for call, echoed in zip(calls, done, strict=True):
        assert echoed["status"] == "succeeded"
        assert {name: echoed["result"][name] for name in call["arguments"]} == call["arguments"]
