"""The skills that share processes, and where the runner for a call of one of them comes from.

It is an idle runner if there is one, else a fork of a template, else a new child of the base. A skill is imported
by whichever of these first needs it. A small skill that is called one call at a time never needs a template.
"""

import asyncio
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import lru_cache

from skillyard.common.settings import MIB
from skillyard.manifest.version import SkillVersion
from skillyard_worker.isolation.jobs import LoadFailed
from skillyard_worker.isolation.sandboxed import SandboxedProcess
from skillyard_worker.isolation.templates import NewProcess, PoolResources, import_into

# The keys of `execute` that bind a whole process. The others are set for each call.
_SANDBOX = ("network", "allow_addresses", "read_paths", "write_paths", "scratch_mb", "max_processes")
_PROCESS_KEYS = {"runtime", "secrets", "optional_secrets", *_SANDBOX}
_BY_RUNTIME = {"python": {"env", "python_path", "fresh_process"}}

# How long a skill waits for another's import, which probably includes most of its own.
_PATIENCE_SECONDS = 10
_NEWS_SECONDS = 1  # for the watchdog to report a kill
# A burst's other calls wait in line, and take a runner that has come free by their turn instead of a new one.
FORKS_AT_ONCE = 16
_FULL_SHARE = 0.75  # of the memory limit, from which a runner imports no more skills


@lru_cache(10_000)
def sharing_key(skill: SkillVersion) -> Hashable:
    """Skills with the same key share templates and runners."""
    execute = skill.manifest.execute
    values = execute.model_dump(include=_PROCESS_KEYS | _BY_RUNTIME.get(execute.runtime, set()))
    for name in ("secrets", "optional_secrets", "allow_addresses", "read_paths", "write_paths"):
        values[name] = sorted(set(values[name]))
    return skill.bundle_digest, skill.lock, repr(values)


@dataclass(eq=False)
class Member:
    """A template or a runner of a group. Sizes are in bytes."""

    group: "Group"
    process: SandboxedProcess
    skills: set[int]  # the ids of the versions that it has imported
    serves: int | None = None  # the version of a runner's present or last call
    has_served: bool = False
    since: float = field(default_factory=time.monotonic)  # when it last became busy or idle
    measured_at: float = 0.0
    size: int = 0
    peak: int = 0


