"""How a user's arrays are read: their domains, their labels and their gaps."""

from dataclasses import dataclass, field
from typing import Any

from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.pairing import InputDomain, opened_like
from numpyro_ino.labels import Names
from numpyro_ino.preprocessing.input_gaps import InputGaps, mask_on


@dataclass(frozen=True, eq=False)
class Layout:
    """That of the training data, to which later data are held.

    Attributes:
        domain: That of the outputs.
        source: Where the input functions lie.
        out_channels: None if the outputs have no axis of channels.
        gaps: How to complete the input functions; None if they must be complete.
        screened: Whether the data have corrected the boundary that the user declared, if need be.
    """

    domain: Domain
    source: InputDomain
    out_channels: int | None
    names: Names = field(default_factory=Names)
    gaps: InputGaps | None = None
    screened: bool = False

    @property
    def read_on(self) -> Domain:
        """The domain on which the layers read the inputs."""
        return self.source.read_on(self.domain)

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
