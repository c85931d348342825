"""Brings a skill's manifest and code into the test's own process."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from threading import Thread
from types import ModuleType
from typing import Any

from skillyard.common.settings import Settings, load_settings
from skillyard.errors import Invalid
from skillyard.manifest.bundle import pack
from skillyard.manifest.model import Manifest
from skillyard.packs import contents, introspection, manifests, yamlfile
from skillyard.packs.discovery import Source, discover
from skillyard.packs.problems import Problem, Problems
from skillyard.sdk.authoring import BaseSkill, bind, options_of
from skillyard_worker.runtimes import Entry, add_after_stdlib, load_entry


class SkillCode:
    """A loaded skill. Bundles share module names (`lib`, `run`), so each is importable only while it runs."""

    def __init__(self, manifest: Manifest, source: Entry | Path) -> None:
        self.manifest = manifest
        self.modules: dict[str, ModuleType] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self._folders = [source, source / "lib"] if isinstance(source, Path) else []
        if isinstance(source, Path):
            with self.importable():
                source = load_entry(str(source), manifest.model_dump(mode="json"))
        self.entry = source

    @contextmanager
    def importable(self) -> Iterator[None]:
        if not self._folders:
            yield
            return
        names = {file.stem for folder in self._folders for file in folder.glob("*")} - sys.stdlib_module_names
        hidden = {
            name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in names
        }
        path = list(sys.path)
        sys.modules.update(self.modules)
        add_after_stdlib(*map(str, self._folders))
        try:
            yield
        finally:
            own = [n for n in list(sys.modules) if n.partition(".")[0].removeprefix("skill_") in names]
            self.modules.update({name: sys.modules.pop(name) for name in own})
            sys.modules.update(hidden)
            sys.path[:] = path

    def finish(self, start: Callable[[], Awaitable[Any]]) -> Any:
        """Runs a coroutine on the skill's one event loop, in a thread, since the test may have a loop too."""
        loop = self._loop = self._loop or asyncio.new_event_loop()
        done: Future[Any] = Future()

        async def work() -> Any:
            return await start()

        def run() -> None:
            try:
                done.set_result(loop.run_until_complete(work()))
            except BaseException as error:
                done.set_exception(error)

        Thread(target=run, daemon=True).start()
        return done.result()

    def close(self) -> None:
        if self._loop and not self._loop.is_running():
            self.finish(_cancel_other_tasks)
            self._loop.close()


def from_object(target: Any) -> SkillCode:
    if options_of(target) is None and not (isinstance(target, type) and issubclass(target, BaseSkill)):
        raise Invalid(
            f"{target!r} is neither a @skill function nor a BaseSkill subclass. "
            "For a skill with a skill.yaml, give its folder."
        )
    return SkillCode(_manifest(introspection.document_of(target)), bind(target))


def from_path(path: Path, name: str | None, bundle: Path) -> SkillCode:
    """`bundle` gets links to just the files that would be published, so coverage counts the originals."""
    found = {manifest.name: (manifest, files) for manifest, files in _read(path, load_settings())}
    if name not in found and (name or len(found) != 1):
        advice = f"give name= one of {', '.join(found)}" if found else "it needs a skill.yaml or a @skill"
        raise Invalid(f"{path} holds {f'no skill {name}' if name else f'{len(found)} skills'}; {advice}.")
    manifest, files = found[name or next(iter(found))]
    if manifest.execute.runtime != "python":
        raise Invalid(f"{manifest.name} is not written in Python. Test it with skillyard_stack.")
    for place, file in files.items():
        (bundle / place).parent.mkdir(parents=True, exist_ok=True)
        (bundle / place).symlink_to(file)
    return SkillCode(manifest, bundle)


def _read(path: Path, settings: Settings) -> Iterator[tuple[Manifest, contents.Files]]:
    """Reads skills as `publish` does, but locks no requirements: the test's own packages are used."""
    unconfined = settings.model_copy(update={"sandbox": False})  # The test imports this code itself.
    for source in discover(path, settings.home):
        if not isinstance(source, Source):
            raise Problems([source])
        files = contents.files_of(source, settings.max_bundle_bytes)
        if source.is_python:
            packed = pack(files)
            for each in introspection.documents(source.file, files, packed, unconfined):
                yield _manifest(each), files
        elif source.file.suffix.lower() in (".yaml", ".yml"):
            document = yamlfile.read(source.file)
            yield manifests.resolve_entry(_manifest(document), document, files), files


def _manifest(document: yamlfile.Document | Problem) -> Manifest:
    if isinstance(document, Problem):
        raise Problems([document])
    return manifests.validate(document)


async def _cancel_other_tasks() -> None:
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