class Group:
    def __init__(
        self,
        key: Hashable,
        resources: PoolResources,
        variables: dict[str, str],
        secrets: dict[str, str],
        on_start: Callable[[Member], None],
    ) -> None:
        self.key, self.variables, self._on_start = key, variables, on_start
        self._secrets = [
            each for each in secrets.values() if each and any(each in v for v in variables.values())
        ]
        self._resources, self._marker = replace(resources, cache_entries={}), resources.workspace.marker
        self.idle: list[Member] = []
        self.templates: dict[Member, NewProcess] = {}
        self.forking = asyncio.Semaphore(FORKS_AT_ONCE)
        self.users = 0
        self.since = time.monotonic()  # when it was last used
        self.peak = self.highest_limit = 0  # the most that one of its processes has held, and been allowed
        self.is_on_probation = False
        # The first import of each skill, and the start of each template, which the skill's other calls wait for.
        self.preparing: dict[int, asyncio.Task[Member]] = {}
        self.failed: set[int] = set()
        self._imported: set[int] = set()
        self._wants_template: set[int] = set()
        self._is_forkable = True
        self._checking: asyncio.Task[bool] | None = None

    def is_in_place(self) -> bool:
        entries = self._resources.cache_entries.values()
        return self._marker.is_in_place() and all(entry.index.is_in_place() for entry in entries)

    async def is_intact(self) -> bool:
        """Whether every file that it was loaded with is still there."""
        if self._checking is None or self._checking.done():
            entries = list(self._resources.cache_entries.values())
            check = asyncio.to_thread(lambda: all(entry.is_intact() for entry in entries))
            self._checking = asyncio.create_task(check)
        return await asyncio.shield(self._checking) and self.is_in_place()

    def close(self) -> None:
        for entry in self._resources.cache_entries.values():
            entry.index.touch()
            entry.index.close()

    def is_too_large_for(self, skill: SkillVersion) -> bool:
        """Whether skills with a higher memory limit have left too little of this one's."""
        limit = skill.manifest.execute.memory_mb * MIB
        return self.highest_limit > limit and self.peak > limit // 2

    def idle_runner(self, skill: SkillVersion) -> Member | None:
        """The most recently used of those that have imported the skill."""
        return next((runner for runner in reversed(self.idle) if skill.id in runner.skills), None)

    def runner_to_import_into(self, skill: SkillVersion) -> Member | None:
        """An idle runner with room for it. A failed import ends its process, so none is risked on it twice."""
        most = skill.manifest.execute.memory_mb * MIB * _FULL_SHARE
        roomy = (each for each in reversed(self.idle) if each.process.peak < most and each.process.is_alive())
        return None if skill.id in self.failed else next(roomy, None)

    def is_warm(self, skill: SkillVersion) -> bool:
        runner = self.idle_runner(skill)
        return runner.process.is_alive() if runner else self.can_fork(skill)

    def can_fork(self, skill: SkillVersion) -> bool:
        """Whether a template has imported the skill."""
        template = self._template_for(skill)
        return template is not None and skill.id in template.skills

    def needs_preparing(self, skill: SkillVersion) -> bool:
        """Whether to wait for one new runner of the skill before starting others, which may then be forks."""
        return skill.id not in self._imported or (self._is_forkable and not self._template_for(skill))

    async def wait_for_other_skills(self) -> None:
        """While there is no process to share, the first skill to start one does so for all."""
        first = next(iter(self.preparing.values()), None)
        if first and first is not asyncio.current_task() and self._is_forkable and not self.templates:
            await asyncio.wait([first], timeout=_PATIENCE_SECONDS)

    async def make_ready(self, skill: SkillVersion, runner: Member | None) -> Member:
        """A runner that has imported the skill: the one given, or a new one. This must not be cancelled."""
        self.highest_limit = max(self.highest_limit, skill.manifest.execute.memory_mb * MIB)
        runner = runner or await self._new_runner(skill)
        if skill.id not in runner.skills:
            try:
                imported = await import_into(self._resources.settings, runner.process, skill)
            except BaseException:
                runner.process.kill()
                raise
            runner.skills.add(skill.id)
            if imported.is_forkable and imported.is_slow and skill.id not in self._imported:
                self._wants_template.add(skill.id)
        self._imported.add(skill.id)
        self.peak = max(self.peak, runner.process.peak)
        return runner

    def _template_for(self, skill: SkillVersion) -> Member | None:
        """One that has imported the skill. Failing that the newest, unless importing the rest would be slow."""
        alive = [template for template in self.templates if template.process.is_alive()]
        own = next((template for template in alive if skill.id in template.skills), None)
        return own or (alive[-1] if alive and skill.id not in self._wants_template else None)

    async def _new_runner(self, skill: SkillVersion, may_retry: bool = True) -> Member:
        for dead in [template for template in self.templates if not template.process.is_alive()]:
            dead.process.kill()
        member = (earlier := self._template_for(skill)) or await self._start(skill)
        if (template := self.templates.get(member)) is None:
            return member
        try:
            process = await template.fork()
        except LoadFailed:
            # An earlier call's template may just have died, as when that call filled the import's folder.
            if earlier and may_retry:
                await asyncio.wait([member.process.exited], timeout=_NEWS_SECONDS)
                if not member.process.is_alive():
                    return await self._new_runner(skill, may_retry=False)
            raise
        self._on_start(runner := Member(self, process, set(member.skills)))
        return runner

    async def _start(self, skill: SkillVersion) -> Member:
        """A new child of the base. It is made a template if it can be, and more runners are likely to follow."""
        new, imported = await NewProcess.start(self._resources, skill, self.variables, self._secrets)
        self._on_start(member := Member(self, new.process, {skill.id}))
        self._is_forkable = imported.is_forkable
        self._wants_template.discard(skill.id)
        is_in_demand = self.users > 1 or bool(self._imported) or skill.manifest.execute.is_single_use
        try:
            if imported.is_forkable and (imported.is_slow or is_in_demand):
                new.become_template()
                self.templates[member] = new
                self._wants_template.clear()
            else:
                new.become_runner()
        except BaseException:
            new.process.kill()
            raise
        return member
