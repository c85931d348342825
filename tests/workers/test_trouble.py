"""A worker's own trouble is never blamed on a skill."""

import shutil
import subprocess
import threading
from contextlib import contextmanager

import psutil
import pytest

from skillyard.stack.parts import SKILLYARD, Worker
from skillyard.testing.cluster import wait_until
from skillyard_worker.health import Health
from support.calls import Ledger, Skills, ended, outcome, reread, start, submit, tree
from support.console import Visitor
from support.existing_tools import write_tool
from support.runners import Pool

# One fault would fail the call and open the breaker.
FRAGILE = {"retry": {"attempts": 1}, "breaker": {"failures": 1}}
FILL = 'cat /dev/zero > "$SKILLYARD_CACHE_DIR/filler" 2> /dev/null || true'
READS = "return len(open(__file__).read()) > 0"
WRITES = "open('scratch', 'wb').write(b'x' * arguments.get('bytes', 100_000))"


class WorkerWithVolume(Worker):
    """Its cache is on a small volume, in a mount namespace of its own."""

    def spawn(self):
        mount = 'mount -t tmpfs -o size=48m tmpfs "$SKILLYARD_CACHE_DIR" && exec "$@"'
        self._launch(
            [shutil.which("unshare"), "-rm", "sh", "-c", mount, "-", *SKILLYARD, *self.arguments], self.env
        )

    def shell(self, command):
        enter = ["nsenter", "--target", str(self.pid), "--user", "--mount", "--preserve-credentials"]
        subprocess.run([*enter, "sh", "-ec", command], env=self.env, check=True)


@pytest.fixture(scope="module")
def ledger(cluster, tmp_path_factory):
    ledger = Ledger(tmp_path_factory.mktemp("ledger") / "ledger")
    begin = "note(f'began {ctx.call_id}')\nif 'gate' in arguments:\n    wait_for(arguments['gate'])\n"
    with Skills(cluster, tmp_path_factory.mktemp("skills")) as skills:
        for name, then, more in [
            ("reads", READS, {"cost": 0.1}),
            ("reads_once", READS, {"effects": "once"}),
            ("writes", WRITES, {"effects": "idempotent"}),
            ("writes_once", WRITES, {"effects": "once"}),
            ("parent", "return ctx.call('reads')", {"uses": ["reads"]}),
            ("restless", f"[ctx.sleep(0.2) for _ in range(6)]\n{WRITES}", {"effects": "idempotent"}),
            ("buggy", "raise KeyError", {}),
        ]:
            skills.add(name, ledger.code(then=begin + then), execute=ledger.access, **FRAGILE, **more)
        skills.add("needs_secret", "def run(ctx): pass", execute={"secrets": ["UNSET"]}, **FRAGILE)
    return ledger


@pytest.fixture(scope="module")
def worker(cluster, ledger, tmp_path_factory):
    if not shutil.which("nsenter") or subprocess.call("unshare -rm mount -t tmpfs tmpfs /tmp", shell=True):
        pytest.skip("needs a mount namespace")
    env = {**cluster.env, "SKILLYARD_CACHE_DIR": str(tmp_path_factory.mktemp("cache"))}
    worker = WorkerWithVolume("troubled", cluster.directory, env, concurrency=4)
    cluster.parts.append(worker)
    try:
        yield worker.start()
    finally:
        worker.kill()


def paused_for(cluster):
    return cluster.sql("SELECT paused_for FROM history.workers ORDER BY paused_for")[0]["paused_for"]


def under_way(http, ledger, skill, gate):
    call = start(http, skill, {"gate": gate})
    ledger.wait_for(f"began {call['id']}")
    return call


def assert_unharmed(cluster, http, *calls):
    assert [(*outcome(now := ended(http, call)), now["attempts"]) for call in calls] == [
        ("succeeded", None, 1)
    ] * len(calls)
    assert (
        cluster.sql(
            "SELECT 1 FROM breakers JOIN skill_versions v ON v.id = version_id AND v.skill <> 'buggy'"
        )
        == []
    )


@contextmanager
def full_disk(worker):
    worker.shell(FILL)
    yield "less than 16 MB free"
    worker.shell('rm "$SKILLYARD_CACHE_DIR/filler"')


@contextmanager
def read_only_disk(worker):
    worker.shell('until mount -o remount,bind,ro "$SKILLYARD_CACHE_DIR"; do sleep 0.1; done')
    yield "Read-only file system"
    worker.shell('mount -o remount,bind,rw "$SKILLYARD_CACHE_DIR"')


