"""A skill's locked requirements, installed by uv once for all the workers of a machine."""

import asyncio
import hashlib
import os
import re
import sys
import sysconfig
import time
from functools import partial
from pathlib import Path

from uv import find_uv_bin

from skillyard.common.uv_access import UV_VARIABLES, uv_files
from skillyard.manifest.runtimes.execute import Execute
from skillyard_worker.isolation.host import Host
from skillyard_worker.isolation.jobs import LoadFailed
from skillyard_worker.isolation.wire import LOADING, Frame

_URL_CREDENTIALS = re.compile(r"(?<=://)[^/@\s]+@")


async def environment(host: Host, lock: str, execute: Execute) -> Path:
    key = f"{sys.executable}\n{sys.implementation.cache_tag}\n{sysconfig.get_platform()}\n{lock}"
    digest = hashlib.sha256(key.encode()).hexdigest()
    return await host.cached("environments", digest, partial(_install, host, lock, execute))


async def _install(host: Host, lock: str, execute: Execute, target: Path) -> None:
    folder, limit = target.parent, host.settings.install_timeout_seconds
    (folder / "requirements.txt").write_text(lock, encoding="utf-8")
    target.mkdir()
    # uv's cache is this install's alone, so that one package's build script cannot poison another skill.
    command = [find_uv_bin(), "pip", "install", "--requirements", "requirements.txt", "--no-deps"]
    command += ["--target", str(target), "--python", sys.executable, "--cache-dir", str(folder / "cache")]
    command += ["--compile-bytecode", "--no-progress", "--color", "never"]
    variables = {name: value for name, value in os.environ.items() if UV_VARIABLES.fullmatch(name)}
    policy = host.policies.for_installer([command[0], *uv_files(), *execute.read_paths])
    plan = {
        "folder": str(folder),
        "policy": policy,
        "guard": host.policies.guard(policy, execute, metadata_only=True),
        "command": command,
        "variables": {**variables, "TMPDIR": str(folder)},
    }
    child = await host.new_child()
    try:
        child.spawn("installer")
        child.limit(time.monotonic() + limit, None, None)
        child.send(Frame(LOADING, plan))
        death = await asyncio.shield(child.death)
    finally:
        child.kill()
    if death.wait_status != 0:
        log = _URL_CREDENTIALS.sub("***@", child.output.take())
        cause = f"it took more than {limit:g} s" if death.reason == "timeout" else f"uv {death.describe()}"
        raise LoadFailed(
            f"The skill's requirements could not be installed: {cause}. The attempt's log has uv's output; "
            "check execute.requirements, and that the worker can reach its package index.",
            log=log,
        )
