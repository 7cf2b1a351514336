"""Replay a model at each draw, to collect what its `InfiniteNO` site was given."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import handlers
from numpyro.distributions import biject_to

from numpyro_ino.distributions.ensemble import Ensemble
from numpyro_ino.distributions.latent import WHITE_SUFFIX
from numpyro_ino.distributions.process import Process
from numpyro_ino.distributions.transforms import Transform, Warp
from numpyro_ino.inference.cavities import against_cavities, reweighting_fails
from numpyro_ino.inference.closures import without_closures
from numpyro_ino.inference.models import Bound
from numpyro_ino.inference.observed import ObservedSite, Scores, scores
from numpyro_ino.inference.potential import MODEL_LOCK, BoundModel, Latents
from numpyro_ino.inference.prior import PriorDraws
from numpyro_ino.inference.site_transforms import OpaqueTransformError, check_positive
from numpyro_ino.inference.sites import (
    OperatorSite,
    operator_site,
    plate_dimensions,
    with_own_units,
)
from numpyro_ino.precision import to_numpy
from numpyro_ino.pytree import Pytree

# Draws are replayed in batches of one size: up to so many draws, and about so many values.
_BATCH, _BATCH_ENTRIES = 32, 2**22
# This many are drawn from the prior, unless they would hold more values than a batch may.
_PRIOR_DRAWS, _FEWEST_PRIOR_DRAWS = 200, 20

Sites = dict[str, np.ndarray]


class Replayed(NamedTuple):
    """A model at some draws.

    Attributes:
        samples: Its latent and deterministic sites, `(draws, ...)`.
        ensemble: The operator's process and its outputs.
        transform: What maps those outputs to the ones that were observed, stacked as they are.
    """

    samples: Sites
    ensemble: Ensemble
    transform: Transform


class _Run(Pytree):
    """What one run of a model records. `dims` has the names that plates give to sites' axes."""

    samples: dict[str, Array]
    operator: OperatorSite
    scores: dict[str, Scores]
    site: str = eqx.field(static=True)
    latent: tuple[str, ...] = eqx.field(static=True)
    dims: tuple[tuple[str, tuple[str, ...]], ...] = eqx.field(static=True)


class _Task(Pytree):
    """How to run a model: for which `site`, and whether given values are `unconstrained`.

    Attributes:
        scores: Whether to record those of the observed sites.
        undone: As in `operator_site`.
    """

    site: str | None = eqx.field(static=True)
    unconstrained: bool = eqx.field(static=True)
    scores: bool = eqx.field(static=True, default=False)
    undone: bool = eqx.field(static=True, default=False)


