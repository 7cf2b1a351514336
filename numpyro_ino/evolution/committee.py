"""Several trained operators as one, which also says how hard each input is."""

from typing import Any, NamedTuple

import numpy as np

from numpyro_ino.evolution.operator import EvolutionNO
from numpyro_ino.precision import array_module
from numpyro_ino.pytree import Pytree

# The floors that are tried, beside a typical run's squared change of 1.
_FLOORS = np.logspace(-2, 3, 26)
# The variance of the median of three errors that correlate by a half: any two members share
# half their runs.
_OF_THE_MEDIAN = 0.72


class Member(NamedTuple):
    """A trained operator, and the same one some rounds before its training ended."""

    final: EvolutionNO
    earlier: EvolutionNO


class HeldOut(NamedTuple):
    """Each run's `mean` and `spread`, from the member that has not seen it.

    Attributes:
        agreement: The typical correlation between that member's errors and another's.
    """

    mean: np.ndarray
    spread: np.ndarray
    agreement: float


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
    ) -> tuple["Committee", HeldOut]:
        """From `members` that have each been trained without some runs.

        Args:
            unseen: The indices of each member's such runs.
            runs: The functions, the scalars, the outputs, and which of those count.
        """
        functions, scalars, outputs, counted = runs
        finals, typical = tuple(x.final for x in members), []
        means, fitted = np.empty((2, *outputs.shape))
        changes = np.empty(len(outputs))
        for k, ((final, earlier), rows) in enumerate(zip(members, unseen, strict=True)):
            means[rows], before, fitted[rows] = (
                x.mean(functions[rows], scalars[rows]) for x in (final, earlier, finals[k - 1])
            )
            own = _squares(final, means[rows] - before)
            typical.append(np.median(own) or np.inf)
            changes[rows] = own / typical[-1]
        errors, left = (
            _squares(final, (x - outputs) * counted) / _squares(final, counted) + 1e-300
            for x in (means, fitted)
        )
        variances = _FLOORS[:, None] + changes  # up to a factor, which is set at its best
        floor = _FLOORS[np.argmin(np.log(variances).mean(1) + np.log((errors / variances).mean(1)))]
        # The part of a member's variance that seeing a run would remove is less in the median.
        lasting = min(np.median(left / errors), 1)
        numbers = np.array([floor, 1 / typical[0]]) * (lasting + _OF_THE_MEDIAN * (1 - lasting))
        committee = cls(finals, members[0].earlier, *numbers / (floor + 1))
        apart = _squares(final, (means - fitted) * counted) / _squares(final, counted)
        agreement = np.median((errors + left - apart) / 2 / np.sqrt(errors) / np.sqrt(left))
        return committee, HeldOut(means, np.sqrt((floor + changes) / (floor + 1)), float(agreement))

    def predict(self, functions: Any, scalars: Any) -> tuple[Any, Any]:
        """The outputs; and the spread of each run's errors, beside a typical held-out one."""
        outputs = [member.mean(functions, scalars) for member in self.members]
        change = _squares(self.earlier, outputs[0] - self.earlier.mean(functions, scalars))
        xp = array_module(outputs)
        return xp.median(xp.stack(outputs), 0), xp.sqrt(self.floor + self.gain * change)


def _squares(operator: EvolutionNO, values: Any) -> Any:
    """Each run's mean square, in the `operator`'s units."""
    standard = values / operator.units.scale[: values.shape[-1]]
    return (standard**2).reshape(len(values), -1).mean(1)
