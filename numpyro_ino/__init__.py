"""Infinitely wide neural operators as NumPyro distributions."""

from numpyro_ino.grid import Grid

__all__ = ["Grid"]
