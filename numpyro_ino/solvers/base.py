"""The interface that all solvers share.

A solver sees a lazy `Gram` and one group of output channels: those that have the same noise and
the same missing values, and so share a factorisation.
"""

from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from numpyro_ino.grid import Grid
from numpyro_ino.grid.resampling import refinement
from numpyro_ino.kernels.gram import Gram
from numpyro_ino.memory import require_memory
from numpyro_ino.solvers.covariances import Covariance
from numpyro_ino.solvers.density import LOG_2PI
from numpyro_ino.solvers.linalg import Algebra, diagonals, plus_diagonal

# Passing one entry of a covariance through the layers takes as long as this many operations.
ENTRY_WORK = 400


class Data(eqx.Module):
    """One group of channels.

    Attributes:
        residuals: `(n, *grid.shape, channels)`, the outputs less their prior mean; 0 if missing.
        noise_variance: It broadcasts against `(n, *grid.shape)` and has as many axes.
        observed: `(n, *grid.shape)`, or None if all are.
        missing: The most values that any group misses, or None if that is not known.
    """

    residuals: Array
    noise_variance: Array
    observed: Array | None = None
    missing: int | None = eqx.field(static=True, default=0)


class Demands(NamedTuple):
    """What a job asks of a solver, apart from its `Gram`.

    Attributes:
        noise_shape: Without the channels' axis.
        missing: As in `Data`.
        channel_groups: How many factorisations are held at once.
    """

    noise_shape: tuple[int, ...]
    missing: int | None = 0
    channel_groups: int = 1

    @classmethod
    def of(cls, noise: Any, observed: Any, missing: int | None) -> "Demands":
        """From `noise` and `observed`, or None, which have the outputs' axes."""
        groups = max(noise.shape[-1], 1 if observed is None else observed.shape[-1])
        return cls(noise.shape[:-1], missing, groups)


class HeldOut(NamedTuple):
    """Each function against its prediction from the others.

    Attributes:
        log_prob: `(n,)`, over its observed values.
        residuals: `(n, *grid.shape, channels)`, the outputs less the prediction; 0 if missing.
        variance: `(n, *grid.shape)`, that of the prediction, with the noise.
    """

    log_prob: Array
    residuals: Array
    variance: Array


class Factor(eqx.Module):
    """A factorised covariance, with the data that it conditions on."""

    def is_regular(self) -> Array:
        raise NotImplementedError

    def predict(
        self, gram: Gram, inputs: Array, input_grid: Grid, grid: Grid, joint: bool
    ) -> tuple[Array, Array, Covariance | None]:
        """The noise-free outputs on `grid`, for new `inputs` on `input_grid`.

        Returns:
            The mean `(count, *grid.shape, channels)`, the variance `(count, *grid.shape)` and, if
            `joint`, each function's covariance.
        """
        raise NotImplementedError

    def held_out(self, gram: Gram, groups: Array | None = None) -> HeldOut:
        """Leave out each function, or all those that share its label in `groups` `(n,)`."""
        raise NotImplementedError

    def explain(self, gram: Gram, inputs: Array) -> tuple[Array, Array, Array]:
        """What the data say of the outputs for new `inputs` on the training grid.

        Returns:
            The mean, features `(count, blocks, rank, size)` and their weights `(rank,)`. In the
            solver's basis, two outputs' covariance is the prior's less aᴴ·diag(weights)·b.
        """
        raise NotImplementedError

    def prior_blocks(self, gram: Gram, last: Array) -> Array:
        """The prior between all of `gram`'s outputs and its `last`-th: `(blocks, n·size, size)`."""
        return gram.matrix(gram.inputs[last][None]).reshape(1, -1, gram.grid.size)


@dataclass(frozen=True)
class Solver:
    """A way to do linear algebra on a covariance. Options are keyword arguments.

    Attributes:
        lapack: Whether to call LAPACK directly on a CPU. If false, all runs in plain JAX, as it
            does on other devices.
    """

    name: ClassVar[str]
    exact: ClassVar[bool] = True
    lapack: bool = field(default=True, kw_only=True)

    @property
    def algebra(self) -> Algebra:
        return Algebra(self.lapack)

    def check(self, gram: Gram, demands: Demands) -> None:
        """Refuse a job that this solver cannot do, or that would not fit in memory."""
        raise NotImplementedError

    def check_conditioning(self, gram: Gram, demands: Demands) -> None:
        """Refuse a job whose factor would not fit in memory."""
        require_memory(
            1.7 * demands.channel_groups * self.factor_bytes(gram, demands.missing),
            f"Conditioning on {gram.count} functions of {gram.grid.size} points",
            "Use fewer functions or points, or only low frequencies: solver=Spectral(band=...).",
        )
        if gram.refinement is not None:
            require_memory(
                48 * gram.count * gram.pair_entries,
                f"Evaluating the layers on {gram.torus.size} points, for a finer grid,",
                "Predict on the training grid or a coarser one.",
            )

    def log_prob(self, gram: Gram, data: Data) -> Array:
        raise NotImplementedError

    def colour(self, gram: Gram, noise: Array, white: Array) -> Array:
        """Turn standard normal values `(n, *grid.shape, count)` into `count` draws."""
        raise NotImplementedError

    def factorise(self, gram: Gram, data: Data) -> Factor:
        raise NotImplementedError

    def refinement(self, grid: Grid, *others: Grid) -> tuple[int, ...]:
        """How much finer than `grid` to evaluate the layers, to predict with the `others`."""
        return tuple(map(max, zip(*(refinement(grid, other) for other in others), strict=True)))

    def work(self, gram: Gram, missing: int | None) -> float:
        """Roughly the floating-point operations that one group's `factorise` takes."""
        raise NotImplementedError

    def factor_bytes(self, gram: Gram, missing: int | None) -> int:
        """The size of one group's `Factor`."""
        raise NotImplementedError

    def entries_per_prediction(
        self, gram: Gram, grid: Grid, missing: int | None, joint: bool
    ) -> int:
        """The size of the largest array that predicting one function takes."""
        raise NotImplementedError


def keep_only(matrices: Array, kept: Array) -> Array:
    """Replace the rows and columns that are not `kept` `(..., n)` by those of the identity."""
    return plus_diagonal(jnp.where(kept[..., None] & kept[..., None, :], matrices, 0), ~kept * 1.0)


def held_out_from_precision(
    algebra: Algebra, precision: Array, alpha: Array, kept: Array
) -> HeldOut:
    """Leave out blocks, given those of K⁻¹ `(count, b, b)`, K⁻¹r `(count, b, c)` and `kept`."""
    factors = algebra.cholesky(keep_only(precision, kept))
    whitened = algebra.solve(factors, alpha * kept[..., None])
    constant = 2 * jnp.log(diagonals(factors)).sum(1) - kept.sum(1) * LOG_2PI
    return HeldOut(
        (alpha.shape[-1] * constant - jnp.sum(whitened**2, (1, 2))) / 2,
        algebra.solve_adjoint(factors, whitened),
        diagonals(algebra.inverse(factors)) * kept,
    )
