"""Between the user's data and what the process sees: the same, or standardised by `fit`."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import equinox as eqx
import numpy as np
from jax import Array

from numpyro_ino.checks import as_floats, check_channels, check_finite, warn
from numpyro_ino.distributions.process import Process
from numpyro_ino.distributions.query import as_batch, read_new_inputs
from numpyro_ino.distributions.transforms import Affine, Transform, Warp
from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.grid import Grid, as_grid
from numpyro_ino.domains.pairing import InputDomain
from numpyro_ino.domains.resampling import nearest_inside
from numpyro_ino.labels import Labels, align_parameters
from numpyro_ino.precision import array_module, to_numpy
from numpyro_ino.preprocessing.gaps import InputGaps, mask_on
from numpyro_ino.pytree import Pytree


@dataclass(frozen=True)
class Names:
    """What the training data called their dimensions, and the parameters' columns.

    Attributes:
        same_runs: False if an output had another label than its input, such as the next date.
    """

    inputs: Labels = field(default_factory=Labels)
    outputs: Labels = field(default_factory=Labels)
    parameters: tuple[str, ...] = ()
    same_runs: bool = True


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
    """

    outputs: Affine
    domain: Domain = eqx.field(static=True)
    input_domain: Domain = eqx.field(static=True)
    crosses: bool = eqx.field(static=True)
    names: Names = eqx.field(static=True)
    transform: Transform = eqx.field(default=Transform(), kw_only=True)

    @property
    def source(self) -> InputDomain:
        """Where the user's inputs lie."""
        return InputDomain(self.input_domain, self.crosses)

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

    @property
    def has_input_functions(self) -> bool:
        """False if the inputs are scalars alone."""
        return True

    @abstractmethod
    def check_arguments(self, parameters: Any, loc: Any) -> None:
        """Refuse whichever of these arguments does not apply."""

    @abstractmethod
    def standard_inputs(
        self, inputs: Any, parameters: Any, domain: Domain | None
    ) -> tuple[Array, bool]:
        """New inputs like the process's own, and whether they came as just one.

        `domain` is that on which the user wants their outputs.
        """

    def complete_inputs(self, inputs: Any, domain: Domain | None) -> tuple[Array, bool]:
        """The input functions in the user's units, with no gap, where the layers read them."""
        given = self.source.of_new(np.shape(inputs), domain, self.domain)
        functions, single = as_batch(inputs, given)
        return to_numpy(given.interpolate(functions, self.source.read_on(self.domain))), single

    @abstractmethod
    def inputs_to_predict(
        self, inputs: Any, parameters: Any, domain: Domain | None, process: Process
    ) -> tuple[Array, Domain, bool]:
        """The inputs for `process`, the domain that they are on, and whether they came as one."""

    @abstractmethod
    def restore_inputs(self, standard: np.ndarray) -> np.ndarray:
        """The process's inputs in the user's units, with any parameters still as channels."""

    def training_noise(self, noise: Any) -> Any:
        """The process's noise for training outputs that have this `noise` in the user's units."""
        return noise

    def inside(self, domain: Domain) -> Any:
        """False at the nodes of `domain` that lie outside the data's region; None if none does."""
        return None

    def donors(self, domain: Domain) -> Any:
        """For each node of `domain`, the one whose prediction it takes; None for their own."""
        return None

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
    def of(cls, process: Process, labels: Labels, transform: Transform) -> "ModelUnits":
        ones, source = np.ones((1,) * (process.domain.ndim + 2)), process.source
        domains = process.domain, source.given, source.crosses
        return cls(Affine(0 * ones, ones), *domains, Names(outputs=labels), transform=transform)

    def check_arguments(self, parameters: Any, loc: Any) -> None:
        if parameters is not None:
            raise ValueError(
                "parameters= is for a surrogate from fit. Give this one's inputs as its model did."
            )

    def standard_inputs(
        self, inputs: Any, parameters: Any, domain: Domain | None
    ) -> tuple[Array, bool]:
        return self.complete_inputs(inputs, domain)

    def inputs_to_predict(
        self, inputs: Any, parameters: Any, domain: Domain | None, process: Process
    ) -> tuple[Array, Domain, bool]:
        return read_new_inputs(inputs, domain, process)

    def restore_inputs(self, standard: np.ndarray) -> np.ndarray:
        return standard


