"""A first layer that reads each input as a whole, through a metric that can be learnt."""

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from numpyro_ino.checks import as_floats, as_inputs, as_parameters, check_domain
from numpyro_ino.covariance.expansions import Expansion
from numpyro_ino.covariance.forms import Features, Form, Lags
from numpyro_ino.covariance.structure import CovarianceMap, Separability, Structure
from numpyro_ino.covariance.tangent import Kernels, TangentMap
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.grid import SCALARS, Grid
from numpyro_ino.domains.space import Space
from numpyro_ino.domains.symmetry import Group
from numpyro_ino.kernels import twins
from numpyro_ino.kernels.base import Kernel
from numpyro_ino.kernels.parameters import PerAxis, Scalar, check_variance, parameter, show
from numpyro_ino.kernels.twins import Slot, Twin
from numpyro_ino.linalg.matrices import fewest_columns, reciprocal, safe_sqrt
from numpyro_ino.precision import array_module
from numpyro_ino.pytree import Pytree

# So many principal components are whitened. One with less than this share is a rounding error.
_MOST_COMPONENTS, _LEAST_SHARE = 128, 1e-12
# Beyond its examples, a warp gets at most so many times as steep as at the last of them. It is
# straight anyway below the least of them over so many.
_STEEPEST, _LOWEST = 3, 20


class PrincipalComponents(Pytree):
    """Those of some input functions on `grid`, each channel over its own standard deviation.

    Attributes:
        centre, scale: `(nodes, channels)` and `(channels,)`. The shares then add up to 1.
        directions: `(components, nodes · channels)`, orthonormal or zero.
        shares: `(components,)`, each one's share of the variance.
    """

    grid: Domain = eqx.field(static=True)
    centre: Any
    scale: Any
    directions: Any
    shares: Any

    @classmethod
    def of(cls, functions: Any, grid: Domain) -> "PrincipalComponents":
        """From `functions` `(n, *grid.shape, channels)`, which may have no channels."""
        xp, count = array_module(functions), len(functions)
        values = functions.reshape(count, grid.size, functions.shape[-1])
        values = values if xp is np else jax.lax.stop_gradient(values)
        spread = xp.sqrt(values.var(0).mean(0))
        varies = spread > 1e-14 * xp.abs(values).max((0, 1), initial=0)
        scale = xp.where(varies, spread, 1) * xp.sqrt(grid.size * xp.maximum(varies.sum(), 1))
        flat = ((values - values.mean(0)) / scale).reshape(count, -1) / count**0.5
        kept = slice(min(*flat.shape, _MOST_COMPONENTS))
        wide = flat.shape[1] > count
        shares, vectors = xp.linalg.eigh(flat @ flat.T if wide else flat.T @ flat)
        shares, directions = shares[::-1][kept], vectors.T[::-1][kept]
        if wide:
            directions = directions @ flat / xp.sqrt(xp.maximum(shares, _LEAST_SHARE))[:, None]
        real = shares > _LEAST_SHARE
        return cls(grid, values.mean(0), scale, directions * real[:, None], shares * real)

    def split(self, functions: Any) -> tuple[Any, Any]:
        """The scores `(n, components)` of `(n, nodes, channels)`, and what those leave of it."""
        flat = ((functions - self.centre) / self.scale).reshape(len(functions), -1)
        scores = flat @ self.directions.T
        return scores, flat - scores @ self.directions

    def compressed(self, functions: np.ndarray) -> tuple["PrincipalComponents", np.ndarray]:
        """The same inner products among `functions`, from a few scalars `(n, k)` for each."""
        scores, rest = self.split(functions.reshape(len(functions), *self.centre.shape))
        scalars = np.concatenate([scores, fewest_columns(rest)], 1)
        width = scalars.shape[1]
        own = np.zeros((1, width)), np.ones(width), np.eye(len(self.shares), width)
        return PrincipalComponents(SCALARS, *own, self.shares), scalars


