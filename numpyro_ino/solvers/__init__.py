"""Linear algebra on a `CovarianceOperator`. It knows nothing of layers or of NumPyro."""

from collections.abc import Callable
from dataclasses import replace

from numpyro_ino.covariance import CovarianceOperator
from numpyro_ino.solvers.base import Cost, Solver
from numpyro_ino.solvers.components.solver import Components
from numpyro_ino.solvers.dense import Dense
from numpyro_ino.solvers.factor import Factor, Moments
from numpyro_ino.solvers.inducing.solver import Inducing
from numpyro_ino.solvers.kronecker.solver import Kronecker
from numpyro_ino.solvers.problem import NoiseStructure, Observations
from numpyro_ino.solvers.spectral import Spectral
from numpyro_ino.solvers.weights import Weights

__all__ = [
    "SOLVERS",
    "Components",
    "Cost",
    "Dense",
    "Factor",
    "Inducing",
    "Kronecker",
    "Moments",
    "NoiseStructure",
    "Observations",
    "Solver",
    "Spectral",
    "Weights",
    "adapted",
    "choose_solver",
    "fastest_exact",
]

# Estimates of work within this factor, or this many operations, do not tell two solvers apart.
_CLOSE_FACTOR, _CLOSE_WORK = 2, 1e7

SOLVERS: dict[str, Callable[[], Solver]] = {
    kind.name: kind for kind in (Spectral, Kronecker, Weights, Dense, Inducing, Components)
}


def adapted(solver: Solver, covariance: CovarianceOperator) -> Solver:
    """`solver`, knowing whether the job's mesh is truncated."""
    return solver.on(covariance.domain) if isinstance(solver, Kronecker) else solver


def fastest_exact(covariance: CovarianceOperator, noise_structure: NoiseStructure) -> Solver:
    """The first that can do the job, of the spectral, the Kronecker and the dense solver.

    Gaps cost the first two more and the last one less. So where values are missing, it is the first
    whose work is close to the least. A linear causal kernel takes `Weights`, if those are fewer
    than the values.
    """
    job, order = (covariance, noise_structure), (Spectral(), Kronecker(), Dense())
    if Weights().obstacle(*job) is None and Weights().rank(covariance) < covariance.size:
        return Weights()
    able = [adapted(x, covariance) for x in order if x.obstacle(*job) is None]
    if not noise_structure.missing:
        return able[0]
    works = [x.cost(*job).work for x in able]
    enough = _CLOSE_FACTOR * min(works) + _CLOSE_WORK
    return next(x for x, work in zip(able, works, strict=True) if work <= enough)


def choose_solver(
    solver: str | Solver, covariance: CovarianceOperator, noise_structure: NoiseStructure
) -> Solver:
    """The solver asked for, or for `"auto"` the fastest exact one, checked against the job."""
    if isinstance(solver, Solver):
        chosen = solver
    elif solver == "auto":
        chosen = fastest_exact(covariance, noise_structure)
    elif isinstance(solver, str) and solver in SOLVERS:
        chosen = SOLVERS[solver]()
    else:
        raise ValueError(
            f"solver must be one of {['auto', *SOLVERS]} or an object such as Spectral(), not "
            f"{solver!r}."
        )
    chosen = adapted(chosen, covariance)
    chosen.check(covariance, noise_structure)
    if isinstance(chosen, Spectral) and chosen.band and chosen.reads_all(covariance.grid):
        return replace(chosen, band=None)
    return chosen
