"""CEL's operators and functions, each by the types of its arguments. `x.f(y)` is the same as `f(x, y)`."""

import math
import operator
import re
import string
from collections.abc import Callable
from decimal import Decimal
from functools import partial, reduce
from itertools import product
from typing import Any

from skillyard.manifest.cel import times
from skillyard.manifest.cel.values import (
    DURATION,
    NUMBERS,
    SECOND,
    TIMESTAMP,
    TYPES,
    CelError,
    Duration,
    Timestamp,
    as_key,
    equal,
    to_int,
    to_uint,
    type_of,
)
from skillyard.sdk.jsonvalues import shorten

Function = Callable[..., Any]

_BOOLS = dict.fromkeys(("1", "t", "true", "TRUE", "True"), True)
_BOOLS |= dict.fromkeys(("0", "f", "false", "FALSE", "False"), False)
_DOUBLE = r"(?i)[+-]?(?:(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:e[+-]?[0-9]++)?|inf|infinity|nan)"
_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_UPPER = str.maketrans(string.ascii_lowercase, string.ascii_uppercase)


def call(name: str, *arguments: Any) -> Any:
    types = tuple(map(type_of, arguments))
    overloads = _OVERLOADS.get(name)
    if overloads is None:
        raise CelError(f"there is no function {name}")
    if not (function := overloads.get(types) or overloads.get(None)):
        raise CelError(f"{name} is not defined for ({', '.join(types)})")
    try:
        return function(*arguments)
    except CelError:
        raise
    except (ArithmeticError, ValueError):  # Python's own message may quote the value.
        raise CelError(f"{name} cannot take this value") from None


def look_up(mapping: dict[Any, Any], key: Any) -> Any:
    try:
        return mapping[as_key(key)]
    except KeyError:
        raise CelError(f"there is no {shorten(repr(key), 60)}; test for it with has()") from None


def _item(items: list[Any], index: float) -> Any:
    if not 0 <= index < len(items) or index % 1:
        raise CelError(f"a list of {len(items)} has no item at that index")
    return items[int(index)]


def _quotient(dividend: int, divisor: int) -> int:
    """Rounds towards zero, where Python rounds down."""
    if divisor == 0:
        raise CelError("division by zero")
    return abs(dividend) // abs(divisor) * (1 if (dividend < 0) == (divisor < 0) else -1)


def _remainder(dividend: int, divisor: int) -> int:
    return dividend - divisor * _quotient(dividend, divisor)


def _divide(dividend: float, divisor: float) -> float:
    return dividend / divisor if divisor else dividend * math.copysign(math.inf, divisor)


def _int_of_double(number: float) -> int:
    if not -(2**63) < number < 2**63:
        raise CelError("integer overflow")
    return int(number)


def _read(pattern: str, convert: Function, text: str) -> Any:
    """Python alone would also take spaces, underscores and other scripts' digits."""
    if not re.fullmatch(pattern, text, re.ASCII):
        raise CelError("the text is not a value of that type")
    return convert(text)


def _write_double(number: float) -> str:
    if not math.isfinite(number):
        return "NaN" if math.isnan(number) else repr(number)
    return f"{Decimal(repr(number)):f}".removesuffix(".0")


def _matches(text: str, pattern: str) -> bool:
    import re2  # Few expressions need it.

    options = re2.Options()
    options.log_errors, options.never_capture = False, True
    try:
        return re2.search(pattern.encode(), text.encode(), options) is not None
    except re2.error:
        raise CelError("the pattern is not a regular expression in RE2's syntax") from None


def _index_of(text: str, part: str, start: int = 0) -> int:
    if not 0 <= start <= len(text):
        raise CelError("indexOf starts outside the text")
    return text.find(part, start)


def _substring(text: str, start: int, end: int | None = None) -> str:
    if not 0 <= start <= (len(text) if end is None else end) <= len(text):
        raise CelError("substring reaches outside the text, or ends before it starts")
    return text[start:end]


def _split(text: str, separator: str, limit: int = -1) -> list[str]:
    if limit == 0:
        return []
    if separator:
        return text.split(separator, max(limit - 1, -1))
    return [*text[: limit - 1], text[limit - 1 :]] if 0 < limit < len(text) else list(text)


def _join(items: list[Any], separator: str = "") -> str:
    if not all(isinstance(item, str) for item in items):
        raise CelError("join takes a list of strings")
    return separator.join(items)


def _gathered(arguments: tuple[Any, ...]) -> list[Any]:
    return arguments[0] if len(arguments) == 1 and isinstance(arguments[0], list) else list(arguments)


def _extreme(comparison: str, *arguments: Any) -> Any:
    if not (items := _gathered(arguments)):
        raise CelError("min and max need at least one value")
    return reduce(lambda best, item: item if call(comparison, item, best) else best, items)


def _sum(*arguments: Any) -> Any:
    items = _gathered(arguments)
    types = set(map(type_of, items))
    if types == {DURATION}:
        return Duration(sum(item.nanoseconds for item in items))
    if not types.issubset(NUMBERS):
        raise CelError("sum takes numbers, or durations")
    return sum(items) if "double" in types else to_int(sum(items))


