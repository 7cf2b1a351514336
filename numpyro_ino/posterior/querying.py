"""From a predictor and some new runs to the queries of a prediction."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax

from numpyro_ino.distributions.arguments import Details
from numpyro_ino.distributions.query import Query
from numpyro_ino.domains.base import Domain
from numpyro_ino.posterior.by_draw import Samples, aligned, at_each_draw
from numpyro_ino.posterior.new_runs import NewRuns
from numpyro_ino.posterior.uncertain_inputs import output_spread
from numpyro_ino.predictors.base import Predictor


def queries(
    predictor: Predictor,
    samples: Samples,
    runs: NewRuns,
    domain: Domain,
    details: Details,
    runs_at: Callable[[Any], NewRuns] | None = None,
) -> list[Query]:
    """One for each of the predictor's components, with outputs on `domain`.

    Args:
        samples: The posterior's own, which serve the leaves that have none.
        runs_at: If the runs depend on the draw, they are `runs_at(one draw's sites)`.
    """
    layout, found = runs.training.layout, []
    labels = layout.names.outputs.moved(layout.domain, domain)
    needs_draws = runs_at is not None or any(map(callable, details))
    parts = zip(predictor.components(runs.request(domain)), predictor.leaves(), strict=True)
    for index, (part, leaf) in enumerate(parts):
        own, by_draw = samples if leaf.samples is None else leaf.samples, None
        own = {name: x[leaf.used] for name, x in own.items() if needs_draws}
        if runs_at is not None:
            by_draw = predictor.components(_in_turn(runs, runs_at, own).request(domain))[index]
        query = part.query(
            domain, aligned(details, runs, labels, domain, own), layout.inside(domain), by_draw
        )
        columns = output_spread(runs, predictor, index)
        found.append(replace(query, columns=columns, single=runs.single))
    return found


def _in_turn(runs: NewRuns, runs_at: Callable[[Any], NewRuns], samples: Samples) -> NewRuns:
    """The runs of each draw, one draw after another."""

    def arrays(draw: Any) -> tuple:
        own = runs_at(draw)
        return own.functions, own.scalars

    stacked = at_each_draw("inputs", arrays, samples)
    functions, scalars = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), stacked)
    return replace(runs, functions=functions, scalars=scalars)
