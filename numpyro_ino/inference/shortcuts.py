"""Cheaper likelihoods for an operator's hyperparameters, which predictions never use."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas
from jax import Array
from numpyro.primitives import Messenger

from numpyro_ino.compiling import jit
from numpyro_ino.covariance.operator import ENTRY_WORK
from numpyro_ino.device import relative_speed
from numpyro_ino.distributions.arguments import as_observed
from numpyro_ino.distributions.ensemble import Ensemble
from numpyro_ino.distributions.process import Process
from numpyro_ino.distributions.stacks import map_channel_sets
from numpyro_ino.domains.grid import as_grid
from numpyro_ino.inference import compressed
from numpyro_ino.inference.potential import BoundModel
from numpyro_ino.inference.sites import observed_operator
from numpyro_ino.kernels.base import Equivariant, Gain
from numpyro_ino.preprocessing.bandwidth import bandwidth
from numpyro_ino.preprocessing.gaps import completed
from numpyro_ino.preprocessing.scaling import noise_floor
from numpyro_ino.preprocessing.similarity import varying_channels
from numpyro_ino.pytree import Pytree
from numpyro_ino.solvers import (
    Components,
    Dense,
    Inducing,
    Kronecker,
    Solver,
    Spectral,
    Weights,
    adapted,
    fastest_exact,
)

# The work of one density while searching and sampling, which take thousands: about a minute in all.
SAMPLING_WORK = 7e8
# Whatever the budget, the hyperparameters need so many functions; on the dense solver, so many; and
# on the inducing one, so many values.
_FEWEST_FUNCTIONS, _FEWEST_IF_DENSE, _FEWEST_VALUES = 32, 4, 700
# The frequencies that together hold this share of the outputs' energy are left out. They are many
# and next to empty, and would set the noise far below the model's real misfit.
_NEGLIGIBLE_ENERGY = 1e-4
# k gaps cost each gradient a k × k factorisation. More than these are imputed.
_MOST_EXACT_GAPS = 300


class Likelihood(Pytree):
    """The density of the functions in `rows` and of some `channels`, without any symmetries.

    Attributes:
        filled: Outputs that stand in for the site's own, or None.
        observed, missing, scattered, kept: As in `Process`, for that part of the data.
    """

    rows: Any
    filled: Any
    observed: Array | None
    channels: tuple[int, ...] = eqx.field(static=True)
    solver: Solver = eqx.field(static=True)
    missing: int = eqx.field(static=True)
    scattered: int = eqx.field(static=True)
    kept: int | None = eqx.field(static=True)

    def __call__(self, process: Process, outputs: Array) -> Array:
        def rows(values: Any) -> Any:
            return jnp.asarray(values)[self.rows] if len(values) > 1 else values

        def channels(values: Any) -> Any:
            return values[..., np.array(self.channels)] if values.shape[-1] > 1 else values

        gaps: Any = {
            name: getattr(self, name) for name in ("observed", "missing", "scattered", "kept")
        }
        process = without_symmetries(process).with_functions(rows)
        fields = jax.tree.map(channels, {k: getattr(process, k) for k in ("loc", "noise", "slope")})
        if (matrix := process.channel_covariance) is not None:
            fields["channel_covariance"] = channels(channels(matrix).T)
        fields["out_channels"] = process.out_channels and len(self.channels)
        process = replace(process, solver=self.solver, **gaps, **fields)
        return process.log_prob(channels(rows(outputs if self.filled is None else self.filled)))


@dataclass(frozen=True)
class Plan:
    """The shortcuts that bring one density within a budget.

    Attributes:
        functions: How many count, of the `total`.
        imputed: Whether the gaps are taken as filled in.
        work: The floating-point operations of one density.
    """

    solver: Solver
    functions: int
    total: int
    imputed: bool
    work: float

    @classmethod
    def within(
        cls, budget: float, process: Process, outputs: np.ndarray, observed: np.ndarray
    ) -> "Plan":
        """For a `process` with shapes for its arrays, and outputs whose gaps have been filled."""
        plain, total = jax.eval_shape(without_symmetries, process), len(outputs)
        covariance, noise = plain.covariance, plain.noise_structure
        solver = adapted(process.solver, covariance)
        if process.kernel.averaged_over and isinstance(solver, Dense | Inducing):
            exact = fastest_exact(covariance, noise)
            solver = solver if isinstance(exact, Dense) else exact
        if isinstance(solver, Components):
            functions = min(total, max(compressed.affordable(budget, plain), _FEWEST_FUNCTIONS))
            return cls(solver, functions, total, False, compressed.work(functions, plain))
        if isinstance(solver, Inducing):
            return cls._of_values(budget, solver, plain)
        if isinstance(solver, Weights):
            return cls(solver, total, total, False, compressed.Summed.work(plain))

        def work(solver: Solver, functions: int, gaps: bool) -> float:
            some = covariance.with_inputs(
                jax.ShapeDtypeStruct((functions, *plain.inputs.shape[1:]), float)
            )
            structure = noise if gaps else noise._replace(missing=0, scattered=0)
            structure = structure._replace(kept=noise.kept and noise.kept * functions // total)
            return solver.cost(some, structure).work / relative_speed()

        gaps = (noise.scattered if isinstance(solver, Kronecker) else noise.missing) or 0
        imputed = gaps > _MOST_EXACT_GAPS or (
            gaps and 4 * work(solver, total, True) > SAMPLING_WORK
        )
        if isinstance(solver, Spectral) and solver.band is None:
            varying = outputs[..., _varying(outputs, observed)]
            grid = as_grid(plain.domain)
            band = bandwidth(
                varying, grid, _NEGLIGIBLE_ENERGY, 10 * noise_floor(grid) * varying.std()
            )
            solver, imputed = replace(solver, band=band), imputed or (gaps and band)
        imputed = bool(imputed) and not isinstance(solver, Dense)
        functions = total
        fewest = min(total, _FEWEST_IF_DENSE if isinstance(solver, Dense) else _FEWEST_FUNCTIONS)
        # Fewer functions are no use once they save little, as on the Kronecker solver.
        enough = max(budget, 1.5 * work(solver, fewest, False) * isinstance(solver, Kronecker))
        while functions > fewest and work(solver, functions, False) > enough:
            functions = max(fewest, int(0.95 * functions))
        return cls(
            solver, functions, total, imputed, work(solver, functions, bool(gaps) and not imputed)
        )

    @classmethod
    def _of_values(cls, budget: float, solver: Inducing, process: Process) -> "Plan":
        """The inducing solver's density is a dense one, of its `subset` of the values."""
        (images, width), total = process.covariance.entry_size, process.covariance.count

        def work(values: int) -> float:
            values = min(values, process.covariance.size)
            return values**2 * (values + images * (ENTRY_WORK + width)) / relative_speed()

        subset = solver.subset
        while subset > _FEWEST_VALUES and work(subset) > budget:
            subset = max(subset - 100, _FEWEST_VALUES)
        subset = min(subset, process.covariance.size)
        return cls(replace(solver, count=1, subset=subset), total, total, False, work(subset))

    def likelihood(
        self, process: Process, outputs: np.ndarray, observed: np.ndarray, rng: np.random.Generator
    ) -> Likelihood | compressed.Compressed | compressed.Summed:
        """Of a random choice of the functions, and of no constant channel.

        Those that share a residual of the concrete `process` are chosen together.
        """
        order, varying = rng.permutation(self.total), _varying(outputs, observed)
        if process.residual and (shared := process.residual.shared):
            groups = pandas.factorize(np.ravel(shared[0].groups)[order])[0]
            order = order[np.argsort(groups, kind="stable")]
        rows = np.sort(order[: self.functions])
        if isinstance(self.solver, Components):
            return compressed.Compressed.of(Ensemble(process, cast(Array, outputs[None])), rows)
        if isinstance(self.solver, Weights):
            return compressed.Summed.of(Ensemble(process, cast(Array, outputs[None])), varying)
        varying |= bool(process.kernel.own_channels)
        counted = observed[rows][..., varying]
        if self.imputed:  # the Kronecker solver drops the nodes that no function has
            counted |= observed[..., varying].any(0) if isinstance(self.solver, Kronecker) else True
        gaps = as_observed(counted, counted.shape, process.domain)
        channels = tuple(np.flatnonzero(varying).tolist())
        return Likelihood(
            rows, outputs if self.imputed else None, channels=channels, solver=self.solver, **gaps
        )

    def notes(self, process: Process) -> Iterator[str]:
        """A sentence for each shortcut."""
        solver = self.solver
        if process.kernel.averaged_over:
            yield (
                "Hyperparameters are those of the prior without its symmetries, whose likelihood "
                "is cheaper. Predictions are conditioned with them."
            )
        size = process.covariance.size
        if isinstance(solver, Inducing) and solver.subset < size:
            yield f"Hyperparameters come from {solver.subset} of the {size} values."
        if self.functions < self.total:
            yield (
                f"Hyperparameters come from {self.functions} of the {self.total} functions, and "
                "predictions from all."
            )
        if isinstance(solver, Spectral) and solver.band is not None:
            yield (
                "Hyperparameters come from the frequencies up to "
                f"{' × '.join(map(str, np.ravel(solver.band)))}; the outputs have next to no "
                "energy above."
            )
        if self.imputed:
            yield (
                f"With {process.missing} values missing, hyperparameters come by a cheaper route: "
                "from outputs whose gaps the model has filled. Predictions treat the gaps exactly."
            )


