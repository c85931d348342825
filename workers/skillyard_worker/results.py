"""Holds a skill's result to its output schema, and masks the secrets in it."""

import json
from dataclasses import replace
from typing import TYPE_CHECKING

from skillyard.common import large, offload
from skillyard.common.scrubbing import Scrubber
from skillyard.errors import Invalid
from skillyard.manifest.schemas import OutputSchema
from skillyard.sdk.content import described_part
from skillyard.sdk.jsonvalues import dumps
from skillyard_worker.isolation.jobs import Report

if TYPE_CHECKING:  # Helper processes import this module, and need no database driver.
    from skillyard.manifest.version import SkillVersion


async def checked(report: Report, skill: "SkillVersion", secrets: Scrubber, owner: str) -> Report:
    if report.result is None or not (skill.output or secrets.values):
        return report
    data = report.result.encode()
    size = len(data) + sum(map(len, secrets.values))
    try:
        masked = await large.run(_masked, data, skill.output, secrets, owner=owner, size=size)
    except Invalid as problem:
        message = f"its result does not fit its output_schema: {problem}"
    except offload.Stopped as stop:
        message = f"its result could not be checked: {stop}"
    else:
        return report if masked is None else replace(report, result=masked.decode())
    return replace(report, kind="invalid_output", result=None, message=message)


def _masked(data: bytes, schema: OutputSchema | None, secrets: Scrubber) -> bytes | None:
    """None if there is nothing to mask."""
    value = json.loads(data)
    if schema and (problem := schema.problem(described_part(value))):
        raise Invalid(problem)
    masked = dumps(secrets.value(value)).encode() if secrets.values else data
    return None if masked == data else masked
