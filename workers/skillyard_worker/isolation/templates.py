"""Starts a version's template, and has it fork runners."""

import asyncio
import socket
import time
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from skillyard.common.settings import MIB, Settings
from skillyard.errors import Code, Invalid
from skillyard.manifest import bundle
from skillyard.manifest.version import SkillVersion
from skillyard_worker.isolation.child import Child
from skillyard_worker.isolation.environments import environment
from skillyard_worker.isolation.host import Host
from skillyard_worker.isolation.jobs import LoadFailed
from skillyard_worker.isolation.wire import ENVELOPE_BYTES, FORK, LOADING, ORDER, Frame


class Template:
    def __init__(self, host: Host, skill: SkillVersion, child: Child) -> None:
        self._host, self.child = host, child
        self._execute = skill.manifest.execute
        self._memory = self._execute.memory_mb * MIB
        self._import_folder: Path | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    @classmethod
    async def start(cls, host: Host, skill: SkillVersion) -> "Template":
        plan = await _plan(host, skill)
        template = cls(host, skill, await host.new_child())
        if not await template._load(plan, preload=True):
            # Threads do not survive a fork, and sockets and files would be shared by every runner.
            await template.child.end()
            template = cls(host, skill, await host.new_child())
            await template._load(plan, preload=False)
        return template

    @property
    def preloaded(self) -> bool:
        """False if each runner imports the skill for itself."""
        return self._import_folder is not None

    async def fork(self) -> Child:
        workspace, runner = self._host.workspace, await self._host.new_child()
        # A fork is seen through even if its caller gives up, or nobody would know the pid to reap.
        forking = self._in_background(self._fork(runner))
        try:
            await asyncio.shield(forking)
            runner.limit(self._load_deadline(), None, self._memory)
            own = workspace.new_folder(self._folder)
            runner.death.add_done_callback(partial(self._discard, own))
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
        """Whether it can be forked."""
        try:
            self._folder = self._host.workspace.new_folder()
            self._import_folder = self._host.workspace.new_folder(self._folder) if preload else None
            self._orders, theirs = socket.socketpair()
            self._orders.setblocking(False)
            with theirs:
                self.child.spawn("template", [theirs.fileno()])
            self.child.death.add_done_callback(lambda _: self._orders.close())
            self.child.death.add_done_callback(partial(self._discard, self._folder))
            self.child.limit(self._load_deadline(), None, self._memory)
            self._set_quota(self.child, None)
            folders = {"folder": str(self._folder), "import_folder": str(self._import_folder)}
            self.child.send(Frame(LOADING, {**plan, **folders, "preload": preload}))
            forkable = (await self.child.loaded()).get("forkable") is True
        except BaseException:
            self.child.kill()
            raise
        self.child.limit(None, None, None)
        return forkable

    async def _fork(self, runner: Child) -> None:
        try:
            async with asyncio.timeout(self._host.settings.load_timeout_seconds):
                await self._order(FORK, runner.far_ends)
                runner.close_far_ends()
                pid = (await runner.loaded()).get("pid")
        except TimeoutError:
            pid = None
        if not isinstance(pid, int) or not 0 < pid < 2**31:
            self.child.kill()
            raise LoadFailed("The skill's template stopped answering.", code=Code.CRASHED)
        runner.adopt(pid, self.child)
        runner.death.add_done_callback(lambda _: self._in_background(self._order(pid)))

    async def _order(self, order: int, descriptors: Sequence[int] = ()) -> None:
        with suppress(OSError):  # it is dead, which a runner's closed channel will show
            while True:
                with suppress(BlockingIOError):
                    data = ORDER.pack(order)
                    socket.send_fds(self._orders, [data], descriptors) if descriptors else self._orders.send(
                        data
                    )
                    return
                await asyncio.sleep(0.01)

    def _in_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _set_quota(self, child: Child, own_folder: Path | None) -> None:
        folders = (folder and str(folder) for folder in (own_folder, self._import_folder))
        limits = self._execute.scratch_mb * MIB, self._execute.max_processes
        self._host.watchdog.order("quota", child.ward, *limits, *folders)

    def _discard(self, folder: Path, _death: object) -> None:
        self._host.workspace.discard(folder)

    def _load_deadline(self) -> float:
        return time.monotonic() + self._host.settings.load_timeout_seconds


def max_payload_bytes(settings: Settings) -> int:
    return max(settings.max_result_bytes, settings.max_arguments_bytes) + ENVELOPE_BYTES


async def _plan(host: Host, skill: SkillVersion) -> dict[str, Any]:
    settings = host.settings
    files = await host.cached("bundles", skill.bundle_digest, partial(_unpack, host, skill))
    execute = skill.manifest.execute
    packages = await environment(host, skill.lock, execute) if skill.lock else None
    policy = host.policies.for_skill(execute, filter(None, (files, packages)))
    return {
        "manifest": skill.manifest.model_dump(mode="json"),
        "bundle": str(files),
        "environment": packages and str(packages),
        "policy": policy,
        "guard": host.policies.guard(policy, execute),
        "limits": settings.model_dump(include={"max_arguments_bytes", "max_result_bytes", "max_nesting"}),
        "max_request_bytes": max_payload_bytes(settings),
    }


async def _unpack(host: Host, skill: SkillVersion, target: Path) -> None:
    data = await host.fetch_bundle(skill.bundle_digest)
    target.mkdir()
    try:
        await asyncio.to_thread(bundle.unpack, data, target, host.settings.max_bundle_bytes)
    except Invalid as problem:
        raise LoadFailed(f"The skill's bundle cannot be unpacked: {problem}") from None
