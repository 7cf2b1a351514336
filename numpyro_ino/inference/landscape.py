"""A model's posterior as a function of one unconstrained vector: its modes and their curvature."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.infer.util import potential_energy

from numpyro_ino.checks import check_precision
from numpyro_ino.solvers.threads import single_threaded_blas

# Energies are in nats, so these hold for any model.
_NEGLIGIBLE_GAIN = 2e-3
_PATIENCE = 4
# A slope, for each standard deviation of a mode nearby, that leaves a negligible gain.
_NEGLIGIBLE_SLOPE = 0.05
_PRIOR_DRAWS = 63

# A position, and its energy.
End = tuple[np.ndarray, float]


@dataclass(frozen=True)
class Mode:
    """A local minimum of the energy. `root` times standard normals gives Laplace's offsets."""

    position: np.ndarray
    energy: float
    root: np.ndarray

    def distance(self, position: np.ndarray) -> float:
        """In standard deviations."""
        return float(np.linalg.norm(np.linalg.solve(self.root, position - self.position)))


class Landscape:
    """The energy, −log posterior, over the latent sites in sorted order. It compiles once.

    Args:
        data: Further arguments of the model: arrays, which may be replaced by others like them.

    Attributes:
        on_gradient: Called after each one, for a display of progress.
        params: The names of the model's `numpyro.param` sites, which stay as they are.
    """

    def __init__(
        self, model: Callable, args: tuple, kwargs: Mapping[str, Any], seed: int, data: tuple = ()
    ) -> None:
        check_precision()
        self.rng, self.data = np.random.default_rng(seed), data
        self.on_gradient: Callable[[], object] = lambda: None

        def prior_draw(key: jax.Array) -> dict[str, jax.Array]:
            sites = handlers.trace(handlers.seed(model, key)).get_trace(*args, *data, **kwargs)
            return _unconstrained(sites)

        # Concrete values let the model's own checks speak before anything is traced.
        sites = handlers.trace(handlers.seed(model, seed)).get_trace(*args, *data, **kwargs)
        self.params = [name for name, site in sites.items() if site["type"] == "param"]
        first = _unconstrained(sites)
        self.unravel: Callable = ravel_pytree(first)[1]
        keys = jax.random.split(jax.random.key(seed), _PRIOR_DRAWS)
        self._draws = np.asarray(
            jax.jit(jax.vmap(lambda key: ravel_pytree(prior_draw(key))[0]))(keys), float
        )

        def energy(position: jax.Array, data: tuple) -> jax.Array:
            return potential_energy(model, args + data, kwargs, self.unravel(position))

        self._energy, self._evaluate = jax.jit(energy), jax.jit(jax.value_and_grad(energy))

    @property
    def size(self) -> int:
        return self._draws.shape[1]

    def __call__(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        """The energy and its gradient; infinite and zero where either is not finite."""
        energy, gradient = (np.asarray(x, float) for x in self._evaluate(position, self.data))
        self.on_gradient()
        if np.isfinite(energy) and np.isfinite(gradient).all():
            return float(energy), gradient
        return np.inf, np.zeros(self.size)

    def energy(self, position: np.ndarray) -> float:
        """The energy alone, which is cheaper but compiles apart."""
        energy = float(self._energy(position, self.data))
        return energy if np.isfinite(energy) else np.inf

    def starts(self, count: int) -> list[np.ndarray]:
        """The prior's median, then its draws in opposite pairs, all of finite energy."""
        median = np.median(self._draws, axis=0)
        found: list[np.ndarray] = []
        opposite = (median + sign * (draw - median) for draw in self._draws for sign in (1, -1))
        for position in (median, *opposite):
            if len(found) < count and np.isfinite(self(position)[0]):
                found.append(position)
        if not found:
            raise ValueError(
                "The log density is not finite at any of the prior's draws. Usually the covariance "
                "is singular: give noise a floor, as in LogUniform(1e-4, 1), and data of order one."
            )
        return found

    # SciPy's optimiser would wake BLAS's threads, which then spin while the model needs the cores.
    @single_threaded_blas()
    def descend(
        self,
        start: np.ndarray,
        root: np.ndarray | None = None,
        steps: int = 300,
        flat: float = 1e-4,
    ) -> End:
        """Run L-BFGS, in the coordinates that `root` whitens, until the energy stops falling.

        It also stops where no slope in those coordinates is above `flat`.
        """
        from scipy.optimize import minimize

        if not self.size:
            return start, self(start)[0]
        basis = np.eye(self.size) if root is None else root
        best, (lowest, slope), history = start, self(start), [np.inf] * _PATIENCE

        def objective(step: np.ndarray, origin: np.ndarray) -> tuple[float, np.ndarray]:
            nonlocal best, lowest, slope
            position = origin + basis @ step
            energy, gradient = (lowest, slope) if np.array_equal(position, best) else self(position)
            if energy < lowest:
                best, lowest, slope = position, energy, gradient
            # The line search backs away from a finite wall, but gives up at an infinite one.
            return min(energy, lowest + 1e3 * (1 + abs(lowest))), gradient @ basis

        def stop_if_flat(_: np.ndarray) -> None:
            history.append(lowest)
            if history[-1 - _PATIENCE] - lowest < _NEGLIGIBLE_GAIN or len(history) > steps:
                raise StopIteration

        before = np.inf
        # Curvature learnt far from the mode misleads near it, so start afresh until nothing gains.
        while before - lowest > 1 and len(history) <= steps:
            before = lowest
            minimize(
                objective,
                np.zeros(self.size),
                args=(best,),
                jac=True,
                method="L-BFGS-B",
                callback=stop_if_flat,
                options={"maxcor": 30, "ftol": 0, "gtol": flat, "maxls": 12},
            )
        return best, lowest

    def curvature(self, position: np.ndarray, probe: np.ndarray | None = None) -> np.ndarray:
        """A root of the inverse Hessian, from differences of gradients along `probe`'s columns.

        No direction is let be wider than the prior, which floors the eigenvalues.
        """
        low, high = np.quantile(self._draws, [0.16, 0.84], axis=0)
        width = np.where(high > low, (high - low) / 2, 1)
        probe = np.diag(1e-3 * width) if probe is None else probe
        changes = [(self(position + step)[1] - self(position - step)[1]) / 2 for step in probe.T]
        inner, inverse = np.array(changes) @ probe, np.linalg.inv(probe) * width
        values, vectors = np.linalg.eigh(inverse.T @ (inner + inner.T) @ inverse / 2)
        return width[:, None] * vectors / np.sqrt(np.maximum(np.abs(values), 1))

    def polish(self, position: np.ndarray) -> Mode:
        """Converge on the mode near `position`, and take the curvature at the posterior's scale."""
        if not self.size:
            return Mode(position, self(position)[0], np.eye(0))
        root = self.curvature(position)
        position, energy = self.descend(position, root)
        return Mode(position, energy, self.curvature(position, root / 4))

    def follow(self, mode: Mode, curvature: bool) -> Mode:
        """The mode near that of a similar landscape, whose root it keeps unless `curvature`."""
        position, energy = self.descend(mode.position, mode.root, flat=_NEGLIGIBLE_SLOPE)
        renew = curvature and self.size
        root = self.curvature(position, mode.root / 4) if renew else mode.root
        return Mode(position, energy, root)

    def search(self, starts: Iterable[np.ndarray], steps: int = 300) -> list[End]:
        """Where the descent from each start ends, the lowest first."""
        return sorted((self.descend(x, steps=steps) for x in starts), key=lambda end: end[1])

    def modes(self, ends: list[End]) -> tuple[Mode, Mode | None]:
        """The best mode among `ends`, and another that holds comparable mass, if there is one."""
        best = self.polish(ends[0][0])
        for position, energy in ends[1:]:
            if energy < best.energy + 20 and best.distance(position) > 4:
                best, other = sorted((best, self.polish(position)), key=lambda mode: mode.energy)
                path = np.linspace(best.position, other.position, 7)[1:-1]
                barrier = max(self(point)[0] for point in path) - other.energy
                if other.energy < best.energy + 10 and barrier > 2:
                    return best, other
        return best, None

    def safe_spread(self, mode: Mode) -> float:
        """The fraction of Laplace's offsets at which they stay inside the posterior's bulk."""
        offsets, spread = self.rng.normal(size=(6, self.size)) @ mode.root.T, 1.0
        limit = mode.energy + 2 * self.size + 10
        while spread > 0.01 and any(self(mode.position + spread * x)[0] > limit for x in offsets):
            spread /= 2
        return spread


def _unconstrained(sites: Mapping[str, Any]) -> dict[str, jax.Array]:
    values = {}
    for name, site in sites.items():
        if site["type"] == "sample" and not site["is_observed"]:
            if site["fn"].support.is_discrete:
                raise ValueError(
                    f"Site {name!r} is discrete, so the posterior has no curvature. Sum it out, "
                    "or use numpyro.infer.NUTS(model)."
                )
            values[name] = biject_to(site["fn"].support).inv(site["value"])
    return values
