"""Adding training functions to an ensemble."""

from dataclasses import replace
from typing import Any

import numpy as np

from numpyro_ino.checks import as_floats, check_channels
from numpyro_ino.distributions.arguments import as_loc, as_noise, as_observed, require_own
from numpyro_ino.distributions.ensemble import Ensemble
from numpyro_ino.distributions.query import as_batch
from numpyro_ino.inference.dataset import as_outputs, check_counts
from numpyro_ino.inference.failed_runs import warn_of_failed_runs
from numpyro_ino.inference.priors import noise_floor
from numpyro_ino.inference.units import Units
from numpyro_ino.inference.validation import observed_values


def with_more_data(
    ensemble: Ensemble,
    units: Units | None,
    inputs: Any,
    outputs: Any,
    parameters: Any,
    loc: Any,
    noise: Any,
) -> Ensemble:
    """The same draws with more pairs, which are given in the user's units."""
    own, old = ensemble.outline, ensemble.processes
    grid = own.grid if units is None else units.grid
    if units is None:
        inputs, single = as_batch(inputs, grid)
    else:
        labels = units.names.outputs
        inputs, parameters, noise = (
            labels.in_run_order(x, outputs) for x in (inputs, parameters, noise)
        )
        outputs, noise = labels.align("outputs", outputs), labels.broadcast("noise", noise)
        inputs, single = units.standard_inputs(inputs, parameters, None)
    outputs = as_floats("outputs", outputs)
    values, observed = as_outputs(outputs[None] if single else outputs, grid)
    check_channels("inputs", inputs.shape[-1], own.inputs.shape[-1])
    check_channels("outputs", values.shape[-1], ensemble.outputs.shape[-1])
    check_counts(len(inputs), len(values))
    require_own("loc", loc, own.loc, "update")
    require_own("noise", noise, own.noise, "update")
    shape = values.shape if own.out_channels else values.shape[:-1]
    loc = None if loc is None else as_loc(loc, shape, grid)
    noise = None if noise is None else as_noise(noise, shape, grid)
    _screen(ensemble, units, np.asarray(inputs), np.where(observed, values, np.nan))
    if units is not None:
        values = np.where(observed, units.outputs.standardise(values), 0)
        if noise is not None:
            noise = np.maximum(noise / units.outputs.scale, noise_floor(grid))

    def join(before: Any, added: Any) -> Any:
        """Arrays `(draws, functions, ...)` and `(functions, ...)`, which broadcast."""
        if added is None:
            return before
        rest = np.broadcast_shapes(before.shape[2:], added.shape[1:])
        counts = (own.gram.count, len(values))
        parts = zip((before, added), counts, strict=True)
        return np.concatenate([np.broadcast_to(x, (len(before), n, *rest)) for x, n in parts], 1)

    seen = np.concatenate([observed_values(ensemble), observed & grid.free[..., None]])
    mask, missing = as_observed(seen, seen.shape, own.grid)
    processes = replace(
        old,
        inputs=join(old.inputs, inputs),
        loc=join(old.loc, loc),
        noise=join(old.noise, noise),
        observed=None if mask is None else mask[None],
        missing=missing,
    )
    updated = Ensemble(processes, join(ensemble.outputs, values))
    new = updated.outline
    new.solver.check(new.gram, new.demands)
    return updated


def _screen(
    ensemble: Ensemble, units: Units | None, inputs: np.ndarray, outputs: np.ndarray
) -> None:
    """Judge new `outputs`, in the user's units, and the process's new `inputs` by the old ones."""
    known = np.asarray(ensemble.outputs[0])
    inputs = np.concatenate([ensemble.processes.inputs[0], inputs])
    grid = ensemble.processes.grid
    if units is not None:
        known, inputs, grid = units.outputs.restore(known), units.restore_inputs(inputs), units.grid
    known = np.where(observed_values(ensemble), known, np.nan)
    warn_of_failed_runs(np.concatenate([known, outputs]), inputs, grid, len(known))
