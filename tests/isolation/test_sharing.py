"""Skills of one bundle share processes, all of which are forks of a base that holds nothing of theirs."""

import asyncio
import json
import re
import secrets
import textwrap
from pathlib import Path

import pytest

from skillyard.testing.cluster import wait_until
from skillyard_worker.isolation.group import FORKS_AT_ONCE
from skillyard_worker.isolation.jobs import LoadFailed
from skillyard_worker.isolation.preflight import can_confine
from support.runners import Pool, is_dead, job, refuse

APPLICATION = """
import os, queue, threading, time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

IMPORTER = os.getpid()

@cache
def connect():
    threading.Thread(target=time.sleep, args=[600], daemon=True).start()
    threading.Thread(target=queue.Queue().get).start()
    return ThreadPoolExecutor(2)

def where():
    return IMPORTER, connect().submit(os.getpid).result()
"""
USES_IT = """
import shop
def first(ctx): return shop.where()
async def second(ctx): return shop.where()
"""


def in_new_runners(pool, skill, count=3):
    """The first is a child of the base, and the others are forks of a template where that is safe."""
    runners = [pool.hold(skill) for _ in range(count)]
    return [json.loads(pool.wait(runner.run(job(), refuse)).result) for runner in runners]


@pytest.mark.parametrize("at_import", ["connect()", ""])
def test_an_application_is_imported_once_and_keeps_its_runner(pool, at_import):
    files = {"lib/shop.py": APPLICATION + at_import, **{f"{name}.py": USES_IT for name in "abc"}}
    bundle = pool.skill("", files=files)
    skills = [
        pool.sibling(bundle, entry=f"{file}.py:{name}", timeout_seconds=len(name), memory_mb=100 * len(name))
        for file in "abc"
        for name in ("first", "second")
    ]
    assert len({tuple(pool.result(skill)) for skill in skills * 3}) == 1


def test_calls_of_several_skills_at_once_share_one_import(pool):
    bundle = pool.skill("", files={"lib/shop.py": APPLICATION, **{f"{name}.py": USES_IT for name in "abc"}})
    calls = [pool.start(pool.attempt(pool.sibling(bundle, entry=f"{name}.py:first"))) for name in "abc" * 3]
    assert len({json.loads(call.result().result)[0] for call in calls}) <= 2


def test_calls_in_line_for_a_fork_take_the_runners_that_come_free(pool):
    skill, calls = pool.skill("def run(ctx): pass"), 10 * FORKS_AT_ONCE
    in_new_runners(pool, skill)

    async def borrow():
        runner = await pool.runners.acquire(skill, {})
        await asyncio.sleep(0)  # so that the others find no idle one
        runner.release()
        return runner._process.pid

    async def burst():
        return await asyncio.gather(*(borrow() for _ in range(calls)))

    assert len(set(pool.wait(burst()))) < calls / 2


def test_a_slow_import_that_only_one_skill_needs_gets_a_template_too(pool):
    slow = "import os, time\nend = time.process_time() + 0.06\nwhile time.process_time() < end: pass\n"
    light = pool.skill(
        "def run(ctx): pass", files={"slow.py": f"{slow}PID = os.getpid()\nrun = lambda ctx: PID"}
    )
    in_new_runners(pool, light, 2)
    for _ in range(2):
        pool.hold(light)
    assert len(set(in_new_runners(pool, pool.sibling(light, entry="slow.py"), 4))) == 2


@pytest.mark.parametrize(
    "other",
    [{"network": False}, {"read_paths": ["/etc"]}, {"optional_secrets": ["KEY"]}, {"env": {"A": "b"}}],
)
def test_skills_with_other_grants_or_secrets_share_no_process(pool, other):
    skill = pool.skill("PID = os.getpid()\ndef run(ctx): return PID")
    assert pool.result(skill) == pool.result(pool.sibling(skill)) != pool.result(pool.sibling(skill, **other))


def test_what_a_skill_with_a_higher_limit_holds_does_not_count_against_its_sibling(pool):
    large = pool.skill("kept = []\ndef run(ctx, mb): kept.append(b'x' * mb * 2**20)")
    pool.result(large, {"mb": 140})
    pool.result(pool.sibling(large, memory_mb=128), {"mb": 1})


