"""What `fit` chooses, and how it builds that from the public parts."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from numpyro_ino.domains.symmetry import Symmetry
from numpyro_ino.inference.shortcuts import SAMPLING_WORK
from numpyro_ino.posterior.composing import Logarithm, Stage, Standardisation, average
from numpyro_ino.posterior.evolving import Evolution
from numpyro_ino.posterior.infer import ConvergenceError, infer
from numpyro_ino.posterior.posterior import Posterior
from numpyro_ino.posterior.signals import Signals
from numpyro_ino.preprocessing.folds import FOLDS
from numpyro_ino.preprocessing.scaling import PER_POINT
from numpyro_ino.preprocessing.training_data import TrainingData
from numpyro_ino.priors.models import Prior
from numpyro_ino.progress import Progress
from numpyro_ino.solvers import Inducing, Solver
from numpyro_ino.surrogate.budget import Budget, planned
from numpyro_ino.surrogate.evolution import trained_step
from numpyro_ino.surrogate.presentation import in_user_units
from numpyro_ino.surrogate.rules import RULES
from numpyro_ino.surrogate.tuning import tuned_layer
from numpyro_ino.workers import in_parallel

# Arguments of `infer`, for an operator that is not the lead, and for comparing proposals.
_AT_THE_MODE: dict[str, Any] = {"method": "map", "budget": SAMPLING_WORK}


@dataclass(frozen=True)
class Choice:
    """One operator: its prior, and whether its hidden layer is `tuned` on held-out error.

    Attributes:
        lags, feedback: For a causal prior, as in `Signals`. Any other has no lags.
    """

    prior: Prior
    tuned: bool = False
    lags: int = 0
    feedback: int = 0

    @property
    def name(self) -> str:
        return "feedback" if self.feedback else self.prior.__name__


@dataclass(frozen=True)
class Recipe:
    """A whole surrogate: exp(stages(average(first))), with the symmetries throughout.

    Attributes:
        first: The operators to average.
        stages: The operators that each correct all before them.
        evolves: Whether all those learn only what a trained `EvolutionNO` leaves.
        screening: Whether the inducing solver is judged with fewer points than it predicts with.
        by_group: Whether the operators that give the outputs have a residual for each group.
        trial: Whether the search takes only its first few steps, to see if it is worth finishing.
    """

    first: tuple[Choice, ...]
    stages: tuple[Choice, ...] = ()
    logarithm: bool = False
    symmetries: tuple[Symmetry, ...] = ()
    screening: bool = True
    by_group: bool = False
    evolves: bool = False
    trial: bool = False

    @property
    def is_causal(self) -> bool:
        return bool(self.first[0].lags)

    @property
    def lead(self) -> Choice:
        """The operator whose hyperparameters are sampled. All others stay at their modes."""
        return self.stages[-1] if self.stages else self.first[0]


@dataclass
class Builder:
    """Builds recipes on one data set. It keeps what it has inferred, for later recipes.

    Attributes:
        failure: Why the last NUTS did not converge, if it did not.
        steps: The learnt step, by its symmetries.
    """

    data: TrainingData
    solver: str | Solver
    seed: int
    progress: Progress
    effort: str
    failure: str | None = None
    _rough: dict[Recipe, Posterior] = field(default_factory=dict)
    _modes: dict[Recipe | tuple, dict[str, np.ndarray]] = field(default_factory=dict)
    _layers: dict[tuple, dict[str, np.ndarray]] = field(default_factory=dict)
    steps: dict[tuple[Symmetry, ...], Evolution] = field(default_factory=dict)

    def afresh(self) -> "Builder":
        """One that has inferred nothing."""
        return Builder(self.data, self.solver, self.seed, self.progress, self.effort)

    def adopt(self, other: "Builder") -> None:
        """Keep what an `other` has inferred, too."""
        self._rough |= other._rough
        self._modes |= other._modes
        self._layers |= other._layers
        self.steps |= other.steps

    def build(
        self, recipe: Recipe, budget: Budget, sampling: Mapping[str, Any] | None = None
    ) -> Posterior:
        """The uncalibrated surrogate: near its modes, or else with the lead drawn by `sampling`.

        Args:
            sampling: Arguments of `infer`.
        """
        data = (
            self.data.in_time()
            if recipe.is_causal
            else self.data.with_symmetries(recipe.symmetries)
        )
        logarithm = Logarithm(data) if recipe.logarithm else None
        outer = self._step(recipe.symmetries, budget) if recipe.evolves else logarithm
        data = outer.data if outer else data

        def operator(part: Recipe, data: TrainingData, leads: bool) -> Posterior:
            part = replace(part, by_group=part.by_group and part.stages == recipe.stages)
            if sampling is None:
                return self._rough_operator(part, data, budget)
            return self._operator(
                part, data, budget, False, **(sampling if leads else _AT_THE_MODE)
            )

        def member(choice: Choice) -> Posterior:
            leads = choice is recipe.first[0] and not recipe.stages
            return operator(replace(recipe, first=(choice,), stages=()), data, leads)

        # Proposals share a budget, and so take turns.
        posterior = average(*in_parallel(member, recipe.first, None if sampling else 1))
        for count in range(1, len(recipe.stages) + 1):
            stage, part = Stage(data, posterior), replace(recipe, stages=recipe.stages[:count])
            posterior = stage.restore(operator(part, stage.data, count == len(recipe.stages)))
        return outer.restore(posterior) if outer else posterior

    def _rough_operator(self, part: Recipe, data: TrainingData, budget: Budget) -> Posterior:
        """The lead of `part`, near its mode. Each is inferred once."""
        if (key := replace(part, screening=True)) not in self._rough:
            self._rough[key] = self._operator(part, data, budget, True, **_AT_THE_MODE)
        posterior = self._rough[key]
        if part.screening and isinstance(solver := posterior.solver, Inducing):
            fewer = replace(solver, count=min(solver.count, RULES.screening_points))
            predictor = posterior.predictor.with_leaves(lambda leaf: leaf.solved_by(fewer))
            posterior = replace(posterior, predictor=predictor)
        budget.spend(2 * posterior.cost * (FOLDS * 2 if part.stages else 1))
        return posterior

    def _operator(
        self, part: Recipe, data: TrainingData, funds: Budget, rough: bool, /, **options: Any
    ) -> Posterior:
        """The lead of `part`: its prior on the standardised `data`, inferred with `options`."""
        choice, built_in = part.lead, part.lead.prior.__name__ in PER_POINT
        units: Standardisation
        if choice.lags:
            units = Signals(data, lags=choice.lags, feedback=choice.feedback)
        else:
            units = Standardisation(data, choice.name if built_in else "stationary")
        plan = partial(
            planned,
            *(choice.prior, units.data, self.solver, funds),
            corrects=bool(part.stages),
            **units.options,
        )
        place, key = (
            (choice.prior, choice.tuned, choice.feedback, len(part.stages), part.evolves),
            replace(part, screening=True),
        )
        if choice.tuned and place not in self._layers:
            self._layers[place] = tuned_layer(
                plan()[0], units.data, self.seed, funds, self.progress
            )
        # The search starts from this operator's own mode, or else from that of the latest like it.
        start = self._modes.get(key) or self._modes.get(place, {})
        fixed = self._layers[place] if choice.tuned else None
        model, settings = plan(fixed=fixed, start=start, by_group=part.by_group, trial=part.trial)
        settings.setdefault("rough", rough)
        if part.evolves:  # what is left is too small for its hyperparameters to be worth more work
            settings["budget"] = SAMPLING_WORK
        settings["progress"] = self.progress.shown and "num_samples" in options
        try:
            posterior = infer(model, calibrate=False, seed=self.seed, **settings | options)
        except ConvergenceError as error:
            posterior, self.failure = error.posterior, str(error)
        if len(posterior) == 1 and built_in:  # whose latent sites are unconstrained
            found = {name: x[0] for name, x in posterior.samples.items()}
            self._modes[key] = self._modes[place] = start | found
        return replace(in_user_units(units.restore(posterior), units, built_in), prior=choice.name)

    def _step(self, symmetries: tuple[Symmetry, ...], budget: Budget) -> Evolution:
        """It is trained once, and then averaged over any symmetries."""
        if not self.steps:
            self.steps[()] = trained_step(self.data, self.effort, budget, self.seed, self.progress)
        if symmetries not in self.steps:
            self.steps[symmetries] = self.steps[()].with_symmetries(symmetries)
        return self.steps[symmetries]
