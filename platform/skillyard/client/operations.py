"""Turns one coroutine into a method that blocks on a `Client` and is awaited on an `AsyncClient`."""

from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, cast, overload

from skillyard.client.api import Api, Driver
from skillyard.client.drivers import Awaitable, Blocking

P = ParamSpec("P")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Operations(Generic[Driver]):
    _api: Api[Driver]


class Operation(Protocol[P, T_co]):
    """What a type checker sees."""

    @overload
    def __get__(self, instance: Operations[Blocking], owner: Any, /) -> Callable[P, T_co]: ...

    @overload
    def __get__(
        self, instance: Operations[Awaitable], owner: Any, /
    ) -> Callable[P, Coroutine[Any, Any, T_co]]: ...


def operation(method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> Operation[P, T]:
    @wraps(method)
    def run(self: Operations[Any], /, *args: P.args, **kwargs: P.kwargs) -> Any:
        return self._api.driver.run(method(self, *args, **kwargs))

    return cast(Operation[P, T], run)
