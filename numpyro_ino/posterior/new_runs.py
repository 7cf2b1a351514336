"""The inputs that a posterior's methods are given: aligned, checked and complete."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import pandas

from numpyro_ino.checks import as_parameters, check_given
from numpyro_ino.distributions.new_inputs import as_batch
from numpyro_ino.domains.base import Domain
from numpyro_ino.labels.runs import Runs, paired
from numpyro_ino.precision import array_module, is_concrete, to_numpy
from numpyro_ino.predictors.base import Request, Training
from numpyro_ino.predictors.thinning import evenly
from numpyro_ino.preprocessing.failed_runs import KEEP_THEM
from numpyro_ino.preprocessing.few_runs import for_few_examples
from numpyro_ino.preprocessing.fill_values import fill_values_far_from, holds
from numpyro_ino.preprocessing.layout import Layout

# The error of filling a gap is measured on at most this many training inputs.
_EXAMPLES = 31


@dataclass(frozen=True)
class TrainingInputs:
    """What new inputs are set against, in the user's units.

    Attributes:
        examples: Some training functions, where the layers read them; None if there are none.
        fill_values, scalar_fill_values: Those that lie far from all the training functions, and
            from all their scalars: `(fill values, channels or scalars)`.
        count: The number of training runs.
        callback: Whether the solvers allow a compiled prediction to call back into Python.
    """

    layout: Layout
    examples: np.ndarray | None
    fill_values: np.ndarray
    scalar_fill_values: np.ndarray
    count: int
    callback: bool

    @classmethod
    def of(cls, layout: Layout, training: Training, callback: bool) -> "TrainingInputs":
        functions, scalars = training.functions, training.scalars
        fills = [
            np.zeros((0, 0)) if x is None else fill_values_far_from(x) for x in (functions, scalars)
        ]
        examples = None if functions is None else functions[evenly(len(functions), _EXAMPLES)]
        return cls(layout, examples, fills[0], fills[1], len(training.outputs), callback)

    def on(self, layout: Layout) -> "TrainingInputs":
        """For `Layout.for_record`. The examples are cut, or repeated, to that length."""
        if self.examples is None or layout.domain == self.layout.domain:
            return replace(self, layout=layout)
        examples = np.take(self.examples, np.arange(layout.domain.size), 1, mode="wrap")
        return replace(self, layout=layout, examples=examples)

    @property
    def width(self) -> int:
        """The number of scalars in a run, counting each category as one."""
        return self.scalar_fill_values.shape[1]

    @property
    def example_count(self) -> int:
        return 0 if self.examples is None else len(self.examples)


@dataclass(frozen=True)
class NewRuns:
    """Inputs in the user's units.

    Attributes:
        functions: `(n, *domain.shape, channels)`, with no gaps; None if there are only scalars.
        scalars: `(n, p)`, or None.
        domain: That on which the functions were given.
        single: Whether they came as one run, with no axis of runs.
        labels: The runs' own, if they have any.
        gaps: Where `functions` were filled in; None if it is known that they were not.
    """

    training: TrainingInputs
    functions: Any
    scalars: Any
    domain: Domain
    single: bool
    labels: pandas.Index | None
    gaps: Any

    @classmethod
    def of(
        cls,
        training: TrainingInputs,
        inputs: Any,
        parameters: Any,
        grid: Domain | None = None,
        input_grid: Domain | None = None,
        outputs: Runs = Runs(None),  # noqa: B008
        name: str = "inputs",
        screen: bool = True,
    ) -> "NewRuns":
        """From the arguments of `predict`.

        Args:
            outputs: Those of the same runs, whose order the inputs then take.
            name: That of the argument `inputs`.
            screen: Whether a fill value is a gap, and traced functions may have gaps.
        """
        layout = training.layout
        check_given(inputs, parameters, training.examples is not None, bool(training.width))
        inputs = layout.names.inputs.transposed(name, inputs)
        domain = layout.source.of_new(np.shape(inputs), grid, layout.domain, input_grid)
        labels = layout.names.inputs.moved(layout.source.given, domain)
        arguments = {
            "outputs": outputs,
            name: labels.read(name, inputs, domain),
            "parameters": layout.names.read_parameters(parameters),
        }
        values, runs = paired(**arguments)
        functions, scalars, single, gaps = None, None, False, None
        if training.examples is not None:
            channels, allowed = training.examples.shape[-1], layout.gaps is not None
            functions, single = as_batch(values[name], domain, channels, allowed, name)
            functions = labels.to_grid(functions, 1)
        if functions is not None and layout.gaps is not None:
            if screen:
                filled = holds(functions, training.fill_values)
                functions = array_module(functions).where(filled, np.nan, functions)
            if screen or is_concrete(functions):
                functions, gaps = layout.gaps.fill(
                    functions, layout.source.given, domain, training.callback
                )
            else:
                functions = layout.gaps.with_outside(functions, layout.source.given, domain)
        if training.width:
            count = None if functions is None else len(functions)
            scalars, alone = as_parameters(values["parameters"], count, training.width)
            single = alone if functions is None else single
            if screen and is_concrete(scalars):
                _check_no_fill_value(np.asarray(scalars), training.scalar_fill_values)
        return cls(training, functions, scalars, domain, single, runs, gaps)

    @property
    def read_on(self) -> Domain:
        """The domain on which the layers read the training inputs."""
        return self.training.layout.read_on

    def request(self, domain: Domain) -> Request:
        """For their outputs on `domain`."""
        return Request(self.functions, self.scalars, self.domain, domain)

    def interpolated(self) -> Any:
        """`functions`, on `read_on`."""
        if self.functions is None:
            return None
        return to_numpy(self.domain.interpolate(self.functions, self.read_on))

    @property
    def is_coarser(self) -> bool:
        """Whether the functions come on fewer points than the surrogate learnt from."""
        return self.domain.size < min(self.read_on.size, self.training.layout.source.given.size)

    @property
    def is_uncertain(self) -> bool:
        """Whether `interpolated` may hold values that the user did not give."""
        completed = self.training.layout.gaps is not None
        return completed and (self.gaps is not None or self.is_coarser)

    @property
    def uncertain_rows(self) -> Any:
        """Of which functions that is so, `(n,)`."""
        if self.is_coarser or self.gaps is None:
            return np.full(len(self.functions), self.is_coarser)
        return self.gaps.reshape(len(self.gaps), -1).any(1)

    def select(self, rows: np.ndarray) -> "NewRuns":
        """Some of the runs."""
        arrays = {"functions": self.functions, "scalars": self.scalars, "gaps": self.gaps}
        return replace(self, **jax.tree.map(lambda x: x[rows], arrays), labels=None)

    def errors(self) -> Any:
        """A sample of how far off `interpolated` is, `(n, k, *read_on.shape, channels)`.

        These are the errors that it makes on training inputs with the same points and gaps.
        """
        layout, examples = self.training.layout, self.training.examples
        assert layout.gaps is not None
        assert examples is not None
        with jax.core.eval_context():
            given = to_numpy(self.read_on.interpolate(examples, self.domain))
            lost = examples - to_numpy(self.domain.interpolate(given, self.read_on))
        errors = np.broadcast_to(lost * self.is_coarser, (len(self.functions), *examples.shape))
        if self.gaps is not None:
            missed = layout.gaps.errors(
                given, self.gaps, layout.source.given, self.domain, self.training.callback
            )
            missed = self.domain.interpolate(missed.reshape(-1, *given.shape[1:]), self.read_on)
            errors = errors + to_numpy(missed).reshape(errors.shape)
        return for_few_examples(len(examples), self.training.count) * errors


def _check_no_fill_value(scalars: np.ndarray, fill_values: np.ndarray) -> None:
    if (found := holds(scalars, fill_values)).any():
        raise ValueError(
            f"The parameters of run {found.any(1).argmax()} hold the fill value "
            f"{scalars[found][0]:g}. Correct it, or leave that run out. {KEEP_THEM}"
        )
