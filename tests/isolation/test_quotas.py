"""A call's temporary files, shared memory and processes are bounded, and do not outlast it."""

import uuid
from pathlib import Path

import psutil
import pytest

from skillyard.testing.cluster import wait_until
from skillyard_worker.isolation.sandbox import seccomp
from support.runners import Pool, job, refuse

pytestmark = pytest.mark.skipif(not seccomp.is_available(), reason="needs seccomp notifications")

EXECUTE = """
    import mmap, tempfile
    IMPORT_FOLDER = os.getcwd()
    def fill(file, megabytes):
        os.posix_fallocate(file.fileno(), 0, megabytes * 2**20)
        return file
    def run(ctx, code, path=None):
        exec(code)
        return os.getpid()
"""


@pytest.fixture(scope="module")
def small(pool):
    return pool.skill(EXECUTE, memory_mb=120, scratch_mb=4, max_processes=5)


@pytest.fixture
def shm():
    path = Path(f"/dev/shm/skillyard-test-{uuid.uuid4()}")
    yield path
    path.unlink(missing_ok=True)


@pytest.mark.parametrize(
    "code",
    [
        "fill(open(path, 'wb'), 150).close(); time.sleep(600)",
        "fill(open(path, 'wb'), 150).close()",
        "fill(open(path + '.part', 'wb'), 150).close(); os.rename(path + '.part', path); time.sleep(600)",
        "os.system(f'cd /dev/shm; head -c 150M /dev/zero >{os.path.basename(path)}'); time.sleep(600)",
        "fill(open(path, 'wb'), 70).close(); kept = b'x' * 70 * 2**20; time.sleep(600)",
        "kept = fill(tempfile.TemporaryFile(dir='/dev/shm'), 150); time.sleep(600)",
        "kept = fill(open(os.memfd_create('kept'), 'wb'), 150); time.sleep(600)",
    ],
)
def test_shared_memory_counts_as_memory_and_does_not_stay(pool, small, shm, code):
    assert pool.run(small, {"code": code, "path": str(shm)}).kind == "out_of_memory"
    assert not shm.exists()


def test_mapped_shared_memory_counts_once(pool, small, shm):
    code = """
pages = mmap.mmap((file := fill(open(path, 'w+b'), 70)).fileno(), 0)
for offset in range(0, len(pages), 4096): pages[offset] = 1
time.sleep(0.7)"""
    pool.result(small, {"code": code, "path": str(shm)})


def test_a_call_that_ends_well_leaves_no_shared_memory_and_keeps_its_runner(pool, small, shm):
    arguments = {"code": "open(path, 'x').close(); os.chmod(path, 0o600)", "path": str(shm)}
    assert pool.result(small, arguments) == pool.result(small, arguments)
    assert not shm.exists()


def test_shared_memory_that_is_not_the_calls_own_stays(pool, small, shm):
    neighbour = pool.hold(small)
    code = "open(path, 'x').close()\nwhile not os.path.getsize(path): time.sleep(0.01)"
    running = pool.start(neighbour.run(job({"code": code, "path": str(shm)}), refuse))
    wait_until(shm.exists)
    pool.result(small, {"code": "open(path, 'a').close(); open(path + '2', 'x').close()", "path": str(shm)})
    assert shm.exists()
    shm.write_text("done")
    assert running.result().kind == "result" and not shm.exists()


def test_what_the_import_put_in_shared_memory_lasts_as_long_as_the_template(tmp_path, shm):
    with Pool(tmp_path) as pool:
        skill = pool.skill(f"open('{shm}', 'x').close()\ndef run(ctx): open('{shm}2', 'x').close()")
        pool.result(skill)
        assert shm.exists()
    assert not shm.exists()


@pytest.mark.parametrize(
    ("code", "key"),
    [
        ("os.mkdir('deep'); fill(open('deep/file', 'wb'), 5).close()", "scratch_mb"),
        ("kept = fill(tempfile.TemporaryFile(), 5)", "scratch_mb"),
        ("for n in range(1100): open(str(n), 'w').close()", "scratch_mb"),
        ("fill(open(IMPORT_FOLDER + '/file', 'wb'), 5).close()", "scratch_mb"),
        ("for _ in range(5): subprocess.Popen(['sleep', '600'], start_new_session=True)", "max_processes"),
        ("for _ in range(40): threading.Thread(target=time.sleep, args=[600]).start()", "max_processes"),
    ],
)
def test_a_call_past_its_quota_is_killed_and_the_next_starts_afresh(pool, small, code, key):
    report = pool.run(small, {"code": f"{code}\ntime.sleep(600)"})
    assert report.kind == "crashed" and f"execute.{key}" in report.message
    pool.result(small, {"code": "time.sleep(0.15)"})


@pytest.mark.parametrize("killer", ["watchdog", "kernel"])
def test_a_call_that_meets_a_template_as_it_is_killed_starts_afresh(pool, killer):
    skill = pool.skill("def run(ctx): return 1")
    held = [pool.hold(skill) for _ in range(2)]
    [template] = pool.runners._lent[held[-1]].group.templates

    async def call_during_the_kill():
        (process := psutil.Process(template.process.pid)).suspend()  # so that it cannot fork first
        template.process.kill("scratch_full") if killer == "watchdog" else process.kill()
        return await pool.attempt(skill)

    assert pool.wait(call_during_the_kill()).result == "1"


def test_a_call_within_its_quotas_is_left_alone(pool, small):
    code = "fill(open('file', 'wb'), 3); [p.wait() for p in [subprocess.Popen(['sleep', '.4']) for _ in range(4)]]"
    pool.result(small, {"code": code})
