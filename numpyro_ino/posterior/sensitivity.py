"""Sobol indices of a surrogate's parameters, with intervals.

The indices of the predicted mean come from a large design, in blocks whose spread shows the
estimators' error. The surrogate's own uncertainty is how the indices of a small design change, when
joint samples take the place of the mean. That change counts with either sign, as the surrogate may
lack variation that the truth has, or have some that the truth lacks.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import scipy
import xarray

from numpyro_ino.checks import check_count, check_probability
from numpyro_ino.distributions.arguments import Details
from numpyro_ino.distributions.mixture import Mixture
from numpyro_ino.domains.mesh.mesh import Mesh
from numpyro_ino.posterior.new_runs import NewRuns, TrainingInputs
from numpyro_ino.posterior.querying import queries
from numpyro_ino.predictors.base import Predictor

SENSITIVITY_DRAWS = 8
_BLOCKS, _SAMPLES = 8, 200
# The small design has between so many rows, and as many as this work allows.
_ROWS, _WORK = (16, 256), 2e11
# The samples of one batch hold about this many values.
_BATCH_ENTRIES = 2**25


@dataclass(frozen=True)
class Design:
    """How points of the unit cube become runs.

    Attributes:
        names: Those of the parameters.
        quantiles: For each, the map from probabilities `(n,)` to its columns `(n, width)`.
        example: One run, with the input function that all share.
    """

    names: list
    quantiles: list[Callable[[np.ndarray], np.ndarray]]
    example: NewRuns

    @classmethod
    def of(
        cls, training: TrainingInputs, scalars: np.ndarray | None, distributions: Any, inputs: Any
    ) -> "Design":
        """From the training parameters, `scalars`, and the arguments of `sensitivity`."""
        if scalars is None:
            raise ValueError(
                "sensitivity is that to the parameters, and this operator has none. For an input "
                "function, use effects."
            )
        if (inputs is None) != (training.examples is None):
            need = "an input function: pass the one at which to hold it as inputs="
            raise ValueError(f"The operator has {need if inputs is None else 'no input function'}.")
        own = training.layout.names
        names = own.parameter_labels(scalars.shape[1])
        levels = own.categories or ((),) * len(names)
        columns = np.split(scalars, np.cumsum([len(x) or 1 for x in levels])[:-1], 1)
        given = _by_parameter(distributions, names)
        quantiles = [*map(_quantile, names, given, levels, columns)]
        plain = replace(training, scalar_fill_values=np.zeros((0, 0)))
        example = NewRuns(training, None, None, training.layout.read_on, False, None, None)
        if inputs is not None:
            example = NewRuns.of(plain, inputs, None)
            if len(example.functions) != 1:
                raise ValueError("inputs must be one function, at which to hold the input.")
        return cls(names, quantiles, replace(example, training=training, single=False, gaps=None))

    def runs(self, points: np.ndarray) -> NewRuns:
        """For `points` `(n, 2·parameters)`: those of A, of B, and of A with each column of B."""
        first, second = np.split(points, 2, 1)
        mixed = np.where(np.eye(len(self.names), dtype=bool)[:, None], second, first)
        rows = np.concatenate([first, second, *mixed])
        scalars = np.concatenate([f(x) for f, x in zip(self.quantiles, rows.T, strict=True)], 1)
        functions = jax.tree.map(lambda x: np.repeat(x, len(rows), 0), self.example.functions)
        return replace(self.example, functions=functions, scalars=scalars, labels=None)


def sensitivity(
    predictor: Predictor, design: Design, prob: float, count: int, seed: int
) -> xarray.Dataset:
    """`Posterior.sensitivity`."""
    check_probability(prob)
    if check_count("count", count, _BLOCKS * _ROWS[0]) & (count - 1):
        raise ValueError(f"count must be a power of two, such as 2048, not {count}.")
    layout, parameters = design.example.training.layout, len(design.names)
    domain, channels = layout.domain, layout.out_channels or 1
    rng, size = np.random.default_rng(seed), domain.size * channels
    points = scipy.stats.qmc.Sobol(2 * parameters, seed=rng).random(count)

    def predicted(points: np.ndarray) -> Mixture:
        runs, details = design.runs(points), Details(include_noise=False)
        found = queries(predictor, {}, runs, domain, details)
        # Each point's indices need only the correlation between functions at that point.
        return Mixture.of(replace(query, rescaled=True) for query in found)

    def of_mean(mixture: Mixture) -> tuple[np.ndarray, np.ndarray]:
        return _variances(np.concatenate([x[0] for x in mixture.moments()]), parameters)

    inside = layout.inside(domain)
    weights = np.repeat((domain.weights * (True if inside is None else inside)).ravel(), channels)

    def indices(parts: np.ndarray, totals: np.ndarray) -> np.ndarray:
        """`(2, parameters, size + 1)`: at each value, and then overall."""
        sums = [(x * weights).reshape(*x.shape[:-1], -1, channels).sum(-2) for x in (parts, totals)]
        with np.errstate(invalid="ignore"):
            overall = np.mean(sums[0] / sums[1], -1, where=sums[1] > 0, keepdims=True)
            return np.concatenate([np.where(weights > 0, parts / totals, np.nan), overall], -1)

    blocks = [of_mean(predicted(x)) for x in np.split(points, _BLOCKS)]
    estimate = indices(*(np.mean(x, 0) for x in zip(*blocks, strict=True)))
    deviations = np.array([indices(*x) for x in blocks]) - estimate
    steps = rng.normal(size=(_SAMPLES, _BLOCKS)) / np.sqrt(
        rng.chisquare(_BLOCKS - 1, (_SAMPLES, 1))
    )
    replicates = estimate + np.tensordot(steps / _BLOCKS**0.5, deviations, 1)

    most = (_WORK / (10 * SENSITIVITY_DRAWS * size)) ** (1 / 3) / (parameters + 2)
    small = predicted(points[: 2 ** int(math.log2(np.clip(most, _ROWS[0], min(_ROWS[1], count))))])
    batches = math.ceil(_SAMPLES * math.prod(small.first.shape) / _BATCH_ENTRIES)
    keys, each = jax.random.split(jax.random.key(seed), batches), math.ceil(_SAMPLES / batches)
    samples = (x for key in keys for x in np.asarray(small.sample(key, each, True)))
    changed = np.array([indices(*_variances(x, parameters)) for x in samples])[:_SAMPLES]
    signs = np.resize([1, -1], _SAMPLES).reshape(-1, 1, 1, 1)
    replicates += signs * (changed - indices(*of_mean(small)))
    return _dataset(np.clip(replicates, 0, 1), design, prob)


def _variances(outputs: np.ndarray, parameters: int) -> tuple[np.ndarray, np.ndarray]:
    """Each index times the variance, `(2, parameters, size)`, and that, for `Design.runs`."""
    values = outputs.reshape(parameters + 2, len(outputs) // (parameters + 2), -1).mT
    variance = values[:2].var((0, 2))
    varies = variance > (1e-12 * np.abs(values[0]).max(1)) ** 2
    parts = np.zeros((2, parameters, len(variance)))
    if varies.any():
        given = {"f_A": values[0, varies], "f_B": values[1, varies], "f_AB": values[2:, varies]}
        result = scipy.stats.sobol_indices(func=given, n=values.shape[-1])
        both = np.reshape([result.first_order, result.total_order], (2, -1, parameters))
        parts[..., varies] = both.mT * variance[varies]
    return parts, variance * varies


def _dataset(replicates: np.ndarray, design: Design, prob: float) -> xarray.Dataset:
    layout = design.example.training.layout
    axes = layout.names.outputs.in_grid_order().axes(layout.domain, layout.out_channels)
    axes = {"parameter": design.names} | {
        "output_" * (k == "parameter") + k: x for k, x in axes.items()
    }
    ends = np.quantile(replicates, [(1 - prob) / 2, (1 + prob) / 2], axis=0)
    fields: dict[str, tuple] = {}
    for suffix, both in zip(
        ("", "_lower", "_upper"), (np.median(replicates, 0), *ends), strict=True
    ):
        for name, values in zip(("first_order", "total_order"), both, strict=True):
            fields[name + suffix] = list(axes), values[:, :-1].reshape(*map(len, axes.values()))
            fields[f"overall_{name}{suffix}"] = "parameter", values[:, -1]
    domain, attributes = layout.domain, dict[str, Any](prob=prob)
    if isinstance(domain, Mesh) and not domain.is_graph:
        positions = zip("xyz", domain.points.T, strict=False)
        axes |= {name: (list(axes)[1], x) for name, x in positions if name not in axes}
    if domain.ndim == 1 and domain.nodes.shape[1] == 1:  # the coordinate along which to plot
        attributes["line"] = "x" if isinstance(domain, Mesh) else list(axes)[1]
    return xarray.Dataset(dict(sorted(fields.items())), axes, attributes)


def _by_parameter(distributions: Any, names: list) -> list:
    if distributions is None:
        return [None] * len(names)
    if isinstance(distributions, Mapping):
        if unknown := [name for name in distributions if name not in names]:
            raise ValueError(f"distributions names {unknown[0]!r}, but the parameters are {names}.")
        return [distributions.get(name) for name in names]
    if not isinstance(distributions, list | tuple) or len(distributions) != len(names):
        raise ValueError(
            f"distributions must be a list of one for each of the {len(names)} parameters, or a "
            "dictionary of some by name."
        )
    return list(distributions)


def _quantile(
    name: Any, distribution: Any, levels: tuple[str, ...], trained: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """One of `Design.quantiles`. A category's distribution is that of its number."""
    if distribution is None:
        if not levels:
            return lambda p: trained.min() + np.ptp(trained) * p[:, None]
        distribution = scipy.stats.randint(0, len(levels))
    inverse = getattr(distribution, "ppf", None) or getattr(distribution, "icdf", None)
    if inverse is None:
        raise TypeError(
            f"The distribution of parameter {name!r} is a {type(distribution).__name__}. Give one "
            "from scipy.stats or NumPyro, such as scipy.stats.uniform(low, high - low)."
        )

    def columns(probabilities: np.ndarray) -> np.ndarray:
        values = np.asarray(inverse(probabilities), float)
        allowed = np.isin(values, range(len(levels))) if levels else np.isfinite(values)
        if values.shape != probabilities.shape or not allowed.all():
            wanted = f"the number of one of {list(levels)}" if levels else "one finite number"
            raise ValueError(f"The distribution of parameter {name!r} must give {wanted}.")
        return np.eye(len(levels))[values.astype(int)] if levels else values[:, None]

    return columns
