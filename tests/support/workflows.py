"""Terse workflows for tests."""

import textwrap

from skillyard.drafts import sources


def workflow(name, steps, *, execute=None, **manifest):
    """A workflow's YAML. `steps` is YAML too, and starts on line 3."""
    head = {
        "name": name,
        "version": "1.0.0",
        "description": f"Does what the test of {name} needs.",
        "input_schema": {"type": "object", "additionalProperties": True},
        **manifest,
    }
    options = textwrap.indent(sources.write({"runtime": "workflow", **(execute or {})}), "  ")
    body = textwrap.indent(textwrap.dedent(steps).strip("\n"), "    ")
    return f"execute:\n  steps:\n{body}\n{options}{sources.write(head)}"


def add_workflow(skills, name, steps, **manifest):
    """Within `with skills:`."""
    folder = skills._folder / name
    folder.mkdir(parents=True)
    (folder / "skill.yaml").write_text(workflow(name, steps, **manifest), encoding="utf-8")
