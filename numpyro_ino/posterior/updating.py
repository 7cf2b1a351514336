"""Adding training functions to an ensemble."""

from dataclasses import replace
from typing import Any

import numpy as np

from numpyro_ino.checks import as_floats, as_outputs, check_channels, check_counts
from numpyro_ino.distributions.arguments import as_loc, as_noise, require_own
from numpyro_ino.distributions.ensemble import Ensemble
from numpyro_ino.preprocessing.failed_runs import warn_of_failed_runs
from numpyro_ino.preprocessing.units import Units
from numpyro_ino.solvers import choose_solver
from numpyro_ino.solvers.kronecker.solver import Kronecker


def with_more_data(
    ensemble: Ensemble,
    units: Units,
    inputs: Any,
    outputs: Any,
    parameters: Any,
    loc: Any,
    noise: Any,
    screen: bool = True,
) -> Ensemble:
    """The same draws with more pairs, given in the user's units. `screen` seeks failed runs."""
    own, old = ensemble.abstract_process, ensemble.processes
    domain, labels = units.domain, units.names.outputs
    inputs, parameters, noise = (
        labels.in_run_order(x, outputs) for x in (inputs, parameters, noise)
    )
    outputs, noise = labels.align("outputs", outputs), labels.broadcast("noise", noise)
    inputs, single = units.standard_inputs(inputs, parameters, None)
    outputs = as_floats("outputs", outputs)
    values, observed = as_outputs(outputs[None] if single else outputs, domain)
    check_channels("inputs", inputs.shape[-1], own.inputs.shape[-1])
    check_channels("outputs", values.shape[-1], ensemble.outputs.shape[-1])
    check_counts(len(inputs), len(values))
    require_own("loc", loc, own.loc, "update")
    require_own("noise", noise, own.noise, "update")
    shape = values.shape if own.out_channels else values.shape[:-1]
    loc = None if loc is None else as_loc(loc, shape, domain)
    noise = (
        None if noise is None else units.training_noise(as_noise(noise, shape, domain, ~observed))
    )
    if screen:
        _screen(ensemble, units, np.asarray(inputs), np.where(observed, values, np.nan))
    values = np.where(observed, units.outputs.standardise(values), 0)
    if noise is not None and own.noise.shape[0] == 1 and np.all(old.noise == noise):
        noise = None  # so that all functions still share it

    def join(before: Any, added: Any) -> Any:
        """Arrays `(draws, functions, ...)` and `(functions, ...)`, which broadcast."""
        if added is None:
            return before
        rest = np.broadcast_shapes(before.shape[2:], added.shape[1:])
        counts = (own.covariance.count, len(values))
        parts = zip((before, added), counts, strict=True)
        return np.concatenate([np.broadcast_to(x, (len(before), n, *rest)) for x, n in parts], 1)

    inside = units.inside(domain)
    counted = domain.free if inside is None else domain.free & inside
    seen = np.concatenate([ensemble.observed, observed & counted[..., None]])
    processes = replace(
        old, inputs=join(old.inputs, inputs), loc=join(old.loc, loc), noise=join(old.noise, noise)
    )
    updated = Ensemble(processes, join(ensemble.outputs, values)).observing(seen)
    new = updated.abstract_process
    # Noise that now differs between functions rules the Kronecker solver out.
    outgrown = isinstance(new.solver, Kronecker) and new.solver.obstacle(
        new.covariance, new.noise_structure
    )
    solver = choose_solver("auto" if outgrown else new.solver, new.covariance, new.noise_structure)
    return replace(updated, processes=replace(updated.processes, solver=solver))


def _screen(ensemble: Ensemble, units: Units, inputs: np.ndarray, outputs: np.ndarray) -> None:
    """Judge new `outputs`, in the user's units, and the process's new `inputs` by the old ones."""
    known = units.outputs.restore(np.asarray(ensemble.outputs[0]))
    known = np.where(ensemble.observed, known, np.nan)
    inputs = units.restore_inputs(np.concatenate([ensemble.processes.inputs[0], inputs]))
    warn_of_failed_runs(np.concatenate([known, outputs]), inputs, units.domain, len(known))
