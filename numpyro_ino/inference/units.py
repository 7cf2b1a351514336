"""Between the user's units and the standardised ones in which `fit` works."""

from dataclasses import dataclass, field, replace
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.checks import as_floats, check_channels, check_finite
from numpyro_ino.distributions.gaussian import Gaussian
from numpyro_ino.distributions.query import as_batch
from numpyro_ino.grid import Grid
from numpyro_ino.grid.resampling import check_same_domain, resample
from numpyro_ino.inference.calibration import Calibration
from numpyro_ino.labels import Labels, align_parameters
from numpyro_ino.solvers.covariances import safe_sqrt


class Affine(eqx.Module):
    """value = offset + scale · standard. Both have the values' axes, with a first of length 1."""

    offset: Any
    scale: Any

    def standardise(self, values: Any) -> Any:
        return (values - self.offset) / self.scale

    def restore(self, standard: Any) -> Any:
        return self.offset + self.scale * standard

    def on(self, grid: Grid, target: Grid) -> "Affine":
        """The map for functions on `target`, if this one is for those on `grid`."""
        if grid == target:
            return self
        offset, scale = (resample(x, grid, target) for x in (self.offset, self.scale))
        least = self.scale.min(tuple(range(self.scale.ndim - 1)))
        return Affine(offset, jnp.maximum(scale, least))


@dataclass(frozen=True)
class Names:
    """What the training data called their dimensions, and the parameters' columns."""

    inputs: Labels = field(default_factory=Labels)
    outputs: Labels = field(default_factory=Labels)
    parameters: tuple[str, ...] = ()


class Units(eqx.Module):
    """How `fit` turned the user's data into the process's inputs and outputs.

    Attributes:
        inputs: For the input functions once they are on `grid`; None if there are none.
        parameters: For the scalars, `(1, p)`, which follow the functions as constant channels.
        grid: That of the training outputs. `input_grid` is that of the training inputs.
    """

    inputs: Affine | None
    parameters: Affine | None
    outputs: Affine
    grid: Grid = eqx.field(static=True)
    input_grid: Grid = eqx.field(static=True)
    names: Names = eqx.field(static=True, default=Names())

    def standard_inputs(
        self, inputs: Any, parameters: Any, grid: Grid | None
    ) -> tuple[Array, bool]:
        """The process's inputs `(n, *self.grid.shape, c)`, and whether they came as just one."""
        for name, given, own in (
            ("inputs", inputs, self.inputs),
            ("parameters", parameters, self.parameters),
        ):
            if given is None and own is not None:
                raise ValueError(f"The surrogate was fitted with {name}, so pass {name}= here too.")
            if given is not None and own is None:
                raise ValueError(f"The surrogate was fitted without {name}, so leave {name}=None.")
        channels, single = [], False
        parameters = self.names.inputs.in_run_order(parameters, inputs)
        inputs = self.names.inputs.align("inputs", inputs)
        parameters = align_parameters(parameters, self.names.parameters)
        if self.inputs is not None:
            grid = self.grid_of(np.shape(inputs), grid)
            functions, single = as_batch(inputs, grid)
            check_channels("inputs", functions.shape[-1], self.inputs.scale.shape[-1])
            channels.append(self.inputs.standardise(resample(functions, grid, self.grid)))
        if self.parameters is not None:
            count = len(channels[0]) if channels else None
            scalars, alone = as_parameters(parameters, count, self.parameters.scale.shape[-1])
            single = single if channels else alone
            scalars = self.parameters.standardise(scalars)[:, *[None] * self.grid.ndim]
            channels.append(scalars * np.ones((*self.grid.shape, 1)))
        return channels[0] if len(channels) == 1 else jnp.concatenate(channels, -1), single

    def restore_inputs(self, standard: np.ndarray) -> np.ndarray:
        """The process's inputs in the user's units, with the parameters still as channels."""
        maps = [affine for affine in (self.inputs, self.parameters) if affine is not None]
        parts = np.split(standard, [maps[0].scale.shape[-1]], -1)
        return np.concatenate(list(map(Affine.restore, maps, parts)), -1)

    def grid_of(self, shape: tuple[int, ...], grid: Grid | None) -> Grid:
        """New inputs lie on `grid`, unless only the training inputs' own grid fits their shape."""

        def fits(grid: Grid) -> bool:
            return grid.shape in (shape, shape[1 : grid.ndim + 1])

        if grid is None or (self.input_grid != self.grid and fits(self.input_grid) > fits(grid)):
            return self.input_grid
        check_same_domain(self.grid, grid)
        return grid


def as_parameters(values: Any, count: int | None, width: int | None) -> tuple[Array, bool]:
    """Scalars as `(n, p)`, and whether they came as one row. `count` is n, and `width` p."""
    values = as_floats("parameters", values)
    check_finite("parameters", values)
    given = values.shape
    alone = values.ndim == 0 or (values.ndim == 1 and width not in (None, 1))
    if values.ndim < 2:
        values = values.reshape((1, -1) if alone else (-1, 1))
    if alone and count:
        values = values * np.ones((count, 1))
    if values.shape != (count or len(values), width or values.shape[1]) or not values.size:
        raise ValueError(
            f"parameters has shape {given}, but must be ({count or 'n'}, {width or 'p'}): a row "
            "for each function, and a column for each scalar."
        )
    return values, alone


class ToUser(eqx.Module):
    """Calibrates a standardised prediction, and restores its units."""

    outputs: Affine
    calibration: Calibration | None

    def __call__(self, gaussian: Gaussian) -> Gaussian:
        grid, stretch = gaussian.grid, self.outputs.scale
        mean = self.outputs.restore(gaussian.mean)
        if self.calibration is not None:
            latent, noise = gaussian.latent, gaussian.noise_variance * grid.noise_factor[..., None]
            wanted = self.calibration.variance(centred(mean, self.outputs), latent, noise, grid)
            some = latent + noise > 0
            stretch = stretch * safe_sqrt(
                jnp.where(some, wanted / jnp.where(some, latent + noise, 1), 1)
            )
        return replace(gaussian, mean=mean, stretch=stretch)


def centred(functions: Any, outputs: Affine) -> Any:
    """The user's functions with the same shape, but of order one."""
    space = tuple(range(outputs.scale.ndim - 1))
    return (functions - outputs.offset.mean(space)) / outputs.scale.max(space)
