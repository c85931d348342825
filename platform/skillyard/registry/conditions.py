"""An approval's condition, in CEL."""

from functools import lru_cache
from typing import Any

from skillyard.errors import Invalid


def check(condition: str) -> None:
    import cel  # A fifth of a second, which most manifests need not pay.

    try:
        program = cel.compile(condition)
    except ValueError as error:
        cause = str(error).rpartition("<input>:")[2].splitlines()[0].partition(" expecting")[0]
        raise Invalid(f"is not a CEL condition ({cause}); write one such as args.amount > 1000") from None
    if "args" not in program.variables() and condition.strip() not in ("true", "false"):
        raise Invalid("does not look at the arguments; name them as in args.amount > 1000")


async def is_false(condition: str, arguments: dict[str, Any], *, caller: str, seconds: float) -> bool:
    """One that cannot be evaluated is not false."""
    try:
        return _program(condition).execute({"args": arguments}) is False
    except Exception:
        return False


@lru_cache(maxsize=1024)
def _program(condition: str) -> Any:
    import cel  # a fifth of a second, which most processes never need

    return cel.compile(condition)
