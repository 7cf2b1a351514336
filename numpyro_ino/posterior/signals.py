"""Signals in time, as a step like those in `composing.py`: learnt a step ahead, run whole."""

from dataclasses import replace

from numpyro_ino.checks import check_count
from numpyro_ino.covariance.causal import CausalOperator
from numpyro_ino.distributions.transforms import Affine
from numpyro_ino.posterior.composing import Standardisation, checked_data
from numpyro_ino.precision import in_float64
from numpyro_ino.predictors.base import Predictor
from numpyro_ino.predictors.conditioned import ConditionedDraws
from numpyro_ino.predictors.delayed import Delayed, one_step_runs
from numpyro_ino.predictors.transformed import Standardised
from numpyro_ino.preprocessing import records
from numpyro_ino.preprocessing.scaling import PER_POINT, Scaling, standardised
from numpyro_ino.preprocessing.training_data import TrainingData
from numpyro_ino.priors.for_signals import LAGS, inducing_solver
from numpyro_ino.solvers import Inducing, Weights
from numpyro_ino.solvers.recurrent.solver import Recurrent


class Signals(Standardisation):
    """Standardises signals in time, and may feed their past outputs back as further inputs.

    The restored posterior predicts a record of any length by running on its own outputs, with bands
    from sampled paths. It holds out whole runs, and `predict(known=)` feeds measured outputs back.

    Args:
        data: With inputs and outputs on one `Grid`, of one axis that is not periodic.
        lags: How many steps of the inputs the operator reads.
        feedback: How many of its own past outputs it reads.

    Attributes:
        data: For one step ahead. It leaves out the values whose past is unknown: those after a gap
            that is fed back, and the first ones unless all runs start from rest.
        options: The keywords that `priors.causal` then takes.
        from_rest: Whether the runs do.

    Examples:
        >>> signals = Signals(data, lags=16, feedback=16)  # doctest: +SKIP
        >>> model = priors.model(priors.causal, signals.data, **signals.options)  # doctest: +SKIP
        >>> calibrate(signals.restore(infer(model, calibrate=False)))  # doctest: +SKIP
    """

    @in_float64
    def __init__(self, data: TrainingData, *, lags: int = LAGS, feedback: int = 0) -> None:
        self.given = data = checked_data(data).in_time()
        lags, feedback = check_count("lags", lags), check_count("feedback", feedback, 0)
        self.options = {"lags": lags, "feedback": feedback}
        self.scaling, rest = (
            Scaling.of(data, PER_POINT["causal"](data)),
            records.rest_state(data.pairs),
        )
        self.from_rest = rest is not None
        if rest is not None:
            units = zip(rest, (self.scaling.inputs, self.scaling.outputs), strict=True)
            before, after = (Affine(x[None, None], own.scale) for x, own in units if own)
            self.scaling = replace(self.scaling, inputs=before, outputs=after)
        standard = standardised(data, self.scaling)
        self._warm_up = 0 if self.from_rest else min(max(lags, feedback), data.grid.size // 2)
        inputs, counted = one_step_runs(standard.pairs, self._warm_up, feedback)
        if not counted.any((0, 1)).all():
            raise TooFewStepsError(
                "No output has a known past to be learnt from. Feedback needs outputs that were "
                "observed at two steps in a row, in every channel. Pass feedback=0, or fewer lags."
            )
        noise = None if feedback else standard.noise  # an innovation is more than the noise
        self.data = replace(standard, inputs=inputs, observed=counted, noise=noise, slope_unit=None)

    def _wrap(self, inner: Predictor) -> Predictor:
        process = inner.leaves()[0].ensemble.abstract_process
        covariance = process.covariance
        suitable = isinstance(covariance, CausalOperator) and covariance.has_windows
        if not (isinstance(inner, ConditionedDraws) and suitable and process.slope is None):
            raise ValueError(
                "Signals.restore takes the posterior of one operator whose only filters are "
                "CausalConv of the inputs, with no residual, slope or symmetry. Use priors.causal."
            )
        if not isinstance(own := process.solver, Inducing | Weights):
            own = inducing_solver(covariance.size)
        assert self.given.inputs is not None
        fed_back = range(self.given.inputs.shape[-1], process.inputs.shape[-1] - process.parameters)
        solver = Recurrent(own, tuple(fed_back), self.from_rest, lapack=process.solver.lapack)
        solver.check(covariance, process.noise_structure)
        parts = self.given.observed, self._warm_up, self.options["feedback"]
        return Standardised(Delayed(inner.solved_by(solver), *parts), self.scaling)


class TooFewStepsError(ValueError):
    """The outputs' gaps leave nothing to learn one step ahead from."""