class Scored(Pytree):
    """A `model` in which `score(process, outputs)` stands in for the log density of one `site`."""

    model: BoundModel
    score: Any
    site: str = eqx.field(static=True)

    def __call__(self) -> None:
        with _Rescore(self):
            self.model()


class _Rescore(Messenger):
    def __init__(self, scored: Scored) -> None:
        self._scored = scored
        super().__init__()

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample" and msg["name"] == self._scored.site:
            process, outputs, _ = observed_operator(msg)
            msg["fn"], msg["value"] = dist.Unit(self._scored.score(process, outputs)), jnp.zeros(0)


def without_symmetries(process: Process) -> Process:
    """The process of the kernel that is averaged, with about the variance that averaging leaves."""
    if not isinstance(kernel := process.kernel, Equivariant):
        return process
    return replace(process, kernel=kernel.kernel.amplified(Gain(1 / kernel.group.order)))


def interpolated(ensemble: Ensemble) -> Any:
    """The outputs of one draw, with their gaps interpolated."""
    domain, outputs = ensemble.processes.domain, np.asarray(ensemble.outputs[0])
    known = ensemble.observed | (~domain.free[..., None] & np.isfinite(outputs))
    return completed(np.where(known, outputs, 0), known, domain)


def imputed(ensemble: Ensemble, solver: Solver, rng: np.random.Generator) -> Any:
    """The outputs of one draw, with their gaps drawn given the rest, by `solver` without a band."""
    solver = replace(solver, band=None) if isinstance(solver, Spectral) else solver
    plain = jax.tree.map(
        np.atleast_1d, replace(without_symmetries(ensemble.processes), solver=solver)
    )
    ready = Ensemble(plain, ensemble.outputs).with_factors()
    return np.asarray(_impute(ready, rng.normal(size=ensemble.outputs.shape[1:])))


@jit(work=lambda ensemble, _: ensemble.work)
def _impute(ensemble: Ensemble, normals: Array) -> Array:
    process, factors = ensemble.member(0)
    channels = process.channels()
    stacked = factors, channels.split_normals(normals[..., None])
    drawn = map_channel_sets(lambda item: item[0].impute(item[1]), stacked)
    return channels.merge(drawn)[..., 0] + process.mean(process.inputs, process.loc)


def _varying(outputs: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """The channels that differ between functions; or all, if none does."""
    varying = varying_channels(outputs[:, observed.any((0, -1))])
    return varying | ~varying.any()
