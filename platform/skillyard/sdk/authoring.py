"""The ways to write a skill in Python, and how a runner calls each of them."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, overload

from skillyard.errors import Invalid, SkillError

if TYPE_CHECKING:
    from pydantic import BaseModel

_Function = TypeVar("_Function", bound=Callable[..., Any])
_OPTIONS = "__skill_options__"

# Takes a context, runs the skill, and returns its result or an awaitable of it.
Ready = Callable[[Any], Any]


@overload
def skill(function: _Function, /) -> _Function: ...
@overload
def skill(**options: Any) -> Callable[[_Function], _Function]: ...
def skill(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Make a function a skill. It can still be called directly.

    The options are the keys of skill.yaml, with those under `execute` given flat. The schemas come from
    the type hints, and the description from the docstring.
    """

    def mark(function: _Function) -> _Function:
        if not inspect.isfunction(function):
            raise TypeError('@skill goes on a function, and takes keywords only: @skill(name="get_weather")')
        setattr(function, _OPTIONS, options)
        return function

    return mark if function is None else mark(function)


class BaseSkill(ABC):
    """A skill that keeps something, such as a connection or a token, between calls.

    Its options are class attributes, named as for `@skill`. Each runner makes one instance, on first use.
    """

    name: ClassVar[str]
    description: ClassVar[str]
    input_schema: ClassVar[type["BaseModel"]]

    @abstractmethod
    def execute(self, ctx: Any, input: Any) -> Any:
        """Do the work, given an instance of `input_schema`. It may be `async`."""


@dataclass(frozen=True)
class BoundSkill:
    """A function or class, ready for a runner. `prepare` checks the arguments without running the skill."""

    is_async: bool
    keeps_state: bool
    prepare: Callable[[dict[str, Any]], Ready]
    keeps_processes: bool = False


def options_of(target: object) -> dict[str, Any] | None:
    """What `@skill` was given, or None for anything that it did not decorate."""
    return getattr(target, _OPTIONS, None) if inspect.isfunction(inspect.unwrap(target)) else None  # type: ignore[arg-type]


def bind(target: object) -> BoundSkill:
    if isinstance(target, type) and issubclass(target, BaseSkill):
        return _bind_class(target)
    if isinstance(target, type) or not callable(target):
        raise Invalid("the entry must be a function or a BaseSkill subclass")
    return _bind_plain(target) if options_of(target) is None else _bind_decorated(target)


def _bind_plain(function: Callable[..., Any]) -> BoundSkill:
    signature = inspect.signature(function, follow_wrapped=False)

    def prepare(arguments: dict[str, Any]) -> Ready:
        # Checked first, because a TypeError from the call itself might come after a side effect.
        try:
            signature.bind(None, **arguments)
        except TypeError as error:
            raise SkillError(f"The skill's code does not take these arguments: {error}.") from None
        return lambda ctx: function(ctx, **arguments)

    return BoundSkill(inspect.iscoroutinefunction(function), False, prepare)


def _bind_decorated(function: Callable[..., Any]) -> BoundSkill:
    from skillyard.sdk import hints

    parameters = hints.Parameters(function)
    call = hints.Returns.of(function).serialising(function)

    def prepare(arguments: dict[str, Any]) -> Ready:
        keywords = parameters.convert(arguments)
        return lambda ctx: call(ctx, **keywords) if parameters.takes_context else call(**keywords)

    return BoundSkill(inspect.iscoroutinefunction(function), False, prepare)


def _bind_class(cls: type[BaseSkill]) -> BoundSkill:
    from skillyard.sdk import hints

    model = hints.input_model(cls)
    call = hints.Returns.of_class(cls).serialising(cls.execute)
    instance = cache(cls)

    def prepare(arguments: dict[str, Any]) -> Ready:
        value = hints.validate(model, arguments)
        return lambda ctx: call(instance(), ctx, value)

    return BoundSkill(inspect.iscoroutinefunction(cls.execute), True, prepare)
