"""One part of a predicted mixture: a process at its draws, and the way from it to the outputs."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_ino.distributions.arguments import Details, as_known
from numpyro_ino.distributions.ensemble import Ensemble
from numpyro_ino.distributions.held_out import LeftOut
from numpyro_ino.distributions.known import check_known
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
        fed_back: The channels of `inputs` that take the process's own values of one step before.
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
    fed_back: slice | None = None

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
        details: Details,
        inside: Any = None,
        by_draw: "Component | None" = None,
    ) -> Query:
        """For the outputs on `domain`. The next arguments are those of `Query.of`.

        Args:
            by_draw: If the inputs depend on the draw, the component of each one's runs in turn.
        """
        if self.fed_back and details.known is not None and self.nodes.same_points(domain):
            return self._starting_from_known(domain, details, inside, by_draw)
        calibration, others, noise = self.calibration, None, details.noise
        if calibration and noise is not None:
            calibration = calibration.with_given_noise()
        if calibration and not details.include_noise and details.known is None:
            calibration = calibration.for_the_operator(self.ensemble.processes.residual is not None)
        if self.nodes is domain or self.nodes.same_points(domain):
            transform = self.transform.on(self.trained, domain)
        else:
            others = OtherPoints.of(self.nodes, domain, self.transform, calibration)
            transform = others.target_transform
        if details.loc is not None:
            self.check_takes_loc(others is None)
        query = Query.of(
            self.ensemble, self.inputs, self.input_domain, domain, details, inside, others
        )
        check_known(query.known, transform)
        if noise is not None and others is None and self.units is not None:
            query = replace(query, noise=query.noise / self.units.scale[:, None])
        reach = calibration and calibration.reach
        if by_draw is not None:
            query = replace(query, by_draw=by_draw._as_draws(len(self.inputs), reach))
        bands = Bands(
            calibration and calibration.on(self.trained, self.nodes), self.unlearnt_spread
        )
        return replace(
            query,
            adjust=bands,
            widening=self._widening(reach),
            transform=transform,
            rescaled=query.rescaled or calibration is not None,
            **self._for_queries,
        )

    def on_nodes(self, rows: np.ndarray | None = None) -> Query:
        """For the outputs on the training domain, with the `loc` and the `noise` of training.

        Args:
            rows: Which training runs the inputs are. Other inputs get the typical noise.
        """
        process, own = self.ensemble.processes, dict[str, Any]()
        arrays: Any = process.own_loc, process.noise, process.units and process.units.scale
        loc, noise, scale = (
            x.swapaxes(0, 1) if x is not None and x.shape[1] > 1 else None for x in arrays
        )
        if rows is not None:
            loc, noise, scale = (x if x is None else x[rows] for x in (loc, noise, scale))
            if process.residual and (shared := process.residual.shared):
                own["groups"] = np.stack([term.groups[0, rows] for term in shared], 1)
            if len(process.inputs) > 1:
                own["by_draw"] = {"inputs": process.inputs[:, rows].swapaxes(0, 1)}
        elif loc is not None or scale is not None:
            raise ValueError(
                "An earlier stage cannot have a loc or a scale that differs by function, as it is "
                "unknown for new ones. Take it off the outputs, or use InfiniteNO's slope=."
            )
        elif noise is not None:
            noise = (noise**2).mean(0, keepdims=True) ** 0.5
        fields: Any = own | self._for_queries
        return Query(
            *(self.ensemble, self.inputs, loc, noise, self.trained, self.input_domain),
            adjust=Bands(self.calibration, self.unlearnt_spread),
            transform=self.transform,
            scale=scale,
            **fields,
        )

    def _starting_from_known(self, domain: Domain, details: Details, *others: Any) -> Query:
        """`query`, in which known outputs are fed back in place of predicted ones."""
        assert self.units is not None
        channels = self.ensemble.processes.out_channels
        shape = (len(self.inputs), *domain.shape, *([channels] if channels else []))
        check_known(known := as_known(details.known, shape, domain), self.transform)
        values = self.units.standardise(self.transform.inverse(known))
        inputs = jnp.asarray(self.inputs).at[:, 1:, self.fed_back].set(values[:, :-1])
        query = replace(self, inputs=to_numpy(inputs)).query(
            domain, details._replace(known=None), *others
        )
        return replace(query, repeated=known if details.include_noise else None)

    def _as_draws(self, count: int, reach: Any) -> dict[str, Any]:
        """`Query.by_draw`, if its runs are `count` for each draw in turn."""

        def apart(values: Any) -> Any:
            whole = array_module(values).broadcast_to(values, (len(self.inputs), *values.shape[1:]))
            return whole.reshape(-1, count, *values.shape[1:]).swapaxes(0, 1)

        fields = {"inputs": self.inputs, "widening": self._widening(reach)}
        return jax.tree.map(apart, fields | {"units": self.units, "noise_gain": self.noise_gain})

    @property
    def _for_queries(self) -> dict[str, Any]:
        return {"noise_gain": self.noise_gain, "units": self.units, "weight": self.weight}

    def left_out(self, groups: np.ndarray | None) -> Query:
        """For all the training runs, each without the others of its group, in closed form."""
        return LeftOut(**vars(self.on_nodes(np.arange(len(self.inputs)))), together=groups)

    def _widening(self, reach: Any) -> Any:
        """The factor on the operator's variance, for inputs beyond `reach` times the furthest.

        No held-out error says how the operator goes on out there. A smooth one departs from any
        extrapolation by the square of the distance, so the standard deviation is made to grow so.
        """
        if reach is None:
            return None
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
        if self.ensemble.processes.own_loc.shape[1] == 1:
            raise ValueError("A standardised surrogate has its own mean, so leave loc out.")
        if not at_nodes:
            raise ValueError(
                "A standardised surrogate takes loc on its training grid alone. Leave grid out."
            )