class Metric(Kernel):
    """A random linear function of the whole input. It is constant in space, as `MaternPool` is.

    Its covariance is an inner product, which its examples centre and scale. `Cos` after it gives a
    Matérn kernel in the distance between two inputs.

    Args:
        inputs, grid, parameters: The examples, usually the training runs. `grid` is where the
            operator reads its inputs: its `grid`, or an `input_grid` on another domain.
        variance: What the examples' functions give it, on average.
        whitening, floor: The principal component with a share s of the functions' variance counts
            (s + floor²)^(−whitening) times. 0 leaves the inner product as it is, and 1 whitens it.
        weights: Those of the parameters, which are warped and then standardised: `(p,)`, or
            `(out_channels, p)` to give each output channel a metric of its own.
        exponents: Of each parameter's Box–Cox warp: 1 is none, and 0 the logarithm. It is about 0
            if the examples have one sign, and otherwise about a point one range below them.

    Examples:
        >>> from numpyro_ino import Cos, InfiniteNO, Linear
        >>> p = np.array([[0.1, 3.0], [1.0, 2.0], [10.0, 5.0]])
        >>> kernel = Metric(None, None, p, weights=[1.0, 0.2], exponents=0.0) >> Cos() >> Linear()
        >>> InfiniteNO(kernel, None, None, parameters=p).variance.round(9).tolist()
        [1.0, 1.0, 1.0]
    """

    components: PrincipalComponents
    examples: Any
    variance: Scalar
    whitening: Scalar
    floor: Scalar
    weights: Any
    exponents: Any
    out_channels: int | None = eqx.field(static=True)

    integrates: ClassVar[bool] = True

    def __init__(
        self,
        inputs: ArrayLike | None,
        grid: Domain | None,
        parameters: ArrayLike | None = None,
        *,
        variance: Scalar = 1,
        whitening: Scalar = 0,
        floor: Scalar = 0.01,
        weights: ArrayLike | PerAxis = 1,
        exponents: PerAxis = 1,
    ) -> None:
        if inputs is None and parameters is None:
            raise ValueError("Metric needs examples: give it inputs, parameters or both.")
        check_domain(grid := SCALARS if grid is None else grid)
        functions: Any = None if inputs is None else as_inputs("inputs", inputs, grid)
        if parameters is None:
            self.examples = np.zeros((len(functions), 0))
        else:
            count = None if functions is None else len(functions)
            self.examples = as_parameters(parameters, count, None)[0]
        if functions is None:
            functions = np.zeros((len(self.examples), *grid.shape, 0))
        self.components = PrincipalComponents.of(functions, grid)
        self.variance = check_variance(variance)
        self.whitening = parameter("whitening", whitening, "zero or more, and finite")
        self.floor = parameter("floor", floor, "positive and finite")
        width, weights = self.examples.shape[1], as_floats("weights", weights)
        self.out_channels = len(weights) if weights.ndim == 2 else None
        for name, shape in (("weights", weights.shape[-1:]), ("exponents", np.shape(exponents))):
            if shape not in ((), (width,)) or weights.ndim > 2:
                raise ValueError(
                    f"{name} must be one number, or one for each of {width} parameters."
                )
        flat = parameter("weights", weights.ravel(), "finite", vector_over="parameter")
        self.weights = flat.reshape(weights.shape)
        self.exponents = parameter("exponents", exponents, "finite", vector_over="parameter")

    @property
    def own_channels(self) -> int | None:
        return self.out_channels

    def for_channel(self, index: Array) -> "Metric":
        if self.out_channels is None:
            return self
        own = object.__new__(Metric)  # whose constructor would analyse the examples again
        vars(own).update(vars(self), weights=jnp.asarray(self.weights)[index], out_channels=None)
        return own

    def structure(self, incoming: Structure, space: Space) -> Structure:
        grid, width = self.components.grid, self.examples.shape[-1]
        if incoming.channels is None:
            raise ValueError(f"{self} reads the inputs themselves, so it must start a branch.")
        given = (channels := self.components.scale.shape[-1]) + width
        if incoming.channels != given:
            raise ValueError(
                f"{self} has examples with {channels} channels and {width} parameters, but is "
                f"given {incoming.channels} in all. Give it the operator's inputs and parameters."
            )
        own = grid.torus.shape if isinstance(grid, Grid) else grid.shape
        if len(own) != space.ndim or np.any(np.mod(space.shape, own)):
            raise ValueError(f"{self} has examples on {grid}. Give it the operator's own grid.")
        return Structure(stationary=True, gaussian=True)

    def separability(self, incoming: Separability) -> Separability:
        return Separability.CONSTANT

    def is_invariant(self, group: Group) -> bool:
        return not self.components.scale.shape[-1]

    def bind(self, diagonal: Form) -> CovarianceMap:
        assert isinstance(diagonal, Features | Expansion)
        values = diagonal.values if isinstance(diagonal, Features) else diagonal.left
        scaled = jnp.swapaxes(values, 0, -1) * safe_sqrt(len(diagonal.weights) * diagonal.weights)
        space, parts = self.space_after(diagonal.space), self.features(scaled)
        inner = partial(jnp.einsum, "t...,t...->...")

        def level(form: Form) -> Form:
            terms = (gain * form.pairs.combine(inner, x.T, x.T) for gain, x in parts if x.size)
            return Lags(space, form.pairs, sum(terms, jnp.zeros(()))[(None,) * space.ndim])

        return level

    def bind_tangent(self, diagonal: Form) -> TangentMap:
        step = self.bind(diagonal)
        return lambda kernels: Kernels(output := step(kernels.covariance), output)

    def twin(self, slot: Slot, key: Array) -> Twin:
        example = jax.ShapeDtypeStruct((1, *slot.space.shape, slot.fan_in), float)
        count = sum(x.shape[1] for _, x in jax.eval_shape(self.features, example))
        return twins.Readout(replace(slot, fan_in=count).normal(key, count), twins.Fixed(self))

    def features(self, values: Array) -> list[tuple[Any, Array]]:
        """Gains and arrays `(n, k)`, whose weighted inner products add up to the covariance.

        Args:
            values: `(n, *space.shape, channels)`: the inputs where the layers read them.
        """
        if self.out_channels is not None:
            raise ValueError(
                f"{self} has a covariance for each output channel. Give it one row of weights."
            )
        components, channels = self.components, self.components.scale.shape[-1]
        values = _at_own_nodes(values, components.grid)
        scores, rest = components.split(values[..., :channels])
        gains = (components.shares + self.floor**2) ** -self.whitening
        unit = self.variance * reciprocal(jnp.sum(gains * components.shares))
        # The last node is on no wall that a symmetry would blank.
        scalars = values[:, -1, channels : channels + self.examples.shape[-1]]
        return [
            (unit, scores * jnp.sqrt(gains)),
            (unit * self.floor ** (-2 * self.whitening), rest),
            (1.0, self.weights * _warped(scalars, self.examples, self.exponents)),
        ]

    def __repr__(self) -> str:
        names = ["variance", "whitening", "floor"] * bool(self.components.scale.shape[-1])
        names += ["weights", "exponents"] * bool(self.examples.shape[-1])
        return f"Metric(..., {', '.join(f'{x}={show(getattr(self, x))}' for x in names)})"


