"""The messages of terms with several predictors, against closed forms and autodiff."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from cvi.messages.cubature import BundledLikelihood, cubature
from cvi.messages.quadrature import Marginals, Pseudo

TERMS = 5


class Terms(BundledLikelihood):
    """With no model behind them."""

    def __init__(self, k):
        self.__dict__["rule"] = cubature(k, 32)

    def at_nodes(self, function, f):
        return jax.vmap(lambda node: function(self.placing(f)(node)))(self.rule[0])


def marginals(k, seed=0):
    rng = np.random.default_rng(seed)
    roots = rng.normal(size=(TERMS, k, k)) / k * np.geomspace(0.01, 1, k)[:, None]
    return Marginals(rng.normal(size=(TERMS, k)), roots @ roots.mT)


@given(st.integers(2, 12), st.integers(0, 200))
def test_a_rule_has_the_first_three_moments_of_a_standard_normal(k, budget):
    nodes, weights = cubature(k, budget)
    assert_allclose(weights.sum(), 1)
    assert_allclose(weights @ nodes, 0, atol=1e-12)
    assert_allclose(nodes.T * weights @ nodes, np.eye(k), atol=1e-9)
    assert_allclose(np.einsum("n,ni,nj,nk", weights, *[nodes] * 3), 0, atol=1e-12)


@pytest.mark.parametrize("k", [2, 6])
def test_a_quadratic_is_its_own_message(x64, k):
    shift, root = np.split(
        np.random.default_rng(1).normal(size=(TERMS, k, 1 + k)), [1], 2
    )
    t = Pseudo(shift[..., 0], root + root.mT)
    message = jax.jit(lambda f: Terms(k).message(lambda x: t.log_density(x).sum(1), f))
    found = message(marginals(k))[1]
    assert_allclose(found.precision, t.precision, atol=1e-5)
    assert_allclose(found.shift, t.shift, atol=1e-5)


def test_a_message_is_the_gradient_of_the_rule(x64):
    terms, f = Terms(3), marginals(3)

    def log_likelihood(x):
        return jnp.sin(x[:, 0] * x[:, 1]) - jnp.exp(x[:, 2] - x[:, 0])

    def expectation(mean, square):
        moments = Marginals(mean, square - mean[:, :, None] * mean[:, None])
        return terms.expectation(log_likelihood, moments)

    square = f.variance + f.mean[:, :, None] * f.mean[:, None]
    shift, half = jax.jit(jax.grad(expectation, (0, 1)))(f.mean, square)
    _, found = jax.jit(lambda f: terms.message(log_likelihood, f))(f)
    assert_allclose(found.precision, -half - half.mT, rtol=1e-4, atol=1e-4)
    assert_allclose(found.shift, shift, rtol=1e-4, atol=1e-4)


def test_steadying_keeps_the_slope_and_any_curvature_that_is_sound(x64):
    f, shift = marginals(2), np.ones((TERMS, 2))
    sound, saddle = (np.tile([[1.0, x], [x, 1.0]], (TERMS, 1, 1)) for x in (0.9, 3.0))
    steadied = jax.jit(lambda t: Terms(2).steadied(t, f, 1.0))
    assert_allclose(steadied(Pseudo(shift, sound)).precision, sound)
    found = steadied(t := Pseudo(shift, saddle))
    assert np.linalg.eigvalsh(found.precision).min() > -1e-9
    assert_allclose(found.slope(f.mean), t.slope(f.mean), atol=1e-9)
