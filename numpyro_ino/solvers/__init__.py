"""Linear algebra on a `CovarianceOperator`. It knows nothing of layers or of NumPyro."""

from collections.abc import Callable

from numpyro_ino.checks import warn
from numpyro_ino.covariance import CovarianceOperator
from numpyro_ino.solvers.base import Cost, Solver
from numpyro_ino.solvers.dense import Dense
from numpyro_ino.solvers.factor import Factor, HeldOut
from numpyro_ino.solvers.inducing import Inducing
from numpyro_ino.solvers.problem import NoiseStructure, Observations
from numpyro_ino.solvers.spectral.solver import Spectral

__all__ = [
    "SOLVERS",
    "Cost",
    "Dense",
    "Factor",
    "HeldOut",
    "Inducing",
    "NoiseStructure",
    "Observations",
    "Solver",
    "Spectral",
    "choose_solver",
]

SOLVERS: dict[str, Callable[[], Solver]] = {kind.name: kind for kind in (Spectral, Dense, Inducing)}


def choose_solver(
    solver: str | Solver, covariance: CovarianceOperator, noise_structure: NoiseStructure
) -> Solver:
    """The solver asked for, or for `"auto"` the fastest exact one, checked against the job."""
    if isinstance(solver, Solver):
        chosen = solver
    elif solver == "auto":
        obstacle = Spectral().obstacle(covariance, noise_structure)
        chosen = Dense() if obstacle else Spectral()
        if obstacle and not Spectral().obstacle(covariance, noise_structure._replace(missing=0)):
            warn(f"The slow dense solver is used, because {obstacle}.")
    elif isinstance(solver, str) and solver in SOLVERS:
        chosen = SOLVERS[solver]()
    else:
        raise ValueError(
            f"solver must be one of {['auto', *SOLVERS]} or an object such as Spectral(), not "
            f"{solver!r}."
        )
    chosen.check(covariance, noise_structure)
    return chosen
