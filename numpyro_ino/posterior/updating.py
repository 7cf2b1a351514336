"""Adding training runs to an ensemble."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from numpyro_ino.checks import as_outputs, check_channels, check_counts
from numpyro_ino.distributions.arguments import as_loc, as_noise, for_each_draw, require_own
from numpyro_ino.distributions.ensemble import Ensemble
from numpyro_ino.distributions.query import Query
from numpyro_ino.labels.axes import preview
from numpyro_ino.posterior.new_runs import NewRuns
from numpyro_ino.preprocessing.failed_runs import Pairs, check_runs, without_fill_values
from numpyro_ino.preprocessing.units import StandardUnits, Units
from numpyro_ino.solvers import choose_solver
from numpyro_ino.solvers.kronecker.solver import Kronecker

# A value that was constant may move by this share of its size, as text keeps about six digits, and
# by this many of the standard deviations that the surrogate allows it.
_ROUNDING, _FURTHEST = 1e-5, 10


def new_outputs(outputs: Any, runs: NewRuns, ensemble: Ensemble) -> np.ndarray:
    """The outputs of these `runs`, `(n, *domain.shape, channels)` with NaN at gaps."""
    domain = runs.training.units.domain
    values, observed = as_outputs(outputs[None] if runs.single else outputs, domain)
    check_channels("outputs", values.shape[-1], ensemble.outputs.shape[-1])
    check_counts(len(runs.scalars if runs.functions is None else runs.functions), len(values))
    return np.where(observed, values, np.nan)


def screened(
    outputs: np.ndarray, runs: NewRuns, ensemble: Ensemble, say: Callable[[str], None]
) -> np.ndarray:
    """New `outputs` without fill values. It refuses failed runs, judged by the training ones."""
    units = runs.training.units
    known = units.restore_outputs(np.asarray(ensemble.outputs[0]))
    known = np.where(ensemble.observed, known, np.nan)
    outputs = without_fill_values("outputs", outputs, say, known)
    old = *units.restore_inputs(np.asarray(ensemble.processes.inputs[0])), known
    new = runs.interpolated(), runs.scalars, outputs
    both: Any = (x if x is None else np.concatenate([x, y]) for x, y in zip(old, new, strict=True))
    check_runs(Pairs(*both), units.domain, len(known), runs.labels)
    return outputs


def check_still_constant(outputs: np.ndarray, ensemble: Ensemble, units: Units) -> None:
    """Refuse new `outputs` that vary where the surrogate predicts a constant, and cannot learn."""
    if not isinstance(units, StandardUnits):
        return
    standard, domain = np.asarray(ensemble.outputs[0]), units.domain
    known, space = units.restore_outputs(standard), tuple(range(1, outputs.ndim - 1))
    rounding = _ROUNDING * np.abs(known).max((0, *space))
    squares = np.nan_to_num(outputs - known[:1]) ** 2
    constant = (
        (np.ptp(known, axis=0) <= rounding) & domain.free[..., None] & ensemble.observed.any(0)
    )
    unit = np.exp(units.log_slope(standard[:1]))
    if (moved := constant & (squares > rounding**2 + (_FURTHEST * unit) ** 2)).any():
        run, *_, channel = np.argwhere(moved)[0]
        raise ValueError(
            f"Output channel {channel} was the same in every training run, at points where new run "
            f"{run} differs. An update infers nothing again, so call fit with all the runs."
        )
    if domain.fixed.any():
        spread = 0 if units.unlearnt_spread is None else units.unlearnt_spread
        spread = spread * np.exp(units.transform.log_slope(0 * standard[:1]))
        allowed = rounding**2 + _FURTHEST**2 * np.mean(spread[:, domain.fixed] ** 2, 1)
        if (moved := squares[:, domain.fixed].mean(1) > allowed).any():
            raise ValueError(
                f"The outputs of new run {moved.any(1).argmax()} differ on the walls or fixed "
                "nodes from the values that the training runs share. An update infers nothing "
                "again, so call fit with all the runs."
            )


def check_inputs_suffice(query: Query) -> None:
    """Refuse runs whose filled inputs leave their outputs less certain than the bands allow."""
    if query.columns is None:
        return
    parts = replace(query, columns=None).chunks(_variance, joint=False, width=1, draws=np.arange(1))
    allowed = np.concatenate([x[0] for x in parts])
    added, allowed = (x.reshape(len(x), -1).sum(1) for x in (np.square(query.columns), allowed))
    if (runs := np.flatnonzero(added > allowed)).size:
        raise ValueError(
            f"The inputs of new runs {preview(runs)} have gaps or fill values. The error of "
            "filling those exceeds the surrogate's own, and an update would learn it as true. "
            "Leave those runs out, or call fit with all the runs, which allows for it."
        )


def _variance(gaussian: Any, *_: Any) -> Any:
    return gaussian.variance


def with_more_data(
    ensemble: Ensemble, units: Units, runs: NewRuns, outputs: np.ndarray, loc: Any, noise: Any
) -> Ensemble:
    """The same draws with more `runs` and their `outputs`, in the user's units."""
    own, old, domain = ensemble.abstract_process, ensemble.processes, units.domain
    inputs, observed = units.as_channels(runs.interpolated(), runs.scalars), np.isfinite(outputs)
    require_own("loc", loc, own.loc, "update")
    require_own("noise", noise, own.noise, "update")
    shape = outputs.shape if own.out_channels else outputs.shape[:-1]
    loc = for_each_draw(lambda x: as_loc(x, shape, domain), loc)
    noise = for_each_draw(
        lambda x: units.training_noise(as_noise(x, shape, domain, ~observed)), noise
    )
    inside = units.inside(domain)
    counted = observed & (domain.free if inside is None else domain.free & inside)[..., None]
    standard = units.standard_outputs(outputs, counted)
    if noise is not None and own.noise.shape[0] == 1 and np.all(old.noise == noise):
        noise = None  # so that all functions still share it

    def join(before: Any, added: Any) -> Any:
        """Two arrays `(draws, functions, ...)`, which broadcast."""
        if added is None:
            return before
        draws, _, *rest = np.maximum(before.shape, added.shape)
        counts = (own.covariance.count, len(outputs))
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
