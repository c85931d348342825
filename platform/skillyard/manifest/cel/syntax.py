"""Parses an expression into a tree, in time proportional to its length."""

import math
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from skillyard.manifest.cel.values import DURATION, INTS, TIMESTAMP, TYPES, UINTS, CelError, Uint

T = TypeVar("T")

MAX_NESTING = 100
# By name: the numbers of arguments that it takes, its variable included.
MACROS = {"all": (2,), "exists": (2,), "exists_one": (2,), "existsOne": (2,), "filter": (2,), "map": (2, 3)}
STRING = "|".join(
    [
        *(rf"[bB]?[rR]{quote}(?s:.*?){quote}" for quote in ('"""', "'''")),
        *(rf"[bB]?{quote}(?s:\\.|[^\\])*?{quote}" for quote in ('"""', "'''")),
        *(rf"[bB]?[rR]{quote}[^{quote}\r\n]*{quote}" for quote in "\"'"),
        *(rf"[bB]?{quote}(?:\\.|[^\\{quote}\r\n])*+{quote}" for quote in "\"'"),
    ]
)
_TOKEN = re.compile(
    rf"""(?P<space>[\t\n\f\r ]+|//[^\n]*)
    |(?P<string>{STRING})
    |(?P<unclosed>['"](?s:.*))
    |(?P<double>[0-9]*\.[0-9]+(?:[eE][+-]?[0-9]+)?|[0-9]+[eE][+-]?[0-9]+)
    |(?P<integer>(?:0x[0-9a-fA-F]+|[0-9]+)[uU]?)
    |(?P<name>[A-Za-z_][A-Za-z0-9_]*)
    |(?P<quoted>`[A-Za-z0-9_./ -]+`)
    |(?P<mark>[<>=!]=|&&|\|\||(?s:.))""",
    re.VERBOSE,
)
_ESCAPE = re.compile(r"(\\(?:[0-3][0-7]{2}|[xX][0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.))", re.DOTALL)
_ESCAPED = dict(zip("abfnrtv\\?\"'`", "\a\b\f\n\r\t\v\\?\"'`", strict=True))
_CONSTANTS = {"true": True, "false": False, "null": None}
_RESERVED = {
    *("as", "break", "const", "continue", "else", "for", "function", "if", "import", "in", "let", "loop"),
    *("package", "namespace", "return", "var", "void", "while"),
}
_PRECEDENCE = {
    operator: level
    for level, operators in enumerate(["||", "&&", "< <= > >= == != in", "+ -", "* / %"], 1)
    for operator in operators.split()
}


class Expr(NamedTuple):
    """
    kind          value                  operands
    constant      itself
    name          the name
    select, has   the field              the map
    index                                the list or map, and the key
    call          the function           its arguments, a method's receiver first
    operators     one for each gap       two or more, folded from the left
    &&, ||                               two or more
    ?                                    the condition, and the two results
    list, map                            the items; keys and values in turn
    macro         (its name, variable)   the list or map, and the expressions
    """

    kind: str
    value: Any = None
    operands: tuple["Expr", ...] = ()

    def walk(self) -> Iterator["Expr"]:
        nodes = [self]
        for node in nodes:  # grows as it is read
            yield node
            nodes += node.operands


@lru_cache(maxsize=1024)
def parse(expression: str) -> Expr:
    try:
        return _Parser(expression).whole()
    except RecursionError:
        raise CelError("it is nested too deeply") from None


