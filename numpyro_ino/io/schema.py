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
from numpyro_ino.evolution.committee import Committee
from numpyro_ino.evolution.equation import Equation, Units
from numpyro_ino.evolution.operator import EvolutionNO
from numpyro_ino.inference.draws import Draws
from numpyro_ino.inference.observed import ObservedSite
from numpyro_ino.inference.prior import PriorDraws
from numpyro_ino.kernels.base import Chain, Equivariant, Gain, Product, Sum, Tangent
from numpyro_ino.kernels.metric import PrincipalComponents
from numpyro_ino.kernels.residual import ResidualSum
from numpyro_ino.labels import Labels, Names
from numpyro_ino.predictors.average import Average
from numpyro_ino.predictors.calibrated import Calibrated
from numpyro_ino.predictors.calibration import Calibration
from numpyro_ino.predictors.conditioned import ConditionedDraws
from numpyro_ino.predictors.corrected import Corrected
from numpyro_ino.predictors.delayed import Delayed
from numpyro_ino.predictors.networks import Architecture, Networks
from numpyro_ino.predictors.transformed import Standardised, Transformed
from numpyro_ino.preprocessing.folds import Folds
from numpyro_ino.preprocessing.input_gaps import InputGaps
from numpyro_ino.preprocessing.layout import Layout
from numpyro_ino.preprocessing.scaling import Scaling
from numpyro_ino.solvers.recurrent.solver import Recurrent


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
        "predictor": "predictor",
        "draws": "draws",
        "site": "site",
        "method": "method",
        "layout": "layout",
        "folds": "folds",
        "prior_draws": "prior_draws",
        "prior": "prior",
        "averaged": "averaged",
        "scores": "scores",
        "pareto_k": "pareto_k",
        "notes": "notes",
        "decisions": "_decisions",
        "symmetries": "_symmetries",
        "observed": "_observed",
    },
    defaults={"observed": ()},
)

# The root's "draws". It has no tag either: its samples and statistics are ArviZ's groups.
DRAWS = Row(
    Draws,
    {"shape": "shape", "samples": "samples", "stats": "stats", "dims": "dims", "coords": "coords"},
    defaults={"coords": {}},
)

# The tags that only formats 1 and 2 have. Each is read as a dictionary, for `migrations.py`.
RETIRED = ("ModelUnits", "Units", "ProcessStage", "NetworkStage", "Partner")

