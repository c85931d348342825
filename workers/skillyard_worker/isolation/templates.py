"""Loads a version: unpacks its bundle, installs its requirements, starts its template and has it fork runners."""

import asyncio
import hashlib
import os
import re
import socket
import sys
import sysconfig
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from uv import find_uv_bin

from skillyard.common.settings import MIB, Settings
from skillyard.common.uv_access import UV_VARIABLES, uv_files
from skillyard.errors import Code, Invalid
from skillyard.manifest import bundle
from skillyard.manifest.runtimes.execute import Execute
from skillyard.manifest.version import SkillVersion
from skillyard_worker.isolation.cache import BuildEntry, CacheEntry, DiskCache
from skillyard_worker.isolation.jobs import LoadFailed
from skillyard_worker.isolation.sandbox.policy import PolicyBuilder
from skillyard_worker.isolation.sandboxed import SandboxedProcess
from skillyard_worker.isolation.watchdog.connection import Watchdog
from skillyard_worker.isolation.wire import ENVELOPE_BYTES, FORK, LOADING, ORDER, Frame
from skillyard_worker.isolation.workspace import Workspace

_URL_CREDENTIALS = re.compile(r"(?<=://)[^/@\s]+@")


@dataclass(frozen=True)
class PoolResources:
    """What all of one worker's templates and runners share."""

    settings: Settings
    workspace: Workspace
    cache: DiskCache
    watchdog: Watchdog
    policies: PolicyBuilder
    fetch_bundle: Callable[[str], Awaitable[bytes]]
    cache_entries: list[CacheEntry] = field(default_factory=list)  # each version has a list of its own

    async def cached(self, kind: str, digest: str, build: BuildEntry) -> Path:
        """The files of a cache entry, which is kept for as long as the version is loaded."""
        self.cache_entries.append(entry := await self.cache.take(kind, digest, build))
        return entry.files

    async def new_process(self) -> SandboxedProcess:
        return await SandboxedProcess.prepare(self.watchdog, self.settings.max_log_bytes)


class TemplateProcess:
    """A sandboxed process that has loaded one version of a skill, and forks its runners."""

    def __init__(self, resources: PoolResources, skill: SkillVersion, process: SandboxedProcess) -> None:
        self._resources, self.process = resources, process
        self._execute = skill.manifest.execute
        self._memory = self._execute.memory_mb * MIB
        self._import_folder: Path | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    @classmethod
    async def start(cls, resources: PoolResources, skill: SkillVersion) -> "TemplateProcess":
        plan = await _plan(resources, skill)
        template = cls(resources, skill, await resources.new_process())
        if not await template._load(plan, preload=True):
            # Threads do not survive a fork, and sockets and files would be shared by every runner.
            await template.process.end()
            template = cls(resources, skill, await resources.new_process())
            await template._load(plan, preload=False)
        return template

    @property
    def preloaded(self) -> bool:
        """False if each runner imports the skill for itself."""
        return self._import_folder is not None

    async def fork(self) -> SandboxedProcess:
        workspace, runner = self._resources.workspace, await self._resources.new_process()
        # The fork completes even if the caller is cancelled, or nobody would know the pid to reap.
        forking = self._in_background(self._fork(runner))
        try:
            await asyncio.shield(forking)
            runner.limit(self._load_deadline(), None, self._memory)
            own = workspace.new_folder(self._folder)
            runner.exited.add_done_callback(partial(self._discard, own))
            self._set_quota(runner, own)
            (scratch := own / "s").mkdir(0o700)
            imports = self._import_folder or workspace.new_folder(own)
            paths = {"own_folder": own, "scratch": scratch, "import_folder": imports}
            runner.send(Frame(LOADING, {name: str(path) for name, path in paths.items()}))
            await runner.loaded()
        except BaseException:
            forking.add_done_callback(lambda _: runner.kill())
            raise
        runner.limit(None, None, None)
        return runner

    async def _load(self, plan: dict[str, Any], *, preload: bool) -> bool:
        """Starts the process, and returns whether it can safely be forked."""
        try:
            self._folder = self._resources.workspace.new_folder()
            self._import_folder = self._resources.workspace.new_folder(self._folder) if preload else None
            self._orders, theirs = socket.socketpair()
            self._orders.setblocking(False)
            with theirs:
                self.process.spawn("template", [theirs.fileno()])
            self.process.exited.add_done_callback(lambda _: self._orders.close())
            self.process.exited.add_done_callback(partial(self._discard, self._folder))
            self.process.limit(self._load_deadline(), None, self._memory)
            self._set_quota(self.process, None)
            folders = {"folder": str(self._folder), "import_folder": str(self._import_folder)}
            self.process.send(Frame(LOADING, {**plan, **folders, "preload": preload}))
            forkable = (await self.process.loaded()).get("forkable") is True
        except BaseException:
            self.process.kill()
            raise
        self.process.limit(None, None, None)
        return forkable

    async def _fork(self, runner: SandboxedProcess) -> None:
        try:
            async with asyncio.timeout(self._resources.settings.load_timeout_seconds):
                await self._order(FORK, runner.far_ends)
                runner.close_far_ends()
                pid = (await runner.loaded()).get("pid")
        except TimeoutError:
            pid = None
        if not isinstance(pid, int) or not 0 < pid < 2**31:
            self.process.kill()
            raise LoadFailed("The skill's template stopped answering.", code=Code.CRASHED)
        runner.adopt(pid, self.process)
        runner.exited.add_done_callback(lambda _: self._in_background(self._order(pid)))

    async def _order(self, order: int, descriptors: Sequence[int] = ()) -> None:
        with suppress(OSError):  # it is dead, which a runner's closed channel will show
            while True:
                with suppress(BlockingIOError):
                    data = ORDER.pack(order)
                    if descriptors:
                        socket.send_fds(self._orders, [data], descriptors)
                    else:
                        self._orders.send(data)
                    return
                await asyncio.sleep(0.01)

    def _in_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _set_quota(self, process: SandboxedProcess, own_folder: Path | None) -> None:
        folders = (folder and str(folder) for folder in (own_folder, self._import_folder))
        limits = self._execute.scratch_mb * MIB, self._execute.max_processes
        self._resources.watchdog.order("quota", process.tree_id, *limits, *folders)

    def _discard(self, folder: Path, _ended: object) -> None:
        self._resources.workspace.discard(folder)

    def _load_deadline(self) -> float:
        return time.monotonic() + self._resources.settings.load_timeout_seconds


