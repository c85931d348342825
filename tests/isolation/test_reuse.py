"""Runners are reused when that is safe, and their number stays bounded."""

import asyncio

import psutil
import pytest

from skillyard.testing.cluster import wait_until
from support.runners import Pool, is_dead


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
    assert not pool.runners.is_warm(skill)
    first = pool.result(skill)
    assert pool.runners.is_warm(skill)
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
    assert [len(set(column)) for column in columns] == [1, 20, 20]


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


@pytest.mark.parametrize("victim", ["runner", "template"])
def test_an_idle_process_that_is_killed_is_replaced(pool, victim):
    skill = pool.skill("def run(ctx): return os.getpid()")
    runner = psutil.Process(pool.result(skill))
    (runner if victim == "runner" else runner.parent()).kill()
    wait_until(lambda: is_dead(runner.pid))
    assert pool.result(skill) != runner.pid


def test_idle_processes_are_bounded_and_the_least_recently_used_go(tmp_path):
    with Pool(tmp_path, warm_versions=3) as pool:
        favourite, *others = (pool.skill("def run(ctx): return os.getpid()") for _ in range(7))
        pid = pool.result(favourite)
        for skill in others:
            pool.result(skill)
            assert pool.result(favourite) == pid
        wait_until(lambda: len(pool.processes()) == 2 * 3)
        assert pool.fetches == 1
        wait_until(lambda: len(list(tmp_path.glob("cache/runners/w-*/*"))) == 3)


def test_a_burst_and_a_cancelled_acquire_leave_few_idle_runners_and_no_zombies(tmp_path):
    with Pool(tmp_path, warm_versions=1, concurrency=1) as pool:
        skill = pool.skill("def run(ctx): pass")
        for runner in [pool.wait(pool.runners.acquire(skill)) for _ in range(10)]:
            pool.call(runner.release)
        busy = [pool.wait(pool.runners.acquire(skill)) for _ in range(3)]

        async def give_up():
            acquiring = asyncio.create_task(pool.runners.acquire(skill))
            while len(template_process.children()) < 4:
                await asyncio.sleep(0)
            if not acquiring.cancel():
                acquiring.result().release()

        wait_until(lambda: len(pool.watchdog.children(recursive=True)) == 5)
        (template_process,) = pool.watchdog.children()[0].children()
        pool.wait(give_up())
        for runner in busy:
            pool.call(runner.release)
        watchdog, template, idle = 1, 1, 3
        wait_until(lambda: len(pool.watchdog.children(recursive=True)) == watchdog + template + idle)


def test_a_stream_of_versions_does_not_push_other_skills_out(tmp_path):
    with Pool(tmp_path, warm_versions=5) as pool:
        steady = pool.skill("def run(ctx): pass")
        for skill in [steady, *(pool.skill("def run(ctx): pass", name="edited") for _ in range(6))]:
            pool.result(skill)
        assert pool.runners.is_warm(steady)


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
