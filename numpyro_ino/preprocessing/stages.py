"""An earlier stage of a surrogate, whose prediction the next stage reads and corrects."""

from typing import Any

import numpy as np

from numpyro_ino.distributions.ensemble import Ensemble
from numpyro_ino.distributions.gaussian import Gaussian
from numpyro_ino.distributions.query import Query
from numpyro_ino.precision import array_module
from numpyro_ino.preprocessing.units import Stage, StandardUnits


class ProcessStage(Stage):
    """The posterior mean of one draw of a process. Its `units` may hold a stage before it."""

    ensemble: Ensemble
    units: StandardUnits

    def __call__(self, functions: Any, scalars: Any) -> Any:
        process, units = self.ensemble.processes, self.units
        no_noise: Any = np.zeros((1,) * (units.domain.ndim + 3))
        inputs, read_on = (
            units.as_channels(functions, scalars),
            process.source.read_on(process.domain),
        )
        query = Query(self.ensemble, inputs, None, no_noise, units.domain, read_on)
        means = [x[0] for x in query.chunks(_mean, joint=False, width=1)]
        return units.outputs.restore(array_module(means).concatenate(means))

    def with_factors(self) -> "ProcessStage":
        return ProcessStage(self.ensemble.with_factors(), self.units.with_factors())

    def with_functions(self, rows: np.ndarray) -> "ProcessStage":
        own = rows[rows < self.ensemble.outputs.shape[1]]  # it has none from `Posterior.update`
        if not own.size:
            return self
        return ProcessStage(self.ensemble.with_functions(own), self.units.with_functions(own))


def _mean(gaussian: Gaussian, *_: Any) -> Any:
    return gaussian.mean
