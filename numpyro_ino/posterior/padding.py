"""Spare room for training functions, so that one compiled program serves many updates."""

from dataclasses import replace
from typing import Any

import numpy as np

from numpyro_ino.distributions.ensemble import Ensemble

_LEAST_CAPACITY = 32
# Below this work of one factorisation, the room may be half of the functions; above it, an eighth.
_CHEAP = 2e9


def with_spare_room(ensemble: Ensemble) -> Ensemble:
    """The same draws on a round number of functions. The added ones change no prediction."""
    old, count = ensemble.processes, ensemble.outputs.shape[1]
    if not old.solver.takes_padding:
        return ensemble
    digits = 2 if ensemble.abstract_process.cost.work < _CHEAP else 4
    step = 2 ** max(count.bit_length() - digits, 0)
    capacity = max(_LEAST_CAPACITY, -(-count // step) * step)
    rows = np.arange(capacity) % count
    present: Any = np.arange(capacity) < count

    def padded(values: Any) -> Any:
        return values[:, rows] if values.shape[1] == count else values

    def shared_or_padded(values: Any) -> Any:
        return values if values.shape[1] == 1 else padded(values)

    processes = replace(
        old,
        inputs=padded(old.inputs),
        loc=shared_or_padded(old.loc),
        noise=shared_or_padded(old.noise),
        present=present[None],
    )
    observed = ensemble.observed[rows]
    observed[count:] = observed.any(0)  # which adds no gap of its own
    return Ensemble(processes, padded(ensemble.outputs)).observing(observed)