def test_a_broken_file_fails_only_its_own_skill(pool):
    sound = pool.skill("def run(ctx): return os.getpid()", files={"broken.py": "import os; os.abort()"})
    broken, running = pool.sibling(sound, entry="broken.py"), pool.hold(sound)
    for _ in range(2):
        idle = pool.result(sound)
        with pytest.raises(LoadFailed, match="SIGABRT"):
            pool.run(broken)
    assert pool.result(sound) == idle
    assert pool.wait(running.run(job(), refuse)).kind == "result"


@pytest.mark.parametrize(
    "leftover",
    [
        "threading.Thread(target=work, daemon=True).start()",
        "timer = threading.Timer(600, work); timer.daemon = True; timer.start()",
        "threading.Timer(600, print).start()",
        "executor.submit(threading.Event().wait)",
    ],
)
def test_a_thread_that_still_works_for_an_ended_call_is_killed(pool, leftover):
    code = f"""
        from concurrent.futures import ThreadPoolExecutor
        executor = ThreadPoolExecutor()
        def work(): threading.Event().wait()
        def run(ctx): {leftover}; return os.getpid()
    """
    assert is_dead(pool.result(pool.skill(code)))


def test_an_entry_that_is_named_as_a_module_leaves_no_thread_either(pool):
    code = """
        import os, threading
        def work(): threading.Event().wait()
        def run(ctx): threading.Thread(target=work, daemon=True).start(); return os.getpid()
    """
    bundle = pool.skill("", files={"lib/shop/orders.py": textwrap.dedent(code)})
    assert is_dead(pool.result(pool.sibling(bundle, entry="shop.orders:run")))


def test_a_librarys_tasks_that_wait_for_work_are_there_for_the_next_call(pool):
    library = """
        import asyncio
        jobs, tasks = asyncio.Queue(), []
        async def work():
            while True: (await jobs.get()).set_result(id(asyncio.current_task()))
        async def ask():
            tasks[:] = tasks or [asyncio.create_task(work())]
            jobs.put_nowait(answer := asyncio.Future())
            return await answer
    """
    code = """
        import asyncio, library
        own = []
        async def linger(): await asyncio.Event().wait()
        async def run(ctx):
            own.append(asyncio.create_task(linger()))
            return await library.ask(), own[0].cancelled()
    """
    skill = pool.skill(code, files={"lib/library.py": textwrap.dedent(library)})
    (first, _), second = pool.result(skill), pool.result(skill, timeout=10)
    assert second == [first, True]


def test_a_fresh_process_has_the_import_and_nothing_of_any_call(pool):
    code = "seen = [os.getpid()]\ndef run(ctx): seen.append(1); return seen"
    skill = pool.skill(code, fresh_process=True)
    first = pool.result(skill)
    assert first[1:] == [1] and [pool.result(skill) for _ in range(2)] == [first, first]


def test_variables_are_there_for_the_import_and_a_rotated_secret_replaces_the_processes(pool):
    code = """
        AT_IMPORT = [os.environ.get(name) for name in ("REGION", "DSN", "EXTRA")]
        def run(ctx): return os.getpid(), AT_IMPORT
    """
    env = {"REGION": "eu", "DSN": "db://${secrets.KEY}", "EXTRA": "${secrets.EXTRA}"}
    skill = pool.skill(code, env=env, secrets=["KEY"], optional_secrets=["EXTRA"])
    old, new = ({"KEY": value, "EXTRA": ""} for value in ("old", "new"))
    running = pool.wait(pool.runners.acquire(skill, old))
    idle, seen = pool.result(skill, secrets=old)
    assert seen == ["eu", "db://old", None]
    assert not pool.runners.is_warm(skill, new)
    assert pool.result(skill, secrets=new)[1] == ["eu", "db://new", None]
    wait_until(lambda: is_dead(idle))
    pid, seen = json.loads(pool.wait(running.run(job(secrets=old), refuse)).result)
    assert seen[1] == "db://old"
    wait_until(lambda: is_dead(pid))


def test_a_failed_imports_output_is_not_cut_inside_a_secret(pool):
    code = "text = (os.environ['KEY'] + ' ') * 9000; print(text); raise ValueError(text)"
    skill, secret = pool.skill(code, env={"KEY": "${secrets.KEY}"}, secrets=["KEY"]), "qzj-wvk-xy7"
    with pytest.raises(LoadFailed) as failure:
        pool.run(skill, secrets={"KEY": secret})
    for text in (failure.value.log, failure.value.traceback):
        assert secret in text and not re.search("qz|wv|y7", text.replace(secret, ""))


