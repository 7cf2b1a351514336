"""The base of the package's immutable records that pass through `jit`."""

from collections.abc import Callable
from functools import update_wrapper
from typing import Any, TypeVar, cast

import equinox as eqx
from jax.tree_util import Partial

Method = TypeVar("Method", bound=Callable[..., Any])


class Pytree(eqx.Module):
    """An Equinox module whose methods are ordinary ones.

    Equinox makes a new module of each method that is looked up, which would double tracing's time.
    """

    __getattribute__ = object.__getattribute__


def pytree_method(method: Method) -> Method:
    """A method of a `Pytree` that is a pytree too, so that users can pass it through `jit`."""
    return cast(Method, update_wrapper(cast(Any, _PytreeMethod()), method))


class _PytreeMethod:
    __wrapped__: Any

    def __get__(self, instance: Any, _: type | None = None) -> Any:
        return self.__wrapped__ if instance is None else Partial(self.__wrapped__, instance)
