"""What would help a model to choose a skill and fill in its arguments. None of it makes a skill invalid."""

from collections.abc import Sequence

from skillyard.manifest.model import Manifest
from skillyard.search.advice import descriptions, fields, neighbours
from skillyard.search.advice.findings import Finding

__all__ = ["Finding", "advise"]


def advise(manifests: Sequence[Manifest]) -> list[Finding]:
    offered = [manifest for manifest in manifests if manifest.exposure != "internal"]
    found = [
        Finding(
            manifest.name, ("owner",), "no_owner", "nobody is named as its owner", "add `owner: your-team`"
        )
        for manifest in manifests
        if not manifest.owner
    ]
    for manifest in offered:
        found += [*descriptions.findings(manifest), *fields.findings(manifest)]
    return [*found, *neighbours.look_alikes(offered), *neighbours.too_many_hot(offered)]
