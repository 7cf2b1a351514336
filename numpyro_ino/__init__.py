"""Infinitely wide neural operators as NumPyro distributions."""

from numpyro_ino import datasets
from numpyro_ino.datasets import read
from numpyro_ino.finite import FiniteNO
from numpyro_ino.grid import Grid
from numpyro_ino.kernels import (
    ELU,
    GELU,
    Activation,
    Bias,
    Coordinates,
    Erf,
    FourierConv,
    Kernel,
    KernelIntegral,
    LeakyReLU,
    Linear,
    LocalConv,
    MaternConv,
    MaternIntegral,
    ReLU,
    Scale,
    Sigmoid,
    Sin,
    Tanh,
)

__all__ = [
    "ELU",
    "GELU",
    "Activation",
    "Bias",
    "Coordinates",
    "Erf",
    "FiniteNO",
    "FourierConv",
    "Grid",
    "Kernel",
    "KernelIntegral",
    "LeakyReLU",
    "Linear",
    "LocalConv",
    "MaternConv",
    "MaternIntegral",
    "ReLU",
    "Scale",
    "Sigmoid",
    "Sin",
    "Tanh",
    "datasets",
    "read",
]
