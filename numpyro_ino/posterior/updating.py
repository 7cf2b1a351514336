"""Adding training functions to an ensemble."""

from dataclasses import replace
from typing import Any

import numpy as np

from numpyro_ino.checks import as_floats, as_outputs, check_channels, check_counts
from numpyro_ino.distributions.arguments import as_loc, as_noise, for_each_draw, require_own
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
    inputs, parameters = (labels.in_run_order(x, outputs) for x in (inputs, parameters))
    outputs = labels.align("outputs", outputs)
    inputs, single = units.standard_inputs(inputs, parameters, None)
    outputs = as_floats("outputs", outputs)
    values, observed = as_outputs(outputs[None] if single else outputs, domain)
    check_channels("inputs", inputs.shape[-1], own.inputs.shape[-1])
    check_channels("outputs", values.shape[-1], ensemble.outputs.shape[-1])
    check_counts(len(inputs), len(values))
    require_own("loc", loc, own.loc, "update")
    require_own("noise", noise, own.noise, "update")
    shape = values.shape if own.out_channels else values.shape[:-1]
    loc = for_each_draw(lambda x: as_loc(x, shape, domain), loc)
    noise = for_each_draw(
        lambda x: units.training_noise(as_noise(x, shape, domain, ~observed)), noise
    )
    inside = units.inside(domain)
    counted = observed & (domain.free if inside is None else domain.free & inside)[..., None]
    standard = units.standard_outputs(np.asarray(values), counted)
    if screen:
        _screen(ensemble, units, np.asarray(inputs), np.where(observed, values, np.nan))
    if noise is not None and own.noise.shape[0] == 1 and np.all(old.noise == noise):
        noise = None  # so that all functions still share it

    def join(before: Any, added: Any) -> Any:
        """Two arrays `(draws, functions, ...)`, which broadcast."""
        if added is None:
            return before
        draws, _, *rest = np.maximum(before.shape, added.shape)
        counts = (own.covariance.count, len(values))
        parts = zip((before, added), counts, strict=True)
        return np.concatenate([np.broadcast_to(x, (draws, n, *rest)) for x, n in parts], 1)

    seen = np.concatenate([ensemble.observed, counted])
    inputs = join(old.inputs, np.asarray(inputs)[None])
    processes = replace(old, inputs=inputs, loc=join(old.loc, loc), noise=join(old.noise, noise))
    updated = Ensemble(processes, join(ensemble.outputs, standard[None])).observing(seen)
    new = updated.abstract_process
    # Noise that now differs between functions rules the Kronecker solver out.
    outgrown = isinstance(new.solver, Kronecker) and new.solver.obstacle(
        new.covariance, new.noise_structure
    )
    solver = choose_solver("auto" if outgrown else new.solver, new.covariance, new.noise_structure)
    return replace(updated, processes=replace(updated.processes, solver=solver))


def _screen(ensemble: Ensemble, units: Units, inputs: np.ndarray, outputs: np.ndarray) -> None:
    """Judge new `outputs`, in the user's units, and the process's new `inputs` by the old ones."""
    known = units.restore_outputs(np.asarray(ensemble.outputs[0]))
    known = np.where(ensemble.observed, known, np.nan)
    inputs = units.restore_inputs(np.concatenate([ensemble.processes.inputs[0], inputs]))
    warn_of_failed_runs(np.concatenate([known, outputs]), inputs, units.domain, len(known))
