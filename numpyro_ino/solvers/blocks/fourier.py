"""The bases of stationary covariances: Fourier modes, or their orbits under a group."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.grid import on_grid, packed_tiles
from numpyro_ino.covariance.layers import LayerCross
from numpyro_ino.covariance.operator import CovarianceOperator, CrossCovariance
from numpyro_ino.covariance.structure import Deviation
from numpyro_ino.covariance.tiles import by_function, spread
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.grid import as_grid
from numpyro_ino.domains.spectral.aliases import Aliases, aliases_of
from numpyro_ino.domains.spectral.modes import FourierModes, fourier_modes
from numpyro_ino.linalg.packing import PackedMatrices
from numpyro_ino.precision import cache_per_precision
from numpyro_ino.solvers.blocks.basis import Basis, View, Waves

# Applied to each tile of the packed blocks before it is stored.
Finish = Callable[[Array], Array]


class FourierBasis(Basis):
    """One in which noise and residuals are diagonal.

    Attributes:
        band: The highest frequency that it reads, as in `Spectral`.
        beyond: Whether it also has the blocks beyond that, after the others.
    """

    band: tuple[int, ...] | None = eqx.field(static=True, default=None)
    beyond: bool = eqx.field(static=True, default=False)

    @property
    @abstractmethod
    def modes(self) -> FourierModes:
        """The mode of each coordinate, in the order of `(blocks, size)`."""

    @abstractmethod
    def packed(
        self, covariance: CovarianceOperator, tiles: Array, finish: Finish
    ) -> PackedMatrices:
        """`training`, for some of `packed_tiles`."""

    @abstractmethod
    def own(self, covariance: CovarianceOperator) -> Array:
        """Each training function's block of `training` with itself, `(blocks, n, size, size)`."""

    @property
    def complete(self) -> "FourierBasis":
        return replace(self, beyond=True) if self.band else self

    @property
    def log_jacobian(self) -> float:
        return self.modes.log_jacobian

    def training(self, covariance: CovarianceOperator) -> Array:
        return self.packed(covariance, jnp.asarray(packed_tiles(covariance)), jnp.asarray).unpack()

    def residual(self, covariance: CovarianceOperator, term: Deviation | None = None) -> Array:
        """The variance of the residual, or of one `term`, in each coordinate: `(blocks, size)`."""
        if covariance.residual is None:
            return jnp.zeros((len(self.weights), self.size))
        plain = on_grid(covariance)
        by_mode = plain.by_mode(plain.form_of(term or covariance.residual), self.modes)[:, 0]
        return by_mode.reshape(-1, self.size) * ~self.padding

    def shared(self, covariance: CovarianceOperator, term: Deviation, same: Array) -> Array:
        """The blocks of a residual `term` between the functions that are in the `same` group."""
        own = self.residual(covariance, term)[..., None] * jnp.eye(self.size)
        blocks = same[:, None, :, None] * own[:, None, :, None]
        return blocks.reshape(len(own), len(same) * self.size, -1)

    def noise(self, covariance: CovarianceOperator, variance: Array) -> tuple[Array, Array]:
        return self.residual(covariance)[..., None] * jnp.eye(self.size), variance.ravel()

    def _shared_with_new(self, covariance: CovarianceOperator, modes: FourierModes) -> Any:
        """`modes.blocks` of the residuals that new functions share with the training ones; or 0."""
        total: Any = 0
        for term, groups, new in covariance.shared:
            if new is not None:
                form = on_grid(covariance).form_of(term)
                total += modes.blocks(form.spectrum(), form.torus)[:, :1] * (groups[:, None] == new)
        return total

    def _on_own_grid(self, covariance: CovarianceOperator, cross: CrossCovariance) -> bool:
        return cross.domain == self.domain and covariance.refinement is None


