"""Linear algebra on a `CovarianceOperator`. It knows nothing of layers or of NumPyro."""

from collections.abc import Callable
from dataclasses import replace

from numpyro_ino.covariance import CovarianceOperator
from numpyro_ino.solvers.base import Cost, Solver
from numpyro_ino.solvers.dense import Dense
from numpyro_ino.solvers.equivariant.solver import EquivariantSpectral
from numpyro_ino.solvers.factor import Factor, Moments
from numpyro_ino.solvers.inducing.solver import Inducing
from numpyro_ino.solvers.kronecker.solver import Kronecker
from numpyro_ino.solvers.problem import NoiseStructure, Observations
from numpyro_ino.solvers.spectral.solver import Spectral

__all__ = [
    "SOLVERS",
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
    "adapted",
    "choose_solver",
    "fastest_exact",
]

# A tenth of a second.
_SLOW_WORK = 2e9

SOLVERS: dict[str, Callable[[], Solver]] = {
    kind.name: kind for kind in (Spectral, Kronecker, Dense, Inducing)
}


def adapted(solver: Solver, covariance: CovarianceOperator) -> Solver:
    """The form of `solver` that the job needs: with or without symmetries, or truncation."""
    if isinstance(solver, Kronecker):
        return solver.on(covariance.domain)
    kind = EquivariantSpectral if covariance.structure.group else Spectral
    if type(solver) is kind or type(solver) not in (Spectral, EquivariantSpectral):
        return solver
    return kind(**vars(solver))


def fastest_exact(covariance: CovarianceOperator, noise_structure: NoiseStructure) -> Solver:
    """The first that can do the job, of the spectral, the Kronecker and the dense solver.

    The second comes first where gaps would cost the spectral one far more, as a land mask does.
    """
    order = (adapted(Spectral(), covariance), Kronecker().on(covariance.domain), Dense())
    first, *others = (x for x in order if x.obstacle(covariance, noise_structure) is None)
    if isinstance(first, Spectral) and noise_structure.missing and isinstance(others[0], Kronecker):
        spectral, kronecker = (x.cost(covariance, noise_structure).work for x in order[:2])
        return others[0] if spectral > max(10 * kronecker, _SLOW_WORK) else first
    return first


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
