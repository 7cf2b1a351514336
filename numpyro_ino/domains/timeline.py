"""Where causal layers act: on a grid's own points, with nothing before the first."""

from dataclasses import dataclass, field

from numpyro_ino.domains.grid import Grid
from numpyro_ino.domains.spectral.torus import Torus


@dataclass(frozen=True)
class Timeline(Torus):
    """It is stored as a torus is, but no layer that acts on it wraps round.

    Attributes:
        spacing: The step along each axis.
    """

    spacing: tuple[float, ...] = field(kw_only=True)
    _turns: tuple[int, ...] = field(kw_only=True)

    @classmethod
    def of(cls, grid: Grid, times: tuple[int, ...] | None = None) -> "Timeline":
        """The points of `grid`, whose causal axes are made so many `times` as long."""
        axes, no = grid.axes, (False,) * grid.ndim
        shape = tuple(
            axis.size * (times[k] if times and axis.is_causal else 1) for k, axis in enumerate(axes)
        )
        return cls(
            shape,
            period=tuple(size * axis.spacing for size, axis in zip(shape, axes, strict=True)),
            start=tuple(float(x[0]) for x in grid.coordinates),
            shift=grid.opened().torus.shift,
            even=no,
            dirichlet=no,
            spacing=tuple(axis.spacing for axis in axes),
            _turns=grid.opened().torus.shape,
        )

    @property
    def turns(self) -> tuple[int, ...]:
        return self._turns
