"""Helper processes: their limits, their fairness, and that none is left behind."""

import asyncio
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import uvloop

from skillyard.common import offload

ENDLESS = (re.fullmatch, "(a+)+b", "a" * 80)  # spins in native code


def run(*call, seconds=30, **limits):
    return asyncio.run(offload.run(*call, owner="ann", seconds=seconds, **limits))


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.02)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def spinning(marker):
    """A call that writes its process id and never ends."""
    return exec, f"import os\nopen({str(marker)!r}, 'w').write(str(os.getpid()))\nwhile True: pass"


def test_results_and_exceptions_come_back_from_one_process_on_any_loop_and_thread():
    pid = run(os.getpid)
    assert pid != os.getpid()
    assert run(str.upper, "é" * 3_000_000) == "É" * 3_000_000
    with pytest.raises(json.JSONDecodeError):
        run(json.loads, "{")
    with ThreadPoolExecutor() as thread:
        assert thread.submit(uvloop.run, offload.run(os.getpid, owner="bob", seconds=30)).result() == pid


def test_a_helper_is_stopped_at_its_limits():
    with pytest.raises(offload.OutOfTime, match=r"more than 0\.1 s"):
        run(*ENDLESS, seconds=0.1)
    with pytest.raises(offload.Stopped, match="died"):
        run(os.abort)
    if sys.platform == "linux":
        with pytest.raises(offload.Stopped, match="needed more than 100 MB"):
            run(bytearray, 200 << 20, memory_mb=100)


def test_starting_a_helper_and_importing_are_not_counted(tmp_path, monkeypatch):
    (tmp_path / "slow_import.py").write_text(
        "import time\nend = time.process_time() + 0.3\nwhile time.process_time() < end: pass\ndef one(): return 1"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(offload, "_idle", [])
    monkeypatch.setenv("SKILLYARD_DATABASE_URL", "secret")
    assert run(__import__("slow_import").one, seconds=0.1) == 1
    assert run(os.getenv, "SKILLYARD_DATABASE_URL") is None
    offload._idle.pop().kill()


def test_one_owners_backlog_delays_nobody_else_and_cancelling_kills_it(tmp_path):
    async def scene():
        markers = [tmp_path / str(number) for number in range(6)]
        slow = [asyncio.create_task(offload.run(*spinning(m), owner="ann", seconds=100)) for m in markers]
        await until(lambda: all(m.exists() and m.read_text() for m in markers[: offload.PER_OWNER]))
        assert await offload.run(abs, -1, owner="bob", seconds=0.1) == 1
        assert not any(task.done() for task in slow)
        pids = [int(marker.read_text()) for marker in markers if marker.exists()]
        assert len(pids) == offload.PER_OWNER
        for task in slow:
            task.cancel()
        await until(lambda: all(map(has_ended, pids)))

    uvloop.run(scene())


def test_a_busy_helper_ends_although_its_parent_was_killed(tmp_path):
    marker = tmp_path / "pid"
    call = f"offload.run(exec, {spinning(marker)[1]!r}, owner='ann', seconds=0.5)"
    with subprocess.Popen(
        [sys.executable, "-c", f"import asyncio; from skillyard.common import offload; asyncio.run({call})"]
    ) as parent:
        asyncio.run(until(lambda: marker.exists() and marker.read_text()))
        parent.kill()
    asyncio.run(until(lambda: has_ended(int(marker.read_text()))))
