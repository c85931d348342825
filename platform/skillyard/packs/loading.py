"""From a path to builds: find the skills, choose their files, read manifests, lock requirements."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from skillyard.common.settings import Settings
from skillyard.errors import Invalid
from skillyard.manifest import semver
from skillyard.manifest.bundle import Build
from skillyard.packs import agent_skills, contents, introspection, locking, manifests, yamlfile
from skillyard.packs.discovery import Source, discover
from skillyard.packs.problems import Problem, Problems
from skillyard.packs.yamlfile import Document


@dataclass(frozen=True)
class Loaded:
    """A build, with what it was made from."""

    build: Build
    document: Document
    files: contents.Files


def load_builds(path: Path, settings: Settings) -> list[Build]:
    """The skills in a folder or a .py file, or `Invalid` with every problem."""
    skills, problems = load(path, settings)
    if problems:
        raise Problems(problems)
    return [skill.build for skill in skills]


def load(path: Path, settings: Settings) -> tuple[list[Loaded], list[Problem]]:
    """The sound skills, in the order of their files, and the problems of the others."""
    try:
        found = discover(path, settings.home)
    except OSError as error:
        return [], [_unreadable(error, path)]
    sources = [source for source in found if isinstance(source, Source)]
    # Only a Python file waits for a process; YAML would be slower in threads.
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        imported = {one.file: pool.submit(_load, one, settings) for one in sources if one.is_python}
        each = [imported[one.file].result() if one.is_python else _load(one, settings) for one in sources]
    outcomes = [*found, *chain.from_iterable(each)]
    skills = [outcome for outcome in outcomes if isinstance(outcome, Loaded)]
    problems = [*(one for one in outcomes if isinstance(one, Problem)), *_duplicate_names(skills)]
    if not skills and not problems:
        raise Invalid(
            f"{path} holds no skill: no skill.yaml, SKILL.md, @skill function or BaseSkill subclass. "
            "Start one with `skillyard new NAME`."
        )
    return skills, problems


def _load(source: Source, settings: Settings) -> list[Loaded | Problem]:
    try:
        files = contents.files_of(source, settings.max_bundle_bytes)
        bundled = agent_skills.contents(source.file, files) if source.is_agent_skill else files
        packed = contents.pack(source, files, settings.max_bundle_bytes, bundled)
        if source.is_agent_skill:
            documents: list[Document | Problem] = [*agent_skills.documents(source.file, files)]
        elif source.is_python:
            documents = introspection.documents(source.file, files, packed, settings)
        else:
            documents = [yamlfile.read(source.file)]
        return [one for document in documents for one in _build(source, document, files, packed, settings)]
    except Problems as error:
        return [*error.problems]
    except OSError as error:
        return [_unreadable(error, source.file)]


def _build(
    source: Source, document: Document | Problem, files: contents.Files, packed: bytes, settings: Settings
) -> list[Loaded | Problem]:
    if isinstance(document, Problem):
        return [document]
    try:
        manifest = manifests.validate(document)
        if not source.is_python:
            manifest = manifests.resolve_entry(manifest, document, files)
    except Problems as error:
        return [*error.problems]
    requirements = manifest.execute.requirements
    try:
        lock = locking.lock(requirements, settings) if requirements else None
    except Invalid as error:
        return [document.problem(("execute", "requirements"), f"execute.requirements: {error}")]
    build = Build(manifest, packed, lock)
    if source.is_agent_skill:  # A SKILL.md states no version.
        build = build.with_version(semver.of_content(build.digest))
    return [Loaded(build, document, files)]


def _duplicate_names(skills: list[Loaded]) -> Iterator[Problem]:
    first: dict[str, Loaded] = {}
    for skill in skills:
        name = skill.build.name
        if first.setdefault(name, skill) is not skill:
            other = first[name].document.problem(("name",), "")
            yield skill.document.problem(
                ("name",), f"name: {name} is also defined at {other.shown_file}:{other.line}; rename one"
            )


def _unreadable(error: OSError, fallback: Path) -> Problem:
    return Problem(Path(error.filename or fallback), 1, f"cannot be read: {error.strerror}")
