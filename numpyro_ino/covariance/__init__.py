"""A kernel on some inputs, as one lazy operator; and the forms in which layers pass it on."""

from numpyro_ino.covariance.operator import CovarianceOperator

__all__ = ["CovarianceOperator"]
