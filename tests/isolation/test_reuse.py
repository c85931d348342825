"""Runners are reused when that is safe, and give way when they are idle."""

import asyncio

import psutil
import pytest

from skillyard.testing.cluster import wait_until
from support.runners import Pool, is_dead, job, refuse


def test_a_warm_call_reuses_its_runner_and_finds_nothing_of_the_last(pool):
    code = """
        import tempfile
        tempfile.gettempdir()
        def run(ctx):
            here = os.getcwd()
            assert here == os.environ["HOME"] == os.environ["TMPDIR"] == tempfile.gettempdir()
            found = os.getpid(), here, os.listdir(), os.environ.get("LEAK")
            os.makedirs("a/b")
            os.symlink(os.path.dirname(__file__), "link")
            os.chdir("a")
            os.environ["LEAK"] = "1"
            return found
    """
    skill = pool.skill(code)
    assert not pool.runners.is_warm(skill, {})
    first = pool.result(skill)
    assert pool.runners.is_warm(skill, {})
    assert first[2:] == [[], None] and pool.result(skill) == first


def test_runners_of_a_version_share_one_import_and_never_wait_for_each_other(pool):
    code = """
        import random
        IMPORTER = os.getpid()
        def run(ctx): ctx.require("go"); return IMPORTER, os.getpid(), random.random()
    """
    skill, everyone = pool.skill(code), asyncio.Barrier(20)

    async def answer(request):
        await everyone.wait()
        return {"value": None}

    calls = [pool.start(pool.attempt(skill, {}, answer)) for _ in range(20)]
    columns = zip(*(call.result().result.split(",") for call in calls), strict=True)
    assert [len(set(column)) for column in columns] in ([1, 20, 20], [2, 20, 20])


@pytest.mark.parametrize(
    "leftover",
    [
        "threading.Thread(target=time.sleep, args=[600]).start()",
        "kept = socket.socketpair()",
        "kept = open('state', 'w')",
        "subprocess.Popen(['sleep', '600'])",
    ],
)
def test_where_an_import_cannot_be_forked_each_runner_imports_for_itself(pool, leftover):
    skill = pool.skill(f"{leftover}\nIMPORTER = os.getpid()\ndef run(ctx): return IMPORTER == os.getpid()")
    assert pool.result(skill) and pool.result(skill)


@pytest.mark.parametrize(
    "leftover",
    ["threading.Thread(target=time.sleep, args=[600]).start()", "sys.stdout.close()"],
)
def test_a_call_that_spoils_its_runner_retires_it(pool, leftover):
    assert is_dead(pool.result(pool.skill(f"def run(ctx): {leftover}; return os.getpid()")))


def test_an_async_base_skill_keeps_its_loop_and_threads_but_not_its_tasks(pool):
    code = """
        import asyncio, pydantic
        from skillyard import BaseSkill
        class Input(pydantic.BaseModel): pass
        class Keeper(BaseSkill):
            input_schema = Input
            def __init__(self):
                self.tasks = []
                threading.Thread(target=time.sleep, args=[600]).start()
            async def execute(self, ctx, input):
                self.tasks.append(asyncio.create_task(asyncio.sleep(600)))
                return [[task.cancelled(), task.get_loop() is asyncio.get_running_loop()] for task in self.tasks]
    """
    skill = pool.skill(code, entry="run.py:Keeper")
    assert pool.result(skill) == [[False, True]]
    assert pool.result(skill) == [[True, True], [False, True]]


def test_asyncios_own_threads_do_not_cost_the_runner(pool):
    skill = pool.skill("import asyncio\nasync def run(ctx): return await asyncio.to_thread(os.getpid)")
    assert len({pool.result(skill) for _ in range(4)}) < 4


@pytest.mark.parametrize("victim", ["runner", "template", "base"])
def test_an_idle_process_that_is_killed_is_replaced(pool, victim):
    skill = pool.skill("def run(ctx): return os.getpid()")
    pool.hold(skill)  # so that the next runner comes from a template
    runner = psutil.Process(pool.result(skill))
    [seen] = (each.process for each in pool.runners._members if each.process.pid == runner.pid)
    {"runner": runner, "template": runner.parent(), "base": runner.parent().parent()}[victim].kill()
    wait_until(lambda: is_dead(runner.pid) and not seen.is_alive())  # The pool hears of it a moment later.
    assert pool.result(skill) != runner.pid


def test_eviction_frees_what_is_asked_for_from_the_least_recently_used(tmp_path):
    with Pool(tmp_path) as pool:
        code = "def run(ctx): global kept; kept = b'x' * 40 * 2**20; return os.getpid()"
        busy, favourite, oldest, newer = (pool.skill(code) for _ in range(4))
        held = pool.hold(busy)
        pids = [pool.result(skill) for skill in (favourite, oldest, newer, favourite)]
        pool.wait(pool.runners.measure())
        assert 40 < pool.runners.expected_bytes(oldest.id) / 2**20 < 70

        pool.call(lambda: pool.runners.evict(30 * 2**20))
        wait_until(lambda: is_dead(pids[1]))
        assert [pool.result(skill) for skill in (newer, favourite)] == pids[2:]
        pool.call(pool.runners.evict)
        wait_until(lambda: len(pool.processes()) == 1)
        wait_until(lambda: len(list(tmp_path.glob("cache/runners/w-*/*/"))) == 1)
        assert pool.wait(held.run(job(), refuse)).kind == "result"


def test_a_cancelled_acquire_leaves_its_runner_for_the_next_call(tmp_path):
    with Pool(tmp_path) as pool:
        skill = pool.skill("def run(ctx): return os.getpid()")

        async def give_up():
            acquiring = asyncio.create_task(pool.runners.acquire(skill, {}))
            await asyncio.sleep(0)
            assert acquiring.cancel()

        pool.wait(give_up())
        wait_until(lambda: pool.runners.is_warm(skill, {}))
        assert [pool.result(skill)] == [process.pid for process in pool.processes()]
        pool.call(pool.runners.evict)
        wait_until(lambda: len(pool.base.children()) == 1)  # the spare, and no zombie


def test_idle_processes_expire(tmp_path):
    with Pool(tmp_path, idle_seconds=0.2) as pool:
        skill = pool.skill("def run(ctx): return 1")
        pool.result(skill)
        wait_until(lambda: not pool.processes())
        assert pool.result(skill) == 1


def test_workers_share_the_cache_and_sweep_only_what_dead_ones_left(tmp_path):
    left = tmp_path / "cache/runners/w-dead/1"
    left.mkdir(parents=True)
    with Pool(tmp_path) as first:
        skill = first.skill("def run(ctx): return open('f', 'w').write('x')")
        first.result(skill)
        with Pool(tmp_path) as second:
            assert second.result(skill) == 1 and second.fetches == 0
        assert first.result(skill) == 1
    assert not list(tmp_path.glob("cache/runners/w-*"))


def test_a_call_that_arrives_just_as_an_import_ends_does_not_spin_the_event_loop(pool):
    skill = pool.skill("def run(ctx): return 'just then'")

    async def race():
        first = asyncio.create_task(pool.attempt(skill))
        while not any(task.done() for task in pool.runners._starting):
            await asyncio.sleep(0)
        return await pool.attempt(skill), await first

    assert [report.kind for report in pool.start(race()).result(60)] == ["result", "result"]