SCHEMA: dict[str, Row] = {
    # Layers
    "Chain": Row(Chain, {"parts": "parts"}),
    "Sum": Row(Sum, {"parts": "parts"}),
    "Product": Row(Product, {"parts": "parts"}),
    "Equivariant": Row(
        Equivariant, {"kernel": "kernel", "group": "group", "invariant": "invariant"}
    ),
    "Tangent": Row(Tangent, {"kernel": "kernel", "gains": "gains"}),
    "Gain": Row(Gain, {"variance": "variance"}),
    "Bias": Row(kernels.Bias, {"variance": "variance"}),
    "CausalConv": Row(
        kernels.CausalConv,
        {
            "memory": "memory",
            "lengthscale": "lengthscale",
            "nu": "nu",
            "variance": "variance",
            "axis": "axis",
            "lags": "lags",
        },
    ),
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
    "Metric": Row(
        kernels.Metric,
        {
            "components": "components",
            "examples": "examples",
            "variance": "variance",
            "whitening": "whitening",
            "floor": "floor",
            "weights": "weights",
            "exponents": "exponents",
            "out_channels": "out_channels",
        },
    ),
    "PrincipalComponents": Row(
        PrincipalComponents,
        {
            "grid": "grid",
            "centre": "centre",
            "scale": "scale",
            "directions": "directions",
            "shares": "shares",
        },
    ),
    "Residual": Row(
        kernels.Residual,
        {
            "lengthscale": "lengthscale",
            "nu": "nu",
            "variance": "variance",
            "groups": "groups",
            "is_noise": "is_noise",
            "labels": "labels",
        },
        defaults={"is_noise": True, "groups": None, "labels": None},
    ),
    "ResidualSum": Row(ResidualSum, {"parts": "parts"}),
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
    "Cos": Row(kernels.Cos, {"nu": "nu"}),
    "ELU": Row(kernels.ELU),
    "Erf": Row(kernels.Erf),
    "GELU": Row(kernels.GELU),
    "LeakyReLU": Row(kernels.LeakyReLU, {"slope": "slope"}),
    "ReLU": Row(kernels.ReLU),
    "Sigmoid": Row(kernels.Sigmoid),
    "Sin": Row(kernels.Sin),
    "Tanh": Row(kernels.Tanh),
    # Solvers
    "Components": Row(solvers.Components, {"lapack": "lapack"}),
    "Dense": Row(solvers.Dense, {"lapack": "lapack"}),
    "Inducing": Row(
        solvers.Inducing,
        {
            "lapack": "lapack",
            "count": "count",
            "subset": "subset",
            "seed": "seed",
            "coarse_nodes": "coarse_nodes",
            "candidates": "candidates",
        },
        {"coarse_nodes": 1200, "candidates": 0},
    ),
    "Weights": Row(solvers.Weights, {"lapack": "lapack"}),
    "Recurrent": Row(
        Recurrent,
        {
            "lapack": "lapack",
            "one_step": "one_step",
            "fed_back": "fed_back",
            "from_rest": "from_rest",
        },
    ),
    "Kronecker": Row(solvers.Kronecker, {"lapack": "lapack"}, unsaved=("truncated",)),
    # Where tags share a class, the first is written.
    **dict.fromkeys(
        ("Spectral", "EquivariantSpectral"),
        Row(solvers.Spectral, {"lapack": "lapack", "band": "band"}, unsaved=("mesh",)),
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
            "parameters": "parameters",
            "kept": "kept",
            "channel_covariance": "channel_covariance",
            "units": "units",
        },
        defaults={
            "channel_covariance": None,
            "units": None,
            "kept": None,
            "scattered": None,
            "input_domain": None,
            "residual": None,
            "slope": None,
            "parameters": 0,
        },
        unsaved=("present", "new_groups", "coupled"),
    ),
    "InputDomain": Row(InputDomain, {"given": "given", "crosses": "crosses"}),
    "PriorDraws": Row(PriorDraws, {"names": "names", "values": "values", "fields": "fields"}),
    "ObservedSite": Row(
        ObservedSite,
        {
            "name": "name",
            "values": "values",
            "log_likelihood": "log_likelihood",
            "replicates": "replicates",
            "prior_replicates": "prior_replicates",
        },
    ),
    # Predictors
    "ConditionedDraws": Row(
        ConditionedDraws,
        {
            "ensemble": "ensemble",
            "used": "used",
            "samples": "samples",
            "infers_noise": "infers_noise",
            "growing": "growing",
        },
    ),
    "Standardised": Row(
        Standardised, {"inner": "inner", "scaling": "scaling", "unlearnt_spread": "unlearnt_spread"}
    ),
    "Transformed": Row(Transformed, {"inner": "inner", "transform": "transform"}),
    "Corrected": Row(
        Corrected,
        {
            "inner": "inner",
            "first": "first",
            "typical": "typical",
            "shares": "shares",
            "real_noise": "real_noise",
            "domain": "domain",
        },
    ),
    "Delayed": Row(
        Delayed,
        {"inner": "inner", "observed": "observed", "warm_up": "warm_up", "feedback": "feedback"},
    ),
    "Average": Row(Average, {"members": "members"}),
    "Calibrated": Row(Calibrated, {"inner": "inner", "calibrations": "calibrations"}),
    "Committee": Row(
        Committee,
        {
            "members": "members",
            "typical": "typical",
            "floor": "floor",
            "power": "power",
            "factor": "factor",
            "symmetries": "symmetries",
        },
    ),
    "EvolutionNO": Row(
        EvolutionNO,
        {
            "weights": "weights",
            "units": "units",
            "equation": "equation",
            "state": "state",
            "symmetries": "symmetries",
        },
    ),
    "Equation": Row(
        Equation,
        {
            "grid": "grid",
            "channels": "channels",
            "forcing": "forcing",
            "parameters": "parameters",
            "positional": "positional",
            "steps": "steps",
        },
    ),
    "EquationUnits": Row(
        Units, {"centre": "centre", "scale": "scale", "walls": "walls", "frequency": "frequency"}
    ),
    "Networks": Row(
        Networks,
        {
            "weights": "weights",
            "scaling": "scaling",
            "architecture": "architecture",
            "symmetries": "symmetries",
        },
    ),
    # Units and calibration
    "Transform": Row(Transform),
    "Warp": Row(
        Warp,
        {
            "inner": "inner",
            "curve": "curve",
            "outer": "outer",
            "most_variance": "most_variance",
            "table": "table",
        },
        defaults={"most_variance": None, "table": None},
    ),
    "Affine": Row(Affine, {"offset": "offset", "scale": "scale"}),
    "Layout": Row(
        Layout,
        {
            "domain": "domain",
            "source": "source",
            "out_channels": "out_channels",
            "names": "names",
            "gaps": "gaps",
            "screened": "screened",
            "records": "records",
        },
        defaults={"records": None},
    ),
    "Folds": Row(Folds, {"groups": "groups", "order": "order"}, unsaved=("by_fold",)),
    "Scaling": Row(
        Scaling,
        {
            "inputs": "inputs",
            "parameters": "parameters",
            "outputs": "outputs",
            "domain": "domain",
            "read_on": "read_on",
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
    "InputGaps": Row(
        InputGaps, {"typical": "typical", "inside": "inside", "causal": "causal"}, {"causal": False}
    ),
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
            "reach": "reach",
            "mirrored": "mirrored",
        },
        defaults={
            "flat": np.array([0.002]),
            "position": None,
            "noise_position": None,
            "spectrum": None,
            "noise_share": None,
            "white": None,
            "reach": None,
            "mirrored": (),
        },
    ),
}