def _at_own_nodes(values: Array, grid: Domain) -> Array:
    """`(n, grid.size, channels)`. A torus may be finer, and runs on beyond the grid's walls."""
    for position, axis in enumerate(grid.axes if isinstance(grid, Grid) else (), start=1):
        stride = values.shape[position] // axis.circle_size
        values = jnp.take(values, np.arange(axis.size) % axis.circle_size * stride, position)
    return values.reshape(len(values), grid.size, -1)


def _warped(scalars: Array, examples: Any, exponents: Any) -> Array:
    """Box–Cox warps of `scalars` `(n, p)`, which the `examples` standardise."""
    sign = jnp.where(examples.max(0) < 0, -1, 1)
    low, span = (sign * examples).min(0), jnp.ptp(examples, 0)
    origin = jnp.where(low > 0, 0, low - jnp.where(span > 0, span, 1))
    unit = jnp.exp(jnp.log(sign * examples - origin).mean(0))
    # Beyond these knees it goes on straight, so that no new value is thrown far out.
    steepening = jnp.abs(exponents - 1) / np.log(_STEEPEST)
    below = 1 / jnp.maximum((exponents < 1) * steepening, 1 / np.log(_LOWEST))
    above = 1 / jnp.maximum((exponents > 1) * steepening, 1e-2)
    knees = (low - origin) / unit * jnp.exp(-below), (low + span - origin) / unit * jnp.exp(above)

    def warp(values: Array) -> Array:
        values = (sign * values - origin) / unit
        logarithm = jnp.log(inside := jnp.clip(values, *knees))
        tiny = jnp.abs(power := exponents * logarithm) < 1e-6
        ratio = jnp.where(tiny, 1 + power / 2, jnp.expm1(power) / jnp.where(tiny, 1, power))
        return logarithm * ratio + (values - inside) * inside ** (exponents - 1)

    own = warp(examples)
    return (warp(scalars) - own.mean(0)) * (span > 0) * reciprocal(safe_sqrt(own.var(0)))
