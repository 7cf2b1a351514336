"""Infinitely wide neural operators as NumPyro distributions."""

from numpyro_ino import datasets, plot, priors
from numpyro_ino.distributions import Conditioned, InfiniteNO, Prediction, sample_operator
from numpyro_ino.distributions.flow import GradientFlow, gradient_flow
from numpyro_ino.domains import Grid, Mesh
from numpyro_ino.domains.symmetry import Symmetry
from numpyro_ino.evolution.operator import EvolutionNO
from numpyro_ino.finite import FiniteNO
from numpyro_ino.inference.nuts import warm_nuts
from numpyro_ino.inference.positive import keep_positive
from numpyro_ino.io.readers.reader import read
from numpyro_ino.kernels import (
    ELU,
    GELU,
    Activation,
    Bias,
    CausalConv,
    Coordinates,
    Cos,
    Erf,
    FourierConv,
    GraphConv,
    Kernel,
    KernelIntegral,
    LeakyReLU,
    Linear,
    LocalConv,
    MaternConv,
    MaternIntegral,
    MaternPool,
    Metric,
    ReLU,
    Residual,
    Scale,
    Sigmoid,
    Sin,
    Tanh,
)
from numpyro_ino.posterior import Posterior, load
from numpyro_ino.posterior.composing import Logarithm, Stage, Standardisation, average, calibrate
from numpyro_ino.posterior.effects import Effects
from numpyro_ino.posterior.evolving import Evolution
from numpyro_ino.posterior.infer import ConvergenceError, infer
from numpyro_ino.posterior.signals import Signals
from numpyro_ino.preprocessing.training_data import TrainingData
from numpyro_ino.solvers import Components, Dense, Inducing, Kronecker, Spectral, Weights
from numpyro_ino.surrogate.fit import fit

__all__ = [
    "ELU",
    "GELU",
    "Activation",
    "Bias",
    "CausalConv",
    "Components",
    "Conditioned",
    "ConvergenceError",
    "Coordinates",
    "Cos",
    "Dense",
    "Effects",
    "Erf",
    "Evolution",
    "EvolutionNO",
    "FiniteNO",
    "FourierConv",
    "GradientFlow",
    "GraphConv",
    "Grid",
    "Inducing",
    "InfiniteNO",
    "Kernel",
    "KernelIntegral",
    "Kronecker",
    "LeakyReLU",
    "Linear",
    "LocalConv",
    "Logarithm",
    "MaternConv",
    "MaternIntegral",
    "MaternPool",
    "Mesh",
    "Metric",
    "Posterior",
    "Prediction",
    "ReLU",
    "Residual",
    "Scale",
    "Sigmoid",
    "Signals",
    "Sin",
    "Spectral",
    "Stage",
    "Standardisation",
    "Symmetry",
    "Tanh",
    "TrainingData",
    "Weights",
    "average",
    "calibrate",
    "datasets",
    "fit",
    "gradient_flow",
    "infer",
    "keep_positive",
    "load",
    "plot",
    "priors",
    "read",
    "sample_operator",
    "warm_nuts",
]