def max_payload_bytes(settings: Settings) -> int:
    return max(settings.max_result_bytes, settings.max_arguments_bytes) + ENVELOPE_BYTES


async def _plan(resources: PoolResources, skill: SkillVersion) -> dict[str, Any]:
    """The first message to a template: what to load, and in which sandbox."""
    settings = resources.settings
    files = await resources.cached("bundles", skill.bundle_digest, partial(_unpack, resources, skill))
    execute = skill.manifest.execute
    packages = await _environment(resources, skill.lock, execute) if skill.lock else None
    policy = resources.policies.for_skill(execute, filter(None, (files, packages)))
    return {
        "manifest": skill.manifest.model_dump(mode="json"),
        "bundle": str(files),
        "environment": packages and str(packages),
        "policy": policy,
        "guard": resources.policies.guard(policy, execute),
        "limits": settings.model_dump(include={"max_arguments_bytes", "max_result_bytes", "max_nesting"}),
        "max_request_bytes": max_payload_bytes(settings),
    }


async def _unpack(resources: PoolResources, skill: SkillVersion, target: Path) -> None:
    data = await resources.fetch_bundle(skill.bundle_digest)
    target.mkdir()
    try:
        await asyncio.to_thread(bundle.unpack, data, target, resources.settings.max_bundle_bytes)
    except Invalid as problem:
        raise LoadFailed(f"The skill's bundle cannot be unpacked: {problem}") from None


async def _environment(resources: PoolResources, lock: str, execute: Execute) -> Path:
    """The folder of a skill's locked requirements, which uv installs once for all of a machine's workers."""
    key = f"{sys.executable}\n{sys.implementation.cache_tag}\n{sysconfig.get_platform()}\n{lock}"
    digest = hashlib.sha256(key.encode()).hexdigest()
    return await resources.cached("environments", digest, partial(_install, resources, lock, execute))


async def _install(resources: PoolResources, lock: str, execute: Execute, target: Path) -> None:
    folder, limit = target.parent, resources.settings.install_timeout_seconds
    (folder / "requirements.txt").write_text(lock, encoding="utf-8")
    target.mkdir()
    # uv's cache is this install's alone, so that one package's build script cannot poison another skill.
    command = [find_uv_bin(), "pip", "install", "--requirements", "requirements.txt", "--no-deps"]
    command += ["--target", str(target), "--python", sys.executable, "--cache-dir", str(folder / "cache")]
    command += ["--compile-bytecode", "--no-progress", "--color", "never"]
    variables = {name: value for name, value in os.environ.items() if UV_VARIABLES.fullmatch(name)}
    policy = resources.policies.for_installer([command[0], *uv_files(), *execute.read_paths])
    plan = {
        "folder": str(folder),
        "policy": policy,
        "guard": resources.policies.guard(policy, execute, metadata_only=True),
        "command": command,
        "variables": {**variables, "TMPDIR": str(folder)},
    }
    process = await resources.new_process()
    try:
        process.spawn("installer")
        process.limit(time.monotonic() + limit, None, None)
        process.send(Frame(LOADING, plan))
        ended = await asyncio.shield(process.exited)
    finally:
        process.kill()
    if ended.wait_status != 0:
        log = _URL_CREDENTIALS.sub("***@", process.output.take())
        cause = f"it took more than {limit:g} s" if ended.reason == "timeout" else f"uv {ended.describe()}"
        raise LoadFailed(
            f"The skill's requirements could not be installed: {cause}. The attempt's log has uv's output; "
            "check execute.requirements, and that the worker can reach its package index.",
            log=log,
        )
