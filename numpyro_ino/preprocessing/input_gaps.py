"""Completing input functions, and how far off that may be. `jit` and `grad` change neither."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.sparse.linalg import cg
from scipy import sparse
from scipy.sparse.linalg import splu

from numpyro_ino.domains.base import Domain
from numpyro_ino.precision import array_module, is_concrete, to_numpy
from numpyro_ino.preprocessing.gaps import completed, regular_energy
from numpyro_ino.pytree import Pytree


class InputGaps(Pytree):
    """How to complete input functions. The training ones and new ones are treated alike.

    In a gap, a function's deviation from the typical one is interpolated. Outside the domain it is
    the typical one. Methods take the domain on which these arrays were `trained`, and the `domain`
    of their arguments.

    Attributes:
        typical: The mean training input, `(1, *trained.shape, channels)`.
        inside: False at the nodes that lie outside the domain, such as land; None if none does.
        causal: Whether a gap holds the last value before it, so that no later one counts.
    """

    typical: Any
    inside: Any
    causal: bool = eqx.field(static=True, default=False)

    @classmethod
    def of(cls, inputs: np.ndarray, inside: np.ndarray | None, grid: Domain) -> "InputGaps":
        """From the training inputs, `(n, *grid.shape, channels)` with NaN for each gap."""
        _check_some_values((known := np.isfinite(inputs)).any(0, keepdims=True))
        if grid.is_causal:
            return cls(np.nanmean(inputs, (0, 1), keepdims=True), None, causal=True)
        filled = completed(np.where(known, inputs, 0), known, grid)
        return cls(filled.mean(0, keepdims=True), inside)

    def fill(
        self, inputs: Any, trained: Domain, domain: Domain, callback: bool = True
    ) -> tuple[Any, Any]:
        """Complete `inputs`, `(n, *domain.shape, channels)` with NaN for each gap.

        Args:
            callback: Whether a compiled program may call SciPy. Otherwise it iterates, slowly.

        Returns:
            The inputs, and where the gaps were; None if it is known that there were none.
        """
        inputs = self.with_outside(inputs, trained, domain)
        xp = array_module(inputs)
        if is_concrete(gaps := to_numpy(xp.isnan(inputs))) and not gaps.any():
            return inputs, None
        typical, known = self._typical(trained, domain), ~gaps & self._inside(trained, domain)
        if is_concrete(known) and not self.causal:
            _check_some_values(known)
        deviations = self._filled(
            xp.where(known, inputs - typical, 0)[..., None], known, domain, callback
        )
        return xp.where(gaps, typical + deviations[..., 0], inputs), gaps

    def errors(
        self, examples: Any, gaps: Any, trained: Domain, domain: Domain, callback: bool
    ) -> Any:
        """What `fill` would miss in complete `examples` `(k, ...)`, if they had these `gaps`.

        Returns:
            `(n, k, *domain.shape, channels)`, for `gaps` `(n, *domain.shape, channels)`.
        """
        xp, known = array_module(examples, gaps), ~gaps & self._inside(trained, domain)
        columns = xp.moveaxis(examples - self._typical(trained, domain), 0, -1)
        filled = self._filled(columns * known[..., None], known, domain, callback)
        return xp.moveaxis((columns - filled) * gaps[..., None], -1, 1)

    def with_outside(self, inputs: Any, trained: Domain, domain: Domain) -> Any:
        """`inputs`, with the typical values at the nodes that lie outside the domain."""
        if self.inside is None:
            return inputs
        parts = self._inside(trained, domain), inputs, self._typical(trained, domain)
        return array_module(parts).where(*parts)

    def _filled(self, values: Any, known: Any, domain: Domain, callback: bool) -> Any:
        return _held(values, known) if self.causal else _least_bent(values, known, domain, callback)

    def _typical(self, trained: Domain, domain: Domain) -> Any:
        return to_numpy(trained.interpolate(self.typical, domain))

    def _inside(self, trained: Domain, domain: Domain) -> Any:
        return True if self.inside is None else mask_on(self.inside, trained, domain)[..., None]


def mask_on(mask: Any, domain: Domain, target: Domain) -> Any:
    """A mask of `domain.shape`, at the nodes of `target`."""
    return to_numpy(domain.interpolate(mask[None, ..., None] * 1.0, target))[0, ..., 0] > 0.5


def _check_some_values(known: np.ndarray) -> None:
    if not (some := known.reshape(len(known), -1, known.shape[-1]).any(1)).all():
        function, channel = np.argwhere(~some)[0]
        raise ValueError(
            f"Channel {channel} of input {function} is NaN throughout. Inputs must be complete "
            "enough to interpolate their gaps: drop that function."
        )


def _held(values: Any, known: Any) -> Any:
    """As `_least_bent`, with the last known value along the first axis; 0 before there is one."""
    xp = array_module(values, known)
    times = xp.where(known, np.arange(known.shape[1])[:, None], 0)
    latest = np.maximum.accumulate(times, 1) if xp is np else jax.lax.cummax(times, 1)
    return xp.take_along_axis(values, latest[..., None], 1)


def _least_bent(values: Any, known: Any, domain: Domain, callback: bool) -> Any:
    """The functions of least curvature through `values` where they are `known`; 0 at those nodes.

    Args:
        values: `(n, *domain.shape, channels, columns)`, which are 0 where they are not known.
        known: `(n, *domain.shape, channels)`.
    """
    shape, energy = values.shape, regular_energy(domain)
    values = values.reshape(shape[0], domain.size, *shape[-2:])
    unknown = ~known.reshape(values.shape[:-1])
    if is_concrete((values, known)):
        by_node = values.swapaxes(0, 1)
        pull = (energy @ by_node.reshape(domain.size, -1)).reshape(by_node.shape).swapaxes(0, 1)
        return _solve_at_gaps(energy, -pull * unknown[..., None], unknown).reshape(shape)
    entries, mask = energy.tocoo(), unknown[..., None]

    def bend(functions: jax.Array) -> jax.Array:
        terms = functions[:, entries.col] * entries.data[:, None, None]
        return jnp.zeros_like(functions).at[:, entries.row].add(terms) * mask

    def matrix(functions: jax.Array) -> jax.Array:
        return bend(functions * mask) + functions * ~mask

    def solve(_: Any, right: jax.Array) -> jax.Array:
        if not callback:
            return cg(matrix, right, tol=1e-14, maxiter=100 * domain.size)[0]
        result = jax.ShapeDtypeStruct(right.shape, right.dtype)
        on_host = partial(_solve_at_gaps, energy)
        return jax.pure_callback(on_host, result, right, unknown, vmap_method="sequential")

    def solution(values: jax.Array) -> jax.Array:
        return jax.lax.custom_linear_solve(matrix, -bend(values), solve, symmetric=True)

    return jax.lax.cond(unknown.any(), solution, jnp.zeros_like, values).reshape(shape)


def _solve_at_gaps(energy: sparse.csr_array, right: Any, unknown: Any) -> np.ndarray:
    """Solve with `energy` among the `unknown` nodes, `(n, m, channels)`. Others keep `right`."""
    solution, unknown = np.array(right), np.asarray(unknown)
    for function, channel in np.argwhere(unknown.any(1)):
        nodes, columns = unknown[function, :, channel], solution[function, :, channel]
        columns[nodes] = splu(energy[nodes][:, nodes].tocsc()).solve(columns[nodes])
    return solution
