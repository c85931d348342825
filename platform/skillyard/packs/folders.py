"""Checks the workflows in a folder, against its other skills and then those of a running stack."""

from collections.abc import Callable, Iterator
from typing import Any

from skillyard.errors import SkillyardError
from skillyard.manifest import semver
from skillyard.manifest.model import Manifest
from skillyard.manifest.runtimes.workflow import WorkflowExecute
from skillyard.manifest.workflow.checker import Callee, Callees
from skillyard.packs.loading import Loaded
from skillyard.packs.problems import Problem
from skillyard.registry.published import check_manifest


def problems(skills: list[Loaded], list_published: Callable[[], list[dict[str, Any]]]) -> Iterator[Problem]:
    workflows = [skill for skill in skills if isinstance(skill.build.manifest.execute, WorkflowExecute)]
    manifests = {skill.build.manifest.name: skill.build.manifest for skill in skills}
    needed = {name for skill in workflows for name in skill.build.manifest.dependencies}
    remedy, published = "add it to this folder, or publish it first", {}
    if needed - manifests.keys():
        try:
            published = {
                one["name"]: Callee(one["input_schema"], one["output_schema"], one["actions"])
                for one in list_published()
            }
        except SkillyardError:
            remedy = (
                "it is not in this folder and no stack answers; check its whole pack, or run `skillyard up`"
            )

    by_use = {}
    for use in (use for skill in workflows for use in skill.build.manifest.uses):
        name, _, versions = use.partition("@")
        if (local := manifests.get(name)) and semver.satisfies(local.version, versions or None):
            by_use[use] = Callee(
                local.input_schema, local.output_schema, _actions(local, manifests, published)
            )
        elif name in published:
            by_use[use] = published[name]
    callees = Callees(by_use, [*manifests, *published], remedy)
    for skill in workflows:
        for finding in check_manifest(skill.build.manifest, callees):
            yield skill.document.problem(finding.place, finding.message)


def _actions(manifest: Manifest, manifests: dict[str, Manifest], published: dict[str, Callee]) -> set[str]:
    actions: set[str] = set()
    names = [manifest.name]
    for name in names:  # grows as it is read
        if name in manifests:
            actions.update(manifests[name].execute.allowed_actions)
            names += [used for used in manifests[name].dependencies if used not in names]
        elif name in published:
            actions.update(published[name].actions)
    return actions
