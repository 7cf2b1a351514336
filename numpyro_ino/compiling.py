"""Compiling a program with only as much optimisation as its job earns back.

On a CPU, most of XLA's time goes into optimising machine code. Without that a program compiles
about six times faster, and runs up to twice as long. With only the first level of it, it compiles
twice as fast, and most loops run as quickly. The choice follows from the job's size and
never from the clock, so that a seed still fixes the result.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from typing import Any

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from numpyro_ino.device import on_cpu
from numpyro_ino.interrupts import interruptible
from numpyro_ino.workers import raise_if_stopped

# Optimising takes about two seconds, and saves as much on this many floating-point operations.
WORTH_OPTIMISING = 2e10
# From this many, a job earns back XLA's own defaults, which also vectorise loops that run in place.
_WORTH_EVERYTHING = 1e12
# What a program is taken to spend on each value of its arguments, unless it says otherwise.
_WORK_PER_VALUE = 2000
# JAX 0.10 has a second, older code generator, which is much the quicker.
_GENERATOR = {"xla_cpu_use_fusion_emitters": False} if jax.__version__.startswith("0.10.") else {}
_OPTIMISED = _GENERATOR | {"xla_backend_optimization_level": 1}
_UNOPTIMISED = _GENERATOR | {
    "xla_backend_optimization_level": 0,
    "xla_cpu_parallel_codegen_split_count": 1,
}
_SOURCE_LINES = "jax_traceback_in_locations_limit"


class Program:
    """`jax.jit(fn, **options)`, in forms that are optimised more or less, and share one trace."""

    def __init__(self, fn: Callable, **options: Any) -> None:
        self._plain = jax.jit(fn, **options)
        self.eval_shape = self._plain.eval_shape
        self._optimised = jax.jit(fn, compiler_options=_OPTIMISED, **options)
        self._unoptimised = jax.jit(fn, compiler_options=_UNOPTIMISED, **options)

    def for_work(self, work: float) -> Callable:
        """The form for a job whose calls take so many operations in all."""
        raise_if_stopped()
        # Inside `jit` or `grad`, the outermost program decides.
        if is_tracing() or not on_cpu() or _WORTH_EVERYTHING < work < np.inf:
            return self._plain
        return self._unoptimised if work < WORTH_OPTIMISING else self._optimised


def jit(fn: Any = None, *, work: Callable[..., float] | None = None, **options: Any) -> Any:
    """`jax.jit`, as a decorator, which leaves a small job unoptimised.

    Args:
        work: The job's floating-point operations, as a function of the arguments. By default it is
            in proportion to their size.
    """
    if fn is None:
        return partial(jit, work=work, **options)
    program = Program(fn, **options)

    @wraps(fn)
    @interruptible
    def run(*args: Any, **kwargs: Any) -> Any:
        size = np.inf if is_tracing() else (work or _by_size)(*args, **kwargs)
        return program.for_work(size)(*args, **kwargs)

    return run


@contextmanager
def quick_tracing() -> Iterator[None]:
    """For a job that builds many programs. Each of these savings is about a tenth of that time.

    The garbage collector runs less often, as tracing makes many objects and few cycles. And the
    programs do not record their lines of source, which only a profiler would show.
    """
    first, *others = thresholds = gc.get_threshold()
    lines = jax.config.values[_SOURCE_LINES]
    gc.set_threshold(first and max(first, 50_000), *others)
    jax.config.update(_SOURCE_LINES, 0)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        jax.config.update(_SOURCE_LINES, lines)


def is_tracing() -> bool:
    """Whether the caller is inside `jit`, `grad` or the like."""
    return get_opaque_trace_state() != _outermost()


def _by_size(*args: Any, **kwargs: Any) -> float:
    return _WORK_PER_VALUE * sum(getattr(x, "size", 0) for x in jax.tree.leaves((args, kwargs)))


@cache
def _outermost() -> Any:
    with jax.core.eval_context():
        return get_opaque_trace_state()
