"""The best recipe so far, and the record of every proposal."""

from collections.abc import Iterable
from dataclasses import InitVar, dataclass, field, replace
from typing import NamedTuple

import numpy as np

from numpyro_ino.distributions.process import SingularError
from numpyro_ino.memory import TooLargeError
from numpyro_ino.posterior.posterior import Posterior
from numpyro_ino.posterior.signals import TooFewStepsError
from numpyro_ino.preprocessing.folds import Folds
from numpyro_ino.preprocessing.logarithm import why_no_logarithm
from numpyro_ino.preprocessing.training_data import TrainingData
from numpyro_ino.solvers.base import UnsuitableSolverError
from numpyro_ino.surrogate import judge
from numpyro_ino.surrogate.budget import Budget, HopelessError, OverBudgetError
from numpyro_ino.surrogate.lookahead import Lookahead
from numpyro_ino.surrogate.options import AUTO, Options
from numpyro_ino.surrogate.recipes import Builder, Recipe
from numpyro_ino.surrogate.rules import RULES
from numpyro_ino.workers import Workers


class Proposal(NamedTuple):
    """A `recipe` to try; or None, with the reason to skip it as `detail`.

    Attributes:
        asked: Whether the user asked for it. It is then kept whatever its error.
        safer: Whether it is kept unless the best so far is clearly better.
        essential: Whether it must be built, whatever it costs.
        single_runs: Whether it is judged by holding out single runs. With whole groups held out, it
            need only not be clearly worse.
        rival: It is given up if it cannot be expected to err by less than this.
    """

    name: str
    recipe: Recipe | None
    detail: str = ""
    asked: bool = False
    safer: bool = False
    essential: bool = False
    single_runs: bool = False
    rival: float = np.inf


class Decision(NamedTuple):
    """A row of `Posterior.decisions`."""

    name: str
    error: float
    standard_error: float
    work: float
    kept: bool
    reason: str


@dataclass(frozen=True, eq=False)
class Candidate:
    """A recipe near its modes, with its held-out `errors` and their `score`."""

    recipe: Recipe
    posterior: Posterior
    errors: np.ndarray
    score: float


