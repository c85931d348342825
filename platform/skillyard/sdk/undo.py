"""How a parent names the call that reverses one of its children."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, TypedDict

Path = list[str | int]


class Plan(TypedDict):
    """An undo as JSON, so that the platform can run it without the parent's code."""

    skill: str
    arguments: dict[str, Any]
    from_result: list[tuple[Path, Path]]  # (a path in the arguments, the path in the result that fills it)


@dataclass(frozen=True)
class ResultPart:
    """A placeholder for the child's result, or for a part of it."""

    path: tuple[str | int, ...] = ()

    def __getitem__(self, key: str | int) -> "ResultPart":
        return ResultPart((*self.path, key))

    def __iter__(self) -> Iterator[Any]:
        raise TypeError("Undo.result has no value yet. Pass it, or a part of it, as a whole argument.")

    def __str__(self) -> str:
        raise TypeError("Undo.result has no value yet, so it cannot be put into text. Pass it whole.")


class Undo:
    """As in `ctx.call("reserve", Undo("release", id=Undo.result["id"]), sku=sku)`."""

    result: ClassVar[ResultPart] = ResultPart()

    def __init__(self, skill: str, /, **arguments: Any) -> None:
        self.skill = skill
        self.arguments = arguments

    def plan(self) -> Plan:
        from_result: list[tuple[Path, Path]] = []

        def without_result(value: Any, place: Path) -> Any:
            if isinstance(value, ResultPart):
                from_result.append((place, list(value.path)))
                return None
            if isinstance(value, dict):
                return {key: without_result(item, [*place, key]) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return [without_result(item, [*place, index]) for index, item in enumerate(value)]
            return value

        arguments = without_result(self.arguments, [])
        return {"skill": self.skill, "arguments": arguments, "from_result": from_result}
