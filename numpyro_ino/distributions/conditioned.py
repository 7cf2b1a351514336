"""An `InfiniteNO` given its outputs."""

from dataclasses import replace

import equinox as eqx
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from numpyro_ino.checks import as_parameters, check_given
from numpyro_ino.compiling import jit
from numpyro_ino.distributions.agreement import (
    Dimensions,
    input_roles,
    output_roles,
    parameter_roles,
)
from numpyro_ino.distributions.arguments import Details
from numpyro_ino.distributions.ensemble import Ensemble, all_positive_definite
from numpyro_ino.distributions.mixture import Mixture
from numpyro_ino.distributions.new_inputs import as_batch, as_layers_read
from numpyro_ino.distributions.prediction import Prediction
from numpyro_ino.distributions.process import Process, singular_error
from numpyro_ino.distributions.query import Query
from numpyro_ino.distributions.stacks import stack_of_one
from numpyro_ino.domains.base import Domain
from numpyro_ino.labels import Labels
from numpyro_ino.precision import is_concrete, require_float64


class Conditioned(eqx.Module):
    """What `InfiniteNO.condition` returns. It keeps its factorisation, and is a pytree.

    Examples:
        >>> import numpy as np, numpyro_ino as ino
        >>> f, u = np.random.default_rng(0).normal(size=(2, 5, 8))
        >>> ino.InfiniteNO(ino.FourierConv(2), f, ino.Grid(8), noise=0.5).condition(u).loo().shape
        (5,)
    """

    ensemble: Ensemble
    _dimensions: Dimensions = eqx.field(static=True)
    _labels: Labels = eqx.field(static=True)

    @classmethod
    def of(
        cls, process: Process, outputs: Array, dimensions: Dimensions, labels: Labels
    ) -> "Conditioned":
        process.solver.check_conditioning(process.covariance, process.noise_structure)
        ensemble, regular = _single_draw(process, outputs)
        if is_concrete(regular) and not regular:
            raise singular_error(process)
        return cls(ensemble, dimensions, labels)

    def predict(
        self,
        inputs: ArrayLike | None = None,
        *,
        parameters: ArrayLike | None = None,
        grid: Domain | None = None,
        input_grid: Domain | None = None,
        loc: ArrayLike | None = None,
        noise: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        known: ArrayLike | None = None,
        include_noise: bool = True,
    ) -> Prediction:
        """The distribution of the outputs for new inputs.

        Args:
            inputs: `(n_new, *grid.shape[, channels])`, or one function of exactly `grid.shape`.
            parameters: `(n_new, p)`, if the operator has any.
            grid: That of the new inputs and outputs, if it is not the training grid. Where the
                inputs have a domain of their own, it moves only the outputs.
            input_grid: That of the new inputs, if it is not the one that `grid` implies.
            loc, noise: Those of the new outputs. They are required where they varied by function
                in training, and otherwise default to the training values.
            groups, known, include_noise: As in `Posterior.predict`.
        """
        require_float64("InfiniteNO")
        process = self.ensemble.processes
        check_given(inputs, parameters, process.has_functions, bool(process.parameters))
        given = process.source.of_new(
            () if inputs is None else np.shape(inputs), grid, process.domain, input_grid
        )
        functions, scalars, single, alone = None, None, False, False
        if inputs is not None:
            functions, single = as_batch(
                inputs, given, process.inputs.shape[-1] - process.parameters
            )
        if parameters is not None:
            count = None if functions is None else len(functions)
            scalars, alone = as_parameters(parameters, count, process.parameters)
            single = alone if functions is None else single
        channels, read_on = as_layers_read(functions, scalars, given, grid, process)
        details = Details(loc, noise, None, groups, known, include_noise)
        query = Query.of(self.ensemble, channels, read_on, grid, details)
        roles = input_roles(inputs, replace(process.source, given=given), single)
        dimensions = self._dimensions.joined("the new inputs", inputs, roles)
        roles = parameter_roles(parameters, alone)
        dimensions = dimensions.joined("the new parameters", parameters, roles)
        roles = output_roles(query.domain, process.out_channels)
        dimensions.joined("the new loc", loc, roles).joined("the new noise", noise, roles)
        dimensions.joined("known", None if single else known, roles)
        labels = self._labels.moved(process.domain, query.domain)
        return Prediction(Mixture.of([replace(query, single=single)]), labels, dimensions.runs)

    @jit(work=lambda self: self.ensemble.work)
    def loo(self) -> Array:
        """Each function's log density given all the others, `(n,)`."""
        require_float64("InfiniteNO")
        process, factors = self.ensemble.member(0)
        return process.loo(factors, self.ensemble.outputs[0])


@jit(work=lambda process, _: process.cost.work)
def _single_draw(process: Process, outputs: Array) -> tuple[Ensemble, Array]:
    factors = process.factorise(outputs)
    return stack_of_one(Ensemble(process, outputs, factors)), all_positive_definite(factors)
