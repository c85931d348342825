"""A published schema, compiled once and checked on every call."""

from collections.abc import Iterable
from copy import deepcopy
from functools import cached_property
from itertools import chain, islice
from typing import Any

from skillyard.errors import Code, Invalid, Rejection
from skillyard.manifest.schemas import explain, masking
from skillyard.manifest.schemas.convert import Conversion
from skillyard.manifest.schemas.files import map_files
from skillyard.manifest.schemas.nodes import Node, Path, spell
from skillyard.manifest.schemas.patterns import matcher
from skillyard.sdk.jsonvalues import dumps

_MOST_FIELDS = 30
_MOST_IN_A_RESULT = 5
_MOST_CHARACTERS = 3000


class InputSchema:
    def __init__(self, schema: dict[str, Any]) -> None:
        self._root = Node(schema)
        parts = self._root.possible
        self._declared = dict.fromkeys(name for part in parts for name in (*part.properties, *part.required))
        self._patterns = [matcher(pattern) for part in parts for pattern in part.patterns]
        self.has_secrets = self._root.holds_secret
        self.has_files = self._root.holds_file

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._root.schema,)

    def check(self, arguments: dict[str, Any], repairs: list[str] | None = None) -> dict[str, Any]:
        """The final arguments, or a `Rejection`. Each conversion adds a note, with no value, to `repairs`."""
        undeclared = self._undeclared(arguments)
        if undeclared or not self._root.accepts(arguments):
            conversion = Conversion()
            arguments = conversion.apply([self._root], arguments)
            if undeclared or not self._root.accepts(arguments):
                raise self._rejection(arguments, undeclared)
            if repairs is not None:
                repairs += conversion.notes[:_MOST_FIELDS]
        return self._with_defaults(arguments)

    def without_defaults(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Final arguments, less those that `check` would have filled in."""
        defaults = {name: dumps(value) for name, value in self._defaults.items()}
        return {name: value for name, value in arguments.items() if defaults.get(name) != dumps(value)}

    def mask(self, arguments: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """The arguments as they may be shown, and the text of what was hidden. They need not be valid."""
        if not self.has_secrets:
            return arguments, []
        secrets: list[str] = []
        masked = masking.mask([self._root], arguments, secrets)
        shown = masked if isinstance(masked, dict) else dict.fromkeys(arguments, masked)
        return shown, list(dict.fromkeys(secrets))

    def files_in(self, arguments: dict[str, Any]) -> dict[str, str]:
        """The id of each file in valid arguments, with the first field that names it."""
        places: dict[str, str] = {}

        def note(id: str, path: Path) -> str:
            places.setdefault(id, spell(path))
            return id

        map_files([self._root], arguments, note)
        return places

    def _undeclared(self, arguments: dict[str, Any]) -> list[str]:
        if self._root.allows_extras or arguments.keys() <= self._declared.keys():
            return []
        unnamed = (name for name in arguments if name not in self._declared)
        return [name for name in unnamed if not any(matches(name) for matches in self._patterns)]

    @cached_property
    def _defaults(self) -> dict[str, Any]:
        defaults: dict[str, Any] = {}
        for part in self._root.certain:
            for name, field in part.properties.items():
                stated = [node.keywords["default"] for node in field.certain if "default" in node.keywords]
                if stated and field.accepts(stated[0]):
                    defaults.setdefault(name, stated[0])
        return defaults

    def _with_defaults(self, arguments: dict[str, Any]) -> dict[str, Any]:
        omitted = {name: deepcopy(value) for name, value in self._defaults.items() if name not in arguments}
        if not omitted:
            return arguments
        if self._root.accepts(filled := arguments | omitted):
            return filled
        # A default that is valid alone can still break a rule across fields, such as oneOf.
        for name, value in omitted.items():
            if self._root.accepts(filled := arguments | {name: value}):
                arguments = filled
        return arguments

    def _rejection(self, arguments: dict[str, Any], undeclared: list[str]) -> Rejection:
        unknown = (((name,), explain.unknown(name, self._declared)) for name in undeclared)
        refused = explain.problems(self._root, arguments, quote=not self.has_secrets)
        fields, listing = _summary(chain(refused, unknown))
        message = f"Invalid arguments. Correct them and call again.\n{listing}"
        return Rejection(Code.INVALID_ARGUMENTS, message, fields=fields)


class OutputSchema:
    def __init__(self, schema: dict[str, Any]) -> None:
        self._root = Node(schema)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._root.schema,)

    def problem(self, value: Any) -> str | None:
        """Why the result does not match, without repeating any of it."""
        if self._root.accepts(value):
            return None
        found = explain.problems(self._root, value, ("result",), quote=False)
        return "; ".join(f"{spell(path)}: {problem}" for path, problem in islice(found, _MOST_IN_A_RESULT))


def checked_answer(schema: dict[str, Any], answer: Any) -> Any:
    """The answer to a question, converted as arguments are, or `Invalid`."""
    root = Node(schema)
    if root.accepts(answer) or root.accepts(answer := Conversion().apply([root], answer)):
        return answer
    _, listing = _summary(explain.problems(root, answer, ("answer",), quote=True))
    raise Invalid(f"The answer does not fit the question, which stays open.\n{listing}")


def _summary(problems: Iterable[explain.Problem]) -> tuple[list[dict[str, str]], str]:
    """The first problem of each field, as records and as a list for a message."""
    fields: dict[Path, dict[str, str]] = {}
    lines: list[str] = []
    for path, problem in (found for found in problems if found[0] not in fields):
        if len(fields) == _MOST_FIELDS or sum(map(len, lines)) > _MOST_CHARACTERS:
            lines.append("- and more")
            break
        fields[path] = {"field": (field := spell(path) or "arguments"), "problem": problem}
        lines.append(f"- {field}: {problem}")
    return list(fields.values()), "\n".join(lines)
