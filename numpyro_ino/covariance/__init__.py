"""A kernel on some inputs, as one lazy operator; and the forms in which layers pass it on."""

from numpyro_ino.covariance.causal import CausalOperator
from numpyro_ino.covariance.grid import GridOperator
from numpyro_ino.covariance.layers import LayerOperator
from numpyro_ino.covariance.mesh import MeshOperator
from numpyro_ino.covariance.operator import CovarianceOperator, Given
from numpyro_ino.domains.mesh.mesh import Mesh

__all__ = ["CovarianceOperator", "Given", "layer_operator"]


def layer_operator(given: Given) -> LayerOperator:
    """The innermost operator, for the kind of domain that the outputs have."""
    if given.kernel.causal_layers:
        return CausalOperator(given)
    return MeshOperator(given) if isinstance(given.domain, Mesh) else GridOperator(given)
