"""The prior: layers, their algebra, and the covariance that they define."""

from numpyro_ino.kernels.activations import (
    ELU,
    GELU,
    Activation,
    Cos,
    Erf,
    LeakyReLU,
    ReLU,
    Sigmoid,
    Sin,
    Tanh,
)
from numpyro_ino.kernels.base import Kernel
from numpyro_ino.kernels.causal import CausalConv
from numpyro_ino.kernels.convolutions import FourierConv, LocalConv, MaternConv
from numpyro_ino.kernels.graph import GraphConv
from numpyro_ino.kernels.integrals import KernelIntegral, MaternIntegral, MaternPool
from numpyro_ino.kernels.metric import Metric
from numpyro_ino.kernels.pointwise import Bias, Coordinates, Linear, Scale
from numpyro_ino.kernels.residual import Residual

__all__ = [
    "ELU",
    "GELU",
    "Activation",
    "Bias",
    "CausalConv",
    "Coordinates",
    "Cos",
    "Erf",
    "FourierConv",
    "GraphConv",
    "Kernel",
    "KernelIntegral",
    "LeakyReLU",
    "Linear",
    "LocalConv",
    "MaternConv",
    "MaternIntegral",
    "MaternPool",
    "Metric",
    "ReLU",
    "Residual",
    "Scale",
    "Sigmoid",
    "Sin",
    "Tanh",
]