# None stands for any arguments at all.
_OVERLOADS: dict[str, dict[tuple[str, ...] | None, Function]] = {
    "min": {None: partial(_extreme, "<")},
    "max": {None: partial(_extreme, ">")},
    "sum": {None: _sum},
}


def _define(name: str, signatures: str, function: Function) -> None:
    """Commas separate the signatures, and spaces the types in each."""
    aliases = {"any": list(TYPES), "number": NUMBERS, "timestamp": [TIMESTAMP], "duration": [DURATION]}
    for signature in signatures.split(","):
        for types in product(*(aliases.get(word, [word]) for word in signature.split())):
            _OVERLOADS.setdefault(name, {})[types] = function


def _define_comparison(name: str, compare: Function) -> None:
    same = "bool bool, string string, bytes bytes, timestamp timestamp, duration duration"
    _define(name, f"number number, {same}", compare)
    _define(name, "number double, double number", lambda left, right: compare(float(left), float(right)))


def _define_integer_arithmetic(name: str, compute: Function) -> None:
    _define(name, "int int", lambda left, right: to_int(compute(to_int(left), to_int(right))))
    _define(name, "uint uint", lambda left, right: to_uint(compute(left, right)))


_define("==", "any any", equal)
_define("!=", "any any", lambda left, right: not equal(left, right))
_define_comparison("<", operator.lt)
_define_comparison("<=", operator.le)
_define_comparison(">", operator.gt)
_define_comparison(">=", operator.ge)
_define("!", "bool", operator.not_)

_define_integer_arithmetic("+", operator.add)
_define_integer_arithmetic("-", operator.sub)
_define_integer_arithmetic("*", operator.mul)
_define_integer_arithmetic("/", _quotient)
_define_integer_arithmetic("%", _remainder)
_define("+", "double double, string string, bytes bytes, list list", operator.add)
_define("+", "timestamp duration, duration timestamp", lambda a, b: Timestamp(a.nanoseconds + b.nanoseconds))
_define("+", "duration duration", lambda a, b: Duration(a.nanoseconds + b.nanoseconds))
_define("-", "double double", operator.sub)
_define("-", "timestamp duration", lambda a, b: Timestamp(a.nanoseconds - b.nanoseconds))
_define("-", "timestamp timestamp, duration duration", lambda a, b: Duration(a.nanoseconds - b.nanoseconds))
_define("-", "int", lambda number: to_int(-number))
_define("-", "double", operator.neg)
_define("*", "double double", operator.mul)
_define("/", "double double", _divide)

_define("[]", "list number", _item)
_define("[]", "map any", look_up)
_define("in", "any list", lambda wanted, items: any(equal(wanted, item) for item in items))
_define("in", "any map", lambda key, mapping: as_key(key) in mapping)
_define("size", "string, bytes, list, map", len)

_define("contains", "string string", operator.contains)
_define("startsWith", "string string", str.startswith)
_define("endsWith", "string string", str.endswith)
_define("matches", "string string", _matches)

_define("type", "any", lambda value: TYPES[type_of(value)])
_define("dyn", "any", lambda value: value)
_define("bool", "bool", bool)
_define("bool", "string", partial(_read, "|".join(_BOOLS), _BOOLS.get))
_define("bytes", "bytes", bytes)
_define("bytes", "string", str.encode)
_define("double", "number", float)
_define("double", "string", partial(_read, _DOUBLE, float))
_define("int", "int, uint", to_int)
_define("int", "double", _int_of_double)
_define("int", "string", partial(_read, "[+-]?[0-9]+", lambda text: to_int(int(text))))
_define("int", "timestamp", lambda timestamp: timestamp.nanoseconds // SECOND)
_define("uint", "number", lambda number: to_uint(-1 if number < 0 else number))
_define("uint", "string", partial(_read, r"\+?[0-9]+", lambda text: to_uint(int(text))))
_define("string", "string, int, uint", str)
_define("string", "bool", lambda value: "true" if value else "false")
_define("string", "double", _write_double)
_define("string", "bytes", bytes.decode)
_define("string", "timestamp", times.write_timestamp)
_define("string", "duration", times.write_duration)
_define("timestamp", "timestamp", lambda value: value)
_define("timestamp", "string", times.read_timestamp)
_define("timestamp", "int", lambda seconds: Timestamp(seconds * SECOND))
_define("duration", "duration", lambda value: value)
_define("duration", "string", times.read_duration)
for _name in times.TIMESTAMP_PARTS:
    _define(_name, "timestamp, timestamp string", partial(times.timestamp_part, _name))
for _name in times.DURATION_PARTS:
    _define(_name, "duration", partial(times.duration_part, _name))

# From CEL's extension for strings.
_define("indexOf", "string string, string string int", _index_of)
_define("substring", "string int, string int int", _substring)
_define("split", "string string, string string int", _split)
_define("join", "list, list string", _join)
_define("replace", "string string string, string string string int", str.replace)
_define("trim", "string", str.strip)
_define("lowerAscii", "string", lambda text: text.translate(_LOWER))
_define("upperAscii", "string", lambda text: text.translate(_UPPER))

FUNCTIONS = [name for name in _OVERLOADS if name.isidentifier() and name != "in"]
