"""Checks a workflow against the published skills that it calls."""

import asyncio
from collections.abc import Iterable, Sequence

from skillyard.manifest.bundle import Build
from skillyard.manifest.model import Manifest
from skillyard.manifest.workflow import checker
from skillyard.manifest.workflow.checker import Callee, Callees, Declared, Finding
from skillyard.manifest.workflow.execute import WorkflowExecute
from skillyard.registry.catalog import Catalog, Resolved
from skillyard.registry.index import Pin
from skillyard.store.database import Transaction


def check_manifest(manifest: Manifest, callees: Callees) -> list[Finding]:
    execute = manifest.execute
    assert isinstance(execute, WorkflowExecute)
    grants = (execute.allowed_actions, execute.hosts, execute.secrets)
    declared = Declared(manifest.input_schema, manifest.output_schema, *grants, execute.test_run)
    return checker.check(execute.steps, declared, callees).findings


async def resolve_uses(catalog: Catalog, uses: Iterable[str], pin: Pin | None = None) -> dict[str, Resolved]:
    """What each use resolves to, if anything. Without a pin it resolves now, and to the candidate of a rollout."""
    index, pin, found = catalog.index, pin or Pin(catalog.revision), {}
    for use in uses:
        name, _, versions = use.partition("@")
        newest = index.possibilities(name, pin, versions or None)[-1]
        if outline := index.choose(name, pin, versions or None) if pin.seed else newest:
            found[use] = outline
    return dict(zip(found, await catalog.expand(list(found.values()), pin), strict=True))


async def callees_in(catalog: Catalog, uses: Iterable[str], *, internal: bool = True) -> Callees:
    by_use = {
        use: Callee(one.skill.manifest.input_schema, one.skill.manifest.output_schema, one.actions)
        for use, one in (await resolve_uses(catalog, uses)).items()
        if internal or one.skill.manifest.exposure != "internal"
    }
    return Callees(by_use, catalog.names(Pin(catalog.revision)))


async def problems(transaction: Transaction, builds: Sequence[Build]) -> list[str]:
    """The problems of the workflows among these builds, in the revision that the transaction has written."""
    workflows = [one for one in builds if isinstance(one.manifest.execute, WorkflowExecute)]
    if not workflows:
        return []
    catalog = Catalog(transaction)
    await catalog.refresh()
    callees = await callees_in(catalog, {use for one in workflows for use in one.manifest.uses})
    return await asyncio.to_thread(
        lambda: [
            f"{one.name}: {finding.message}"
            for one in workflows
            for finding in check_manifest(one.manifest, callees)
        ]
    )
