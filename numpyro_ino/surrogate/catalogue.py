"""Which candidates `fit` tries on each kind of data, and which a user can name."""

from typing import Any

from numpyro_ino.domains.grid import Grid
from numpyro_ino.domains.mesh.mesh import Mesh
from numpyro_ino.kernels import Kernel
from numpyro_ino.surrogate.candidates import (
    Candidate,
    Custom,
    Deep,
    Graph,
    Integral,
    Interpolating,
    Layered,
    LinearFilter,
    Local,
    MeshLinear,
    MeshLocal,
    PlainlyLinear,
    Pooled,
    Position,
    Stationary,
    WithResidual,
)
from numpyro_ino.surrogate.dataset import Dataset

_FOR_SIMULATIONS = Stationary(), Position(), Local()
_FOR_MEASUREMENTS = WithResidual(), LinearFilter(), PlainlyLinear(), Pooled()
_ON_GRIDS = *_FOR_SIMULATIONS, *_FOR_MEASUREMENTS, Layered(), Deep(), Integral(), Interpolating()
_GLOBAL_ON_MESHES = Interpolating(), MeshLinear(), Pooled()


def candidates_for(prior: Any, data: Dataset, seed: int, quick: bool = False) -> list[Candidate]:
    """The candidates that `fit`'s argument `prior` names, in the order in which to try them."""
    if prior is None:
        return _quick_defaults(data) if quick else _defaults(data)
    if callable(prior) and not isinstance(prior, Kernel):
        return [Custom(prior, seed)]
    known = {each.name: each for each in _available(data)}
    if not (isinstance(prior, str) and prior in known):
        hint = " For a fixed kernel, pass prior=lambda: kernel." * isinstance(prior, Kernel)
        where = f"On {data.read_on}, " * isinstance(data.read_on, Mesh)
        raise ValueError(
            f"{where}prior must be one of {list(known)}, or a function of no arguments that "
            f"returns a kernel, not {prior!r}.{hint}"
        )
    if known[prior].needs_functions and data.inputs is None:
        other = "position" if "position" in known else "interpolating"
        raise ValueError(
            f'The {prior} prior needs input functions. For scalars, use prior="{other}".'
        )
    if _on_different_domains(data) and not known[prior].crosses:
        raise ValueError(
            f"The inputs are not on the domain of the outputs, and the {prior} prior has no "
            "MaternIntegral with which to cross. Leave prior out, or name one of "
            f"{[name for name, each in known.items() if each.crosses]}."
        )
    return [known[prior]]


def corrector_for(data: Dataset) -> Candidate:
    """The local prior, which corrects an earlier stage."""
    if not isinstance(data.grid, Mesh):
        return Local()
    return Graph() if data.grid.is_graph else MeshLocal()


def _available(data: Dataset) -> list[Candidate]:
    if not isinstance(data.read_on, Mesh):
        return list(_ON_GRIDS)
    return [*_GLOBAL_ON_MESHES, Graph(), *[MeshLocal()] * (not data.read_on.is_graph)]


def _defaults(data: Dataset) -> list[Candidate]:
    has_functions, different = data.inputs is not None, _on_different_domains(data)
    if isinstance(data.read_on, Mesh):
        return _available(data) if has_functions and not different else list(_GLOBAL_ON_MESHES)
    if different:
        return [PlainlyLinear(), Pooled(), *[Integral()] * has_functions]
    if not has_functions:
        return [Position(), PlainlyLinear(), Pooled()]
    return [*_FOR_SIMULATIONS, *_FOR_MEASUREMENTS]


def _quick_defaults(data: Dataset) -> list[Candidate]:
    """Two exact priors: one for simulations, and one for measurements."""
    if not isinstance(data.read_on, Grid) or data.inputs is None or _on_different_domains(data):
        return _defaults(data)[:2]
    return [Position() if any(data.grid.bounded_axes) else Stationary(), WithResidual()]


def _on_different_domains(data: Dataset) -> bool:
    return data.source.crosses or not data.grid.ndim
