"""Checks what a runner sends. Skill code shares the runner's process, so none of it is believed unchecked."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from skillyard.sdk import jsonvalues
from skillyard_worker.isolation.child import Garbled


class Ending(BaseModel):
    """The last message of an attempt."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    kind: Literal[
        "result",
        "skill_error",
        "retry",
        "child_failed",
        "refused",
        "exception",
        "invalid_output",
        "crashed",
        "out_of_memory",
        "lease_lost",
    ]
    message: str = ""
    exception_type: str | None = None
    traceback: str | None = None
    retry_after: float | None = Field(None, ge=0)
    child_id: str | None = None

    fit: bool = False  # for another call
    threads: bool = False
    peak: int = 0
    progress: dict[str, Any] | None = None


def read_ending(message: dict[str, Any]) -> Ending:
    report = message.pop("report")
    if not isinstance(report, dict):
        raise Garbled
    fields = {
        name: jsonvalues.storable(text) if isinstance(text, str) else text for name, text in report.items()
    }
    try:
        return Ending.model_validate(message | fields)
    except ValidationError:
        raise Garbled from None
