"""The `execute` section of each runtime. What runs it has the same name in `skillyard_worker.runtimes`."""

from typing import Any

from skillyard.manifest.runtimes.agent_skill import AgentSkillExecute
from skillyard.manifest.runtimes.command import CommandExecute
from skillyard.manifest.runtimes.execute import Execute
from skillyard.manifest.runtimes.http import HttpExecute
from skillyard.manifest.runtimes.mcp import McpExecute
from skillyard.manifest.runtimes.python import PythonExecute
from skillyard.manifest.runtimes.workflow import WorkflowExecute
from skillyard.manifest.schemas.soundness import Misplaced
from skillyard.sdk.jsonvalues import shorten

RUNTIMES: dict[str, type[Execute]] = {
    "python": PythonExecute,
    "command": CommandExecute,
    "http": HttpExecute,
    "mcp": McpExecute,
    "workflow": WorkflowExecute,
    "agent_skill": AgentSkillExecute,
}


def section_for(written: Any) -> type[Execute] | None:
    """The class that reads this `execute`, or None if it names no known runtime."""
    runtime = written.get("runtime", "python") if isinstance(written, dict) else "python"
    return RUNTIMES.get(runtime) if isinstance(runtime, str) else None


def read_execute(written: Any) -> Execute:
    """Not pydantic's tagged union, which needs the tag written and puts it in the place of every error."""
    if isinstance(written, Execute):
        return written
    if section := section_for(written):
        return section.model_validate(written)
    given = shorten(repr(written["runtime"]), 50)
    raise Misplaced(("runtime",), f"{given} is not a runtime; use {', '.join(RUNTIMES)}")
