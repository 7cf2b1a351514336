"""Following one record: its mean path, and sampled paths about that.

The mean path runs on its own outputs. A sampled one has its own weights, its own noise at each
step, and its own unknown past. The loop carries those forward by its slopes along the mean path,
which costs a few products for each path where the operator itself would cost thousands.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.covariance.windows import windows_at
from numpyro_ino.linalg.matrices import safe_sqrt
from numpyro_ino.pytree import Pytree

# So many steps are evaluated together, once the mean path is known.
STRETCH = 32
# A loop has run away at this many times the largest training output, for inputs of the same size.
_RUNAWAY = 30


class Step(NamedTuple):
    """The operator for one step.

    Attributes:
        cross: From windows `(channels, lags, count)`: their covariance `(points, count)` with the
            inducing values, and their own variance.
        whitener: `(points, points)`, which makes the first into features of variance 1.
    """

    cross: Callable[[Array], tuple[Array, Array]]
    whitener: Array
    lags: int


class Loop(Pytree):
    """What is fed back, and what is known of the start.

    Attributes:
        fed_back: As in `Recurrent`.
        histories: `(channels, lags, paths)`, windows that may have come before; None for zeros.
        noise_variance: That of each step's innovation.
        largest_output, largest_input: Among the training values.
    """

    fed_back: tuple[int, ...] = eqx.field(static=True)
    histories: Array | None
    noise_variance: Array
    largest_output: Array
    largest_input: Array

    def follow(
        self, step: Step, inputs: Array, weights: Array, changes: Array, key: Array | None
    ) -> tuple[Array, Array]:
        """The mean `(m, out)`, which is NaN once it has run away; and paths' deviations from it.

        Args:
            inputs: `(m, channels)`.
            weights, changes: `(points, out)`, and each path's change, `(points, out, paths)`.
            key: For each path's noise. With None, the paths differ by their weights alone.
        """
        size, unknown = len(inputs), jnp.isnan(inputs[:, self._channels])
        complete, ran_away = self._closed(step, inputs, weights)
        # Whether each output is fed back to the next step, or replaced by a known one.
        free = jnp.concatenate([unknown[1:], unknown[-1:]])
        starts = STRETCH * jnp.arange(-(-size // STRETCH))

        def stretch(recent: Array, start: Array) -> tuple[Array, tuple[Array, Array]]:
            times = jnp.minimum(start + np.arange(STRETCH), size - 1)
            windows = windows_at(complete, times, times, 1, step.lags)
            cross, back, prior = jax.vjp(step.cross, windows, has_aux=True)
            slopes = jax.vmap(lambda x: back(x[:, None] + 0 * cross)[0])(weights.T)
            drive, fresh = jnp.einsum("pt,pos->tos", cross, changes), jnp.zeros(())
            if key is not None:
                normals = jax.random.normal(jax.random.fold_in(key, start), (2, *drive.shape))
                unexplained = prior - jnp.sum((step.whitener @ cross) ** 2, 0)
                drive += safe_sqrt(unexplained)[:, None, None] * normals[0]
                drive += self._from_the_past(slopes, start, unknown[0], drive.shape[-1])
                fresh = jnp.sqrt(self.noise_variance) * normals[1]
            if self.fed_back:
                items = slopes[:, self._channels].T, drive, fresh + 0 * drive, free[times]
                recent, drive = jax.lax.scan(self._carry, recent, items)
            return recent, (cross.T @ weights, drive)

        recent = jnp.zeros((step.lags, len(self.fed_back), changes.shape[-1]))
        results = jax.lax.scan(stretch, recent, starts)[1]
        mean, deviations = (x.reshape(-1, *x.shape[2:])[:size] for x in results)
        return jnp.where(ran_away[:, None], np.nan, mean), deviations

    @property
    def _channels(self) -> np.ndarray:
        return np.array(self.fed_back, int)

    def _closed(self, step: Step, inputs: Array, weights: Array) -> tuple[Array, Array]:
        """`inputs` with the mean path in place of NaN, and from which step on it has run away."""
        given, unknown = jnp.nan_to_num(inputs), jnp.isnan(inputs)
        if not self.fed_back:
            return given, jnp.zeros(len(inputs), bool)
        larger = jax.lax.cummax(jnp.abs(jax.lax.stop_gradient(given)).max(1)) / self.largest_input
        limits = _RUNAWAY * self.largest_output * jnp.maximum(larger, 1)

        def advance(state: tuple[Array, Array], item: tuple) -> tuple[tuple, tuple]:
            (window, output), (now, missing, limit) = state, item
            now = jnp.where(missing, now.at[self._channels].set(output), now)
            window = jnp.concatenate([now[:, None], window[:, :-1]], 1)
            output = step.cross(window[..., None])[0][:, 0] @ weights
            return (window, jnp.clip(output, -limit, limit)), (now, jnp.abs(output).max() > limit)

        start = jnp.zeros((inputs.shape[1], step.lags)), jnp.zeros(len(self.fed_back))
        complete, beyond = jax.lax.scan(advance, start, (given, unknown, limits))[1]
        return complete, jnp.cumsum(beyond) > 0

    def _carry(self, recent: Array, item: tuple[Array, ...]) -> tuple[Array, Array]:
        """One step of the paths. `recent` is `(lags, out, paths)`, their deviations so far."""
        slopes, drive, noise, free = item
        # Where nearby paths part for good, they still stay within the outputs' range.
        limit = 2 * self.largest_output
        now = jnp.clip(drive + jnp.einsum("aco,acs->os", slopes, recent), -limit, limit)
        return jnp.concatenate([((now + noise) * free[:, None])[None], recent[:-1]]), now

    def _from_the_past(self, slopes: Array, start: Array, unknown: Array, paths: int) -> Array:
        """What `histories` add to the steps from `start` on, `(steps, out, paths)`."""
        out, channels, lags, steps = slopes.shape
        if (histories := self.histories) is None:
            return jnp.zeros((steps, out, paths))
        # A record's first window holds its first input, but no output of its own yet.
        first = jnp.ones(channels, int).at[self._channels].set(~unknown * 1)

        def moved() -> Array:
            before = np.arange(lags)[:, None] - start - np.arange(steps)
            held = histories.shape[1]
            past = histories[:, jnp.clip(before, 0, held - 1)][
                ..., np.arange(paths) % histories.shape[2]
            ]
            outside = (before >= first[:, None, None]) & (before < held)
            return jnp.einsum("ocat,cats->tos", slopes * outside, past)

        return jax.lax.cond(start < lags, moved, lambda: jnp.zeros((steps, out, paths)))
