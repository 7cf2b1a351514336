"""Finite-width twins of the layers: random neural operators with a kernel's prior.

They act on functions and share none of the arithmetic of covariances, apart from the Matérn
spectrum. That makes each side a check on the other.
"""

from numpyro_ino.finite.operator import FiniteNO

__all__ = ["FiniteNO"]
