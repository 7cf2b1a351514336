"""The parts of `fit`, as maps from posteriors to a `Posterior`.

`Standardisation`, `Logarithm` and `Stage` work alike. Each derives new `data` from some
`TrainingData`; you infer a posterior of those; and `restore` turns it into one of the data that
you started from. If that posterior was calibrated, the result is calibrated anew.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from numpyro_ino.distributions.transforms import Warp
from numpyro_ino.domains.symmetry import Symmetry
from numpyro_ino.posterior.from_model import latent_error
from numpyro_ino.posterior.posterior import Posterior
from numpyro_ino.precision import in_float64
from numpyro_ino.predictors import corrected
from numpyro_ino.predictors.average import Average
from numpyro_ino.predictors.base import Predictor, Training
from numpyro_ino.predictors.calibrated import Calibrated, calibrations_of, uncalibrated
from numpyro_ino.predictors.corrected import Corrected, Earlier
from numpyro_ino.predictors.transformed import Standardised, Transformed
from numpyro_ino.preprocessing.logarithm import logarithmic, why_no_logarithm
from numpyro_ino.preprocessing.scaling import PER_POINT, Scaling, standardised, unlearnt_spread
from numpyro_ino.preprocessing.training_data import TrainingData
from numpyro_ino.priors.setting import Options


class _Step:
    """Derives `data` from the data that it is `given`."""

    given: TrainingData
    data: TrainingData

    @in_float64
    def restore(self, posterior: Posterior) -> Posterior:
        """From a `posterior` of `data`, one of the data that this was given."""
        name, inner, given = type(self).__name__, uncalibrated(posterior.predictor), self.given
        _check_trained_on(
            posterior, self.data, f"{name}.restore takes a posterior of its own .data"
        )
        if any(isinstance(x.transform, Warp) for x in inner.components(inner.training.request())):
            raise ValueError(
                f"{name}.restore takes a posterior whose outputs have no transform. Put the "
                "Logarithm first, and restore it last."
            )
        if isinstance(self, Logarithm) and posterior.layout.is_record:  # which keeps it so
            given = given.in_time()
        draws, run = posterior.draws, given.layout.names.outputs.run
        restored = replace(
            posterior,
            predictor=self._wrap(inner),
            draws=draws if run in draws.coords else draws.with_more_labels(run, given.run_labels),
            layout=given.layout,
            folds=given.folds,
            _symmetries=given.symmetries or posterior._symmetries,
        )
        return restored if posterior.calibration is None else calibrate(restored)

    def _wrap(self, inner: Predictor) -> Predictor:
        raise NotImplementedError


class Standardisation(_Step):
    """Gives each channel and parameter a mean of 0 and a spread of 1, and keeps any symmetries.

    Args:
        prior: The name of the prior that it is to suit. That decides whether each point has its own
            mean and spread: the default keeps shifts along a periodic axis a symmetry.

    Attributes:
        data: The standardised data.
        options: Any keywords that a prior needs for them.

    Examples:
        >>> import numpyro_ino as ino
        >>> f, u, grid = ino.datasets.burgers(24, points=16)
        >>> units = Standardisation(ino.TrainingData.from_arrays(f[:20], u[:20], grid))
        >>> model = ino.priors.model(ino.priors.stationary, units.data)
        >>> units.restore(ino.infer(model, method="map", progress=False)).predict(f[20:]).mean.shape
        (4, 16)
    """

    @in_float64
    def __init__(self, data: TrainingData, prior: str = "stationary") -> None:
        if prior not in PER_POINT:
            raise ValueError(f"prior must be one of {list(PER_POINT)}, not {prior!r}.")
        self.given, self.scaling = checked_data(data), Scaling.of(data, PER_POINT[prior](data))
        self.data = standardised(data, self.scaling)
        self.options: Options = {}

    def _wrap(self, inner: Predictor) -> Predictor:
        return Standardised(inner, self.scaling, unlearnt_spread(self.given, self.scaling.outputs))


class Logarithm(_Step):
    """Models positive outputs by their logarithm, so that predictions are log-normal.

    Attributes:
        data: The data with the logarithm of the outputs, less a constant. Between Dirichlet walls
            each point has its own, and the walls may hold zero.

    Examples:
        >>> logarithm = Logarithm(data)  # doctest: +SKIP
        >>> logarithm.restore(infer(priors.model(prior, logarithm.data)))  # doctest: +SKIP
    """

    def __init__(self, data: TrainingData) -> None:
        if reason := why_no_logarithm(checked_data(data)):
            raise ValueError(f"The outputs have no logarithm: {reason}, or use no transform.")
        self.given, (self.data, self._warp) = data, logarithmic(data)

    def _wrap(self, inner: Predictor) -> Predictor:
        return Transformed(inner, self._warp)


class Stage(_Step):
    """Corrects the predictions of a `first` posterior of `data` by a second operator.

    Attributes:
        data: Its inputs also have the first one's held-out predictions, as further channels. Its
            outputs are the errors of those.

    Examples:
        >>> stage = Stage(data, first)  # doctest: +SKIP
        >>> stage.restore(infer(priors.model(priors.local, stage.data)))  # doctest: +SKIP
    """

    @in_float64
    def __init__(self, data: TrainingData, first: Posterior) -> None:
        check_can_have_stages(checked_data(data))
        _check_trained_on(first, data, "Stage takes a posterior of the data that it is given")
        predictor = _as_member(first)
        earlier = corrected.held_out(predictor, replace(predictor.training, folds=data.folds))
        self._follow(data, predictor, earlier, np.median(earlier.spread))

    def _follow(self, data: TrainingData, first: Any, earlier: Earlier, typical: Any) -> None:
        shares = corrected.share(earlier.spread, typical, data.grid.ndim)
        self._fields = first, typical, np.broadcast_to(shares, (len(data), *shares.shape[1:]))
        assert data.inputs is not None
        channels, noise = (data.inputs.shape[-1], data.values.shape[-1]), data.noise
        self.given, self.data = (
            data,
            replace(
                data,
                inputs=np.concatenate([data.inputs, earlier.mean], -1),
                values=(data.values - earlier.mean) / shares,
                noise=noise if noise is None or len(noise) == 1 else noise / shares,
                symmetries=tuple(_with_predictions(each, *channels) for each in data.symmetries),
            ),
        )

    def _wrap(self, inner: Predictor) -> Predictor:
        noise = corrected.real_noise(self._fields[0], inner)
        return Corrected(inner, *self._fields, noise, self.given.grid)


def check_can_have_stages(data: TrainingData) -> None:
    if not data.on_one_domain:
        raise ValueError(
            "A later stage reads the input and the prediction side by side, so it needs input "
            "functions on the outputs' domain. Pass stages=1."
        )


@in_float64
def calibrate(posterior: Posterior) -> Posterior:
    """`posterior`, with its bands rescaled to fit the errors of `Posterior.cross_validate`.

    The members of an average are calibrated one by one.

    Examples:
        >>> calibrate(posterior).calibration  # doctest: +SKIP
    """
    if _checked_posterior(posterior).is_latent:
        raise latent_error("calibrate", posterior.site)
    return replace(
        posterior, predictor=Calibrated.of(uncalibrated(posterior.predictor), posterior.folds)
    )


def average(*posteriors: Posterior) -> Posterior:
    """A posterior whose predictions are an equal mixture of those of some of the same data.

    Each keeps its own draws, transform and calibration. `samples` and `summary` show the first's.

    Examples:
        >>> average(stationary, local).predict(new_inputs)  # doctest: +SKIP
    """
    if not posteriors:
        raise ValueError("average needs at least one posterior.")
    first, *others = map(_checked_posterior, posteriors)
    if not others:
        return first
    for other in others:
        if other.layout.out_channels != first.layout.out_channels or not _same_runs(
            first.predictor.training, other.predictor.training
        ):
            raise ValueError(
                "average takes posteriors of the same training runs, in the same order and units. "
                "Restore each to the data's own units first."
            )
    predictor: Predictor = Average((uncalibrated(first.predictor), *map(_as_member, others)))
    if any(calibrations := sum((calibrations_of(x.predictor) for x in posteriors), ())):
        predictor = Calibrated(predictor, calibrations)
    names = [name for x in others for name in (x.prior or x.site, *x.averaged)]
    shared = tuple(s for s in first.symmetries if all(s in x.symmetries for x in others))
    return replace(
        first, predictor=predictor, averaged=(*first.averaged, *names), _symmetries=shared
    )


def _as_member(posterior: Posterior) -> Predictor:
    """Its predictor, uncalibrated, with its draws' sites, which no other posterior will hold."""
    samples = posterior.draws.shown().flat()

    def with_samples(leaf: Any) -> Any:
        return leaf.with_samples(samples) if leaf.samples is None else leaf

    return uncalibrated(posterior.predictor).with_leaves(with_samples)


