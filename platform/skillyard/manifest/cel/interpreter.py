"""Evaluates an expression. There is no time limit: give a budget of steps, or limit the process."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from skillyard.manifest.cel import functions
from skillyard.manifest.cel.syntax import Expr, parse
from skillyard.manifest.cel.values import (
    TYPES,
    CelError,
    Duration,
    Timestamp,
    Type,
    Uint,
    as_key,
    keys_of,
    type_of,
)

Variables = Mapping[str, Any]

_CHARACTERS_A_STEP = 4


class OverBudget(Exception):
    """Not a `CelError`, so that `||` and `exists` cannot swallow it."""


class _BuiltMap(dict[Any, Any]):
    """A map that the expression made, as opposed to one that it was given."""


def evaluate(expression: str, variables: Variables, *, budget: int | None = None) -> Any:
    """`budget` is in steps: one for each node, and one for each value or few characters given to a function."""
    interpreter = _Interpreter(variables) if budget is None else _MeteredInterpreter(variables, budget)
    try:
        return interpreter.value(parse(expression), {})
    except RecursionError:
        raise CelError("it is nested too deeply") from None


def to_json(value: Any) -> Any:
    """An object that was passed in stays as it is. A map that the expression made gets sorted keys."""
    match value:
        case list():
            return [to_json(item) for item in value]
        case _BuiltMap():
            if not all(isinstance(key, str) for key in value):
                raise CelError("the keys of a map must be strings")
            return {key: to_json(value[key]) for key in sorted(value)}
        case Uint():
            return int(value)
        case Timestamp() | Duration():
            return functions.call("string", value)
        case Type():
            return value.name
        case bytes():
            raise CelError("JSON cannot hold bytes; convert them with string()")
        case float() if not math.isfinite(value):
            raise CelError("it is not a finite number")
    return value


class _Interpreter:
    """`local` holds the variables of the macros around a node."""

    def __init__(self, variables: Variables) -> None:
        self._variables = variables

    def value(self, node: Expr, local: Variables) -> Any:
        kind, detail, operands = node
        match kind:
            case "constant":
                return detail
            case "name":
                return local[detail] if detail in local else self._variable(detail.removeprefix("."))
            case "select" | "has":
                if not isinstance(holder := self.value(operands[0], local), dict):
                    raise CelError(f"a value of type {type_of(holder)} has no field {detail}")
                return detail in holder if kind == "has" else functions.look_up(holder, detail)
            case "operators":
                result = self.value(operands[0], local)
                for operator, operand in zip(detail, operands[1:], strict=True):
                    result = self._call(operator, result, self.value(operand, local))
                return result
            case "&&" | "||":
                return self._first_decisive(kind == "||", ((operand, local) for operand in operands))
            case "?":
                return self.value(operands[1 if self._test(operands[0], local) else 2], local)
            case "macro":
                return self._macro(node, local)
        values = [self.value(operand, local) for operand in operands]
        if kind in ("call", "index"):
            return self._call(detail or "[]", *values)
        return values if kind == "list" else _build_map(values[::2], values[1::2])

    def _call(self, name: str, *arguments: Any) -> Any:
        return functions.call(name, *arguments)

    def _items(self, source: Any) -> list[Any]:
        if not isinstance(source, list | dict):
            raise CelError(f"a value of type {type_of(source)} is not a list or a map")
        return keys_of(source) if isinstance(source, dict) else source

    def _variable(self, name: str) -> Any:
        if name in self._variables:
            return self._variables[name]
        if name in TYPES:
            return TYPES[name]
        raise CelError(f"there is no variable {name}")

    def _test(self, node: Expr, local: Variables) -> bool:
        if not isinstance(value := self.value(node, local), bool):
            raise CelError(f"a condition must be true or false, not of type {type_of(value)}")
        return value

    def _first_decisive(self, decisive: bool, tests: Iterable[tuple[Expr, Variables]]) -> bool:
        """An error counts only if no other test, before or after it, decides the result."""
        failure = None
        for node, local in tests:
            try:
                if self._test(node, local) is decisive:
                    return decisive
            except CelError as error:
                failure = failure or error
        if failure:
            raise failure
        return not decisive

    def _macro(self, node: Expr, local: Variables) -> Any:
        (name, variable), (source, first, *rest) = node.value, node.operands
        rounds = ({**local, variable: item} for item in self._items(self.value(source, local)))
        if name in ("all", "exists"):
            return self._first_decisive(name == "exists", ((first, inner) for inner in rounds))
        if name == "map" and not rest:
            return [self.value(first, inner) for inner in rounds]
        kept = (inner for inner in rounds if self._test(first, inner))
        if name == "map":
            return [self.value(rest[0], inner) for inner in kept]
        return [inner[variable] for inner in kept] if name == "filter" else sum(1 for _ in kept) == 1


class _MeteredInterpreter(_Interpreter):
    """Charges each piece of work to the budget before doing it."""

    def __init__(self, variables: Variables, budget: int) -> None:
        super().__init__(variables)
        self._left = budget

    def value(self, node: Expr, local: Variables) -> Any:
        self._spend(1)
        return super().value(node, local)

    def _call(self, name: str, *arguments: Any) -> Any:
        if name == "matches":  # Even a short pattern can be slow to compile.
            raise OverBudget
        if name != "size":
            self._spend_on(arguments[1:] if name == "[]" else arguments)
        return super()._call(name, *arguments)

    def _items(self, source: Any) -> list[Any]:
        if isinstance(source, dict):
            self._spend_on(source.keys())
        return super()._items(source)

    def _spend_on(self, values: Iterable[Any]) -> None:
        for value in values:
            self._spend(1)
            if isinstance(value, str | bytes):
                self._spend(len(value) // _CHARACTERS_A_STEP)
            elif isinstance(value, int):
                self._spend(value.bit_length() // 64)
            elif isinstance(value, list | dict):
                self._spend_on(value)
                self._spend_on(value.values() if isinstance(value, dict) else ())

    def _spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise OverBudget


def _build_map(keys: list[Any], values: list[Any]) -> _BuiltMap:
    if any(isinstance(key, float) for key in keys):
        raise CelError("a map's key cannot be of type double")
    built = _BuiltMap(zip(map(as_key, keys), values, strict=True))
    if len(built) < len(keys):
        raise CelError("a map has the same key twice")
    return built
