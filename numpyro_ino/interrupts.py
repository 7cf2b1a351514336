"""Ctrl-C during a compiled program that calls back into Python.

Python raises `KeyboardInterrupt` in the next Python code that its main thread runs. If that is a
callback, XLA stops the program and reports it as an error of its own, which ends in that name.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


def interruptible(fn: Function) -> Function:
    """`fn`, which raises such an error as a `KeyboardInterrupt` again."""

    @wraps(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return fn(*args, **kwargs)
        except (ValueError, RuntimeError) as error:
            if "callback" in str(error) and str(error).rstrip(": \n").endswith("KeyboardInterrupt"):
                raise KeyboardInterrupt from None
            raise

    return cast(Function, wrapper)
