"""Five steps with effects and undos, and a worker that is killed between any two moves."""

import psycopg
import pytest

from skillyard.testing.cluster import Cluster, wait_until
from support.calls import Ledger, Skills, ended, outcome, start, tree
from support.workflows import add_workflow

ACT = """
    if arguments.get("fail"):
        raise SkillError("Out of stock.")
    note(f"{ctx.request_id} {arguments['name']}")
    return {"undo": f"-{arguments['name']}"}
"""
STEP = """
- id: s{n}
  call: act
  with: {{name: "{n}", fail: "${{args.fails_at == {n}}}"}}
  undo: {{call: act, with: {{name: "${{result.undo}}"}}}}
"""
# Holds a workflow at the move after its Nth child has ended, for as long as the test holds the lock.
STOPS = """
    CREATE TABLE stops (request_id uuid, children int);
    CREATE FUNCTION stop() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN
        IF (SELECT children FROM stops WHERE request_id = NEW.request_id)
            = (SELECT count(parent_id) FROM calls WHERE request_id = NEW.request_id) THEN
            PERFORM pg_advisory_xact_lock_shared(8);
        END IF;
        RETURN NEW;
    END $$;
    CREATE TRIGGER stop_step BEFORE INSERT ON calls
        FOR EACH ROW WHEN (NEW.parent_id IS NOT NULL) EXECUTE FUNCTION stop();
    CREATE TRIGGER stop_end BEFORE UPDATE OF finished_at ON calls
        FOR EACH ROW WHEN (NEW.parent_id IS NULL) EXECUTE FUNCTION stop();
"""
HELD = """
    SELECT pid FROM pg_locks JOIN pg_database d ON d.oid = database
    WHERE datname = current_database() AND locktype = 'advisory' AND objid = 8 AND NOT granted"""


@pytest.fixture(scope="module")
def stack(servers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("crashes")
    ledger = Ledger(folder / "ledger")
    env = {"SKILLYARD_LEASE_SECONDS": "3", "SKILLYARD_DATABASE_CONNECTIONS": "20"}
    with Cluster(servers, folder, env=env) as cluster:
        orchestrator = cluster.start_orchestrator()
        with Skills(cluster, folder) as skills:
            skills.add("act", ledger.code(then=ACT), effects="once", execute=ledger.access, breaker=False)
            steps = "".join(STEP.format(n=n) for n in range(1, 6))
            add_workflow(skills, "five", steps)
            add_workflow(skills, "five_unretried", steps, retry={"attempts": 1})
        cluster.sql(STOPS)
        yield cluster, orchestrator, ledger


def test_each_effect_and_each_undo_happens_once_wherever_the_worker_is_killed(stack):
    cluster, orchestrator, ledger = stack
    http, runs = cluster.http(), []
    cases = [
        *(("five", 0, n, ("succeeded", None), "1 2 3 4 5", 6) for n in range(1, 6)),
        # Children five to seven are the undos.
        *(("five", 4, n, ("failed", "skill_error"), "1 2 3 -3 -2 -1", 8) for n in range(1, 8)),
        ("five_unretried", 0, 2, ("failed", "worker_lost"), "1 2 -2 -1", 5),
    ]
    for skill, fails_at, children, *expected in cases:
        call = start(http, skill, {"fails_at": fails_at})
        cluster.sql("INSERT INTO stops VALUES (%s, %s)", [call["request_id"], children])
        runs.append((expected, children, call))

    with psycopg.connect(cluster.database_url, autocommit=True) as holder:
        holder.execute("SELECT pg_advisory_lock(8)")
        orchestrator.kill()
        worker = cluster.start_worker(concurrency=len(runs))
        wait_until(lambda: len(cluster.sql(HELD)) == len(runs), timeout=60)
        worker.kill()
        cluster.sql(f"SELECT pg_terminate_backend(pid, 5000) FROM ({HELD}) held")
    sql = "SELECT count(finished_at) AS ended, count(*) AS made FROM calls WHERE parent_id = %s"
    for _, children, call in runs:
        assert cluster.sql(sql, [call["id"]]) == [{"ended": children, "made": children}]

    orchestrator.restart()
    cluster.start_worker()
    for expected, _, call in runs:
        call = ended(http, call)
        done = " ".join(line.split()[1] for line in ledger.lines() if line.startswith(call["request_id"]))
        request = tree(http, call)
        assert [outcome(call), done, request["calls_used"]] == expected
        assert request["calls_reserved"] == 0
