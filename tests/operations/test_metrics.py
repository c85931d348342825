"""A real Prometheus scrapes two orchestrators with the shipped configuration, rules and dashboard."""

import json
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx2
import pytest
from ruamel.yaml import YAML

from skillyard.stack.ports import free_port
from skillyard.testing.cluster import wait_until
from support.calls import Skills, start, submit
from support.programs import Program, debian_program, installed

DEPLOY = Path(__file__).parents[2] / "deploy"
RULES = DEPLOY / "prometheus" / "rules.yml"
ECHO = "def run(ctx, **arguments): return arguments"


@pytest.fixture(scope="module")
def http(pair, tmp_path_factory):
    with Skills(pair, tmp_path_factory.mktemp("metrics")) as skills:
        skills.add("m_echo", ECHO, sla={"p95_seconds": 60})
        skills.add("m_broken", "def run(ctx): 1 / 0", retry={"attempts": 1}, breaker={"failures": 2})
        skills.add("m_risky", "def run(ctx): 1 / 0", effects="once")
        skills.add("m_ask", ECHO, approval=True)
        skills.add("m_apart", ECHO)
    return pair.http()


@pytest.fixture
def prometheus(pair, http, tmp_path):
    """`prometheus(query)` gives its values. Only the targets, paths and pace differ from what is shipped."""
    config = YAML(typ="safe").load(DEPLOY / "prometheus" / "prometheus.yml")
    (tmp_path / "token").write_text(pair.env["SKILLYARD_METRICS_TOKEN"] + "\n")
    [job] = config["scrape_configs"]
    del job["dns_sd_configs"]
    job["static_configs"] = [{"targets": [one.url.removeprefix("http://") for one in pair.orchestrators]}]
    job["authorization"]["credentials_file"] = "token"
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(DEPLOY / "prometheus" / name) for name in config["rule_files"]]
    YAML().dump(config, tmp_path / "prometheus.yml")
    address = f"127.0.0.1:{free_port()}"
    command = [installed("prometheus") / "prometheus", f"--web.listen-address={address}"]
    server = Program("prometheus", tmp_path, command, {}).start()

    def query(expression):
        with suppress(httpx2.TransportError):
            reply = client.get("/api/v1/query", params={"query": expression})
            if reply.status_code != 503:
                values = (one["value"][1] for one in reply.raise_for_status().json()["data"]["result"])
                return [float(value) for value in values if value != "NaN"]
        return []

    try:
        with httpx2.Client(base_url=f"http://{address}", trust_env=False) as client:
            yield query
    finally:
        server.kill()


def dashboard_queries(skill):
    dashboard = json.loads((DEPLOY / "grafana" / "dashboards" / "skillyard.json").read_text())
    values = {"$job": "skillyard", "$skill": skill, "$__rate_interval": "5m", "$__range": "5m"}
    found = {}
    for panel in dashboard["panels"]:
        for target in panel["targets"]:
            expression = target["expr"]
            for name, value in values.items():
                expression = expression.replace(name, value)
            found[panel["title"], target["refId"]] = expression
    return found


def test_every_dashboard_query_has_data_and_counts_nothing_twice(http, prometheus):
    submit(http, "m_echo"), submit(http, "m_broken")
    wait_until(lambda: prometheus('count(skillyard_calls_total{skill="m_echo",outcome="failed"})') == [2], 60)
    for skill in ("m_echo", "m_echo", "m_broken", "m_risky"):
        submit(http, skill)
    start(http, "m_ask")
    wait_until(lambda: prometheus('sum(skillyard_pending_approvals{skill="m_ask"})') == [2], 60)

    queries = dashboard_queries("m_.*")
    assert [name for name, expression in queries.items() if not prometheus(expression)] == []
    for title in ("Awaiting approval", "Unknown outcomes", "Open breakers"):
        assert prometheus(queries[title, "A"]) == [1]
    assert all("max without (instance)" in expression for expression in queries.values())

    rules = [rule for group in YAML(typ="safe").load(RULES)["groups"] for rule in group["rules"]]
    for rule in rules:
        if "record" in rule:
            wait_until(lambda rule=rule: prometheus(rule["record"]), 60)
    wait_until(lambda: prometheus('ALERTS{alertname="SkillyardOutcomeUnknown", skill="m_risky"}') == [1], 60)
    assert prometheus('ALERTS{alertname="SkillyardDown"}') == []


def test_promtool_accepts_the_metrics_and_the_rules_which_name_only_real_metrics(http):
    promtool = debian_program("promtool", "prometheus")
    submit(http, "m_echo")
    text = http.get("/metrics").text
    for arguments in (
        ["metrics"],
        ["rules", RULES],
        ["config", "--syntax-only", RULES.with_name("prometheus.yml")],
    ):
        done = subprocess.run([promtool, "check", *arguments], input=text, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    named = set(re.findall(r"(?<![:\w])skillyard_\w+", RULES.read_text()))
    assert len(named) > 8 and [name for name in named if f"\n{name}" not in text] == []


def test_any_orchestrator_gives_the_same_counts_straight_after_a_call(pair, http):
    headers = {"Authorization": f"Bearer {pair.env['SKILLYARD_METRICS_TOKEN']}"}
    for count, via in enumerate(pair.orchestrators, 1):
        http.post(f"{via.url}/v1/calls", json={"skill": "m_apart"}).raise_for_status()
        for orchestrator in pair.orchestrators:
            text = http.get(f"{orchestrator.url}/metrics", headers=headers).text
            assert f'skillyard_calls_total{{outcome="succeeded",skill="m_apart"}} {count}.0' in text
            assert f'skillyard_call_duration_seconds_count{{skill="m_apart"}} {count}.0' in text


def test_an_invented_name_never_becomes_a_label(http):
    for number in range(3):
        submit(http, f'made_up_{number}"}}\n')
    text = http.get("/metrics").text
    assert "made_up" not in text
    assert 'skillyard_failures_total{class="unknown_skill",skill="(unknown)"} 3.0' in text


def test_figures_are_not_for_strangers_or_callers(pair, http):
    caller, token = pair.http(pair.key("m_agent")), pair.http(pair.env["SKILLYARD_METRICS_TOKEN"])
    assert httpx2.get(f"{pair.url}/metrics", trust_env=False).status_code == 401
    assert pair.http("a-wrong-token-for-prometheus").get("/metrics").status_code == 401
    assert [caller.get(path).status_code for path in ("/metrics", "/v1/stats")] == [403, 403]
    assert [token.get(path).status_code for path in ("/metrics", "/v1/calls")] == [200, 401]
