"""All the labels of a surrogate's training data."""

from dataclasses import dataclass, field, replace
from typing import Any

from numpyro_ino.domains.base import Domain
from numpyro_ino.labels.dimensions import Labels, dimension_names
from numpyro_ino.labels.parameters import Categories, columns_of, read_parameters
from numpyro_ino.labels.runs import Runs


@dataclass(frozen=True)
class Names:
    """What the training data called their dimensions, and the parameters' columns.

    Attributes:
        same_runs: False in a saved surrogate whose outputs had other labels than their inputs.
    """

    inputs: Labels = field(default_factory=Labels)
    outputs: Labels = field(default_factory=Labels)
    parameters: tuple[str, ...] = ()
    same_runs: bool = True
    categories: Categories = ()

    @classmethod
    def of(
        cls,
        inputs: Any,
        outputs: Any,
        parameters: Any,
        grid: Domain,
        input_grid: Domain,
        in_order: set[str],
    ) -> "Names":
        """From the arguments of `fit`. Inputs on the outputs' domain are laid out as those are.

        Args:
            in_order: Which of `"inputs"` and `"outputs"` are known to have their runs first, and
                then their axes.
        """
        of_outputs = Labels.of("outputs", outputs, grid, inputs, "outputs" in in_order)
        if of_outputs.run and input_grid.ndim == grid.ndim:
            shared = of_outputs.run, *of_outputs.dims[: grid.ndim]
            if set(shared) <= set(dimension_names(inputs)):
                inputs = inputs.transpose(*shared, ...)
        of_inputs = Labels.of("inputs", inputs, input_grid, outputs, "inputs" in in_order)
        if grid.ndim and grid.covers(input_grid):
            of_inputs = of_inputs.laid_out_like(of_outputs, grid.ndim)
        names, categories = columns_of(parameters, of_outputs.run or of_inputs.run)
        return cls(of_inputs, of_outputs, names, categories=categories)

    def moved(self, trained: Domain, domain: Domain) -> "Names":
        """`Labels.moved`, of inputs and outputs that lie on one domain."""
        inputs, outputs = (x.moved(trained, domain) for x in (self.inputs, self.outputs))
        return replace(self, inputs=inputs, outputs=outputs)

    def at_times(self, times: Any = None) -> "Names":
        """Likewise for `Labels.at_times`."""
        return replace(
            self, inputs=self.inputs.at_times(times), outputs=self.outputs.at_times(times)
        )

    def read_parameters(self, parameters: Any) -> Runs:
        """Parameters as numbers, with their columns as in training, and their runs' labels."""
        run = self.outputs.run or self.inputs.run
        return read_parameters(parameters, self.parameters, self.categories, run)

    def parameter_labels(self, width: int, encoded: bool = False) -> list:
        """The names or the numbers of the parameters, which are `width` once they are encoded.

        Args:
            encoded: Whether each category is to have its own, as in `sex=female`.
        """
        names: list = list(self.parameters or range(len(self.categories) or width))
        if not (encoded and self.categories):
            return names
        pairs = zip(names, self.categories, strict=True)
        return [f"{name}{'=' * bool(x)}{x}" for name, levels in pairs for x in levels or [""]]