def memory_of(pid):
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for start, end in re.findall(r"(?m)^(\w+)-(\w+) rw", Path(f"/proc/{pid}/maps").read_text()):
            memory.seek(int(start, 16))
            yield memory.read(int(end, 16) - int(start, 16))


def test_the_base_holds_no_code_secret_or_credential(tmp_path, monkeypatch):
    code, secret, argument, password = marks = [secrets.token_hex(12) for _ in range(4)]
    monkeypatch.setenv("SKILLYARD_DATABASE_URL", f"postgresql://skillyard:{password}@localhost/skillyard")
    monkeypatch.setenv("SKILLYARD_SECRET_KEY", secret)
    with Pool(tmp_path) as pool:
        source = f"MARK = {code!r}\ndef run(ctx, text): global kept; kept = text; return os.getpid()"
        skill = pool.skill(source, env={"KEY": "${secrets.KEY}"}, secrets=["KEY"])
        runner = pool.result(skill, {"text": argument}, secrets=pool.runners.secrets(skill))
        later = pool.result(pool.skill("def run(ctx): return os.getpid()"))

        def found_in(pid):
            pages = b"".join(memory_of(pid))
            return [mark for mark in marks if mark.encode() in pages]

        assert found_in(runner) == [code, secret, argument]
        assert found_in(pool.base.pid) == found_in(later) == []


def test_a_skill_has_no_descriptor_of_the_bases_or_of_another_skills(pool):
    code = "def run(ctx): return sorted(map(int, os.listdir('/proc/self/fd')))"
    for descriptors in in_new_runners(pool, pool.skill(code)):
        assert len(descriptors) == 5  # the three streams, its channel, and the listing


@pytest.mark.parametrize("keys", [{"files": {"lib/pydantic.py": "OWN = 1"}}, {"memory_mb": 32}])
def test_a_skill_that_cannot_use_the_bases_imports_starts_without_them_in_the_same_sandbox(pool, keys):
    code = """
        def run(ctx):
            open('made', 'w').close()
            return "pydantic" in sys.modules, denied(lambda: os.listdir("/etc"))
        def denied(action):
            try: action()
            except PermissionError: return True
    """
    assert pool.result(pool.skill(code, **keys)) == [False, can_confine() or None]


@pytest.mark.parametrize(
    ("setup", "different"),
    [
        ("draw = random.Random().random", 3),
        ("draw = random.Random(os.urandom(8)).random", 3),
        ("draw = random.Random(random.random()).random", 3),
        ("import uuid; name = uuid.uuid4().hex; draw = lambda: name", 3),
        ("import numpy; draw = numpy.random.default_rng().random", 3),
        ("import numpy; draw = numpy.random.random", 3),
        ("draw = random.Random(7).random", 1),
        ("random.seed(7); draw = random.random", 1),
        ("import numpy; numpy.random.seed(7); draw = numpy.random.random", 1),
    ],
)
def test_runners_repeat_only_the_numbers_of_a_seeded_generator(pool, setup, different):
    # With more threads numpy could not be forked anyway.
    skill = pool.skill(f"import random\n{setup}\ndef run(ctx): return draw()", env={"OMP_NUM_THREADS": "1"})
    assert len(set(in_new_runners(pool, skill))) == different


def test_an_import_is_forked_although_libraries_draw_entropy_that_they_renew(pool):
    code = """
        import multiprocessing, numpy.random, sqlalchemy, tempfile
        tempfile.mkdtemp()
        PID = os.getpid()
        def run(ctx): return PID
    """
    assert len(set(in_new_runners(pool, pool.skill(code, env={"OMP_NUM_THREADS": "1"})))) == 1


def test_when_more_skills_are_called_in_turn_than_fit_most_stay_warm(tmp_path):
    with Pool(tmp_path) as pool:
        skills = [pool.skill("def run(ctx): pass") for _ in range(6)]

        async def call_with_room_for_four(skill):
            was_warm = pool.runners.is_warm(skill, {})
            await pool.attempt(skill)
            while sum(pool.runners.is_warm(each, {}) for each in skills) > 4:
                pool.runners.evict(1)
            return was_warm

        rounds = [sum(pool.wait(call_with_room_for_four(skill)) for skill in skills) for _ in range(3)]
        assert rounds == [0, 4, 4]
