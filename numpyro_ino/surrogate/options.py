"""`fit`'s arguments on what to try, checked."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numpyro import handlers

from numpyro_ino import priors
from numpyro_ino.checks import check_count
from numpyro_ino.distributions import InfiniteNO
from numpyro_ino.domains.mesh.mesh import Mesh
from numpyro_ino.domains.symmetry import Group, Symmetry
from numpyro_ino.inference.potential import Programs
from numpyro_ino.kernels.base import Kernel, check_kernel
from numpyro_ino.posterior.composing import check_can_have_stages
from numpyro_ino.preprocessing.scaling import PER_POINT
from numpyro_ino.preprocessing.training_data import TrainingData
from numpyro_ino.priors.for_whole_inputs import FEWEST_RUNS, learns_outputs
from numpyro_ino.priors.models import SITE, Prior
from numpyro_ino.surrogate.rules import RULES

AUTO = "auto"
CAUSAL: list[Prior] = [priors.causal_filter, priors.causal]
_REPLACED = {
    "layered": ' In place of "layered", pass prior="local", stages=2.',
    "interpolating": ' In place of "interpolating", pass prior="metric".',
}


class OwnPrior:
    """A user's function that returns a kernel, as a prior with its own compiled programs."""

    def __init__(self, kernel: Callable[[], Kernel], name: str) -> None:
        self._kernel, self.__name__, self.programs = kernel, name, Programs()
        # Concrete values let the layers' own checks speak before anything is traced.
        with handlers.trace() as sites, handlers.seed(rng_seed=0):
            check_kernel(example := kernel(), "What prior returns")
        self.is_causal = bool(example.causal_layers)
        if example.averaged_over:
            raise ValueError(
                "prior returns an equivariant kernel, but fit must standardise the data in a way "
                "that keeps the symmetries. Return the plain kernel, and pass "
                f"symmetries={list(example.averaged_over.symmetries)}."
            )
        if taken := {"noise", SITE} & set(sites):
            raise ValueError(
                f"prior has a site named {taken.pop()!r}, which fit adds itself. Rename it. A "
                "known noise goes in noise=; for your own prior on it, use InfiniteNO in a model."
            )

    def __call__(self, inputs: Any, grid: Any, **options: Any) -> InfiniteNO:
        return priors.from_kernel(self._kernel(), inputs, grid, **options)


@dataclass(frozen=True)
class Options:
    """`symmetries`, `stages` and `transform` are `AUTO` where `fit` is to decide.

    Attributes:
        priors: Those to try, in order.
        named: Whether the user chose them.
        causal: The causal priors to try. Those are not among `priors`.
    """

    priors: tuple[Prior, ...]
    named: bool
    symmetries: tuple[Symmetry, ...] | str
    stages: int | str
    transform: str | None
    effort: str
    causal: tuple[Prior, ...]

    @property
    def may_evolve(self) -> bool:
        """Whether a trained `EvolutionNO` may be the first stage."""
        wanted = self.stages == AUTO or (self.effort == "thorough" and self.stages != 1)
        return wanted and self.transform != "log"

    @classmethod
    def of(
        cls,
        data: TrainingData,
        prior: Any,
        symmetries: Any,
        stages: Any,
        transform: Any,
        effort: Any,
        solver: Any,
        causal: Any,
    ) -> "Options":
        """Nothing is added unasked to a quick fit, or to a prior that is given."""
        if effort not in ("quick", "normal", "thorough"):
            raise ValueError(f'effort must be "quick", "normal" or "thorough", not {effort!r}.')
        thorough, decides = effort == "thorough", prior is None and effort != "quick"

        def asked(value: Any, plain: Any) -> Any:
            return value if value is not ... else AUTO if decides else plain

        if data.grid.is_causal:
            symmetries, stages = _for_signals(symmetries, stages)
        symmetries, transform = _symmetries(asked(symmetries, ())), asked(transform, None)
        if transform not in (AUTO, "log", None):
            raise ValueError(f'transform must be "auto", "log" or None, not {transform!r}.')
        stages = asked(stages, AUTO if thorough else 1)
        if stages != AUTO and check_count("stages", stages, hint=' Or pass "auto".') > 1:
            check_can_have_stages(data)
        if not isinstance(symmetries, str):
            data.with_symmetries(
                symmetries
            )  # which raises if the grids or the channels forbid them
        stated = () if isinstance(symmetries, str) else symmetries
        shared: Any = {"out_channels": data.values.shape[-1], "observed": data.counted}
        shared |= {"noise": data.noise, "symmetries": stated, "solver": solver}
        learnt = learns_outputs(data.grid, len(data), shared)
        chosen = _defaults(data, effort == "quick", learnt) if prior is None else _named(prior)
        plain = stated or (stages != AUTO and stages > 1) or solver != AUTO or effort == "quick"
        wanted = data.grid.is_causal or not (plain or causal is False)
        of_time = [x for x in chosen if x in CAUSAL] if prior is not None else CAUSAL * wanted
        if of_time and causal is False:
            raise ValueError(
                f"causal=False forbids the prior {of_time[0].__name__}. Leave one out."
            )
        chosen = [
            x for x in chosen if x not in CAUSAL and (prior is not None or not data.grid.is_causal)
        ]
        if data.grid.is_causal and (
            other := [x for x in chosen if not getattr(x, "is_causal", False)]
        ):
            raise ValueError(
                f"The prior {other[0].__name__} reads later inputs, which causal=True and a single "
                'record forbid. Use "causal", "causal_filter", or a kernel with CausalConv.'
            )
        options = symmetries, stages, transform, effort, tuple(of_time)
        return cls(tuple(chosen), prior is not None, *options)


