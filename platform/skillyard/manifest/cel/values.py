"""CEL's types. JSON values are used as they are, so nothing is copied, reordered or rounded on the way in."""

from dataclasses import dataclass
from typing import Any

INTS = range(-(2**63), 2**63)
UINTS = range(2**64)
NUMBERS = ("int", "uint", "double")
TIMESTAMP, DURATION = "google.protobuf.Timestamp", "google.protobuf.Duration"
SECOND = 10**9
_YEARS_1_TO_9999 = range(-62135596800 * SECOND, 253402300800 * SECOND)


class CelError(ValueError):
    """An expression does not parse, or has no value."""


class Uint(int):
    pass


@dataclass(frozen=True)
class Type:
    name: str


@dataclass(frozen=True, order=True)
class Timestamp:
    nanoseconds: int  # since 1970, in UTC

    def __post_init__(self) -> None:
        if self.nanoseconds not in _YEARS_1_TO_9999:
            raise CelError("a timestamp must be in the years 1 to 9999")


@dataclass(frozen=True, order=True)
class Duration:
    nanoseconds: int

    def __post_init__(self) -> None:
        if self.nanoseconds not in INTS:
            raise CelError("a duration must be within 292 years")


_NAMES: dict[type, str] = {
    bool: "bool",
    int: "int",
    Uint: "uint",
    float: "double",
    str: "string",
    bytes: "bytes",
    list: "list",
    dict: "map",
    type(None): "null_type",
    Type: "type",
    Timestamp: TIMESTAMP,
    Duration: DURATION,
}
TYPES = {name: Type(name) for name in _NAMES.values()}


def type_of(value: Any) -> str:
    name = _NAMES.get(type(value)) or next(name for base, name in _NAMES.items() if isinstance(value, base))
    # A JSON integer that only a uint can hold is one. A longer one stays an int, and overflows in arithmetic.
    return "uint" if name == "int" and 2**63 <= value < 2**64 else name


def to_int(number: int) -> int:
    if int(number) not in INTS:
        raise CelError("integer overflow")
    return int(number)


def to_uint(number: int) -> Uint:
    if int(number) not in UINTS:
        raise CelError("unsigned integer overflow")
    return Uint(number)


def equal(left: Any, right: Any) -> bool:
    kind, other = type_of(left), type_of(right)
    if kind != other:
        if kind not in NUMBERS or other not in NUMBERS:
            return False
        if "double" in (kind, other):
            return float(left) == float(right)
    elif kind == "list":
        return len(left) == len(right) and all(map(equal, left, right))
    elif kind == "map":
        return left.keys() == right.keys() and all(equal(item, right[key]) for key, item in left.items())
    return bool(left == right)


def as_key(value: Any) -> Any:
    """How a dict holds a map's key. A bool is wrapped, because Python takes True and 1 for the same key."""
    if (kind := type_of(value)) not in ("string", "bool", *NUMBERS):
        raise CelError(f"a map's key cannot be of type {kind}")
    return (value,) if kind == "bool" else value


def keys_of(mapping: dict[Any, Any]) -> list[Any]:
    """Sorted. CEL leaves the order open, and a replay needs the same one."""
    keys = (key[0] if isinstance(key, tuple) else key for key in mapping)
    return sorted(keys, key=lambda key: (type_of(key), key))
