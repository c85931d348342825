"""Holds a skill's result to its output schema, and masks the secrets in it."""

import json
from dataclasses import replace

from skillyard.calls.secrets import Scrubber
from skillyard.content import described_part
from skillyard.registry.catalog import SkillVersion
from skillyard_worker.isolation.jobs import Report


async def checked(report: Report, skill: SkillVersion, secrets: Scrubber) -> Report:
    if report.result is None:
        return report
    if skill.output and (problem := skill.output.problem(described_part(json.loads(report.result)))):
        message = f"its result does not fit its output_schema: {problem}"
        return replace(report, kind="invalid_output", result=None, message=message)
    return replace(report, result=secrets.json(report.result))