def _for_signals(symmetries: Any, stages: Any) -> tuple[tuple, int]:
    if symmetries not in (..., AUTO, None, [], ()) or stages not in (..., AUTO, 1):
        raise ValueError("A causal surrogate has no symmetries and no stages. Leave those out.")
    return (), 1


def names_causal(prior: Any) -> bool:
    """Whether the argument `prior` has only causal ones, which makes the data signals."""
    given = prior if isinstance(prior, list | tuple) and prior else [prior]
    return all(x in CAUSAL or x in [y.__name__ for y in CAUSAL] for x in given)


def _symmetries(given: Any) -> tuple[Symmetry, ...] | str:
    given = [given] if isinstance(given, Symmetry) else given
    if given is None or isinstance(given, list | tuple):
        return Group(tuple(given or ())).symmetries
    if given != AUTO:
        raise ValueError(f'symmetries must be "auto", None or a list of Symmetry, not {given!r}.')
    return AUTO


def _named(given: Any) -> list[Prior]:
    chosen: dict[str, Prior] = {}
    for each in given if isinstance(given, list | tuple) and given else [given]:
        if (
            getattr(priors, name := getattr(each, "__name__", ""), None) is each
            and name in PER_POINT
        ):
            each = name
        if callable(each) and not isinstance(each, Kernel):
            name = f"custom_{len(chosen) + 1}" if "custom" in chosen else "custom"
            chosen[name] = OwnPrior(each, name)
        elif isinstance(each, str) and each in PER_POINT:
            chosen[each] = getattr(priors, each)
        else:
            hint = " For a fixed kernel, pass prior=lambda: kernel." * isinstance(each, Kernel)
            hint += _REPLACED.get(str(each), "")
            raise ValueError(
                f"prior must be one of {list(PER_POINT)}, a function of no arguments that returns "
                f"a kernel, or a list of those, not {each!r}.{hint}"
            )
    return list(chosen.values())


def _defaults(data: TrainingData, quick: bool, learnt: bool) -> list[Prior]:
    """The priors that suit the data. A quick fit has the metric, and at most two exact others.

    Args:
        learnt: Whether the metric prior learns the outputs' covariance. If not, it takes the cube
            of a grid's points, and is left out there.
    """
    read_on, whole = data.layout.read_on, ["linear", "pooled"]
    on_mesh, on_scalars = isinstance(read_on, Mesh), not data.grid.ndim
    channels, width = (
        data.values.shape[-1],
        0 if data.parameters is None else data.parameters.shape[1],
    )
    enough = data.values.size >= RULES.values_per_parameter * (width + 1)
    cheap = learnt or ((on_mesh or on_scalars) and len(data) >= FEWEST_RUNS)
    metric = ["metric"] * (cheap and enough)
    if isinstance(read_on, Mesh):
        local = ["graph", *["local"] * (not read_on.is_graph)]
        names = [*whole, *local * data.on_one_domain]
    elif data.layout.source.crosses or on_scalars:
        names = [*whole, *["integral"] * (data.inputs is not None)]
    elif data.inputs is None:
        names = ["position", *whole]
    elif quick:
        names = ["position" if any(data.grid.bounded_axes) else "stationary", "residual"]
    else:
        names = ["stationary", "position", "residual", "filter", *whole, "local"]
    if quick:  # the metric has a linear term, and a nonlinear one of the whole input
        others = not (metric and (data.inputs is None or names[0] == "linear"))
        names = names[: 2 * others]
    elif metric and learnt and min(channels, width) > 1 and channels * width <= RULES.most_weights:
        names = ["metric_by_channel", *names]
    return [getattr(priors, name) for name in metric + names]
