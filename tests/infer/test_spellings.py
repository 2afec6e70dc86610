"""Models that differ only in how they are written get the same plan and posterior."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import sparse

import cvi
from tests.spellings import MONTHS, SPELLINGS, flat, normal, observed
from tests.tiers import tiered

N = 60
Y = np.cumsum(np.random.default_rng(0).normal(size=N))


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


def fitted(model, *arguments):
    return cvi.CVI(model, progress_bar=False).run(jax.random.key(0), *arguments)


def structure(plan):
    """The field's kind of precision and the size of its blocks, less their number."""
    families = (row.family for row in plan.latents if row.block == "field")
    return {re.sub(r"\d+ blocks of |, border \d+", "", x) for x in families}


def series_of(fit, count=4000):
    return fit.sample(jax.random.key(1), count)["series"]


def assert_draws_match(draws, mean, sd):
    """Within five Monte Carlo errors of 1,000 effective draws."""
    assert np.abs((draws.mean(0) - mean) / sd).max() < 5 / np.sqrt(1000)
    assert np.abs(draws.std(0) / sd - 1).max() < 5 / np.sqrt(2000)


@pytest.mark.parametrize("family", tiered(SPELLINGS, slow=["smooth", "rotation"]))
def test_spellings_of_a_series_share_their_plan_evidence_and_posterior(family):
    y = np.sin(np.arange(400) / 9)
    first, *others = (fitted(observed(x, 0.3), y) for x in SPELLINGS[family].values())
    draws, [kind] = series_of(first), structure(first.plan)
    assert "banded" in kind
    for fit in others:
        assert structure(fit.plan) == {kind}
        assert fit.diagnostics.verdict == first.diagnostics.verdict
        np.testing.assert_allclose(fit.elbo, first.elbo, rtol=1e-8)
        assert_draws_match(series_of(fit), draws.mean(0), draws.std(0))


def kalman(y, scale):
    """The evidence, and the smoothed means and sds of level plus season."""
    move = np.eye(MONTHS, k=-1)
    move[0, 0], move[1] = 1, np.r_[0, -np.ones(MONTHS - 1)]
    noise, read = np.zeros((MONTHS, MONTHS)), 1.0 * (np.arange(MONTHS) < 2)
    noise[0, 0], noise[1, 1] = scale**2, scale**2 / 4
    mean, covariance, evidence, steps = np.zeros(MONTHS), np.eye(MONTHS), 0.0, []
    for value in y:
        mean, covariance = move @ mean, move @ covariance @ move.T + noise
        error, variance = value - read @ mean, read @ covariance @ read + 0.25
        gain = covariance @ read / variance
        steps.append((mean, covariance, error, variance, gain))
        evidence -= (np.log(2 * np.pi * variance) + error**2 / variance) / 2
        mean, covariance = (
            mean + gain * error,
            covariance - variance * np.outer(gain, gain),
        )
    pull, information, moments = np.zeros(MONTHS), np.zeros((MONTHS, MONTHS)), []
    for mean, covariance, error, variance, gain in reversed(steps):
        onward = move - np.outer(move @ gain, read)
        pull = read * error / variance + onward.T @ pull
        information = np.outer(read, read) / variance + onward.T @ information @ onward
        c = covariance @ read
        moments.append((read @ mean + c @ pull, c @ read - c @ information @ c))
    means, variances = np.transpose(moments[::-1])
    return evidence, means, np.sqrt(variances)


def months(n):
    rng = np.random.default_rng(1)
    level = np.cumsum(0.2 * rng.normal(size=n))
    return level + np.resize(rng.normal(size=MONTHS), n) + 0.5 * rng.normal(size=n)


@pytest.mark.slow
@pytest.mark.parametrize("spelling", SPELLINGS["season"])
def test_two_thousand_months_agree_with_a_kalman_smoother(spelling):
    y = months(2000)
    fit = fitted(observed(SPELLINGS["season"][spelling], 0.2), y)
    evidence, mean, sd = kalman(y, 0.2)
    np.testing.assert_allclose(fit.log_evidence, evidence, rtol=1e-9)
    assert_draws_match(series_of(fit, 1000), mean, sd)


GROUPS = 150
GROUP = np.arange(3 * GROUPS) % GROUPS
RING = np.roll(np.eye(GROUPS), 1, 0) + np.roll(np.eye(GROUPS), -1, 0)


def centred(scale, _):
    u = scale * normal("u", GROUPS)
    return (u - u.mean())[GROUP]


def zero_sum(scale, _):
    return numpyro.sample("u", dist.ZeroSumNormal(scale, (GROUPS,)))[GROUP]


def areal(scale, graph):
    rho = numpyro.sample("rho", dist.Uniform(0, 0.95))
    prior = dist.CAR(0.0, rho, scale**-2, graph, is_sparse=sparse.issparse(graph))
    return numpyro.sample("u", prior)[GROUP]


def product(scale, design):
    return design @ (scale * normal("u", GROUPS))


# Pairs of an effect and its argument.
PAIRS = {
    "zero sum": [(centred, None), (zero_sum, None)],
    "map": [(areal, RING), (areal, sparse.csr_matrix(RING))],
    "design": [
        (lambda scale, group: scale * normal("u", GROUPS)[group], GROUP),
        (product, sparse.csr_matrix(np.eye(GROUPS)[GROUP])),
    ],
    "walk": [
        (lambda scale, _, x=SPELLINGS["walk"][name]: x(len(GROUP), scale / 8), None)
        for name in ("distribution", "cumsum")
    ],
}


@pytest.mark.parametrize("name", tiered(PAIRS, slow=[]))
def test_spellings_agree_on_counts_with_a_learned_scale(name, tmp_path):
    def model(effect, argument, y):
        scale = numpyro.sample("scale", dist.HalfNormal())
        series = numpyro.deterministic("series", normal("a") + effect(scale, argument))
        numpyro.sample("y", dist.Poisson(jnp.exp(series)), obs=y)

    y = np.random.default_rng(0).poisson(np.exp(1 + np.sin(GROUP / 7)))
    first, second = (fitted(partial(model, f), x, y) for f, x in PAIRS[name])
    assert first.diagnostics.verdict == second.diagnostics.verdict == "good"
    assert structure(first.plan) == structure(second.plan)
    assert "dense" not in str(structure(first.plan))
    assert abs(first.log_evidence - second.log_evidence) < 0.2
    draws = series_of(first)
    assert_draws_match(series_of(second), draws.mean(0), draws.std(0))
    second.save(tmp_path / "fit.npz")


@pytest.mark.slow
def test_scales_follow_a_reshape_in_column_order():
    weights = np.linspace(0.2, 3, N)

    def model(y):
        scale = numpyro.sample("scale", dist.LogNormal(0, 0.01))
        x = normal("z", 6, 10).ravel(order="F") * (scale * weights)
        numpyro.sample("y", dist.Normal(numpyro.deterministic("series", x), 1), obs=y)

    fit, share = fitted(model, Y / 10), weights**2 / (1 + weights**2)
    assert fit.diagnostics.verdict == "good"
    assert_draws_match(series_of(fit), share * Y / 10, np.sqrt(share))
