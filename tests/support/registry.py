"""A registry on a real database, with builds made in memory."""

import asyncio

from skillyard.common.settings import Settings
from skillyard.errors import Rejection
from skillyard.manifest.bundle import Build, pack
from skillyard.manifest.model import Manifest
from skillyard.registry import releases
from skillyard.registry.catalog import Catalog
from skillyard.registry.index import Pin
from skillyard.registry.publish import publish


def build(label, *uses, code="def run(ctx): ...", lock=None, **fields):
    """`label` is NAME or NAME@VERSION."""
    name, _, version = label.partition("@")
    manifest = {
        "name": name,
        "version": version or "1.0.0",
        "description": f"Stands for {name}.",
        "input_schema": {"type": "object"},
        "effects": "none",
        "uses": uses,
        "execute": {},
    }
    return Build(Manifest.model_validate(manifest | fields), pack({"run.py": code.encode()}), lock)


def takes(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.01)


class Registry:
    def __init__(self, database):
        self.database = database
        self.catalog = Catalog(database)

    async def publish(self, *builds, settings=None, **options):
        builds = [build(one) if isinstance(one, str) else one for one in builds]
        return await publish(self.database, settings or Settings(), builds, actor="ada", **options)

    async def rollout(self, name, version, percent):
        return await releases.rollout(self.database, name, version, percent, actor="ada")

    async def rollback(self, name):
        return await releases.rollback(self.database, name, actor="ada")

    async def retire(self, name):
        return await releases.retire(self.database, name, actor="ada")

    async def disable(self, name, disabled=True):
        return await releases.set_disabled(self.database, name, disabled, actor="ada")

    async def pin(self, seed="session", **versions):
        """What a session opened now would hold."""
        await self.catalog.refresh()
        return Pin(self.catalog.revision, versions, seed)

    async def revision(self):
        return (await self.pin()).revision

    async def version(self, name, pin=None, **options):
        """The version that runs, or the code of the rejection."""
        latest = await self.pin()
        try:
            return (await self.catalog.resolve(name, pin or latest, **options)).skill.version
        except Rejection as rejection:
            return rejection.code

    async def reach(self, name, pin=None):
        resolved = await self.catalog.resolve(name, pin or await self.pin())
        return [f"{skill.name}@{skill.version}" for skill in resolved.reach]

    async def sessions_on(self, name, version, count=400):
        revision = await self.revision()
        pins = (Pin(revision, {}, f"session-{number}") for number in range(count))
        return {pin.seed for pin in pins if (await self.catalog.resolve(name, pin)).skill.version == version}
