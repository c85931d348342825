"""A worker stays within its memory budget, and never deadlocks over it."""

import psutil
import pytest

from skillyard.common.settings import MIB
from skillyard.testing.cluster import wait_until
from skillyard_worker.isolation.usage import default_budget
from skillyard_worker.memory import MemoryBudget
from support.calls import Ledger, Skills, ended, outcome, reread, start, submit
from support.runners import Pool, is_dead

BUDGET_MB, HOG_MB = 500, 100

HOG = f"""
    global kept
    kept = None
    kept = b"x" * {HOG_MB * MIB}
    note(f"+{{arguments['tag']}}")
    wait_for(arguments["gate"]) if "gate" in arguments else time.sleep(0.15)
    note(f"-{{arguments['tag']}}")
    return os.getpid()
"""
FAN = "def run(ctx, tag, n=0):\n    return ctx.gather([(%r, {'tag': tag, 'n': 3 * n + i}) for i in range(3)])"


@pytest.fixture(scope="module")
def ledger(cluster, tmp_path_factory):
    ledger = Ledger(tmp_path_factory.mktemp("ledger") / "ledger")
    with Skills(cluster, tmp_path_factory.mktemp("skills")) as skills:
        for name in ("hog", "other_hog"):  # with different code, or they would share their runners
            skills.add(name, f"{ledger.code(then=HOG)}\n# {name}", execute=ledger.access)
        skills.add("tiny", "def run(ctx): pass")
        skills.add("middle", FAN % "hog", uses=["hog"])
        skills.add("top", FAN % "middle", uses=["middle"], effects="once")
    return ledger


@pytest.fixture(scope="module")
def worker(cluster, ledger):
    return cluster.start_worker(concurrency=8, env={"SKILLYARD_WORKER_MEMORY_MB": str(BUDGET_MB)})


def most_at_once(ledger, tag):
    steps = [1 if line[0] == "+" else -1 for line in ledger.lines() if line[1:] == tag]
    return max(sum(steps[:end]) for end in range(len(steps) + 1))


def test_nested_gathers_are_narrowed_to_what_fits(worker, http, ledger):
    calls = [start(http, "top", {"tag": "nested", "n": n}, max_calls=13) for n in range(2)]
    assert [outcome(ended(http, call)) for call in calls] == [("succeeded", None)] * 2
    assert ledger.lines().count("+nested") == 18
    assert most_at_once(ledger, "nested") < BUDGET_MB / HOG_MB


def test_idle_processes_give_way_and_then_no_more_calls_are_taken(cluster, worker, http, ledger):
    idle = submit(http, "hog", {"tag": "idle"})["result"]
    calls = [start(http, "other_hog", {"tag": "flood", "gate": "flood", "n": n}) for n in range(7)]
    wait_until(lambda: is_dead(idle) and ledger.lines().count("+flood") >= 2)
    full = "SELECT * FROM history.workers WHERE paused_for IS NOT NULL AND memory_used > %s"
    [row] = wait_until(lambda: cluster.sql(full, [2 * HOG_MB * MIB]))
    assert (row["paused_for"], row["memory_budget"]) == ("its memory budget of 500 MB is used up", 500 * MIB)
    assert {reread(http, call)["status"] for call in calls} == {"running", "queued"}

    ledger.open("flood")
    assert [ended(http, call)["attempts"] for call in calls] == [1] * 7
    assert most_at_once(ledger, "flood") < BUDGET_MB / HOG_MB
    wait_until(lambda: cluster.sql("SELECT 1 FROM history.workers WHERE paused_for IS NULL"))


def test_a_backlog_behind_a_small_call_stays_within_the_budget(worker, http, ledger):
    submit(http, "hog", {"tag": "measured"})
    submit(http, "tiny")
    psutil.Process(worker.pid).suspend()  # so that all are in its queue when it next looks
    calls = [start(http, "hog", {"tag": "backlog", "n": n}) for n in range(8)]
    psutil.Process(worker.pid).resume()
    assert {ended(http, call)["status"] for call in calls} == {"succeeded"}
    assert most_at_once(ledger, "backlog") < BUDGET_MB / HOG_MB


def test_with_no_room_at_all_trees_still_finish_one_call_at_a_time(cluster, worker, http, ledger):
    worker.stop()
    cluster.start_worker(concurrency=2, env={"SKILLYARD_WORKER_MEMORY_MB": "1"})
    calls = [start(http, "top", {"tag": "none"}, max_calls=13), start(http, "hog", {"tag": "none"})]
    assert [outcome(ended(http, call)) for call in calls] == [("succeeded", None)] * 2
    assert (ledger.lines().count("+none"), most_at_once(ledger, "none")) == (10, 1)


def test_calls_that_are_not_yet_claimed_evict_no_runner(tmp_path):
    async def take_a_burst(skill):
        budget = MemoryBudget(pool.settings, pool.runners)
        first, *_ = iter(lambda: budget.reserve_now(None), None)
        budget.assign(first, runner := await pool.runners.acquire(skill, {}), skill.id)
        runner.release()

    with Pool(tmp_path, worker_memory_mb=1000) as pool:
        skill = pool.skill("def run(ctx): pass")
        for runner in [pool.hold(skill) for _ in range(20)]:
            pool.call(runner.release)
        pool.wait(take_a_burst(skill))
        assert sum(len(group.idle) for group in pool.runners._groups.values()) == 20


@pytest.mark.parametrize(
    ("cgroup", "files", "limit_mb"),
    [
        ("0::/", {"memory.max": 400 * MIB}, 400),
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": 800 * MIB, "a/b/memory.high": 600 * MIB}, 600),
        ("0::/a/b", {"a/b/memory.max": 900 * MIB, "a/memory.max": 800 * MIB}, 800),
        ("5:cpu:/\n4:memory:/docker/abc\n0::/", {"memory/memory.limit_in_bytes": 400 * MIB}, 400),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 9223372036854771712}, None),
        ("0::/", {"memory.max": "max"}, None),
        (None, {}, None),
    ],
)
def test_the_default_budget_follows_the_cgroup_or_else_the_machine(tmp_path, cgroup, files, limit_mb):
    files = {f"sys/fs/cgroup/{name}": value for name, value in files.items()}
    for name, value in {**files, **({"proc/self/cgroup": cgroup} if cgroup else {})}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    expected = limit_mb * MIB * 3 // 4 if limit_mb else psutil.virtual_memory().total // 2
    assert default_budget(tmp_path) == expected
