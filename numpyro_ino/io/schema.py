"""The saved format: every tag and stored name that a file may hold, and what each means today.

The tags and the stored names are in users' files, so they never change. The classes are free to:

- To rename a class or an attribute, or to move a module, change only the class or attribute here.
- To add a field, give it a stored name, and in `defaults` the value that older files imply.
- To remove a field, keep its stored name, and map it to None.
- To add a class, give it a row.

None of these needs a new `storage.FORMAT_VERSION`. An earlier release asks to be upgraded when it
meets a tag or a name that it does not know.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from numpyro_ino import kernels, solvers
from numpyro_ino.distributions.ensemble import Ensemble
from numpyro_ino.distributions.process import Process
from numpyro_ino.distributions.transforms import Affine, Transform, Warp
from numpyro_ino.domains.axis import Axis
from numpyro_ino.domains.pairing import InputDomain
from numpyro_ino.domains.symmetry import Group, Symmetry
from numpyro_ino.inference.averaging import Partner
from numpyro_ino.inference.calibration import Calibration
from numpyro_ino.inference.draws import Draws
from numpyro_ino.inference.prior import PriorDraws
from numpyro_ino.kernels.base import Chain, Equivariant, Sum, Tangent
from numpyro_ino.labels import Labels, Names
from numpyro_ino.preprocessing.input_gaps import InputGaps
from numpyro_ino.preprocessing.networks import Architecture, NetworkStage
from numpyro_ino.preprocessing.stages import ProcessStage
from numpyro_ino.preprocessing.units import ModelUnits, StandardUnits
from numpyro_ino.solvers.equivariant.solver import EquivariantSpectral


@dataclass(frozen=True)
class Row:
    """How one dataclass is stored.

    Attributes:
        kind: The class.
        fields: The attribute for each stored name, or None for one that is read and ignored.
        defaults: By stored name, the values for files that lack them.
        unsaved: Attributes that are left out on purpose, and come back as the class's defaults.
        stacked: Whether every leaf inside has a first axis of draws. A scalar default gains one.
    """

    kind: Any
    fields: dict[str, str | None] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)
    unsaved: tuple[str, ...] = ()
    stacked: bool = False


# The root of a file, which has no tag. `Posterior` imports this package, so it passes its class in.
POSTERIOR = Row(
    None,
    {
        "ensemble": "_ensemble",
        "draws": "_draws",
        "used": "_used",
        "site": "_site",
        "method": "method",
        "units": "_units",
        "groups": "_groups",
        "calibration": "calibration",
        "prior": "prior",
        "scores": "scores",
        "pareto_k": "pareto_k",
        "notes": "notes",
        "partners": "_partners",
        "prior_draws": "_prior_draws",
        "growing": "_growing",
    },
    defaults={"partners": (), "prior_draws": None, "growing": False},
)

# The root's "draws". It has no tag either: its samples and statistics are ArviZ's groups.
DRAWS = Row(
    Draws,
    {"shape": "shape", "samples": "samples", "stats": "stats", "dims": "dims", "coords": "coords"},
    defaults={"coords": {}},
)

SCHEMA: dict[str, Row] = {
    # Layers
    "Chain": Row(Chain, {"parts": "parts"}),
    "Sum": Row(Sum, {"parts": "parts"}),
    "Equivariant": Row(
        Equivariant, {"kernel": "kernel", "group": "group", "invariant": "invariant"}
    ),
    "Tangent": Row(Tangent, {"kernel": "kernel", "gains": "gains"}),
    "Bias": Row(kernels.Bias, {"variance": "variance"}),
    "Coordinates": Row(kernels.Coordinates),
    "Linear": Row(kernels.Linear, {"variance": "variance"}),
    "Scale": Row(kernels.Scale, {"weights": "weights"}),
    "FourierConv": Row(kernels.FourierConv, {"modes": "modes", "variance": "variance"}),
    "GraphConv": Row(
        kernels.GraphConv, {"radii": "radii", "variance": "variance", "absorbing": "absorbing"}
    ),
    "LocalConv": Row(
        kernels.LocalConv,
        {"radius": "radius", "lengthscale": "lengthscale", "nu": "nu", "variance": "variance"},
    ),
    "MaternConv": Row(
        kernels.MaternConv, {"lengthscale": "lengthscale", "nu": "nu", "variance": "variance"}
    ),
    "MaternIntegral": Row(
        kernels.MaternIntegral,
        {
            "lengthscale": "lengthscale",
            "nu": "nu",
            "variance": "variance",
            "input_lengthscale": "input_lengthscale",
            "input_nu": "input_nu",
        },
    ),
    "MaternPool": Row(
        kernels.MaternPool, {"lengthscale": "lengthscale", "nu": "nu", "variance": "variance"}
    ),
    "Residual": Row(
        kernels.Residual, {"lengthscale": "lengthscale", "nu": "nu", "variance": "variance"}
    ),
    "Group": Row(
        Group,
        {
            "symmetries": "symmetries",
            "walls": "walls",
            "input_walls": "input_walls",
            "predictions": "predictions",
            "parameters": "parameters",
        },
    ),
    "Symmetry": Row(
        Symmetry, {"flip": "flip", "swap": "swap", "inputs": "inputs", "outputs": "outputs"}
    ),
    # Activations
    "ELU": Row(kernels.ELU),
    "Erf": Row(kernels.Erf),
    "GELU": Row(kernels.GELU),
    "LeakyReLU": Row(kernels.LeakyReLU, {"slope": "slope"}),
    "ReLU": Row(kernels.ReLU),
    "Sigmoid": Row(kernels.Sigmoid),
    "Sin": Row(kernels.Sin),
    "Tanh": Row(kernels.Tanh),
    # Solvers
    "Dense": Row(solvers.Dense, {"lapack": "lapack"}),
    "Inducing": Row(
        solvers.Inducing,
        {
            "lapack": "lapack",
            "count": "count",
            "subset": "subset",
            "seed": "seed",
            "coarse_nodes": "coarse_nodes",
        },
        {"coarse_nodes": 1200},
    ),
    "Kronecker": Row(solvers.Kronecker, {"lapack": "lapack"}),
    "Spectral": Row(solvers.Spectral, {"lapack": "lapack", "band": "band"}, unsaved=("mesh",)),
    "EquivariantSpectral": Row(
        EquivariantSpectral, {"lapack": "lapack", "band": "band"}, unsaved=("mesh",)
    ),
    # A grid is stored as the list of its axes. `encoding.py` says how a mesh is.
    "Axis": Row(
        Axis,
        {
            "size": "size",
            "length": "length",
            "origin": "origin",
            "boundary": "boundary",
            "points": "points",
        },
    ),
    # The model and its data
    "Ensemble": Row(
        Ensemble,
        {"processes": "processes", "outputs": "outputs", "factors": None},
        unsaved=("factors",),
        stacked=True,
    ),
    "Process": Row(
        Process,
        {
            "kernel": "kernel",
            "inputs": "inputs",
            "loc": "loc",
            "noise": "noise",
            "observed": "observed",
            "grid": "domain",
            "solver": "solver",
            "missing": "missing",
            "out_channels": "out_channels",
            "refinement": "refinement",
            "scattered": "scattered",
            "input_domain": "input_domain",
            "residual": "residual",
            "slope": "slope",
        },
        defaults={"scattered": None, "input_domain": None, "residual": None, "slope": None},
        unsaved=("present",),
    ),
    "InputDomain": Row(InputDomain, {"given": "given", "crosses": "crosses"}),
    "Partner": Row(
        Partner,
        {"name": "name", "ensemble": "ensemble", "units": "units", "calibration": "calibration"},
    ),
    "PriorDraws": Row(PriorDraws, {"names": "names", "values": "values", "fields": "fields"}),
    # Units and calibration
    "Transform": Row(Transform),
    "Warp": Row(Warp, {"inner": "inner", "curve": "curve", "outer": "outer"}),
    "Affine": Row(Affine, {"offset": "offset", "scale": "scale"}),
    "ModelUnits": Row(
        ModelUnits,
        {
            "outputs": "outputs",
            "grid": "domain",
            "input_grid": "input_domain",
            "crosses": "crosses",
            "names": "names",
            "transform": "transform",
        },
        defaults={"transform": Transform()},
        unsaved=("gaps", "unlearnt_spread"),
    ),
    "Units": Row(
        StandardUnits,
        {
            "inputs": "inputs",
            "parameters": "parameters",
            "outputs": "outputs",
            "grid": "domain",
            "input_grid": "input_domain",
            "crosses": "crosses",
            "names": "names",
            "gaps": "gaps",
            "stage": "stage",
            "predictions": "predictions",
            "transform": "transform",
            "unlearnt_spread": "unlearnt_spread",
        },
        defaults={
            "crosses": False,
            "names": Names(),
            "gaps": None,
            "stage": None,
            "predictions": None,
            "unlearnt_spread": None,
            "transform": Transform(),
        },
    ),
    "ProcessStage": Row(ProcessStage, {"ensemble": "ensemble", "units": "units"}),
    "NetworkStage": Row(
        NetworkStage,
        {
            "weights": "weights",
            "units": "units",
            "architecture": "architecture",
            "symmetries": "symmetries",
        },
    ),
    "Architecture": Row(
        Architecture,
        {
            "grid": "grid",
            "in_channels": "in_channels",
            "out_channels": "out_channels",
            "width": "width",
            "depth": "depth",
            "positional": "positional",
        },
    ),
    "InputGaps": Row(InputGaps, {"typical": "typical", "inside": "inside"}),
    "Names": Row(
        Names,
        {
            "inputs": "inputs",
            "outputs": "outputs",
            "parameters": "parameters",
            "same_runs": "same_runs",
            "categories": "categories",
        },
        defaults={"categories": ()},
    ),
    "Labels": Row(
        Labels,
        {
            "run": "run",
            "dims": "dims",
            "coordinates": "coordinates",
            "dtypes": "dtypes",
            "name": "name",
            "order": "order",
            "table": "table",
        },
        defaults={"order": (), "table": False},
    ),
    "Calibration": Row(
        Calibration,
        {
            "scale": "scale",
            "noise_scale": "noise_scale",
            "slope": "slope",
            "nearby": "nearby",
            "coverage_before": "coverage_before",
            "coverage_after": "coverage_after",
            "flat": "flat",
            "position": "position",
            "noise_position": "noise_position",
            "spectrum": "spectrum",
            "noise_share": "noise_share",
            "white": "white",
            "mirrored": "mirrored",
        },
        defaults={
            "flat": np.array([0.002]),
            "position": None,
            "noise_position": None,
            "spectrum": None,
            "noise_share": None,
            "white": None,
            "mirrored": (),
        },
    ),
}