class _Parser:
    def __init__(self, expression: str) -> None:
        tokens = (token for token in _TOKEN.finditer(expression) if token.lastgroup != "space")
        self._tokens = [(token.lastgroup, token[0], token.start()) for token in tokens]
        self._tokens.append(("end", "", len(expression)))
        self._position = self._nesting = 0

    def whole(self) -> Expr:
        node = self._expression()
        self._expect("")
        return node

    def _expression(self) -> Expr:
        self._nesting += 1
        if self._nesting > MAX_NESTING:
            raise CelError(f"it is nested more than {MAX_NESTING} levels deep")
        node = self._binary(1)
        if self._accept("?"):
            then = self._binary(1)
            self._expect(":")
            node = Expr("?", None, (node, then, self._expression()))
        self._nesting -= 1
        return node

    def _binary(self, lowest: int) -> Expr:
        """A run of operators becomes one node, so that a long sum makes no deep tree."""
        node = self._unary()
        while (level := _PRECEDENCE.get(operator := self._text, 0)) >= lowest:
            self._position += 1
            kind = operator if operator in ("&&", "||") else "operators"
            run = node if node.kind == kind else Expr(kind, (), (node,))
            node = Expr(kind, (*run.value, operator), (*run.operands, self._binary(level + 1)))
        return node

    def _unary(self) -> Expr:
        operator, count = self._text, 0
        while operator in ("!", "-") and not self._at_negative_number() and self._accept(operator):
            count += 1
        node = self._primary()
        while self._text in (".", "["):
            node = self._member(node)
        return Expr("call", operator, (node,)) if count % 2 else node

    def _member(self, holder: Expr) -> Expr:
        if self._accept("["):
            key = self._expression()
            self._expect("]")
            return Expr("index", None, (holder, key))
        self._expect(".")
        if self._kind == "quoted":
            return Expr("select", self._take()[1:-1], (holder,))
        if self._kind != "name" or self._text in ("in", *_CONSTANTS):
            raise self._unexpected()
        name = self._take()
        if not self._accept("("):
            return Expr("select", name, (holder,))
        arguments = self._sequence(self._expression, ")")
        if len(arguments) not in MACROS.get(name, ()):
            return Expr("call", name, (holder, *arguments))
        if arguments[0].kind != "name":
            raise CelError(f"{name}() takes a variable first, as in list.{name}(x, ...)")
        return Expr("macro", (name, arguments[0].value), (holder, *arguments[1:]))

    def _primary(self) -> Expr:
        if self._at_negative_number() or self._kind in ("integer", "double"):
            return Expr("constant", self._number())
        if self._kind == "string":
            return Expr("constant", _unquote(self._take()))
        if self._text in _CONSTANTS:
            return Expr("constant", _CONSTANTS[self._take()])
        if self._accept("("):
            node = self._expression()
            self._expect(")")
            return node
        if self._accept("["):
            return Expr("list", None, tuple(self._sequence(self._expression, "]")))
        if self._accept("{"):
            return Expr(
                "map", None, tuple(part for entry in self._sequence(self._entry, "}") for part in entry)
            )
        return self._named()

    def _named(self) -> Expr:
        qualified = "".join(text for _, text, _ in self._tokens[self._position : self._position + 5])
        if qualified in (TIMESTAMP, DURATION):
            self._position += 5
            return Expr("constant", TYPES[qualified])
        dot = "." if self._accept(".") else ""  # names a variable that a macro's own would hide
        if self._kind != "name" or self._text in _RESERVED:
            raise self._unexpected()
        name = self._take()
        if not self._accept("("):
            return Expr("name", dot + name)
        arguments = self._sequence(self._expression, ")")
        if name != "has" or len(arguments) != 1:
            return Expr("call", name, tuple(arguments))
        if arguments[0].kind != "select":
            raise CelError("has() takes a field, as in has(args.note)")
        return arguments[0]._replace(kind="has")

    def _number(self) -> int | float:
        sign = -1 if self._accept("-") else 1
        if self._kind == "double":
            if math.isinf(double := sign * float(self._take())):
                raise CelError("a number is too large for a double")
            return double
        text = self._take()
        number = sign * int(text.rstrip("uU"), 16 if "x" in text else 10)
        if number not in (UINTS if text[-1] in "uU" else INTS):
            raise CelError("an integer does not fit in 64 bits")
        return Uint(number) if text[-1] in "uU" else number

    def _at_negative_number(self) -> bool:
        """The sign is part of the number, or the lowest int could not be written."""
        if self._text != "-":
            return False
        kind, text, _ = self._tokens[self._position + 1]
        return kind in ("integer", "double") and text[-1] not in "uU"

    def _entry(self) -> tuple[Expr, Expr]:
        key = self._expression()
        self._expect(":")
        return key, self._expression()

    def _sequence(self, item: Callable[[], T], closing: str) -> list[T]:
        items = []
        while self._text not in (closing, ","):
            items.append(item())
            if not self._accept(","):
                break
        if not items:
            self._accept(",")
        self._expect(closing)
        return items

    @property
    def _kind(self) -> str | None:
        return self._tokens[self._position][0]

    @property
    def _text(self) -> str:
        return self._tokens[self._position][1]

    def _take(self) -> str:
        self._position += 1
        return self._tokens[self._position - 1][1]

    def _accept(self, text: str) -> bool:
        found = self._text == text
        self._position += found
        return found

    def _expect(self, text: str) -> None:
        if not self._accept(text):
            raise self._unexpected()

    def _unexpected(self) -> CelError:
        kind, text, start = self._tokens[self._position]
        if kind == "unclosed":
            return CelError(f"the quote at character {start + 1} is not closed")
        return CelError(
            f"{text[:20]!r} is out of place at character {start + 1}" if text else "it ends too soon"
        )


def _unquote(token: str) -> str | bytes:
    quoted = token.lstrip("bBrR")
    prefix = token[: -len(quoted)].lower()
    body = quoted[3:-3] if quoted[:3] in ("'''", '"""') else quoted[1:-1]
    pieces = [body] if "r" in prefix else _ESCAPE.split(body)  # text and escapes in turn
    try:
        data = b"".join(
            _unescape(piece, "b" in prefix) if index % 2 else piece.encode()
            for index, piece in enumerate(pieces)
        )
    except (KeyError, ValueError, OverflowError):
        raise CelError(f"{token[:30]!r} has an invalid escape; write \\\\ for a backslash") from None
    return data if "b" in prefix else data.decode()


def _unescape(escape: str, in_bytes: bool) -> bytes:
    if len(escape) == 2:
        return _ESCAPED[escape[1]].encode()
    code = int(escape[1:], 8) if escape[1].isdigit() else int(escape[2:], 16)
    return bytes([code]) if in_bytes and escape[1] not in "uU" else chr(code).encode()
