"""Spare room for training functions, so that one compiled program serves many updates."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from numpyro_ino.distributions.ensemble import Ensemble
from numpyro_ino.distributions.process import Process
from numpyro_ino.solvers import Dense

# The number of functions is rounded up: to so many binary digits, and to at least so many, if one
# factorisation then takes less than this work. The cheaper the job, the coarser the rounding.
_ROUNDINGS = (1, 64, 5e8), (2, 8, 2e10), (4, 1, np.inf)


def with_spare_room(ensemble: Ensemble) -> Ensemble:
    """The same draws on a round number of functions. The added ones change no prediction."""
    old, count = ensemble.processes, ensemble.outputs.shape[1]
    capacity = _capacity(ensemble.abstract_process)
    rows = np.arange(capacity) % count
    present: Any = np.arange(capacity) < count

    def padded(values: Any) -> Any:
        return values[:, rows] if values.shape[1] == count else values

    processes = replace(old.with_functions(padded), present=present[None])
    observed = ensemble.observed[rows]
    if not isinstance(old.solver, Dense):  # whose cost follows the observed values, not the gaps
        observed[count:] = observed.any(0)
    return Ensemble(processes, ensemble.outputs[:, rows]).observing(observed)


def _capacity(process: Process) -> int:
    count, *shape = process.inputs.shape
    for digits, least, most_work in _ROUNDINGS:
        step = 2 ** max(count.bit_length() - digits, 0)
        capacity = max(least, -(-count // step) * step)
        inputs: Any = jax.ShapeDtypeStruct((capacity, *shape), process.inputs.dtype)
        if replace(process, inputs=inputs).cost.work < most_work:
            break
    return capacity
