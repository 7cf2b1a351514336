"""The part of a density that no hyperparameter changes is computed once, to the same effect."""

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_ino.inference.hoisting import Hoisted


def energy(data, position):
    matrix = jnp.tanh(data @ data.T) * jnp.exp(position[0]) + 5 * jnp.eye(len(data))
    return jnp.linalg.slogdet(matrix)[1] + jnp.sum((data - position[1]) ** 2)


def test_value_and_gradient_are_unchanged_and_the_fixed_part_is_not_repeated():
    hoist = jax.jit(lambda data: Hoisted.of(lambda x: energy(data, x), jnp.zeros(2)))
    position = np.array([0.3, -0.2])
    for data in np.random.default_rng(0).normal(size=(2, 4, 3)):
        hoisted = hoist(data)
        ours = jax.jit(lambda fn, x: jax.value_and_grad(fn)(x))(hoisted, position)
        theirs = jax.value_and_grad(energy, 1)(data, position)
        np.testing.assert_allclose(np.hstack(ours), np.hstack(theirs), rtol=1e-12)
    assert "tanh" not in str(jax.make_jaxpr(hoisted)(position))
    assert sorted(x.shape for x in hoisted.values) == [(4, 3), (4, 4)]
