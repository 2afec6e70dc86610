"""Models that differ only in how they are written get the same plan and posterior."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import cvi

N = 60
Y = np.cumsum(np.random.default_rng(0).normal(size=N))


def flat(name, size):
    return numpyro.sample(
        name, dist.ImproperUniform(dist.constraints.real, (), (size,))
    )


def test_summed_factors_are_fitted_exactly():
    def model(y):
        x = flat("x", N)
        steps = jnp.diff(x)
        fit = dist.Normal(x, 0.5).log_prob(y).sum()
        numpyro.factor("all", fit - 0.5 * 3.0 * steps @ steps + 7.0)

    fit = cvi.CVI(model, progress_bar=False).run(jax.random.key(0), Y)
    steps = np.diff(np.eye(N), axis=0)
    precision = 3 * steps.T @ steps + 4 * np.eye(N)
    mean = np.linalg.solve(precision, 4 * Y)
    evidence = 7 + N * np.log(2) + 2 * (mean - Y) @ Y
    evidence -= np.linalg.slogdet(precision)[1] / 2
    np.testing.assert_allclose(fit.marginal("x").mean, mean, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(fit.elbo, evidence, rtol=1e-8)
