"""A user's family for a conjugate pair is exact in one step."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import integrate, special, stats

import cvi
from tests.messages import families as own
from tests.tiers import tiered

KEY = jax.random.key(0)
Y, COUNTS = np.array([0.3, 0.9, 0.6, 0.2]), np.array([2, 0, 1, 4])


def fit(model, family, *data):
    return cvi.CVI(model, families={"x": family}, progress_bar=False).run(KEY, *data)


def pair(prior, likelihood):
    def model(y):
        x = numpyro.sample("x", prior())
        numpyro.sample("y", likelihood(x), obs=y)

    return model


def assert_exact(result, log_evidence):
    assert result.diagnostics.verdict == "exact"
    assert result.num_steps == 1
    assert "Monte Carlo" not in str(result.plan) and "closed form" in str(result.plan)
    np.testing.assert_allclose(result.elbo, log_evidence, rtol=1e-8)


def log_density(result, x):
    with jax.enable_x64(True):
        return np.asarray(result.marginal("x").log_prob(np.asarray(x)))


uniform_below = pair(lambda: dist.Pareto(1.0, 2.0), lambda x: dist.Uniform(0.0, x))
# The family, the model, the data, and SciPy's prior and likelihood.
PAIRS = {
    "pareto": (
        own.PARETO,
        uniform_below,
        Y,
        stats.pareto(2),
        lambda x: stats.uniform(0, x).logpdf,
    ),
    "log-normal": (
        own.LOG_NORMAL,
        pair(lambda: dist.LogNormal(0.2, 1.5), lambda x: dist.Normal(jnp.log(x), 0.7)),
        Y,
        stats.lognorm(1.5, scale=np.exp(0.2)),
        lambda x: stats.norm(np.log(x), 0.7).logpdf,
    ),
    "truncated normal": (
        own.TRUNCATED_NORMAL,
        pair(lambda: dist.HalfNormal(2.0), lambda x: dist.Normal(x, 1.5)),
        Y,
        stats.halfnorm(0, 2),
        lambda x: stats.norm(x, 1.5).logpdf,
    ),
    "nakagami": (
        own.NAKAGAMI,
        pair(lambda: dist.Weibull(1.5, 2.0), lambda x: dist.Normal(0.0, 1 / x)),
        Y,
        stats.weibull_min(2, scale=1.5),
        lambda x: stats.norm(0, 1 / x).logpdf,
    ),
    "gamma": (
        own.Mixed(own.GAMMA, ((1.0, 2.0), (-0.5, 3.0)), (4.0, -1.0)),
        pair(lambda: dist.Gamma(2.0, 3.0), lambda x: dist.Laplace(0.5, 1 / x)),
        Y,
        stats.gamma(2, scale=1 / 3),
        lambda x: stats.laplace(0.5, 1 / x).logpdf,
    ),
    "beta": (
        own.BETA,
        pair(lambda: dist.Beta(2.0, 3.0), lambda x: dist.NegativeBinomial(3, x)),
        COUNTS,
        stats.beta(2, 3),
        lambda x: stats.nbinom(3, 1 - x).logpmf,
    ),
    "beta prime": (
        own.BETA_PRIME,
        pair(lambda: own.beta_prime(2.0, 3.0), lambda x: dist.Binomial(5, x / (1 + x))),
        COUNTS,
        stats.betaprime(2, 3),
        lambda x: stats.binom(5, x / (1 + x)).logpmf,
    ),
}


@pytest.mark.parametrize("name", tiered(PAIRS, quick=["pareto", "beta prime"]))
def test_a_conjugate_pair_is_exact_in_one_step(name):
    family, model, y, prior, likelihood = PAIRS[name]

    def joint(x):
        return prior.logpdf(x) + likelihood(x)(y).sum()

    evidence, _ = integrate.quad(
        lambda x: np.exp(joint(x)), *prior.support(), epsabs=0, epsrel=1e-10
    )
    result, points = fit(model, family, y), prior.ppf([0.1, 0.5, 0.9])
    assert_exact(result, np.log(evidence))
    posterior = [joint(x) - np.log(evidence) for x in points]
    np.testing.assert_allclose(log_density(result, points), posterior, atol=1e-8)


def test_data_that_cut_the_support_are_refused_by_the_same_program():
    assert fit(uniform_below, own.PARETO, Y).diagnostics.verdict == "exact"
    with pytest.raises(ValueError, match="finite ELBO"):
        fit(uniform_below, own.PARETO, np.array([0.3, 0.9, 1.0001, 0.2]))


def test_a_family_that_covers_part_of_its_support_is_refused():
    model = pair(lambda: dist.Gamma(2.0, 1.0), lambda x: dist.Exponential(x))
    family = replace(own.PARETO, domain=dist.constraints.positive)
    with pytest.raises(ValueError, match="must reach the bounds"):
        fit(model, family, Y)


def test_a_built_in_family_is_chosen_for_a_density_without_a_rule():
    model = pair(lambda: dist.Gamma(2.0, 3.0), lambda x: dist.Pareto(0.1, x))
    result = cvi.CVI(model, progress_bar=False).run(KEY, Y)
    rate = 3 + np.log(Y / 0.1).sum()
    assert_exact(result, np.log(9 * special.gamma(6) / rate**6 / Y.prod()))
    marginal = result.marginal("x")
    np.testing.assert_allclose([marginal.concentration, marginal.rate], [6, rate])


def test_a_plate_of_limits_beside_stated_numbers():
    alpha, group = np.array([2.0, 3.0]), np.array([0, 1, 1, 1])
    model = pair(lambda: dist.Pareto(1.0, alpha), lambda x: dist.Uniform(0.0, x[group]))
    result = fit(model, own.PARETO, Y)
    assert_exact(result, np.log(2 / 3 * 3 / 6))
    np.testing.assert_allclose(result.marginal("x").alpha, [3, 6])


@pytest.mark.slow
def test_a_plate_of_vectors():
    counts = np.array([[2, 0, 3], [1, 1, 3]])
    model = pair(
        lambda: dist.Dirichlet(np.full((2, 3), 1.5)), lambda x: dist.Multinomial(5, x)
    )
    result = fit(model, own.Dirichlet, counts)
    evidence = stats.dirichlet_multinomial.logpmf(counts, np.full(3, 1.5), 5).sum()
    assert_exact(result, evidence)
    np.testing.assert_allclose(result.marginal("x").concentration, counts + 1.5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Verdict")
def test_own_families_take_the_steps_of_ours_in_coordinate_ascent():
    def model(y, link):
        x = numpyro.sample("x", dist.LogNormal() if link else dist.Normal())
        precision = numpyro.sample("precision", dist.Gamma(2.0, 1.0))
        loc = jnp.log(x) if link else x
        numpyro.sample("y", dist.Normal(loc, precision**-0.5), obs=y)

    def run(link, location, precision):
        families = {"x": location, "precision": precision}
        return cvi.CVI(model, families=families, progress_bar=False).run(KEY, Y, link)

    ours = run(False, cvi.families.Normal, cvi.families.Gamma)
    theirs = run(True, own.LOG_NORMAL, own.GAMMA)
    assert "Monte Carlo" not in str(theirs.plan)
    np.testing.assert_allclose(theirs.elbo, ours.elbo, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "term, shape, rate",
    [
        (lambda d, x: jax.scipy.special.xlogy(np.array([0, 3]), d * x) - d * x, 5, 2.5),
        (lambda d, x: jnp.cbrt(-8 * d * x**3), 2, 1 + 16 ** (1 / 3) - 4 ** (1 / 3)),
    ],
)
def test_a_function_that_is_defined_for_negative_data_stays_so(term, shape, rate):
    def model(d):
        x = numpyro.sample("x", dist.Gamma(2.0, 1.0))
        numpyro.factor("term", term(d, x))

    fit = cvi.CVI(model, progress_bar=False).run(jax.random.key(0), np.array([-0.5, 2]))
    draws = fit.sample(jax.random.key(1), 8000)["x"]
    assert draws.mean() == pytest.approx(shape / rate, rel=0.03)
