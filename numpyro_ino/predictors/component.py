"""One part of a predicted mixture: a process at its draws, and the way from it to the outputs."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from numpyro_ino.distributions.ensemble import Ensemble
from numpyro_ino.distributions.held_out import LeftOut
from numpyro_ino.distributions.query import Query
from numpyro_ino.distributions.transforms import Affine, Transform
from numpyro_ino.domains.action import Action
from numpyro_ino.domains.base import Domain
from numpyro_ino.precision import array_module, to_numpy
from numpyro_ino.predictors.bands import Bands
from numpyro_ino.predictors.calibration import Calibration
from numpyro_ino.predictors.other_points import OtherPoints
from numpyro_ino.preprocessing.similarity import squared_distance


@dataclass(frozen=True, eq=False)
class Component:
    """The outputs are transform(units(process)). Each wrapper of a predictor edits some fields.

    Attributes:
        factorise: Gives `ensemble`, which the leaf computes once.
        inputs, input_domain: The channels that the process reads, and where they lie.
        nodes: Where the process is evaluated. Outputs on other points are interpolated from there.
        units: None if the process has the outputs' units. It may differ by function.
        transform, calibration: Both are for `trained`, the domain of the training outputs.
        unlearnt_spread, noise_gain: As in `Bands`, and in `Query`.
        weight: Its share of the mixture.
    """

    factorise: Callable[[], Ensemble]
    inputs: Any
    input_domain: Domain
    nodes: Domain
    trained: Domain
    units: Affine | None = None
    transform: Transform = field(default_factory=Transform)
    calibration: Calibration | None = None
    unlearnt_spread: Any = None
    noise_gain: Any = None
    weight: float = 1.0

    @property
    def ensemble(self) -> Ensemble:
        """The process at the draws that predict."""
        return self.factorise()

    def rescaled(self, outer: Affine, trained: Domain) -> "Component":
        """With values that `outer` has restored, on the training domain."""
        units = outer if self.units is None else outer.after(self.units)
        return replace(self, units=units, trained=trained)

    def restore(self, values: Any) -> Any:
        """The outputs for the process's `values` on the training domain."""
        return self.transform(values if self.units is None else self.units.restore(values))

    def query(
        self,
        domain: Domain,
        loc: Any = None,
        noise: Any = None,
        include_noise: bool = True,
        inside: Any = None,
    ) -> Query:
        """For the outputs on `domain`. The other arguments are those of `Query.of`."""
        calibration, others = self.calibration, None
        if calibration and noise is not None:
            calibration = calibration.with_given_noise()
        if calibration and not include_noise:
            calibration = calibration.for_the_operator(self.ensemble.processes.residual is not None)
        if self.nodes is domain or self.nodes.same_points(domain):
            transform = self.transform.on(self.trained, domain)
        else:
            others = OtherPoints.of(self.nodes, domain, self.transform, calibration)
            transform = others.target_transform
        if loc is not None:
            self.check_takes_loc(others is None)
        arguments = self.inputs, self.input_domain, domain, loc, noise, include_noise
        query = Query.of(self.ensemble, *arguments, inside, others)
        if noise is not None and others is None and self.units is not None:
            query = replace(query, noise=query.noise / self.units.scale[:, None])
        if calibration and calibration.reach is not None:
            query = replace(query, widening=self._widening(calibration.reach))
        bands = Bands(
            calibration and calibration.on(self.trained, self.nodes), self.unlearnt_spread
        )
        return replace(query, adjust=bands, transform=transform, **self._for_queries)

    def on_nodes(self, rows: np.ndarray | None = None) -> Query:
        """For the outputs on the training domain, with the `loc` and the `noise` of training.

        Args:
            rows: Which training runs the inputs are. Other inputs get the typical noise.
        """
        process = self.ensemble.processes
        loc, noise = (
            x.swapaxes(0, 1) if x.shape[1] > 1 else None for x in (process.loc, process.noise)
        )
        if rows is not None:
            loc, noise = (x if x is None else x[rows] for x in (loc, noise))
        elif loc is not None:
            raise ValueError(
                "An earlier stage cannot have a loc that differs by function, as it is unknown for "
                "new ones. Subtract it from the outputs, or use InfiniteNO's slope=."
            )
        elif noise is not None:
            noise = (noise**2).mean(0, keepdims=True) ** 0.5
        return Query(
            *(self.ensemble, self.inputs, loc, noise, self.trained, self.input_domain),
            adjust=Bands(self.calibration, self.unlearnt_spread),
            transform=self.transform,
            **self._for_queries,
        )

    @property
    def _for_queries(self) -> dict[str, Any]:
        return {"noise_gain": self.noise_gain, "units": self.units, "weight": self.weight}

    def left_out(self, groups: np.ndarray | None) -> Query:
        """For all the training runs, each without the others of its group, in closed form."""
        return LeftOut(**vars(self.on_nodes(np.arange(len(self.inputs)))), groups=groups)

    def _widening(self, reach: Any) -> Any:
        """The factor on the operator's variance, for inputs beyond `reach` times the furthest.

        No held-out error says how the operator goes on out there. A smooth one departs from any
        extrapolation by the square of the distance, so the standard deviation is made to grow so.
        """
        process = self.ensemble.processes
        inputs = self.input_domain.interpolate(self.inputs, process.source.read_on(process.domain))
        training = (
            process.inputs[0] if process.present is None else process.inputs[0][process.present[0]]
        )
        centre = np.asarray(training).mean(0, keepdims=True)
        if group := process.kernel.averaged_over:  # an input and its image get the same band
            action = Action.on(process.source.read_on(process.domain), group.input_walls)
            signs = partial(group.input_signs, channels=centre.shape[-1])
            centre = np.mean([action.apply(g, centre) * signs(g) for g in group.elements], 0)
        squares = squared_distance(to_numpy(inputs), np.asarray(training), centre) / reach**2
        return (array_module(squares).maximum(squares, 1) ** 2).reshape(
            -1, *[1] * (self.trained.ndim + 1)
        )

    def check_takes_loc(self, at_nodes: bool = True) -> None:
        """Refuse a `loc` for new runs, unless the process had one for each training run."""
        if self.units is None:
            return
        if self.ensemble.processes.loc.shape[1] == 1:
            raise ValueError("A standardised surrogate has its own mean, so leave loc out.")
        if not at_nodes:
            raise ValueError(
                "A standardised surrogate takes loc on its training grid alone. Leave grid out."
            )
