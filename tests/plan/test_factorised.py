"""Conjugate pairs against their closed forms, and the user's overrides."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import handlers, plate, sample
from scipy import integrate, special, stats

import cvi

pytestmark = pytest.mark.filterwarnings("ignore:Verdict")
rng = np.random.default_rng(0)
COUNTS, GROUP = rng.poisson(3, 20), np.arange(20) % 4
REAL, POSITIVE = rng.normal(size=20), rng.gamma(2.0, size=20)
POINTS = rng.normal(size=(20, 2))


def run(model, *args, **options):
    return cvi.CVI(model, progress_bar=False, **options).run(jax.random.key(0), *args)


def pair(prior, likelihood):
    return lambda y: sample("y", likelihood(sample("z", prior())), obs=y)


def gamma():
    return dist.Gamma(2.0, 3.0)


# The prior, likelihood and data; then the prior, likelihood and posterior in SciPy.
PAIRS = {
    "Bernoulli": (
        lambda: dist.Beta(2.0, 3.0),
        dist.Bernoulli,
        COUNTS % 2,
        stats.beta(2, 3),
        stats.bernoulli,
        stats.beta(2 + sum(COUNTS % 2), 23 - sum(COUNTS % 2)),
    ),
    "binomial": (
        lambda: dist.Uniform(0, 1),
        lambda z: dist.Binomial(12, z),
        COUNTS,
        stats.uniform(),
        lambda z: stats.binom(12, z),
        stats.beta(1 + sum(COUNTS), 241 - sum(COUNTS)),
    ),
    "Poisson": (
        gamma,
        lambda z: dist.Poisson(POSITIVE * z),
        COUNTS,
        stats.gamma(2, scale=1 / 3),
        lambda z: stats.poisson(POSITIVE * z),
        stats.gamma(2 + sum(COUNTS), scale=1 / (3 + sum(POSITIVE))),
    ),
    "exponential": (
        lambda: dist.Exponential(3.0),
        dist.Exponential,
        POSITIVE,
        stats.expon(scale=1 / 3),
        lambda z: stats.expon(scale=1 / z),
        stats.gamma(21, scale=1 / (3 + sum(POSITIVE))),
    ),
    "precision": (
        lambda: dist.Chi2(4.0),
        lambda z: dist.Normal(0, 1 / jnp.sqrt(z)),
        REAL,
        stats.chi2(4),
        lambda z: stats.norm(0, z**-0.5),
        stats.gamma(12, scale=2 / (1 + REAL @ REAL)),
    ),
    "variance": (
        lambda: dist.InverseGamma(2.0, 3.0),
        lambda z: dist.Normal(0, jnp.sqrt(z)),
        REAL,
        stats.invgamma(2, scale=3),
        lambda z: stats.norm(0, z**0.5),
        stats.invgamma(12, scale=3 + REAL @ REAL / 2),
    ),
    "von Mises": (
        lambda: dist.VonMises(1.0, 2.0),
        lambda z: dist.VonMises(z, 3.0),
        REAL / 2,
        stats.vonmises(2, 1),
        lambda z: stats.vonmises(3, z),
        stats.vonmises(
            abs(R := 2 * np.exp(1j) + 3 * sum(np.exp(0.5j * REAL))), np.angle(R)
        ),
    ),
}


def log_density(distribution, x):
    method = "logpdf" if hasattr(distribution.dist, "logpdf") else "logpmf"
    return getattr(distribution, method)(x).sum()


def assert_exact(fit, log_evidence):
    assert fit.diagnostics.verdict == "exact" and fit.num_steps == 1
    assert fit.elbo == pytest.approx(log_evidence, abs=1e-8)


@pytest.mark.parametrize("name", PAIRS)
def test_a_scalar_pair_is_exact_in_one_step(name):
    prior, likelihood, y, true_prior, true_likelihood, posterior = PAIRS[name]
    fit, z = run(pair(prior, likelihood), y), posterior.median()
    log_joint = log_density(true_prior, z) + log_density(true_likelihood(z), y)
    assert_exact(fit, log_joint - posterior.logpdf(z))
    assert (
        stats.kstest(fit.sample(jax.random.key(1), 2000)["z"], posterior.cdf).pvalue
        > 1e-3
    )


def test_indexing_masks_and_scales():
    mask = COUNTS != 3

    def model(y, group, mask):
        with plate("groups", 4):
            rate = sample("rate", gamma())
        with plate("rows", 20), handlers.mask(mask=mask), handlers.scale(scale=0.5):
            sample("y", dist.Poisson(rate[group]), obs=y)

    fit = run(model, np.where(mask, COUNTS, np.nan), GROUP, mask)
    a, b = 2 + np.bincount(GROUP, mask * COUNTS) / 2, 3 + np.bincount(GROUP, mask) / 2
    normalisers = special.gammaln(a) - a * np.log(b) + 2 * np.log(3)
    assert_exact(fit, normalisers.sum() - special.gammaln(COUNTS + 1) @ mask / 2)
    np.testing.assert_allclose(fit.marginal("rate").concentration, a, rtol=1e-10)
    np.testing.assert_allclose(fit.marginal("rate").rate, b, rtol=1e-10)


def test_dirichlet_categorical():
    alpha, y = np.array([0.5, 1.0, 2.0]), COUNTS % 3
    fit = run(pair(lambda: dist.Dirichlet(alpha), dist.Categorical), y)
    posterior, z = stats.dirichlet(alpha + np.bincount(y)), np.array([0.2, 0.3, 0.5])
    assert_exact(
        fit, stats.dirichlet(alpha).logpdf(z) + np.log(z[y]).sum() - posterior.logpdf(z)
    )
    np.testing.assert_allclose(fit.marginal("z").concentration, posterior.alpha)


@pytest.mark.parametrize("inverse", [False, True])
def test_wishart(inverse):
    scale, scatter = np.array([[2.0, 0.5], [0.5, 1.0]]), POINTS.T @ POINTS
    z = np.array([[1.0, 0.2], [0.2, 0.7]])
    if inverse:
        kind, name, covariance = dist.InverseWishart, "covariance_matrix", z
        prior, posterior = (
            stats.invwishart(4, scale),
            stats.invwishart(24, scale + scatter),
        )
    else:
        kind, name, covariance = dist.Wishart, "precision_matrix", np.linalg.inv(z)
        prior = stats.wishart(4, scale)
        posterior = stats.wishart(24, np.linalg.inv(np.linalg.inv(scale) + scatter))
    model = pair(
        lambda: kind(4.0, scale),
        lambda z: dist.MultivariateNormal(jnp.zeros(2), **{name: z}),
    )
    fit, likelihood = run(model, POINTS), stats.multivariate_normal(cov=covariance)
    assert_exact(
        fit, prior.logpdf(z) + likelihood.logpdf(POINTS).sum() - posterior.logpdf(z)
    )
    draws = fit.sample(jax.random.key(1), 20_000)["z"]
    np.testing.assert_allclose(draws.mean(0), posterior.mean(), atol=0.01)
    np.testing.assert_allclose(draws.var(0), posterior.var(), rtol=0.1)


def test_a_discrete_latent_respects_its_lower_bound():
    model = pair(lambda: dist.DiscreteUniform(2, 5), lambda z: dist.Normal(z, 9.0))
    fit = run(model, REAL)
    joint = stats.norm(np.arange(2, 6), 9).logpdf(REAL[:, None]).sum(0) - np.log(4)
    assert_exact(fit, special.logsumexp(joint))
    found = special.softmax(fit.marginal("z").logits)
    np.testing.assert_allclose(found, [0, 0, *special.softmax(joint)], atol=1e-7)


def test_a_gamma_block_under_a_half_cauchy_prior():
    model = pair(lambda: dist.HalfCauchy(1.0), dist.Poisson)
    fit = run(model, COUNTS[:3], families={"z": cvi.families.Gamma})

    def moment(p):
        def joint(z):
            return (
                z**p * stats.halfcauchy.pdf(z) * stats.poisson(z).pmf(COUNTS[:3]).prod()
            )

        return integrate.quad(joint, 0, 40, epsabs=0)[0]

    assert type(fit.marginal("z")) is dist.Gamma and fit.diagnostics.verdict == "good"
    assert np.log(moment(0)) - 0.01 < fit.elbo < np.log(moment(0))
    assert fit.marginal("z").mean == pytest.approx(moment(1) / moment(0), rel=0.005)


def regression(y):
    a, b = sample("a", dist.Normal(0, 5)), sample("b", dist.Normal(0, 5))
    sample(
        "y", dist.Normal(a + b * POSITIVE, sample("noise", dist.HalfNormal(2))), obs=y
    )


def test_blocks_keep_the_dependence_within_them():
    fit = run(regression, REAL, blocks=[("a", "b"), ("noise",)])
    assert len({row.block for row in fit.plan.latents}) == 2
    assert {row.method for row in fit.plan.factors} == {"closed form"}
    noise, x = fit.marginal("noise"), np.column_stack([np.ones(20), POSITIVE])
    precision = np.exp(2 * noise.scale**2 - 2 * noise.loc)
    covariance = np.linalg.inv(precision * x.T @ x + np.eye(2) / 25)
    assert fit.marginal("b").scale ** 2 == pytest.approx(covariance[1, 1], rel=1e-3)
    draws = fit.sample(jax.random.key(1), 20_000)
    np.testing.assert_allclose(np.cov(draws["a"], draws["b"]), covariance, rtol=0.05)


def labelled():
    sample(
        "y",
        dist.Normal(sample("mu", dist.Normal()) * sample("z", dist.Bernoulli(0.5))),
        obs=1.0,
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"families": {"mu": cvi.families.Gamma}}, "'mu' the family Gamma.*support"),
        ({"families": {"mu": cvi.families.MultivariateNormal}}, "'mu'.*event"),
        ({"families": {"z": cvi.families.Normal}}, "'z'.*takes Bernoulli"),
        ({"families": {"mu": dist.Normal}}, "'mu'.*not a family"),
        ({"blocks": [("mu", "z")]}, "'z' is discrete"),
    ],
)
def test_an_impossible_choice_is_explained(options, message):
    with pytest.raises(ValueError, match=message):
        run(labelled, **options)


def test_an_unbounded_discrete_latent_is_explained():
    with pytest.raises(ValueError, match=r"'z'.*unbounded.*Truncate"):
        run(pair(lambda: dist.Poisson(3.0), dist.Normal), REAL)


def test_impossible_data_are_not_taken_for_an_impossible_state():
    model = pair(lambda: dist.Bernoulli(0.5), lambda z: dist.Poisson(1.0 + z))
    with pytest.raises(ValueError, match="'y'"):
        run(model, np.array([1, -2]))


@pytest.mark.slow
def test_a_support_that_depends_on_another_latent():
    def model():
        high = sample("high", dist.Gamma(5.0, 1.0))
        sample("y", dist.Normal(sample("x", dist.Uniform(0, high))), obs=2.0)

    draws = run(model, families={"high": cvi.families.Gamma}).sample(
        jax.random.key(1), 500
    )
    assert np.all((draws["x"] > 0) & (draws["x"] < draws["high"]))
