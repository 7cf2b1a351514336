"""Between the user's data and what the process sees: the same, or standardised by `fit`."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import equinox as eqx
import numpy as np
from jax import Array

from numpyro_ino.checks import as_floats, check_finite
from numpyro_ino.distributions.process import Process
from numpyro_ino.distributions.transforms import Affine, Transform
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.pairing import InputDomain, opened_like
from numpyro_ino.labels import Names
from numpyro_ino.precision import array_module, to_numpy
from numpyro_ino.preprocessing.input_gaps import InputGaps, mask_on
from numpyro_ino.pytree import Pytree


class Stage(Pytree):
    """An earlier predictor, whose outputs the process reads as further channels."""

    @abstractmethod
    def __call__(self, functions: Any, scalars: Any) -> Any:
        """Its outputs before any transform, for complete inputs and `(n, p)` parameters or None."""

    def with_factors(self) -> "Stage":
        """The same stage, keeping whatever makes its calls quick."""
        return self

    def with_functions(self, rows: np.ndarray) -> "Stage":
        """The stage without its other training runs, as far as it can forget them."""
        return self


class Units(Pytree):
    """How the user's data map to the process's inputs and outputs.

    Attributes:
        outputs: The map of the outputs, on `domain`, which is that of the training outputs.
        input_domain, crosses: The fields of `source`.
        transform: What follows `outputs` on the way to the user.
        gaps: How to complete the input functions; None if they must be complete.
        unlearnt_spread: The standard deviation, before `transform`, of what the process cannot
            learn at fixed nodes and at those that no run has: `(1, *domain.shape, channels)`, or
            None for none.
    """

    outputs: Affine
    domain: Domain = eqx.field(static=True)
    input_domain: Domain = eqx.field(static=True)
    crosses: bool = eqx.field(static=True)
    names: Names = eqx.field(static=True)
    transform: Transform = eqx.field(default=Transform(), kw_only=True)
    gaps: InputGaps | None = eqx.field(default=None, kw_only=True)
    unlearnt_spread: Any = eqx.field(default=None, kw_only=True)

    @property
    def source(self) -> InputDomain:
        """Where the user's inputs lie."""
        return InputDomain(self.input_domain, self.crosses)

    def requested(self, domain: Domain | None) -> Domain | None:
        """The argument `grid` of a prediction, as the training domain if it has the same points."""
        return self.domain if domain is not None and self.domain.same_points(domain) else domain

    def restore_outputs(self, standard: Any) -> Any:
        """The process's outputs in the user's units."""
        return self.transform(self.outputs.restore(standard))

    def log_slope(self, standard: Any) -> Any:
        """The logarithm of the derivative of `restore_outputs`."""
        return np.log(self.outputs.scale) + self.transform.log_slope(self.outputs.restore(standard))

    def standard_outputs(self, outputs: np.ndarray, counted: np.ndarray) -> np.ndarray:
        """The user's outputs as the process sees them; 0 where they are not `counted`."""
        standard = np.where(counted, self.outputs.standardise(self.transform.inverse(outputs)), 0)
        if not (finite := np.isfinite(standard)).all():
            raise ValueError(
                f"outputs holds {outputs[~finite][0]}, which the model's transform cannot produce. "
                "Correct that value, or mark it missing with NaN."
            )
        return standard

    @abstractmethod
    def check_arguments(self, inputs: Any, parameters: Any, loc: Any = None) -> None:
        """Refuse an argument that does not apply, or the lack of one that does."""

    @abstractmethod
    def as_channels(self, functions: Any, scalars: Any) -> Array:
        """The process's inputs, from complete functions and `(n, p)` scalars, or one of those."""

    @abstractmethod
    def restore_inputs(self, standard: np.ndarray) -> tuple[Any, Any]:
        """The inverse of `as_channels`: the functions and the scalars, or None for either."""

    def training_noise(self, noise: Any) -> Any:
        """The process's noise for training outputs that have this `noise` in the user's units."""
        return noise

    def inside(self, domain: Domain) -> Any:
        """False at the nodes of `domain` that lie outside the data's region; None if none does."""
        shared = not self.crosses and self.domain.same_points(self.input_domain)
        if not shared or self.gaps is None or self.gaps.inside is None:
            return None
        return mask_on(self.gaps.inside, self.input_domain, domain)

    def with_factors(self) -> Self:
        """These units, after `Stage.with_factors` on any stage in them."""
        return self._with_stage(lambda stage: stage.with_factors())

    def with_functions(self, rows: np.ndarray) -> Self:
        """Likewise, after `Stage.with_functions`."""
        return self._with_stage(lambda stage: stage.with_functions(rows))

    def _with_stage(self, change: Callable[[Stage], Stage]) -> Self:
        return self