@dataclass
class Selection:
    """What the moves know: the data, the options, and the candidates that were `tried`, by name.

    Attributes:
        future_helps: False once a linear filter has been seen to gain nothing from later inputs.
    """

    builder: Builder
    options: Options
    budget: Budget
    pool: InitVar[Workers]
    tried: dict[str, Candidate] = field(default_factory=dict)
    decisions: list[Decision] = field(default_factory=list)
    future_helps: bool = True

    def __post_init__(self, pool: Workers) -> None:
        self._ahead = Lookahead(self._candidate, self.builder, pool)

    @property
    def data(self) -> TrainingData:
        return self.builder.data

    @property
    def best(self) -> Candidate:
        """The last that was kept."""
        return self.tried[next(x.name for x in reversed(self.decisions) if x.kept)]

    @property
    def best_plain(self) -> Candidate:
        """The best that has no `EvolutionNO`."""
        plain = (x for x in self.tried.values() if not x.recipe.evolves)
        return min(plain, key=lambda x: x.score) if self.best.recipe.evolves else self.best

    @property
    def kept(self) -> bool:
        """Whether the last proposal was."""
        return self.decisions[-1].kept

    def by_prior(self) -> dict[str, Candidate]:
        """For each prior, the best candidate that has it alone, with nothing added unasked.

        They are causal, and then have its transform, only if the best one is.
        """
        best = self.best.recipe
        plain = best if best.is_causal else next(iter(self.tried.values())).recipe
        alone = [
            x
            for x in self.tried.values()
            if len(x.recipe.first) == 1
            and x.recipe.is_causal == best.is_causal
            and replace(x.recipe, first=plain.first, screening=True) == plain
        ]
        return {x.recipe.lead.name: x for x in sorted(alone, key=lambda x: -x.score)}

    def why_no_logarithm(self) -> str | None:
        """Why the outputs' logarithm is not to be tried."""
        options, data = self.options, self.data
        if options.transform != AUTO:
            return "the transform was given"
        stated = () if isinstance(options.symmetries, str) else options.symmetries
        if reason := why_no_logarithm(replace(data, symmetries=stated)):
            return reason.partition(". ")[0]
        narrow = np.log(data.values[data.counted]).std() < RULES.least_log_spread
        return "the outputs vary too little for it to matter" if narrow else None

    def expect(self, proposals: Iterable[Proposal]) -> None:
        """Start on these `proposals` in the background, and give up any others."""
        left = self.budget.left
        self._ahead.expect(
            {x.recipe: np.inf if x.essential else left for x in proposals if x.recipe}
        )

    def consider(self, proposal: Proposal) -> None:
        """Build and cross-validate a proposal if the budget allows, and decide on it."""
        budget = Budget() if proposal.essential else Budget(self.budget.left, proposal.rival)
        name, verdict = proposal.name, (np.nan, np.nan, False, f"skipped, as {proposal.detail}")
        try:
            if proposal.recipe is not None:
                with self.builder.progress.status(f"Trying {name}"):
                    new = self._ahead.take(proposal.recipe, budget)
                    if new.recipe.trial:
                        new, proposal = self._after_trial(new, proposal, budget)
                self.tried[name] = new
                verdict = self._verdict(new, proposal)
        except HopelessError as sign:
            verdict = np.nan, np.nan, False, f"dropped early, as {sign}"
        except (
            OverBudgetError,
            SingularError,
            TooLargeError,
            UnsuitableSolverError,
            TooFewStepsError,
        ) as obstacle:
            if proposal.essential:
                raise
            verdict = np.nan, np.nan, False, f"skipped: {obstacle}"
        self.budget.spend(budget.spent)
        error, standard_error, kept, reason = verdict
        self.decisions.append(Decision(name, error, standard_error, budget.spent, kept, reason))
        self.builder.progress.show(
            f"{name}: " + f"error {error:.3g}, " * (name in self.tried) + reason
        )

    def _after_trial(
        self, trial: Candidate, proposal: Proposal, budget: Budget
    ) -> tuple[Candidate, Proposal]:
        """With its search finished, unless it is too far behind."""
        recipe = replace(trial.recipe, trial=False)
        if trial.score < RULES.modest_gain * self.best.score:
            return self._candidate(self.builder, recipe, budget), proposal
        return replace(trial, recipe=recipe), proposal._replace(detail="after its first steps")

    def _candidate(self, builder: Builder, recipe: Recipe, budget: Budget) -> Candidate:
        return self._judged(recipe, builder.build(recipe, budget))

    def _judged(self, recipe: Recipe, posterior: Posterior) -> Candidate:
        errors = judge.held_out_errors(posterior, self.data)
        forget_factors(posterior)
        return Candidate(recipe, posterior, errors, judge.score(errors, self.data))

    def _on_single_runs(self, new: Candidate, best: Candidate) -> list[Candidate]:
        """The runs of a group are numbered in turn, so that they fall into different folds."""
        folds = Folds(np.argsort(np.argsort(self.data.folds.groups, kind="stable")))
        folds = replace(
            folds, by_fold=any(x.posterior.predictor.must_refit(folds) for x in (new, best))
        )
        return [self._judged(x.recipe, replace(x.posterior, folds=folds)) for x in (new, best)]

    def _verdict(self, new: Candidate, proposal: Proposal) -> tuple[float, float, bool, str]:
        detail = f" ({proposal.detail})" * bool(proposal.detail)
        if len(self.tried) == 1:
            return new.score, np.nan, True, "kept, as the first" + detail
        best = self.best
        if new.recipe.lead.feedback and not np.isfinite(new.score):
            return new.score, np.nan, False, "dropped, as it runs away on held-out runs" + detail
        if _by_fold(new.posterior) and not _by_fold(best.posterior):  # they must see the same runs
            folds = replace(best.posterior.folds, by_fold=True)
            best = self._judged(best.recipe, replace(best.posterior, folds=folds))
        ours, theirs = (judge.by_function(x.errors, self.data) for x in (new, best))
        test = RULES.standard_errors, self.data.folds.groups
        if proposal.single_runs:
            if judge.clearly_below(theirs, ours, *test):
                spread = judge.standard_error(ours, theirs, self.data.folds.groups)
                reason = f"dropped, as on new groups it is clearly above {best.score:.3g}"
                return new.score, spread, False, reason + detail
            new, best = self._on_single_runs(new, best)
            ours, theirs = (judge.by_function(x.errors, self.data) for x in (new, best))
            detail = ", with single runs held out" + detail
        if proposal.asked:
            kept, reason = True, "it was asked for"
        elif proposal.safer:
            kept = not judge.clearly_below(theirs, ours, *test)
            reason = f"it is {'not ' * kept}clearly above {best.score:.3g}"
        else:
            kept = judge.clearly_below(ours, theirs, *test)
            reason = f"it is {'not ' * (not kept)}clearly below {best.score:.3g}"
        spread = judge.standard_error(ours, theirs, self.data.folds.groups)
        return new.score, spread, kept, f"{'kept' if kept else 'dropped'}, as {reason}{detail}"


def _by_fold(posterior: Posterior) -> bool:
    return posterior.predictor.must_refit(posterior.folds)


def forget_factors(posterior: Posterior) -> None:
    """Free the memory of a candidate's factors, which may be gigabytes."""
    for leaf in posterior.predictor.leaves(earlier=True):
        leaf.forget_factors()
