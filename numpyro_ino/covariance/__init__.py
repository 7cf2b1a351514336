"""A kernel on some inputs, as one lazy operator; and the forms in which layers pass it on."""

from numpyro_ino.covariance.operator import CovarianceOperator, CrossCovariance
from numpyro_ino.covariance.structure import Structure

__all__ = ["CovarianceOperator", "CrossCovariance", "Structure"]