class Replay:
    """A model, run at draws that are `(draws, ...)` by site, and have the sites of `example`.

    Attributes:
        site: The name of the operator's site.
        dims: The names that plates give to each site's axes.
        process: One draw's, with shapes in place of its arrays.
        is_latent: Whether the operator's outputs come from `sample_operator`, or are `opaque`.
        opaque: What the site's transform does, if predictions cannot pass through it. The outputs
            are then those before it. That may come to light only `at` some draws.
    """

    def __init__(self, bound: Bound, site: str | None, example: Sites, unconstrained: bool) -> None:
        self._bound, self._task, self._example = bound, _Task(site, unconstrained), example
        self._program, self.opaque = bound.programs[_run_batch], ""
        self._unless_opaque(self._read_first)

    def _unless_opaque(self, read: Callable[[], Any]) -> Any:
        """`read()`; with the transform undone, if it has to be."""
        try:
            return read()
        except OpaqueTransformError as obstacle:
            self.opaque, self._task = str(obstacle), replace(self._task, undone=True)
        self._read_first()
        return read()

    def _read_first(self) -> None:
        bound, example = self._bound, self._example
        first = {name: x[0] for name, x in example.items()}
        if not bound.checked:  # concrete values let the model's own checks speak
            _run(first, np.int64(0), bound.model, self._task)
        run = self._program.eval_shape(*self._batch(example, np.zeros(2, int)), self._task)
        for name in run.latent:
            if name not in example:
                own = name == run.site
                hint = "Pass the observations, as to MCMC.run." if own else "Give them all."
                raise ValueError(f"Site {name!r} is neither observed nor among the samples. {hint}")
        self.site, self.dims = run.site, {name: list(axes) for name, axes in run.dims}
        self.process: Process = jax.tree.map(_without_first_axis, run.operator.process)
        self.is_latent = run.site + WHITE_SUFFIX in run.latent or bool(self.opaque)
        self._by_function = any(x.shape[1] > 1 for x in jax.tree.leaves(run.operator.transform))
        self._latent, leaves = run.latent, jax.tree.leaves(run)
        self._entries = sum(x.size // len(x) for x in leaves)
        self._batch_size = int(
            np.clip(
                _BATCH_ENTRIES // (sum(x.size // 2 for x in leaves if len(x) > 1) or 1), 1, _BATCH
            )
        )

    @classmethod
    def of_positions(
        cls, bound: Bound, site: str | None, latents: Latents, example: Any
    ) -> "Replay":
        """For unconstrained draws, as `by_site` makes of positions like `example`."""
        return cls(bound, site, by_site(example[None], latents), unconstrained=True)

    def samples(self, draws: Sites) -> Sites:
        """The field `samples` of `at`, alone."""
        parts = [run.samples for run in self._runs(draws)]
        return jax.tree.map(lambda *x: np.concatenate(x), *parts)

    def at(self, draws: Sites, count: int | None = None) -> Replayed:
        """The operator's arrays have a first axis of draws, of length 1 where all draws agree."""
        return self._unless_opaque(partial(self._at, draws, count))

    def _at(self, draws: Sites, count: int | None) -> Replayed:
        samples, parts = [], list[list[tuple[np.ndarray, int]]]()
        count = count or max(map(len, draws.values()), default=1)
        for start, run in zip(
            range(0, count, self._batch_size), self._runs(draws, count), strict=True
        ):
            size = min(count - start, self._batch_size)
            leaves, structure = jax.tree.flatten(run.operator)
            samples.append(run.samples)
            before = [x for x, _ in parts[-1]] if parts else [None] * len(leaves)
            parts.append([(_shared(x, y), size) for x, y in zip(leaves, before, strict=True)])
        joined = map(_join, zip(*parts, strict=True))
        floats = [x if x.dtype == bool else np.array(x, float) for x in joined]
        operator = jax.tree.unflatten(structure, floats)
        if isinstance(operator.transform, Warp) and self._has_own_units:
            operator = with_own_units(operator)
        processes, outputs, transforms = operator
        if any(x.shape[1] > 1 for x in jax.tree.leaves(transforms)):
            raise OpaqueTransformError("ends in an affine map that differs between functions")
        if isinstance(transforms, Warp):
            check_positive(transforms.outer.scale)
        joined_samples = jax.tree.map(lambda *x: np.concatenate(x), *samples)
        return Replayed(joined_samples, Ensemble(processes, outputs), transforms)

    def infers(self, read: Callable[[OperatorSite], Any]) -> bool:
        """Whether some arrays of the operator's site change when a draw is moved a little."""
        moved = {
            name: np.stack([x[0], 0.99 * x[0] + 1e-3 if x.dtype.kind == "f" else x[0]])
            for name, x in self._example.items()
        }
        parts = (jax.tree.leaves(read(run.operator)) for run in self._runs(moved))
        return any(len(without_repeats(np.concatenate(x))) > 1 for x in zip(*parts, strict=True))

    def observed(
        self, draws: Sites, count: int, prior: PriorDraws | None
    ) -> tuple[ObservedSite, ...]:
        """The model's observed sites, if its operator is latent. `prior` is from `prior_draws`."""
        if not self.is_latent:
            return ()
        task = replace(self._task, scores=True)

        def stacked(draws: Sites, count: int) -> dict[str, Scores]:
            parts = [run.scores for run in self._runs(draws, count, task)]
            return jax.tree.map(lambda *x: np.concatenate(x), *parts)

        before = {} if prior is None else stacked(*self._from_prior(draws, 0))
        after = stacked(draws, count)
        return tuple(ObservedSite.of(name, x, before.get(name)) for name, x in after.items())

    def integrated(
        self, observed: tuple[ObservedSite, ...], draws: Sites, outputs: Any
    ) -> ObservedSite | None:
        """The one `observed` site, scored `against_cavities`; None if that is needless or wrong.

        Args:
            draws: Those of the posterior, with their latent `outputs`.
        """
        if (
            self.opaque
            or len(observed) != 1
            or not reweighting_fails((site := observed[0]).log_likelihood)
        ):
            return None
        task, centre = replace(self._task, scores=True), outputs.mean(0)
        counted = next(self._runs(draws, 1, task)).scores[site.name].counted[0]
        if counted.size != centre.size:
            return None
        program = self._bound.programs[_integrate].for_work(4 * len(outputs) * centre.size**3)
        terms = to_numpy(program(draws, centre, self._bound.model, task))[:, counted.ravel()]
        if not np.isfinite(terms).all():
            return None
        return replace(site, log_likelihood=terms.reshape(site.log_likelihood.shape))

    @cached_property
    def _has_own_units(self) -> bool:
        """Whether the first affine map of the transform is inferred, or differs by function."""
        return self._by_function or self.infers(lambda site: getattr(site.transform, "inner", ()))

    def prior_draws(self, posterior: Sites, seed: int = 0) -> PriorDraws | None:
        """None if the model has no latent site, or one whose prior cannot be sampled.

        Args:
            posterior: Draws, whose first gives the value of any `numpyro.param`.
        """
        if not self._latent:
            return None
        try:
            samples, ensemble, _ = self._at(*self._from_prior(posterior, seed))
        except (NotImplementedError, OpaqueTransformError):  # the first as from ImproperUniform
            return None
        return PriorDraws.of(samples, ensemble)

    def _from_prior(self, posterior: Sites, seed: int) -> tuple[Sites, int]:
        """The arguments of `at` for draws from the prior."""
        count = int(np.clip(_BATCH_ENTRIES // self._entries, _FEWEST_PRIOR_DRAWS, _PRIOR_DRAWS))
        if (scale := self._bound.prior_scale) is None:
            return {k: x[[0] * count] for k, x in posterior.items() if k not in self._latent}, count
        rng = np.random.default_rng(seed)  # these need no further program
        return {
            k: scale * rng.normal(size=(count, *x.shape[1:])) for k, x in posterior.items()
        }, count

    def _runs(
        self, draws: Sites, count: int | None = None, task: _Task | None = None
    ) -> Iterator[_Run]:
        """By batch. The last is padded for the program, and then cut."""
        count = count or max(map(len, draws.values()), default=1)
        size = self._batch_size
        program = self._program.for_work(0 if self._bound.checked else 2e3 * count * self._entries)
        for start in range(0, count, size):
            index = np.minimum(start + np.arange(size), count - 1)
            run = program(*self._batch(draws, index), task or self._task)
            yield jax.tree.map(lambda x, kept=count - start: x[:kept], to_numpy(run))

    def _batch(self, draws: Sites, index: np.ndarray) -> tuple:
        return {k: x[index] for k, x in draws.items()}, index, self._bound.model


def by_site(positions: np.ndarray, latents: Latents) -> Sites:
    """The unconstrained values `(draws, ...)` of each site, from `positions` `(draws, size)`."""
    return jax.tree.map(lambda *x: np.stack(x), *map(latents.unravel, positions))


def _run(draw: Mapping[str, Any], seed: Any, model: BoundModel, task: _Task) -> _Run:
    """The model at one `draw`. A latent site that it lacks is drawn from its prior."""

    def given(site: dict[str, Any]) -> Any:
        if site.get("name") not in draw or not (_is_latent(site) or site["type"] == "param"):
            return None
        value = draw[site["name"]]
        return biject_to(site["fn"].support)(value) if task.unconstrained else value

    with MODEL_LOCK:
        run = handlers.substitute(handlers.seed(model, jax.random.key(seed)), substitute_fn=given)
        sites = handlers.trace(run).get_trace()
    name, operator = operator_site(sites, task.site, task.undone)
    operator = operator._replace(process=without_closures(operator.process))
    latent = tuple(name for name, site in sites.items() if _is_latent(site))
    recorded = (*latent, *(k for k, site in sites.items() if site["type"] == "deterministic"))
    samples = {k: sites[k]["value"] for k in recorded if eqx.is_array_like(sites[k]["value"])}
    dims = tuple((k, tuple(axes)) for k, axes in plate_dimensions(sites).items())
    found = scores(sites, jax.random.fold_in(jax.random.key(seed), 1)) if task.scores else {}
    return _Run(samples, operator, found, name, latent, dims)


def _run_batch(draws: Sites, seeds: Array, model: BoundModel, task: _Task) -> _Run:
    """An array of the operator that no draw can change, such as its data, comes back just once."""
    batched: list[bool] = []
    noted = jax.custom_batching.custom_vmap(lambda leaves, _: leaves)

    @noted.def_vmap
    def _(size: int, flags: list, leaves: list, seed: Array) -> tuple:
        batched[:] = flags[0]
        return leaves, flags[0]

    def one(draw: Sites, seed: Array) -> _Run:
        run = _run(draw, seed, model, task)
        noted(jax.tree.leaves(run.operator), seed)
        return run

    run = jax.vmap(one)(draws, seeds)
    leaves, structure = jax.tree.flatten(run.operator)
    once = [x if varies else x[:1] for x, varies in zip(leaves, batched, strict=True)]
    return replace(run, operator=jax.tree.unflatten(structure, once))


def _integrate(draws: Sites, centre: Array, model: BoundModel, task: _Task) -> Array:
    def one(draw: Sites) -> Array:
        run = _run(draw, 0, model, task)

        def terms(values: Array) -> Array:
            outputs = {run.site: values.reshape(run.samples[run.site].shape)}
            (site,) = _run(draw, 0, handlers.substitute(model, outputs), task).scores.values()
            return jnp.where(site.counted, site.log_likelihood, 0).ravel()

        return against_cavities(terms, run.operator.process, centre)

    return jax.lax.map(one, draws)


def _without_first_axis(array: Any) -> Any:
    return jax.ShapeDtypeStruct(array.shape[1:], array.dtype)


def _is_latent(site: Mapping[str, Any]) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def without_repeats(stacked: np.ndarray) -> np.ndarray:
    """A stack of draws, or just its first if all are equal."""
    same = np.array_equal(stacked[1:], stacked[:-1], equal_nan=True)
    return stacked[:1].copy() if same and len(stacked) > 1 else stacked


def _shared(batch: np.ndarray, before: np.ndarray | None) -> np.ndarray:
    """`without_repeats`; or the array `before`, if it is the same. So data are held just once."""
    own = without_repeats(batch)
    return before if before is not None and _equal(own, before) else own


def _equal(first: np.ndarray, second: np.ndarray) -> bool:
    return np.array_equal(first, second) or np.array_equal(first, second, equal_nan=True)


def _join(parts: tuple[tuple[np.ndarray, int], ...]) -> np.ndarray:
    """Join batches of draws, keeping one copy of a value that they all share."""
    if len(first := parts[0][0]) == 1 and all(part is first for part, _ in parts):
        return first
    return np.concatenate(
        [np.broadcast_to(part[:count], (count, *part.shape[1:])) for part, count in parts]
    )
