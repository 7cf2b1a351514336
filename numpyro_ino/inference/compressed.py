"""The likelihoods of `Components` and `Weights`, from data that are compressed once, with no loss.

With a `Metric`, the first depends on the inputs and the outputs only through their inner products
between runs, so n numbers can stand for each function. The second needs only those between lags.
"""

from dataclasses import replace
from typing import Any, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_ino.checks import split_channels
from numpyro_ino.compiling import jit
from numpyro_ino.covariance.operator import ENTRY_WORK
from numpyro_ino.device import relative_speed
from numpyro_ino.distributions.arguments import as_observed
from numpyro_ino.distributions.ensemble import Ensemble
from numpyro_ino.distributions.process import Process
from numpyro_ino.domains.grid import SCALARS
from numpyro_ino.kernels import Metric
from numpyro_ino.kernels.metric import PrincipalComponents
from numpyro_ino.linalg.matrices import fewest_columns
from numpyro_ino.precision import to_numpy
from numpyro_ino.pytree import Pytree
from numpyro_ino.solvers.components.solver import Components, independent_columns
from numpyro_ino.solvers.weights import Statistics, Weights

# A density takes about so many times n³ operations.
_CUBES = 12


class Compressed(Pytree):
    """The density of the functions in `rows`.

    Attributes:
        components, inputs: What stands for those of each `Metric`, and the scalars that it reads.
        columns, weights: For each channel set, the arguments of `Components.composite`.
    """

    rows: Any
    components: PrincipalComponents
    inputs: Any
    columns: Any
    weights: Any

    @classmethod
    def of(cls, data: Ensemble, rows: np.ndarray) -> "Compressed":
        """From one draw of a process whose data can be compressed."""
        process, sets = (
            jax.tree.map(lambda x: x[0], data.processes),
            data.abstract_process.channel_sets,
        )
        own = _components(process)[0]
        functions, scalars = split_channels(process.inputs[rows], process.parameters)
        components, inputs = own.compressed(
            np.zeros((len(rows), 0)) if functions is None else functions
        )
        inputs = inputs if scalars is None else np.concatenate([inputs, scalars], 1)

        seen = data.observed.any(0)
        values = np.where(seen, data.outputs[0] - process.loc, 0)[rows]
        values, counts = values.reshape(len(rows), -1, sets).T, seen.reshape(-1, sets).sum(0)
        columns = fewest_columns(values.mT)
        columns *= np.sqrt(columns.shape[-1] / np.maximum(counts, 1))[:, None, None]
        return cls(
            rows, components, inputs, columns, np.array([*map(independent_columns, columns)])
        )

    def __call__(self, process: Process, outputs: Array) -> Array:
        solver, noise = process.solver, jnp.asarray(process.noise)
        assert isinstance(solver, Components)
        small = replace(
            process,
            kernel=jax.tree.map(self._stand_in, process.kernel, is_leaf=_is_components),
            inputs=self.inputs,
            noise=(noise[self.rows] if len(noise) > 1 else noise).reshape(-1, noise.shape[-1]),
            domain=SCALARS,
            input_domain=None,
            **as_observed(None, (), SCALARS),
        )
        stacked = small.noise_by_set(small.channels()), self.columns, self.weights
        return small.map_sets(lambda covariance, x: solver.composite(covariance, *x), stacked).sum()

    def _stand_in(self, node: Any) -> Any:
        return self.components if _is_components(node) else node


class Summed(Pytree):
    """The density of a linear filter, from each channel set's `statistics`.

    Attributes:
        varying: `(sets, channels)`, false for those that do not count.
    """

    statistics: Statistics
    varying: Any

    @classmethod
    def of(cls, data: Ensemble, varying: np.ndarray) -> "Summed":
        """From one draw of a process whose data can be compressed."""
        statistics = to_numpy(_statistics(data))
        return cls(statistics, varying.reshape(statistics.unexplained.shape))

    @staticmethod
    def work(process: Process) -> float:
        """The operations of one density."""
        rank = Weights().rank(process.covariance)
        return process.channel_sets * rank**2 * (_CUBES * rank + ENTRY_WORK) / relative_speed()

    def __call__(self, process: Process, outputs: Array) -> Array:
        levels = process.noise_by_set(process.channels()).ravel()
        densities = cast(Weights, process.solver).densities
        values = process.map_sets(lambda own, x: densities(own, *x), (self.statistics, levels))
        return jnp.sum(values, where=self.varying)


@jit(work=lambda data: data.work)
def _statistics(data: Ensemble) -> Statistics:
    process, outputs = jax.tree.map(lambda x: x[0], (data.processes, data.outputs))
    return process.map_sets(cast(Weights, process.solver).statistics, process.observations(outputs))


def cannot_compress(processes: Process) -> bool:
    """Whether the solver's only shortcut is to compress, and these few draws rule that out."""
    fixed: list[Any] = [processes.inputs, processes.loc]
    if isinstance(processes.solver, Weights):
        suits = max(processes.noise.shape[1:-1]) == 1 and processes.channel_covariance is None
    elif processes.solver.learns_outputs:
        integrals = [x for x in processes.kernel.layers() if x.integrates]
        if not all(isinstance(x, Metric) for x in integrals) or not integrals:
            return True
        first, *others = _components(processes)
        suits = not processes.scattered and all(eqx.tree_equal(first, x) for x in others)
        fixed.append(first)
    else:
        return False
    constant = all(len(x) == 1 for x in jax.tree.leaves(fixed)) and processes.slope is None
    return not (suits and constant)


def work(functions: int, process: Process) -> float:
    """The operations of one density of so many `functions`."""
    each = functions**2 * (_CUBES * functions + ENTRY_WORK)
    return process.channel_sets * each / relative_speed()


def affordable(budget: float, process: Process) -> int:
    """How many functions one density can take within a `budget` of operations."""
    return int((budget * relative_speed() / process.channel_sets / _CUBES) ** (1 / 3))


def _components(process: Process) -> list[PrincipalComponents]:
    return [x.components for x in process.kernel.layers() if isinstance(x, Metric)]


def _is_components(node: Any) -> bool:
    return isinstance(node, PrincipalComponents)
