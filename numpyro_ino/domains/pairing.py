"""How the domain of an operator's inputs relates to that of its outputs."""

from dataclasses import dataclass, replace
from typing import Any

from numpyro_ino.domains.base import Domain
from numpyro_ino.domains.grid import Grid
from numpyro_ino.domains.mesh.mesh import Mesh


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
    def of(cls, given: "Domain | InputDomain | None", outputs: Domain) -> "InputDomain":
        """From the argument `input_grid`, and the outputs' domain."""
        if isinstance(given, InputDomain):
            return given
        if given is None:
            return cls(outputs)
        return cls(given, not outputs.covers(given))

    def following(self, declared: Domain, corrected: Domain) -> "InputDomain":
        """This domain, once the outputs' `declared` one has had its boundary `corrected`."""
        if self.crosses or declared == corrected:
            return self
        if self.given == declared:
            return InputDomain(corrected)
        return InputDomain(opened_like(corrected, self.given))

    @property
    def other_region(self) -> Domain | None:
        """`given`, if the kernel must cross from it."""
        return self.given if self.crosses else None

    def read_on(self, outputs: Domain) -> Domain:
        """The domain on which the layers read the inputs."""
        return self.other_region or outputs

    def of_new(
        self,
        shape: tuple[int, ...],
        requested: Domain | None,
        outputs: Domain,
        stated: Domain | None = None,
    ) -> Domain:
        """That of new inputs of this `shape`, if their outputs are `requested` on some domain.

        Unless it is `stated`, they lie on that too; but not if that is only some probes, or if
        their shape rules it out.

        Raises:
            ValueError: If they could lie on either.
        """

        def fits(domain: Domain) -> bool:
            return domain.shape in (shape, shape[1 : domain.ndim + 1])

        if requested is not None:
            outputs.check_same_domain(requested)
        if stated is not None:
            if not (isinstance(stated, Domain) and self.given.covers(stated)):
                raise ValueError(
                    f"input_grid={stated} does not span the domain of the training inputs, "
                    f"{self.given}. Give the inputs on a Grid or a Mesh of that whole domain."
                )
            return stated
        if self.crosses or requested is None or not shape:
            return self.given
        if isinstance(outputs, Grid) and outputs.same_points(self.given):
            return requested
        if fits(self.given) and (_are_probes(requested, self.given) or not fits(requested)):
            return self.given
        if not outputs.covers(requested):  # some points of a mesh, too few to give an input
            return self.given
        if fits(self.given) and not self.given.same_nodes(requested):
            raise ValueError(
                f"inputs could lie on the training inputs' {self.given} or on grid={requested}, "
                "which has as many points. Say which, by passing it as input_grid=."
            )
        return requested


def opened_like(trained: Domain, other: Any) -> Any:
    """The grid `other`, open or causal along the axes on which `trained` is."""
    if not (isinstance(trained, Grid) and isinstance(other, Grid) and trained.ndim == other.ndim):
        return other
    axes = zip(trained.boundary, other.axes, strict=True)
    return Grid.from_axes(
        [replace(x, boundary=b) if b in ("open", "causal") else x for b, x in axes]
    )


def _are_probes(points: Domain, mesh: Domain) -> bool:
    """Whether these are loose points in a mesh of cells."""
    if not (isinstance(points, Mesh) and isinstance(mesh, Mesh)):
        return False
    return points.cells is None and mesh.cells is not None
