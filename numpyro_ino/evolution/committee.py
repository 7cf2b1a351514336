"""Several trained operators as one, which also says how hard each input is."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np

from numpyro_ino.domains.action import Action
from numpyro_ino.domains.symmetry import Group, Symmetry
from numpyro_ino.evolution.operator import EvolutionNO
from numpyro_ino.precision import array_module
from numpyro_ino.pytree import Pytree

# The floors and the powers that are tried.
_FLOORS, _POWERS = np.logspace(-2, 3, 26), np.linspace(0.75, 1.5, 4)
# The variance of the mean of three members' own errors. It is a third for those that come from
# their starts, and two thirds for those from their runs, of which any two share half.
_OF_THE_MEAN = 1 / 2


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
    """It predicts a weighted mean of its `members`, and of their images under the `symmetries`.

    An operator errs most where its last rounds of training changed it most. So a run's errors are
    taken to have the variance factor · ((floor + change) / (floor + 1))^power. And each prediction
    has the weight 1 / (1 + change), so that one which has blown up does not count.

    Attributes:
        typical: Each member's median change on its unseen runs, which is the unit of its changes.
    """

    members: tuple[Member, ...]
    typical: Any
    floor: Any
    power: Any
    factor: Any
    symmetries: tuple[Symmetry, ...] = eqx.field(static=True)

    @classmethod
    def of(
        cls,
        members: list[Member],
        unseen: list[np.ndarray],
        runs: tuple[Any, Any, Any, Any],
        symmetries: tuple[Symmetry, ...],
    ) -> tuple["Committee", HeldOut]:
        """From `members` that have each been trained without some runs.

        Args:
            unseen: The indices of each member's such runs.
            runs: The functions, the scalars, the outputs, and which of those count.
        """
        (functions, scalars, outputs, counted), typical = runs, np.empty(len(members))
        (means, fitted), changes = np.empty((2, *outputs.shape)), np.empty(len(outputs))
        for k, rows in enumerate(unseen):
            given = functions[rows], scalars[rows]
            each = list(_images(members[k], symmetries, *given))
            typical[k] = np.median([change for _, change in each]) or np.inf
            means[rows], changes[rows] = _weighted((x, change / typical[k]) for x, change in each)
            fitted[rows] = members[k - 1][0].mean(*given)
        errors, left, apart = (
            _squares(members[0][0], x * counted) / _squares(members[0][0], counted) + 1e-300
            for x in (means - outputs, fitted - outputs, means - fitted)
        )
        floor, power = _most_likely(changes, errors)
        # What a member has in common with one that has seen the run stays in any mean of them.
        common = (errors + left - apart) / 2
        lasting = np.clip(np.median(common / errors), 0, 1)
        factor = np.array(lasting + _OF_THE_MEAN * (1 - lasting))
        agreement = float(np.median(common / np.sqrt(errors) / np.sqrt(left)))
        held_out = HeldOut(means, np.sqrt(_variance(changes, floor, power)), agreement)
        return cls(tuple(members), typical, floor, power, factor, symmetries), held_out

    def alone(self, number: int) -> "Committee":
        """With only one of its members."""
        return replace(self, members=(self.members[number],), typical=self.typical[[number]])

    def predict(self, functions: Any, scalars: Any) -> tuple[Any, Any]:
        """The outputs; and the spread of each run's errors, beside a typical held-out one."""
        outputs, change = _weighted(
            (x, change / self.typical[k])
            for k, member in enumerate(self.members)
            for x, change in _images(member, self.symmetries, functions, scalars)
        )
        return outputs, (self.factor * _variance(change, self.floor, self.power)) ** 0.5


def _images(
    member: Member, symmetries: tuple[Symmetry, ...], functions: Any, scalars: Any
) -> Iterator[tuple[Any, Any]]:
    """For each g: g of the outputs for g⁻¹ of the inputs, and their mean square change by run."""
    move, elements = Action.on(member[0].grid).apply, Group(symmetries).elements
    images = [move(g.inverse, functions) * np.array(g.inputs) for g in elements]
    images = array_module(images).concatenate(images)
    if scalars is not None:
        scalars = array_module(scalars).tile(scalars, (len(elements), 1))
    outputs, before = (operator.mean(images, scalars) for operator in member)
    changes, count = _squares(member[0], outputs - before), len(functions)
    # The mean state errs by about 1, so it takes over from outputs that changed by far more.
    resting, trust = member[0].units.restore(member[0].units.walls), 1 / (1 + changes)
    outputs, changes = resting + ((outputs - resting).T * trust).T, changes * trust
    for k, g in enumerate(elements):
        own = slice(k * count, (k + 1) * count)
        yield move(g, outputs[own]) * np.array(g.outputs), changes[own]


def _weighted(predictions: Iterable[tuple[Any, Any]]) -> tuple[Any, Any]:
    """The weighted means of some outputs, and of their changes."""
    outputs, changes = zip(*predictions, strict=True)
    xp = array_module(outputs, changes)
    weights = 1 / (1 + xp.stack(changes))
    mean = xp.einsum("kn,kn...->n...", weights / weights.sum(0), xp.stack(outputs))
    return mean, xp.maximum(1 / weights.mean(0) - 1, 0)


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
