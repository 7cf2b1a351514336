"""A neural operator of finite width, drawn from a kernel's prior."""

import equinox as eqx
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from numpyro_ino.checks import as_floats, as_inputs, check_count, check_domain, check_key
from numpyro_ino.covariance.layers import checked_structure, space_of
from numpyro_ino.domains.action import Action, averaged
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.grid import Grid, as_grid
from numpyro_ino.domains.symmetry import Group
from numpyro_ino.domains.timeline import Timeline
from numpyro_ino.kernels.base import Kernel, check_kernel
from numpyro_ino.kernels.twins import Slot, Twin, Whitened


class FiniteNO(eqx.Module):
    """One random operator with `kernel`'s prior. As `width` grows, it tends to that process.

    Its only leaves are its weights, all real, so it passes through `jit`, `vmap`, `grad` and Optax
    as it is. Variances, lengthscales and ν set the weights' first values. Slopes, radii and
    `Scale`'s factors stay fixed; if one is traced, call the operator inside the same trace.

    Args:
        width: The number of channels of every hidden layer.
        in_channels: The number of channels of the inputs.
        out_channels: That of the outputs. By default they have no channel axis.
        parameterization: With `"ntk"` the leaves are standard normal, and the prior's scales are
            fixed factors. A key gives the same operator either way, but only then does gradient
            descent follow `kernel.tangent()` and `gradient_flow`.
        key: A JAX random key. For many operators, use `jax.vmap` over keys.

    Examples:
        >>> import jax, numpy as np
        >>> from numpyro_ino import FourierConv, Linear, ReLU
        >>> kernel = FourierConv(3, 1 / 7) + Linear() >> ReLU() >> Linear()
        >>> operator = FiniteNO(kernel, Grid(16), 100, key=jax.random.key(0))
        >>> operator(np.ones((5, 16))).shape
        (5, 16)
    """

    body: Twin
    grid: Domain = eqx.field(static=True)
    width: int = eqx.field(static=True)
    in_channels: int = eqx.field(static=True)
    out_channels: int | None = eqx.field(static=True)
    group: Group | None = eqx.field(static=True)
    is_causal: bool = eqx.field(static=True)

    def __init__(
        self,
        kernel: Kernel,
        grid: Domain,
        width: int,
        *,
        in_channels: int = 1,
        out_channels: int | None = None,
        parameterization: str = "standard",
        key: Array,
    ) -> None:
        check_kernel(kernel)
        check_domain(grid)
        check_key(key)
        if parameterization not in ("standard", "ntk"):
            raise ValueError(
                f'parameterization must be "standard" or "ntk", not {parameterization!r}.'
            )
        kernel, grid = kernel.on_domain(grid)
        self.grid, self.is_causal = grid, bool(kernel.causal_layers)
        self.width = check_count("width", width, hint=" For infinite width, use InfiniteNO.")
        self.in_channels = check_count("in_channels", in_channels)
        self.out_channels = (
            None if out_channels is None else check_count("out_channels", out_channels)
        )
        self.group = kernel.averaged_over
        if self.group:
            Action.on(grid).check(self.group)
            self.group.check_channels("inputs", self.in_channels)
            self.group.check_channels("outputs", self.out_channels or 1)
        space = Timeline.of(as_grid(grid)) if self.is_causal else space_of(grid)
        checked_structure(kernel, self.in_channels, space, grid)
        walls = sum(axis.walled for axis in as_grid(grid).axes) if self._on_torus else 0
        slot = Slot(space, self.width, self.in_channels * 2**walls, self.out_channels or 1)
        whitened = parameterization == "ntk"
        self.body = Whitened.draw(kernel, slot, key) if whitened else kernel.twin(slot, key)

    def __call__(self, inputs: ArrayLike) -> Array:
        """Map `(n, *grid.shape[, in_channels])` to `(n, *grid.shape[, out_channels])`.

        For one function, leave out the first axis of both.
        """
        values = as_floats("inputs", inputs)
        single = self._is_one_function(values.shape)
        values = as_inputs("inputs", values[None] if single else values, self.grid)
        if values.shape[-1] != self.in_channels:
            raise ValueError(
                f"inputs has {values.shape[-1]} channels, but the operator was built for "
                f"{self.in_channels}. Build it with in_channels={values.shape[-1]}."
            )
        values = jnp.asarray(values)
        outputs = (
            averaged(self._apply, self.group, self.grid, values)
            if self.group
            else self._apply(values)
        )
        outputs = outputs[..., 0] if self.out_channels is None else outputs
        return outputs[0] if single else outputs

    @property
    def _on_torus(self) -> bool:
        return isinstance(self.grid, Grid) and not self.is_causal

    def _apply(self, inputs: Array) -> Array:
        if self._on_torus:
            grid = as_grid(self.grid)
            return grid.fold(self.body(grid.extend(inputs)), first=1)
        return self.body(inputs) * ~self.grid.fixed[..., None]

    def _is_one_function(self, shape: tuple[int, ...]) -> bool:
        if self.in_channels == 1 and shape[1:] == self.grid.shape:
            return False
        return shape in (self.grid.shape, (*self.grid.shape, self.in_channels))