class StandardUnits(Units):
    """Those of `fit`, whose process sees standardised data.

    Attributes:
        inputs: For the input functions, where the layers read them; None if there are none.
        parameters: For the scalars, `(1, p)`, which follow the functions as constant channels.
        gaps: How to complete the input functions; None if they must be complete.
        stage, predictions: Any earlier stage, and the map for its outputs. Those are channels
            between the functions and the scalars.
    """

    inputs: Affine | None
    parameters: Affine | None
    gaps: InputGaps | None = None
    stage: Stage | None = None
    predictions: Affine | None = None

    @property
    def has_input_functions(self) -> bool:
        return self.inputs is not None

    def check_arguments(self, parameters: Any, loc: Any) -> None:
        if loc is not None:
            raise ValueError("A surrogate from fit has its own mean, so leave loc out.")

    def standard_inputs(
        self, inputs: Any, parameters: Any, domain: Domain | None
    ) -> tuple[Array, bool]:
        for name, given, own in (
            ("inputs", inputs, self.inputs),
            ("parameters", parameters, self.parameters),
        ):
            if given is None and own is not None:
                raise ValueError(f"The surrogate was fitted with {name}, so pass {name}= here too.")
            if given is not None and own is None:
                raise ValueError(f"The surrogate was fitted without {name}, so leave {name}=None.")
        functions, scalars, single = None, None, False
        parameters = self.names.inputs.in_run_order(parameters, inputs)
        parameters = align_parameters(parameters, self.names.parameters)
        if self.inputs is not None:
            functions, single = self.complete_inputs(inputs, domain)
        if self.parameters is not None:
            count = None if functions is None else len(functions)
            scalars, alone = as_parameters(parameters, count, self.parameters.scale.shape[-1])
            single = alone if functions is None else single
        return self.as_channels(functions, scalars), single

    def as_channels(self, functions: Any, scalars: Any, predicted: Any = None) -> Array:
        """The process's inputs, from complete ones and any `predicted` outputs of the stage."""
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

    def complete_inputs(self, inputs: Any, domain: Domain | None) -> tuple[Array, bool]:
        assert self.inputs is not None
        inputs = self.names.inputs.align("inputs", inputs)
        given = self.source.of_new(np.shape(inputs), domain, self.domain)
        functions, single = as_batch(inputs, given, gaps=self.gaps is not None)
        check_channels("inputs", functions.shape[-1], self.inputs.scale.shape[-1])
        if self.gaps is not None:
            functions, filled = self.gaps.fill(functions, self.input_domain, given)
            if filled:
                warn(
                    f"Filled {filled} missing values of the new inputs by interpolation. The bands "
                    "do not include the error of that."
                )
        return to_numpy(given.interpolate(functions, self.source.read_on(self.domain))), single

    def inputs_to_predict(
        self, inputs: Any, parameters: Any, domain: Domain | None, process: Process
    ) -> tuple[Array, Domain, bool]:
        standard, single = self.standard_inputs(inputs, parameters, domain)
        return standard, process.source.read_on(process.domain), single

    def restore_inputs(self, standard: np.ndarray) -> np.ndarray:
        maps = [affine for affine in (self.inputs, self.parameters) if affine is not None]
        parts = standard[..., : maps[0].scale.shape[-1]], standard[..., -maps[-1].scale.shape[-1] :]
        return np.concatenate(list(map(Affine.restore, maps, parts)), -1)

    def _with_stage(self, change: Callable[[Stage], Stage]) -> Self:
        return self if self.stage is None else replace(self, stage=change(self.stage))

    def training_noise(self, noise: Any) -> Any:
        return np.maximum(noise / self.outputs.scale, noise_floor(self.domain))

    def inside(self, domain: Domain) -> Any:
        shared = not self.crosses and self.domain.same_points(self.input_domain)
        if not shared or self.gaps is None or self.gaps.inside is None:
            return None
        return mask_on(self.gaps.inside, self.input_domain, domain)

    def donors(self, domain: Domain) -> Any:
        # The logarithm of the outputs over their typical size does not vanish at a wall as they do.
        # Interpolating to the wall would bias it, and extrapolating would inflate its variance.
        # The priors on a mesh have no such wall.
        if (
            not (isinstance(self.transform, Warp) and isinstance(domain, Grid))
            or domain == self.domain
        ):
            return None
        axes = zip(as_grid(self.domain).axes, domain.axes, strict=True)
        index = np.ix_(*(nearest_inside(axis, new) for axis, new in axes))
        return np.arange(domain.size).reshape(domain.shape)[index].ravel()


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