def _with_predictions(symmetry: Symmetry, inputs: int, outputs: int) -> Symmetry:
    """For inputs that have the outputs' channels after their own."""
    signs = np.r_[np.resize(symmetry.inputs, inputs), np.resize(symmetry.outputs, outputs)]
    return replace(symmetry, inputs=signs.tolist())


def checked_data(data: Any) -> TrainingData:
    if not isinstance(data, TrainingData):
        raise TypeError(
            f"data must be a TrainingData, not {type(data).__name__}. Use "
            "TrainingData.from_arrays(inputs, outputs, grid)."
        )
    return data


def _checked_posterior(posterior: Any) -> Posterior:
    if not isinstance(posterior, Posterior):
        raise TypeError(
            f"This takes a Posterior, not {type(posterior).__name__}. For several, pass *list."
        )
    return posterior


def _check_trained_on(posterior: Posterior, data: TrainingData, rule: str) -> None:
    own = Training(
        data.inputs, data.parameters, data.values, data.counted, data.layout.read_on, data.grid
    )
    if not _same_runs(_checked_posterior(posterior).predictor.training, own):
        raise ValueError(f"{rule}, but this one was trained on other values.")


def _same_runs(first: Training, second: Training) -> bool:
    if first.outputs.shape != second.outputs.shape or not first.domain.same_nodes(second.domain):
        return False
    both = first.observed & second.observed
    pairs = [(first.functions, second.functions), (first.scalars, second.scalars)]
    return all(_close(*pair) for pair in (*pairs, (first.outputs[both], second.outputs[both])))


def _close(first: Any, second: Any) -> bool:
    if first is None or second is None or first.shape != second.shape:
        return first is second
    return bool(np.allclose(first, second, rtol=0, atol=1e-5 * np.abs(first).max(initial=0)))
