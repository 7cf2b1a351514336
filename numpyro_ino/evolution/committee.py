"""Several trained operators as one, which also says how hard each input is."""

from typing import Any, NamedTuple

import numpy as np

from numpyro_ino.evolution.operator import EvolutionNO
from numpyro_ino.precision import array_module
from numpyro_ino.pytree import Pytree

# The floors that are tried, beside a typical run's squared change of 1.
_FLOORS = np.logspace(-2, 3, 26)


class Member(NamedTuple):
    """A trained operator, and the same one some rounds before its training ended."""

    final: EvolutionNO
    earlier: EvolutionNO


class Committee(Pytree):
    """It predicts its `members`' median, which one that fails on some input cannot spoil.

    An operator errs most where its last rounds of training changed it most. So a run's errors are
    taken to have the variance `floor` + `gain` · (the first member's squared change for that run).

    Attributes:
        earlier: The first member, before those rounds.
    """

    members: tuple[EvolutionNO, ...]
    earlier: EvolutionNO
    floor: Any
    gain: Any

    @classmethod
    def of(
        cls, members: list[Member], unseen: list[np.ndarray], runs: tuple[Any, Any, Any, Any]
    ) -> tuple["Committee", np.ndarray, np.ndarray]:
        """With each run's outputs and spread from the member that has not seen it.

        Args:
            unseen: The indices of each member's such runs.
            runs: The functions, the scalars, the outputs, and which of those count.
        """
        functions, scalars, outputs, counted = runs
        means, changes, typical = np.empty(outputs.shape), np.empty(len(outputs)), []
        for (final, earlier), rows in zip(members, unseen, strict=True):
            means[rows] = final.mean(functions[rows], scalars[rows])
            own = _squares(final, means[rows] - earlier.mean(functions[rows], scalars[rows]))
            typical.append(np.median(own) or np.inf)
            changes[rows] = own / typical[-1]
        errors = _squares(final, (means - outputs) * counted) / _squares(final, counted)
        variances = _FLOORS[:, None] + changes  # up to a factor, which is set at its best
        misfit = np.log(variances).mean(1) + np.log((errors / variances).mean(1) + 1e-300)
        floor, finals = _FLOORS[misfit.argmin()], tuple(x.final for x in members)
        numbers = np.array([floor, 1 / typical[0]]) / (floor + 1)
        committee = cls(finals, members[0].earlier, *numbers)
        return committee, means, np.sqrt((floor + changes) / (floor + 1))

    def predict(self, functions: Any, scalars: Any) -> tuple[Any, Any]:
        """The outputs; and the spread of each run's errors, which is typically 1."""
        outputs = [member.mean(functions, scalars) for member in self.members]
        change = _squares(self.earlier, outputs[0] - self.earlier.mean(functions, scalars))
        xp = array_module(outputs)
        return xp.median(xp.stack(outputs), 0), xp.sqrt(self.floor + self.gain * change)


def _squares(operator: EvolutionNO, values: Any) -> Any:
    """Each run's mean square, in the `operator`'s units."""
    standard = values / operator.units.scale[: values.shape[-1]]
    return (standard**2).reshape(len(values), -1).mean(1)
