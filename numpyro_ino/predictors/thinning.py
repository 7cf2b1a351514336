"""How many of a posterior's draws each job can afford."""

import numpy as np

from numpyro_ino.device import relative_speed
from numpyro_ino.distributions.ensemble import Ensemble

# For predictions: the work to spend on factorisations, the draws wanted even if they cost more, and
# the work that even those may not exceed. Work of 1e10 takes about half a second.
_BUDGET = (1e10, 4, 1.5e11)


def evenly(total: int, count: int) -> np.ndarray:
    """At most `count` evenly spaced indices below `total`."""
    count = min(count, total)
    return ((np.arange(count) + 0.5) * total / count).astype(int)


def affordable(ensemble: Ensemble) -> int:
    """The number of draws that predictions mix over."""
    work, (budget, wanted, limit) = ensemble.abstract_process.cost.work / relative_speed(), _BUDGET
    return int(max(budget / work, min(wanted, limit / work), 1))
