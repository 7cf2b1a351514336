"""How the domain of an operator's inputs relates to that of its outputs."""

from dataclasses import dataclass

from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.grid import Grid


@dataclass(frozen=True)
class InputDomain:
    """Where the user's input functions lie.

    Attributes:
        given: The domain on which the training inputs came.
        crosses: Whether it is another region than the outputs', which the kernel must cross to.
            If not, inputs are interpolated to the outputs' domain.
    """

    given: Domain
    crosses: bool = False

    @classmethod
    def of(cls, given: Domain | None, outputs: Domain) -> "InputDomain":
        """From the argument `input_grid`, and the outputs' domain."""
        if given is None:
            return cls(outputs)
        return cls(given, not outputs.covers(given))

    @property
    def other_region(self) -> Domain | None:
        """`given`, if the kernel must cross from it."""
        return self.given if self.crosses else None

    def read_on(self, outputs: Domain) -> Domain:
        """The domain on which the layers read the inputs."""
        return self.other_region or outputs

    def of_new(self, shape: tuple[int, ...], requested: Domain | None, outputs: Domain) -> Domain:
        """That of new inputs of this `shape`, if their outputs are `requested` on some domain.

        They lie on that too, unless only the training inputs' domain fits their shape.
        """

        def fits(domain: Domain) -> bool:
            return domain.shape in (shape, shape[1 : domain.ndim + 1])

        if requested is not None:
            outputs.check_same_domain(requested)
        if self.crosses or requested is None:
            return self.given
        if not outputs.covers(requested):  # some points of a mesh, too few to give an input
            return self.given
        apart = not (outputs.same_points(self.given) and isinstance(outputs, Grid))
        return self.given if apart and fits(self.given) > fits(requested) else requested
