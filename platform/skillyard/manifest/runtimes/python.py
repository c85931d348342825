"""`runtime: python`: a function or a `BaseSkill` in the bundle."""

from pathlib import PurePosixPath
from typing import Annotated, Literal

from pydantic import AfterValidator

from skillyard.manifest.fields import Text
from skillyard.manifest.runtimes.execute import Execute


def _entry(entry: str) -> str:
    file, colon, name = entry.partition(":")
    path = PurePosixPath(file)
    if path.is_absolute() or ".." in path.parts or "\\" in file:
        raise ValueError(f"{entry!r} leads out of the skill's folder; write a path inside it, such as run.py")
    if path.suffix != ".py" or (colon and not name.isidentifier()):
        raise ValueError(f"{entry!r} is not FILE or FILE:FUNCTION, such as run.py or run.py:main")
    return f"{path}:{name or 'run'}"


class PythonExecute(Execute):
    runtime: Literal["python"] = "python"
    entry: Annotated[Text, AfterValidator(_entry)] = "run.py:run"

    @property
    def needed_files(self) -> tuple[str, ...]:
        return (self.entry.partition(":")[0],)
