"""What a draft starts from: nothing, or a workflow that is live."""

import asyncio
import io
import zipfile

from skillyard.console.editor import comments
from skillyard.errors import Forbidden, Invalid, NotFound
from skillyard.keys import Key
from skillyard.packs import manifests
from skillyard.registry import semver
from skillyard.registry.catalog import Catalog, SkillVersion
from skillyard.registry.manifest import Manifest
from skillyard.registry.runtimes.workflow import WorkflowExecute
from skillyard.registry.views import View
from skillyard.store.database import Database
from skillyard.workflows import sources


def blank(name: str, description: str) -> str:
    head = {"name": name, "version": "1.0.0", "description": description}
    execute = {"runtime": "workflow", "steps": []}
    return sources.source_of(None, {**head, "input_schema": {"type": "object"}, "execute": execute})


async def next_version(view: View, database: Database, name: str) -> str:
    """The live version's YAML, under a number that is free."""
    catalog = view.catalog
    if not await view.skills(among=[name]) or (live := await live_workflow(catalog, name)) is None:
        raise NotFound(f"There is no published workflow named {name[:64]!r}.")
    if not await readable(database, view.key, [live]):
        raise Forbidden(
            f"Only its author or a publish key may read the steps of {name}. Ask one for its YAML."
        )
    source = await source_of(catalog, live)
    last = max(map(semver.parse, catalog.index.timeline(name).versions))
    version = f"{last.major}.{last.minor}.{last.patch + last.is_release}"
    return await asyncio.to_thread(
        lambda: comments.rewritten(source, sources.read(source).value | {"version": version})
    )


async def readable(database: Database, key: Key, skills: list[SkillVersion]) -> set[str]:
    """The API shows how a skill is built only to publishers. An author learns nothing from their own."""
    if key.has("publish"):
        return {skill.name for skill in skills}
    sql = """
        SELECT subject, details #>> '{reach,version}' AS version FROM audit
        WHERE action = 'publish_draft' AND subject = ANY(%(names)s) AND details ->> 'author' = %(caller)s"""
    rows = await database.fetch(sql, {"names": [skill.name for skill in skills], "caller": key.caller})
    own = {(row["subject"], row["version"]) for row in rows}
    return {skill.name for skill in skills if (skill.name, skill.version) in own}


async def live_workflow(catalog: Catalog, name: str) -> SkillVersion | None:
    outline = catalog.index.timeline(name).latest.live
    skill = await catalog.version(outline.id) if outline else None
    return skill if skill and isinstance(skill.manifest.execute, WorkflowExecute) else None


async def source_of(catalog: Catalog, skill: SkillVersion) -> str:
    return await asyncio.to_thread(_source, await catalog.bundle(skill.bundle_digest), skill.manifest)


def _source(bundle: bytes, manifest: Manifest) -> str:
    """The manifest is what runs, so the file that came with it is used only if it says the same."""
    try:
        with zipfile.ZipFile(io.BytesIO(bundle)) as files:
            source = sources.source_of(files.read("skill.yaml").decode(), None)
        written = manifests.validate(sources.read(source))
        if written.model_dump_json(exclude={"version"}) == manifest.model_dump_json(exclude={"version"}):
            return source
    except (KeyError, UnicodeError, Invalid):
        pass
    return sources.write(manifest.model_dump(mode="json", exclude_defaults=True, exclude={"uses"}))