class Modes(FourierBasis):
    """A block of one coordinate for each frequency."""

    size = 1

    @property
    def modes(self) -> FourierModes:
        return _modes(self.domain, self.band, self.beyond)

    @property
    def weights(self) -> np.ndarray:
        return self.modes.multiplicity

    def analyse(self, functions: Array) -> Array:
        return self.modes.analyse(jnp.moveaxis(functions, 0, -2))

    def values(self, coordinates: Array) -> Array:
        return jnp.moveaxis(self.modes.synthesise(coordinates[:, :, 0]), -2, 0)

    def variance(self, covariances: Array) -> Array:
        modes, points = self.modes, np.ix_(*map(np.arange, self.domain.shape))
        lags = modes.lags(covariances[..., 0, 0])
        return jnp.moveaxis(modes.covariance_at(lags, points, points), -1, 0)

    def matrices(self, covariances: Array) -> Array:
        index = np.indices(self.domain.shape).reshape(self.domain.ndim, -1)
        lags = self.modes.lags(covariances[..., 0, 0])
        return jnp.moveaxis(self.modes.covariance_at(lags, (*index[..., None],), (*index,)), -1, 0)

    def between_values(self, blocks: Any, function: Array, node: Array) -> Array:
        """The matrix is stationary, so its entries can be looked up by their lag."""
        points, lags = jnp.unravel_index(node, self.domain.shape), self.modes.lags(blocks)
        rows = tuple(x[:, None] for x in points)
        scale = jnp.asarray(np.maximum(self.domain.noise_factor, 1).ravel())[node]
        entries = self.modes.covariance_at(lags, rows, points, function[:, None], function)
        return entries / jnp.outer(scale, scale)

    def packed(
        self, covariance: CovarianceOperator, tiles: Array, finish: Finish
    ) -> PackedMatrices:
        plain, tile = on_grid(covariance), (tiles.shape[1], covariance.count + 1)
        return plain.packed(lambda x: finish(spread(plain.by_mode(x, self.modes), *tile)), tiles)

    def own(self, covariance: CovarianceOperator) -> Array:
        plain = on_grid(covariance)
        return plain.map_diagonal(lambda x: plain.by_mode(x, self.modes)[:, 0]).T[..., None, None]

    def view(self, covariance: CovarianceOperator, cross: CrossCovariance) -> View:
        assert isinstance(cross, LayerCross)
        plain, form = on_grid(covariance), cross.form

        def against(modes: FourierModes) -> Array:
            parts = spread(modes.blocks(form.spectrum(), form.torus), plain.count, cross.count)
            real = (parts[:, :1] + self._shared_with_new(covariance, modes))[:, 0]
            return real + 1j * parts[:, 1] if parts.shape[1] == 2 else real

        if self._on_own_grid(covariance, cross):
            prior = by_function(plain.by_mode(cross.own, self.complete.modes)[:, 0], cross.count)
            return View(against(self.modes)[..., None], self, prior.T[..., None, None])
        aliases = aliases_of(self.modes, plain.torus, as_grid(cross.domain))
        between = against(aliases.waves).reshape(len(self.modes), -1, plain.count, cross.count)
        return View(jnp.moveaxis(between, 1, -1), _AliasWaves(cross.domain, aliases))


class _AliasWaves(Waves):
    """On another grid, a mode correlates with each finer frequency that aliases onto it."""

    aliases: Aliases = eqx.field(static=True)

    def values(self, coordinates: Array) -> Array:
        return jnp.moveaxis(self.aliases.evaluate(coordinates.conj().swapaxes(1, 2)), -2, 0)

    def explained(self, features: Array) -> Array:
        """With no table, which would be quadratic in the points."""
        return jnp.moveaxis(self.aliases.evaluate_square(jnp.moveaxis(features, -1, 1)), -1, 0)

    def variance(self, covariances: Array) -> Array:
        return jnp.einsum("jxx->jx", self.matrices(covariances)).reshape(-1, *self.domain.shape)

    def matrices(self, covariances: Array) -> Array:
        table, weights = self.aliases.table(), self.aliases.modes.multiplicity
        return jnp.einsum("s,sqx,sjqr,sry->jxy", weights, table.conj(), covariances, table).real


@cache_per_precision
def _modes(domain: Domain, band: tuple[int, ...] | None, beyond: bool) -> FourierModes:
    every = fourier_modes(domain)
    if band is None or not beyond:
        return every if band is None else fourier_modes(domain, band)
    return every.select(np.argsort(~every.within(band), stable=True))