class ModelUnits(Units):
    """Those of a user's own model, whose process sees the data as they are."""

    @classmethod
    def of(cls, process: Process, names: Names, transform: Transform) -> "ModelUnits":
        ones, source = np.ones((1,) * (process.domain.ndim + 2)), process.source
        domains = process.domain, source.given, source.crosses
        return cls(Affine(0 * ones, ones), *domains, names, transform=transform)

    def check_arguments(self, inputs: Any, parameters: Any, loc: Any = None) -> None:
        if parameters is not None or inputs is None:
            raise ValueError(
                "parameters= is for a surrogate from fit. Give this one's inputs as its model did."
            )

    def as_channels(self, functions: Any, scalars: Any) -> Array:
        return functions

    def restore_inputs(self, standard: np.ndarray) -> tuple[Any, Any]:
        return standard, None


class StandardUnits(Units):
    """Those of `fit`, whose process sees standardised data.

    Attributes:
        inputs: For the input functions, where the layers read them; None if there are none.
        parameters: For the scalars, `(1, p)`, which follow the functions as constant channels.
        stage, predictions: Any earlier stage, and the map for its outputs. Those are channels
            between the functions and the scalars.
    """

    inputs: Affine | None
    parameters: Affine | None
    stage: Stage | None = None
    predictions: Affine | None = None

    def check_arguments(self, inputs: Any, parameters: Any, loc: Any = None) -> None:
        if loc is not None:
            raise ValueError("A surrogate from fit has its own mean, so leave loc out.")
        for name, given, own in (
            ("inputs", inputs, self.inputs),
            ("parameters", parameters, self.parameters),
        ):
            if given is None and own is not None:
                raise ValueError(f"The surrogate was fitted with {name}, so pass {name}= here too.")
            if given is not None and own is None:
                raise ValueError(f"The surrogate was fitted without {name}, so leave {name}=None.")

    def requested(self, domain: Domain | None) -> Domain | None:
        # `fit` may have opened a boundary that the user goes on declaring.
        return super().requested(opened_like(self.domain, domain))

    def as_channels(self, functions: Any, scalars: Any, predicted: Any = None) -> Array:
        """`predicted` stands in for the stage's outputs."""
        channels, read_on = [], self.source.read_on(self.domain)
        if self.inputs is not None:
            channels.append(self.inputs.standardise(functions))
        if self.stage is not None and self.predictions is not None:
            predicted = self.stage(functions, scalars) if predicted is None else predicted
            channels.append(self.predictions.standardise(predicted))
        if self.parameters is not None:
            scalars = self.parameters.standardise(scalars)[:, *[None] * read_on.ndim]
            channels.append(scalars * np.ones((*read_on.shape, 1)))
        return array_module(channels).concatenate(to_numpy(channels), -1)

    def restore_inputs(self, standard: np.ndarray) -> tuple[Any, Any]:
        functions = scalars = None
        if self.inputs is not None:
            functions = self.inputs.restore(standard[..., : self.inputs.scale.shape[-1]])
        if self.parameters is not None:
            at_a_node = standard.reshape(len(standard), -1, standard.shape[-1])[:, 0]
            scalars = self.parameters.restore(at_a_node[:, -self.parameters.scale.shape[-1] :])
        return functions, scalars

    def _with_stage(self, change: Callable[[Stage], Stage]) -> Self:
        return self if self.stage is None else replace(self, stage=change(self.stage))

    def training_noise(self, noise: Any) -> Any:
        return np.maximum(noise / self.outputs.scale, noise_floor(self.domain))


def noise_floor(domain: Domain) -> float:
    """The least standardised noise. The covariance's largest eigenvalue grows with the domain."""
    return 1e-4 * max(1, math.sqrt(domain.size / 128))


def as_parameters(values: Any, count: int | None, width: int | None) -> tuple[Array, bool]:
    """Scalars as `(n, p)`, and whether they came as one row. `count` is n, and `width` p."""
    values = as_floats("parameters", values)
    check_finite("parameters", values)
    given = values.shape
    alone = values.ndim == 0 or (values.ndim == 1 and width not in (None, 1))
    if values.ndim < 2:
        values = values.reshape((1, -1) if alone else (-1, 1))
    if alone and count:
        values = values * np.ones((count, 1))
    if values.shape != (count or len(values), width or values.shape[1]) or not values.size:
        raise ValueError(
            f"parameters has shape {given}, but must be ({count or 'n'}, {width or 'p'}): a row "
            "for each function, and a column for each scalar."
        )
    return values, alone
