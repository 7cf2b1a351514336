"""Several trained operators as one, which also says how hard each input is."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from numpyro_ino.evolution.operator import EvolutionNO
from numpyro_ino.precision import array_module
from numpyro_ino.pytree import Pytree

# The floors and the powers that are tried.
_FLOORS, _POWERS = np.logspace(-2, 3, 26), np.linspace(0.75, 1.5, 4)
# The variance of the median of three errors that correlate by a half: any two members share
# half their runs.
_OF_THE_MEDIAN = 0.72


# A trained operator, and the same one some rounds before its training ended.
Member = tuple[EvolutionNO, EvolutionNO]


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
    taken to have the variance factor · ((floor + change) / (floor + 1))^power.

    Attributes:
        typical: Each member's median change on its unseen runs, which is the unit of its changes.
    """

    members: tuple[Member, ...]
    typical: Any
    floor: Any
    power: Any
    factor: Any

    @classmethod
    def of(
        cls, members: list[Member], unseen: list[np.ndarray], runs: tuple[Any, Any, Any, Any]
    ) -> tuple["Committee", HeldOut]:
        """From `members` that have each been trained without some runs.

        Args:
            unseen: The indices of each member's such runs.
            runs: The functions, the scalars, the outputs, and which of those count.
        """
        (functions, scalars, outputs, counted), typical = runs, np.empty(len(members))
        (means, fitted), changes = np.empty((2, *outputs.shape)), np.empty(len(outputs))
        for k, rows in enumerate(unseen):
            means[rows], change = _with_change(members[k], functions[rows], scalars[rows])
            fitted[rows] = members[k - 1][0].mean(functions[rows], scalars[rows])
            typical[k] = np.median(change) or np.inf
            changes[rows] = change / typical[k]
        errors, left, apart = (
            _squares(members[0][0], x * counted) / _squares(members[0][0], counted) + 1e-300
            for x in (means - outputs, fitted - outputs, means - fitted)
        )
        floor, power = _most_likely(changes, errors)
        # The part of a member's variance that seeing a run would remove is less in the median.
        lasting = min(np.median(left / errors), 1)
        factor = np.array(lasting + _OF_THE_MEDIAN * (1 - lasting))
        agreement = float(np.median((errors + left - apart) / 2 / np.sqrt(errors) / np.sqrt(left)))
        held_out = HeldOut(means, np.sqrt(_variance(changes, floor, power)), agreement)
        return cls(tuple(members), typical, floor, power, factor), held_out

    def alone(self, number: int) -> "Committee":
        """With only one of its members."""
        return replace(self, members=(self.members[number],), typical=self.typical[[number]])

    def predict(self, functions: Any, scalars: Any) -> tuple[Any, Any]:
        """The outputs; and the spread of each run's errors, beside a typical held-out one."""
        each = [_with_change(member, functions, scalars) for member in self.members]
        xp = array_module(each, self.typical)
        outputs, changes = map(xp.stack, zip(*each, strict=True))
        change = xp.median(changes / self.typical[:, None], 0)
        variance = self.factor * _variance(change, self.floor, self.power)
        return xp.median(outputs, 0), xp.sqrt(variance)


def _with_change(member: Member, functions: Any, scalars: Any) -> tuple[Any, Any]:
    """The outputs; and for each run, the mean square by which the last rounds changed them."""
    outputs, before = (operator.mean(functions, scalars) for operator in member)
    return outputs, _squares(member[0], outputs - before)


def _variance(changes: Any, floor: Any, power: Any) -> Any:
    return ((floor + changes) / (floor + 1)) ** power


def _most_likely(changes: np.ndarray, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The floor and the power, for normal errors of these mean squares, up to a common factor."""
    floors, powers = (x.reshape(-1, 1) for x in np.meshgrid(_FLOORS, _POWERS))
    variances = _variance(changes, floors, powers)
    best = np.argmin(np.log(variances).mean(1) + np.log((errors / variances).mean(1)))
    return floors[best], powers[best]


def _squares(operator: EvolutionNO, values: Any) -> Any:
    """Each run's mean square, in the `operator`'s units."""
    standard = values / operator.units.scale[: values.shape[-1]]
    return (standard**2).reshape(len(values), -1).mean(1)