@contextmanager
def no_descriptors(worker):
    process = psutil.Process(worker.pid)
    limits = process.rlimit(psutil.RLIMIT_NOFILE)
    process.rlimit(psutil.RLIMIT_NOFILE, (24, limits[1]))
    yield "out of file descriptors"
    process.rlimit(psutil.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("trouble", [full_disk, read_only_disk, no_descriptors])
def test_a_worker_in_trouble_says_why_and_takes_calls_again_when_it_is_over(
    cluster, worker, http, ledger, trouble
):
    writer, parent = (under_way(http, ledger, skill, trouble.__name__) for skill in ("writes", "parent"))
    with trouble(worker) as reason:
        ledger.open(trouble.__name__)
        neighbours = [start(http, "reads_once", {"n": n}) for n in range(6)]
        assert reason in wait_until(lambda: paused_for(cluster))
        later = start(http, "reads")
        wait_until(lambda: cluster.sql("SELECT 1 FROM workers WHERE busy = 0 AND leases = '{}'"))
        assert (reread(http, later)["status"], reason in worker.log()) == ("queued", True)
    assert_unharmed(cluster, http, writer, parent, later, *neighbours)
    assert tree(http, parent)["calls_used"] == 2
    wait_until(lambda: not paused_for(cluster))


@pytest.mark.parametrize(
    "command",
    [
        'rm -rf "$SKILLYARD_CACHE_DIR/runners"',
        'find "$SKILLYARD_CACHE_DIR" -type f -delete',
        'rm -rf "$SKILLYARD_CACHE_DIR"/runners/w-*/*',
    ],
)
def test_a_deleted_cache_is_rebuilt(cluster, worker, http, ledger, command):
    gate = str(abs(hash(command)))
    assert_unharmed(cluster, http, submit(http, "reads_once"))
    running = [under_way(http, ledger, skill, gate) for skill in ("reads", "writes")]
    worker.shell(command)
    ledger.open(gate)
    assert_unharmed(cluster, http, submit(http, "reads_once"), *running)


def test_one_file_deleted_under_a_warm_skill_is_restored(cluster, worker, http):
    submit(http, "reads")
    worker.shell('find "$SKILLYARD_CACHE_DIR" -name run.py -delete')
    call = submit(http, "reads")
    assert_unharmed(cluster, http, call)
    [attempt] = cluster.sql("SELECT log FROM history.attempts WHERE call_id = %s", [call["id"]])
    assert "to be run again, because files were deleted from its cache" in attempt["log"]
    assert call["cost"] == 0.2  # its code ran twice


def test_a_script_deleted_under_a_warm_command_is_restored(cluster, worker, http, tmp_path):
    write_tool(
        tmp_path / "pack",
        "script",
        {"runtime": "command", "argv": ["sh", "go.sh"]},
        files={"go.sh": "echo hi"},
    )
    cluster.publish(tmp_path / "pack")
    submit(http, "script")
    worker.shell('find "$SKILLYARD_CACHE_DIR" -name go.sh -delete')
    assert_unharmed(cluster, http, call := submit(http, "script"))
    [attempt] = cluster.sql("SELECT log FROM history.attempts WHERE call_id = %(id)s", call)
    assert attempt["log"].count("skillyard: to be run again") == 1


def test_a_skills_own_fault_still_counts_and_a_missing_secret_does_not(worker, http):
    assert [outcome(submit(http, "buggy"))[1] for _ in range(2)] == ["exception", "circuit_open"]
    assert all("UNSET is not set" in submit(http, "needs_secret")["error"]["message"] for _ in range(2))


def test_a_call_that_the_disk_can_never_hold_ends(cluster, worker, http, ledger):
    call = ended(http, start(http, "restless", {"bytes": 50 * 2**20}))
    assert call["error"]["code"] == "worker_lost" and "The worker failed restless" in call["error"]["message"]
    # Its six suspensions have used none of its free reruns.
    [attempt] = http.get(f"/v1/calls/{call['id']}/attempts").json()["attempts"]
    assert attempt["log"].count("to be run again") == 5
    assert_unharmed(cluster, http, submit(http, "writes"))


def test_a_pause_is_shown_in_the_console_the_metrics_and_an_alert(cluster, worker, http):
    wait_until(lambda: not cluster.sql("SELECT 1 FROM alerts WHERE kind = 'worker_paused'"))
    [name] = (row["name"] for row in cluster.sql("SELECT name FROM history.workers"))
    let_time_pass = "UPDATE alerts SET since = since - interval '30 s' WHERE summary LIKE %s RETURNING 1"
    alert = "SELECT * FROM history.alerts WHERE kind = 'worker_paused'"
    with full_disk(worker) as reason, Visitor(cluster.url) as visitor:
        wait_until(lambda: cluster.sql(let_time_pass, [f"%{reason}%"]))
        [fired] = wait_until(lambda: cluster.sql(alert))
        assert (fired["subject"], reason in fired["summary"]) == (name, True)
        page = visitor.sign_in(cluster.api_key).get("/").text
        assert f"The worker {name} takes no calls" in page and reason in page
        assert f'skillyard_worker_paused{{worker="{name}"}} 1.0' in http.get("/metrics").text
    wait_until(lambda: cluster.sql(alert)[0]["recovered_at"])
    assert f'skillyard_worker_paused{{worker="{name}"}} 0.0' in http.get("/metrics").text


def test_another_worker_takes_over_and_no_effect_is_repeated(cluster, worker, http, ledger):
    once, parent = (under_way(http, ledger, skill, "over") for skill in ("writes_once", "parent"))
    cluster.start_worker()
    worker.shell(FILL)
    ledger.open("over")
    assert outcome(ended(http, once)) == ("outcome_unknown", "worker_lost")
    assert_unharmed(cluster, http, parent, *(start(http, "writes", {"n": n}) for n in range(8)))
    assert ledger.lines().count(f"began {once['id']}") == 1
    worker.terminate()
    assert worker.wait(30) == 0  # the messages that it holds do not keep it from stopping


def test_a_worker_that_can_start_no_thread_can_start_no_process(tmp_path, monkeypatch):
    """The kernel does not hold root to a limit on processes, so its refusal is imitated."""

    def refuse(_):
        raise RuntimeError("can't start new thread")

    with Pool(tmp_path) as pool:
        health = Health(pool.runners)
        with monkeypatch.context() as patches:
            patches.setattr(threading.Thread, "start", refuse)
            assert pool.wait(health.check()) == "it cannot start processes"
        assert pool.wait(health.check()) is None
