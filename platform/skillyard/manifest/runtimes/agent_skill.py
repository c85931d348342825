"""`runtime: agent_skill`: the reading or the running of a SKILL.md folder. `packs.agent_skills` writes it."""

from typing import Literal

from skillyard.manifest.fields import Name, Text
from skillyard.manifest.runtimes.execute import Execute


class AgentSkillExecute(Execute):
    runtime: Literal["agent_skill"]
    action: Literal["read", "run"]
    instructions: Text = "SKILL.md"
    runs_with: Name | None = None  # the skill that runs its scripts, for the model to be told

    @property
    def needed_files(self) -> tuple[str, ...]:
        return (self.instructions,)
