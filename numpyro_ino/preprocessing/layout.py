"""How a user's arrays are read: their domains, their labels and their gaps."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.grid import as_grid, in_time
from numpyro_ino.domains.pairing import InputDomain, opened_like
from numpyro_ino.labels import Names
from numpyro_ino.labels.records import time_labels
from numpyro_ino.preprocessing.input_gaps import InputGaps, mask_on
from numpyro_ino.preprocessing.records import window_steps, with_length


@dataclass(frozen=True, eq=False)
class Layout:
    """That of the training data, to which later data are held.

    Attributes:
        domain: That of the outputs.
        source: Where the input functions lie.
        out_channels: None if the outputs have no axis of channels.
        gaps: How to complete the input functions; None if they must be complete.
        records: If the runs are windows: the layout of the records that they were cut from, and
            how many there were.
        screened: Whether the data have corrected the boundary that the user declared, if need be.
    """

    domain: Domain
    source: InputDomain
    out_channels: int | None
    names: Names = field(default_factory=Names)
    gaps: InputGaps | None = None
    screened: bool = False
    records: "tuple[Layout, int] | None" = None

    @property
    def read_on(self) -> Domain:
        """The domain on which the layers read the inputs."""
        return self.source.read_on(self.domain)

    @property
    def is_record(self) -> bool:
        """Whether inputs and outputs are signals, along one axis of time."""
        return self.domain.is_causal and self.domain.ndim == 1 and self.source.given == self.domain

    @property
    def promises_causality(self) -> bool:
        """Whether no prediction may depend on a later input, not even through a gap."""
        return self.gaps is not None and self.gaps.causal

    def in_time(self) -> "Layout":
        """With its one axis as time. Nothing in it then depends on a record's length."""
        gaps = self.gaps and replace(self.gaps, typical=self.gaps.typical.mean(1, keepdims=True))
        return replace(
            self, domain=(grid := in_time(self.domain)), source=InputDomain(grid), gaps=gaps
        )

    def for_record(self, inputs: Any, grid: Domain | None, channels: int) -> "Layout":
        """As if training had been on the records of these new `inputs`, if they have its step."""
        if not self.is_record or inputs is None:
            return self
        own, names = as_grid(self.domain), self.names
        if grid is not None and not own.continues(grid):
            if self.promises_causality:
                raise ValueError(
                    f"{grid} has another step in time than the training data, or is periodic. "
                    "Interpolating would read later inputs, so resample the record yourself."
                )
            return self
        shape, times = (
            np.shape(names.inputs.transposed("inputs", inputs)),
            time_labels(inputs, names.inputs),
        )
        record = (
            with_length(own, _length(shape, own.size, channels)) if grid is None else in_time(grid)
        )
        names = names.moved(own, record) if times is None else names.at_times(times)
        return replace(self, domain=record, source=InputDomain(record), names=names)

    def steps_of_records(self) -> np.ndarray:
        """For each step of the `records`, its flat index in the window where it has most past."""
        assert self.records is not None
        (whole, count), size = self.records, self.domain.size
        steps = window_steps(count, whole.domain.size)
        first = np.unique(steps, return_index=True)[1]
        return first + len(steps) * size * np.arange(count)[:, None]

    def requested(self, domain: Domain | None) -> Domain | None:
        """The argument `grid` of a prediction, as the training domain if it has the same points."""
        domain = opened_like(self.domain, domain) if self.screened else domain
        return self.domain if domain is not None and self.domain.same_points(domain) else domain

    def inside(self, domain: Domain) -> Any:
        """False at the nodes of `domain` that lie outside the data's region; None if none does."""
        shared = not self.source.crosses and self.domain.same_points(self.source.given)
        if not shared or self.gaps is None or self.gaps.inside is None:
            return None
        return mask_on(self.gaps.inside, self.source.given, domain)


def _length(shape: tuple[int, ...], trained: int, channels: int) -> int:
    """The steps in inputs of this `shape`. If they are no records, a later check says so."""
    has_channels = len(shape) == 3 or (len(shape) == 2 and shape[1] == channels)
    transposed = len(shape) == 2 and not has_channels and shape[0] == trained
    if not 1 <= len(shape) <= 3 or transposed or (channels > 1 and shape[-1] != channels):
        return trained
    return max(shape[-1 - has_channels], 2)
