"""A new layer and a new solver, written as a contributor would write them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import close

import numpyro_ino as ino
from numpyro_ino.kernels.parameters import check_variance
from numpyro_ino.kernels.pointwise import PointwiseLinear
from numpyro_ino.solvers.dense import DenseFactor
from numpyro_ino.solvers.kronecker.eigenvectors import EigenFactors

(F, U), GRID = np.random.default_rng(0).normal(size=(2, 3, 8)), ino.Grid(8)
HIDDEN = ino.FourierConv(2) >> ino.Erf()
BUILT_IN = HIDDEN >> ino.Linear(2.0) + ino.Bias(0.5)


class Affine(PointwiseLinear):
    """Multiplies the covariance by a variance and adds a constant, as `Linear + Bias` does."""

    variance: float
    bias: float

    def __init__(self, variance, bias):
        self.variance, self.bias = check_variance(variance), check_variance(bias)

    def bind(self, diagonal):
        constant = ino.Bias(self.bias).bind(diagonal)
        return lambda form: form.scaled(self.variance) + constant(form)

    def twin(self, slot, key):
        return (ino.Linear(self.variance) + ino.Bias(self.bias)).twin(slot, key)


@pytest.mark.slow(after=1)
@pytest.mark.parametrize("solver", ["spectral", "dense", "inducing"])
def test_a_new_layer_works_on_each_solver_and_at_finite_width(solver):
    kernel = HIDDEN >> Affine(2.0, 0.5)
    ours = ino.InfiniteNO(kernel, F, GRID, noise=0.1, solver=solver)
    close(ours.log_prob(U), ino.InfiniteNO(BUILT_IN, F, GRID, noise=0.1).log_prob(U))
    assert ino.FiniteNO(kernel, GRID, 16, key=jax.random.key(0))(F).shape == (3, 8)


class Eigen(ino.Dense):
    """Keeps the basis of `Dense`, but takes an eigendecomposition for its Cholesky factor."""

    name = "eigen"

    def factorise(self, covariance, observations):
        system = self.system(covariance, observations)
        # These factorise λ G + I, for each λ. Here there is just one.
        shifted = system.whole[0] - jnp.eye(covariance.size)
        factors = EigenFactors(*jnp.linalg.eigh(shifted), jnp.ones(1))
        return DenseFactor.of(system.basis, factors, observations.residuals, None)


@pytest.mark.slow
def test_a_new_solver_predicts_and_holds_out():
    ours, theirs = (
        ino.InfiniteNO(BUILT_IN, F, GRID, noise=0.1, solver=solver).condition(U)
        for solver in (Eigen(), "auto")
    )
    close(ours.loo(), theirs.loo())
    close(ours.predict(F / 2).std, theirs.predict(F / 2).std)
