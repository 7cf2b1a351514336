"""`fit`'s arguments on what to try beyond the priors: a transform, symmetries and stages."""

from dataclasses import dataclass
from typing import Any

from numpyro_ino.checks import check_count
from numpyro_ino.domains.symmetry import Group, Symmetry

AUTO = "auto"


@dataclass(frozen=True)
class Options:
    """The first three are `AUTO` where `fit` is to decide. It `chooses` the prior."""

    symmetries: tuple[Symmetry, ...] | str
    stages: int | str
    transform: str | None
    effort: str
    chooses: bool

    @property
    def thorough(self) -> bool:
        return self.effort == "thorough"

    @property
    def quick(self) -> bool:
        return self.effort == "quick"

    @classmethod
    def of(
        cls, symmetries: Any, stages: Any, transform: Any, effort: Any, chooses: bool
    ) -> "Options":
        """Check them. Nothing is added unasked to a quick fit, or to a prior that is given."""
        if isinstance(symmetries, Symmetry):
            symmetries = [symmetries]
        if symmetries is None or isinstance(symmetries, list | tuple):
            symmetries = Group(tuple(symmetries or ())).symmetries
        elif symmetries != AUTO:
            raise ValueError(
                f'symmetries must be "auto", None or a list of Symmetry, not {symmetries!r}.'
            )
        if stages != AUTO:
            stages = check_count("stages", stages, hint=' Or pass "auto".')
        if transform not in (AUTO, "log", None):
            raise ValueError(f'transform must be "auto", "log" or None, not {transform!r}.')
        if effort not in ("quick", "normal", "thorough"):
            raise ValueError(f'effort must be "quick", "normal" or "thorough", not {effort!r}.')
        thorough = effort == "thorough"
        if thorough and stages == 1:
            raise ValueError(
                'effort="thorough" puts a stage of finite operators before the infinite one, so it '
                "needs two stages. Leave stages out, or leave effort out."
            )

        def asked(value: Any, plain: Any) -> Any:
            return value if (chooses and effort != "quick") or value != AUTO else plain

        additions = asked(symmetries, ()), asked(stages, 1 + thorough), asked(transform, None)
        return cls(*additions, effort, chooses)
