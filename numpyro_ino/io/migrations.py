"""Changes between format versions, which the schema's defaults cannot express.

Each function maps a posterior's fields, by their stored names, to those of the next version.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from numpyro_ino.distributions.ensemble import Ensemble
from numpyro_ino.distributions.transforms import Warp
from numpyro_ino.domains.pairing import InputDomain
from numpyro_ino.labels import Names
from numpyro_ino.predictors.average import Average
from numpyro_ino.predictors.base import Predictor
from numpyro_ino.predictors.calibrated import Calibrated
from numpyro_ino.predictors.conditioned import ConditionedDraws
from numpyro_ino.predictors.corrected import Corrected
from numpyro_ino.predictors.networks import Networks
from numpyro_ino.predictors.transformed import Standardised, Transformed
from numpyro_ino.preprocessing.folds import Folds
from numpyro_ino.preprocessing.layout import Layout
from numpyro_ino.preprocessing.scaling import Scaling

Fields = dict[str, Any]


def from_format_1(fields: Fields) -> Fields:
    """Format 1 stores no units for a user's own model.

    It divides an input channel or parameter that was constant in training by 1e-9 of its size, so
    that a later change of float type looks huge. Since then the divisor is its size.
    """
    units, ensemble = fields["units"], fields["ensemble"]
    if units is None:
        domain, source = ensemble.processes.domain, ensemble.processes.source
        return fields | {"units": {"grid": domain, "input_grid": source.given}}
    inputs = ensemble.processes.inputs
    constant = np.abs(inputs).max(tuple(range(inputs.ndim - 1))) < 1e-4
    factors, start = np.where(constant, 1e9, 1), 0
    for name in ("inputs", "parameters"):
        if (affine := units[name]) is not None:
            own = factors[start : (start := start + affine.scale.shape[-1])]
            units = units | {name: replace(affine, scale=affine.scale * own)}
    processes = replace(ensemble.processes, inputs=inputs / factors)
    return fields | {"units": units, "ensemble": replace(ensemble, processes=processes)}


def from_format_2(fields: Fields) -> Fields:
    """Format 2 has one process with its `units`, which hold any earlier stage; and `partners`."""
    units, process, draws = fields["units"], fields["ensemble"].processes, fields["draws"]
    partners, growing = fields.get("partners", ()), fields.get("growing", False)
    noisy = "noise" in draws.samples if _is_standardised(units) else len(process.noise) > 1
    typical = (
        {name: x.mean(0, keepdims=True) for name, x in draws.flat().items()} if partners else {}
    )
    members = [_predictor(fields, fields["used"], None, noisy, growing)]
    members += [_predictor(each, np.zeros(1, int), typical, noisy, growing) for each in partners]
    predictor = Average(tuple(members)) if partners else members[0]
    if isinstance(units.get("transform"), Warp):
        predictor = Transformed(predictor, units["transform"])
    if fields["calibration"] is not None:
        predictor = Calibrated(predictor, tuple(map(_calibration, (fields, *partners))))

    source, group = _source(units), process.kernel.averaged_over
    labels = units.get("names", Names()), units.get("gaps"), _is_standardised(units)
    kept = ("draws", "site", "method", "prior", "scores", "pareto_k", "notes")
    return {name: fields[name] for name in kept} | {
        "predictor": predictor,
        "layout": Layout(units["grid"], source, process.out_channels, *labels),
        "folds": Folds.of(predictor.training.pairs, fields["groups"]),
        "prior_draws": _prior_draws(fields),
        "averaged": tuple(each["name"] for each in partners),
        "decisions": (),
        "symmetries": group.symmetries if group else (),
    }


def _predictor(part: Fields, used: np.ndarray, samples: Any, *flags: bool) -> Predictor:
    """That of a posterior, a partner or a stage, without any transform."""
    ensemble, units = part["ensemble"], part["units"]
    if not _is_standardised(units):
        return ConditionedDraws(ensemble, used, samples, *flags)
    scaling, stage = _scaling(units), units.get("stage")
    count = 0 if scaling.parameters is None else scaling.parameters.scale.shape[-1]
    ensemble = replace(ensemble, processes=replace(ensemble.processes, parameters=count))
    if stage is None:
        leaf = ConditionedDraws(ensemble, used, samples, *flags)
        return Standardised(leaf, scaling, units.get("unlearnt_spread"))

    # The process read the stage's outputs as channels, and had them as its mean.
    loc, slope = _earlier_mean(units, ensemble.processes.inputs.shape[-1])
    outputs = ensemble.outputs - loc - np.sum(ensemble.processes.inputs[..., None] * slope, -2)
    fields = _without_earlier_mean(vars(ensemble.processes), loc, slope)
    leaf = ConditionedDraws(
        Ensemble(replace(ensemble.processes, **fields), outputs), used, samples, *flags
    )
    both = zip(vars(units["inputs"]).values(), vars(units["predictions"]).values(), strict=True)
    scaling = replace(scaling, inputs=type(units["inputs"])(*(_side_by_side(*x) for x in both)))
    first: Predictor | Networks
    if "weights" in stage:
        first = Networks(
            stage["weights"], _scaling(stage["units"]), stage["architecture"], stage["symmetries"]
        )
    else:
        first = _predictor(stage, np.zeros(1, int), {}, flags[0], False)
    shares = np.ones((outputs.shape[1], *[1] * (outputs.ndim - 2)))
    inner = Standardised(leaf, scaling, units.get("unlearnt_spread"))
    return Corrected(inner, first, None, shares, 0.0, units["grid"])


def _is_standardised(units: Fields) -> bool:
    return "inputs" in units


def _source(units: Fields) -> InputDomain:
    return InputDomain(units["input_grid"], units.get("crosses", False))


def _scaling(units: Fields) -> Scaling:
    domains = units["grid"], _source(units).read_on(units["grid"])
    return Scaling(units["inputs"], units["parameters"], units["outputs"], *domains)


def _earlier_mean(units: Fields, channels: int) -> tuple[np.ndarray, np.ndarray]:
    """The `loc` and the `slope` that gave a process the mean of the stage before it."""
    own, scale = units["predictions"], units["outputs"].scale
    chosen = np.eye(channels, scale.shape[-1], -units["inputs"].scale.shape[-1])
    return own.offset / scale, chosen * (own.scale / scale)[..., None, :]


def _without_earlier_mean(process: Fields, loc: np.ndarray, slope: np.ndarray) -> Fields:
    return {"loc": process["loc"] - loc, "slope": process["slope"] - slope}


def _prior_draws(fields: Fields) -> Any:
    prior, units = fields.get("prior_draws"), fields["units"]
    if prior is None or units.get("stage") is None:
        return prior
    earlier = _earlier_mean(units, fields["ensemble"].processes.inputs.shape[-1])
    return replace(prior, fields=prior.fields | _without_earlier_mean(prior.fields, *earlier))


def _side_by_side(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    shape = np.broadcast_shapes(first.shape[:-1], second.shape[:-1])
    return np.concatenate([np.broadcast_to(x, (*shape, x.shape[-1])) for x in (first, second)], -1)


def _calibration(part: Fields) -> Any:
    """Its slopes were those of the outputs over each channel's largest scale."""
    calibration, units = part["calibration"], part["units"]
    if not _is_standardised(units):
        return calibration
    scale = units["outputs"].scale
    return replace(
        calibration, flat=calibration.flat * scale.reshape(-1, scale.shape[-1]).max(0) ** 2
    )
