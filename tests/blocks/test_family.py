"""Sweeps against coordinate ascent written in NumPy, and fits of the bundled models."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import factor, plate, sample
from numpyro.infer import SVI, Trace_ELBO
from scipy import special, stats

import cvi
from cvi.families.arrays import unpack
from cvi.graph.read.reader import read
from cvi.infer.program import prepare
from cvi.messages.draws import log_gamma_quantile, paired_draws
from cvi.plan.choose import Choices
from models import factorisation, lda, mixture

pytestmark = pytest.mark.filterwarnings("ignore:Verdict")
KEY = jax.random.key(0)


def run(model, *args, **options):
    return cvi.CVI(model, progress_bar=False, **options).run(KEY, *args)


def sweeps(model, *args):
    """The η of each latent before and after a sweep, once the ELBO is seen to rise."""
    program, inputs = prepare(read(model, args, {}), Choices())
    assert {row.method for row in program.plan.table(inputs).factors} == {"closed form"}
    rng, blocks = np.random.default_rng(0), program.engine.blocks
    state = program.engine.begin(
        {block.name: block.start(inputs, rng, 3) for block in blocks}
    )
    etas, elbos = [], []
    for _ in range(30):
        state, info = program.one_pass(
            inputs, state, np.zeros((len(blocks), 2), np.uint32), 1.0
        )
        etas.append({block.latent: np.asarray(state.q[block.name]) for block in blocks})
        elbos.append(np.sum(info.shares))
    assert np.all(np.diff(elbos) > -1e-9) and elbos[-1] > elbos[0]
    return etas[1], etas[2]


def responsibilities(eta):
    return special.softmax(np.concatenate([eta, 0 * eta[..., :1]], -1), -1)


def mean_logs(alpha):
    return special.digamma(alpha) - special.digamma(alpha.sum(-1, keepdims=True))


def gaussians(eta, size):
    covariance = np.linalg.inv(-2 * unpack(eta[..., size:]))
    return np.einsum("kij,kj->ki", covariance, eta[..., :size]), covariance


def assert_equal(found, expected):
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-8, atol=1e-8)


def test_a_mixture_sweep_is_coordinate_ascent(x64):
    x, _, _ = mixture.simulate_gaussian_mixture(60, 2, 3)
    before, after = sweeps(mixture.gaussian_mixture, x, 3)

    def wisharts(eta):
        return 2 * eta[:, -1] + 3, -2 * unpack(eta[:, :-1])

    r, (degrees, rate) = responsibilities(before["z"]), wisharts(before["precision"])
    counts, precision = r.sum(0), degrees[:, None, None] * np.linalg.inv(rate)
    covariance = np.linalg.inv(np.eye(2) / 100 + counts[:, None, None] * precision)
    mean = np.einsum("kij,kjl,kl->ki", covariance, precision, r.T @ x)
    gaps = x[:, None] - mean
    scatter = gaps[..., None] * gaps[..., None, :] + covariance
    degrees, rate = 4 + counts, np.eye(2) + np.einsum("nk,nkij->kij", r, scatter)
    log_det = (
        special.digamma((degrees[:, None] - [0, 1]) / 2).sum(1)
        - np.linalg.slogdet(rate)[1]
    )
    quadratic = degrees * np.einsum("kij,nkij->nk", np.linalg.inv(rate), scatter)
    r = special.softmax(mean_logs(1 + counts) + (log_det - quadratic) / 2, 1)

    assert_equal(gaussians(after["mu"], 2), (mean, covariance))
    assert_equal(wisharts(after["precision"]), (degrees, rate))
    assert_equal((after["weights"], responsibilities(after["z"])), (counts, r))


def test_an_lda_sweep_is_coordinate_ascent(x64):
    words, _ = lda.simulate_documents(8, 12, 3, 10)
    before, after = sweeps(lda.lda, words, 3, 10)
    r = responsibilities(before["z"])
    phi = lda.WORD_PRIOR + np.einsum("dnk,dnv->kv", r, np.eye(10)[words])
    theta = lda.TOPIC_PRIOR + r.sum(1, keepdims=True)
    r = special.softmax(mean_logs(theta) + mean_logs(phi).T[words], -1)
    found = after["phi"] + 1, after["theta"] + 1, responsibilities(after["z"])
    assert_equal(found, (phi, theta, r))


def test_a_factorisation_sweep_is_coordinate_ascent(x64):
    (user, item, y), _ = factorisation.simulate_ratings(80, (7, 5), 2)
    before, after = sweeps(factorisation.matrix_factorisation, user, item, y, (7, 5), 2)
    tau = (before["precision"][0] + 1) / -before["precision"][1]

    def second(mean, covariance):
        return covariance + mean[:, :, None] * mean[:, None]

    def update(own, count, others, mean, covariance):
        rows = np.eye(count)[own]
        sums = np.einsum("nk,nij->kij", rows, second(mean, covariance)[others])
        covariance = np.linalg.inv(np.eye(2) + tau * sums)
        pull = tau * rows.T @ (y[:, None] * mean[others])
        return np.einsum("kij,kj->ki", covariance, pull), covariance

    u = update(user, 7, item, *gaussians(before["v"], 2))
    v = update(item, 5, user, *u)
    squares = y @ y - 2 * y @ np.sum(u[0][user] * v[0][item], 1)
    squares += np.sum(second(*u)[user] * second(*v)[item])
    assert_equal((*gaussians(after["u"], 2), *gaussians(after["v"], 2)), (*u, *v))
    assert_equal(after["precision"], (40, -1 - squares / 2))


@pytest.mark.slow
def test_the_mixture_recovers_its_components():
    x, labels, means = mixture.simulate_gaussian_mixture(60, 2, 3, seed=2)  # Far apart.
    fit = run(mixture.gaussian_mixture, x, 3, blocks=[("weights",)])
    found = np.asarray(fit.marginal("z").logits).argmax(1)
    assert len(set(zip(labels, found, strict=True))) == 3 == len(set(found))
    np.testing.assert_allclose(fit.marginal("mu").loc[found], means[labels], atol=0.7)
    assert "one labelling" in fit.diagnostics.reason


@pytest.mark.slow
def test_lda_recovers_its_topics():
    words, phi = lda.simulate_documents(100, 50, 3, 20)
    fit = run(lda.lda, words, 3, 20, num_starts=3)
    found = fit.sample(KEY, 200)["phi"].mean(0)
    assert np.abs(found[:, None] - phi).sum(-1).min(0).max() < 0.2
    assert np.all(np.diff(fit.elbo_trace) > -1e-8)


def test_acceleration_never_lowers_the_elbo():
    (user, item, y), _ = factorisation.simulate_ratings(80, (7, 5), 2)
    fit = run(
        factorisation.matrix_factorisation, user, item, y, (7, 5), 2, num_starts=1
    )
    assert (
        fit.converged and fit.num_steps > 20 and np.all(np.diff(fit.elbo_trace) > -1e-9)
    )


@pytest.mark.slow
def test_a_change_point_matches_enumeration():
    rng = np.random.default_rng(0)
    y = np.r_[rng.poisson(3, 40), rng.poisson(1, 60)]
    # At the default, Monte Carlo error alone is about 0.09 in all states together.
    fit = run(mixture.change_point, y, effective_draws=8000)
    t, before = np.arange(1, 100), np.cumsum(y)[:-1]
    logs = sum(
        special.gammaln(1 + total) - (1 + total) * np.log(0.5 + length)
        for total, length in ((before, t), (y.sum() - before, 100 - t))
    )
    found = special.softmax(fit.marginal("change").logits)
    assert np.abs(found - [0, *special.softmax(logs)]).sum() < 0.1
    log_evidence = (
        special.logsumexp(logs) + np.log(0.25 / 99) - special.gammaln(y + 1).sum()
    )
    assert log_evidence - 0.1 < fit.elbo < log_evidence


@pytest.mark.slow
def test_labels_fit_inside_stock_svi_in_float32():
    def model(y):
        with plate("components", 2):
            mu = sample("mu", dist.Normal(jnp.array([-1.0, 1.0]), 5.0))
        with plate("rows", len(y)):
            z = sample("z", dist.Bernoulli(0.5))
            sample("y", dist.Normal(mu[z], 0.5), obs=y)

    y, guide = np.array([-2.1, -1.9, -2.0, 3.1, 2.9]), cvi.AutoCVI(model)
    svi = SVI(model, guide, cvi.NaturalGradient(), Trace_ELBO())
    params = svi.run(KEY, 20, y, progress_bar=False).params
    draws = guide.sample_posterior(KEY, params, y, sample_shape=(500,))
    np.testing.assert_allclose(np.sort(draws["mu"].mean(0)), [-2, 3], atol=0.1)


def test_smooth_gamma_draws_are_gamma(x64):
    a, n = np.array([[6.0], [20.0], [1e4]]), np.linspace(-3, 3, 13)
    truth = np.log(stats.gamma.ppf(stats.norm.cdf(n), a))
    np.testing.assert_allclose(jax.jit(log_gamma_quantile)(a, n), truth, atol=5e-4)
    shapes = np.array([0.05, 1.0, 30.0])
    eta = np.column_stack([shapes - 1, np.full(3, -2.0)])
    draws = jax.jit(lambda eta: paired_draws(cvi.families.Gamma(), KEY, eta, 20_000))(
        eta
    )
    for x, shape in zip(np.asarray(draws).T, shapes, strict=True):
        assert stats.kstest(x, stats.gamma(shape, scale=0.5).cdf).statistic < 0.01


@pytest.mark.slow
def test_matrix_factorisation_recovers_the_matrix():
    ratings, matrix = factorisation.simulate_ratings(1500, (30, 20), 2)
    fit = run(factorisation.matrix_factorisation, *ratings, (30, 20), 2, num_starts=2)
    assert np.std(fit.marginal("u").loc @ fit.marginal("v").loc.T - matrix) < 0.12


@pytest.mark.slow
def test_a_dense_product_is_the_same_factorisation():
    rng = np.random.default_rng(0)
    y = rng.normal(size=(7, 2)) @ rng.normal(size=(2, 5)) + 0.3 * rng.normal(
        size=(7, 5)
    )

    def dense(y):
        u = sample("u", dist.Normal().expand([7, 2]).to_event(2))
        v = sample("v", dist.Normal().expand([2, 5]).to_event(2))
        sample(
            "y", dist.Normal(u @ v, sample("precision", dist.Gamma(1.0)) ** -0.5), obs=y
        )

    ratings = *np.indices(y.shape).reshape(2, -1), y.ravel()
    gathered, fit = (
        run(factorisation.matrix_factorisation, *ratings, (7, 5), 2),
        run(dense, y),
    )
    assert fit.elbo == pytest.approx(gathered.elbo, abs=1e-3)
    assert fit.sample(KEY, 3)["v"].shape == (3, 2, 5)


@pytest.mark.slow
def test_poisson_factorisation_recovers_the_rates():
    counts, rates = factorisation.simulate_counts((40, 30), 3)
    fit = run(factorisation.poisson_factorisation, counts, 3, num_starts=1)
    found = fit.marginal("w").mean @ fit.marginal("h").mean
    assert fit.converged and np.std(found - rates) < 0.5 * np.std(counts - rates)


@pytest.mark.accuracy
def test_gamma_factors_recover_the_covariance():
    y, covariance = factorisation.simulate_gamma_factors(300, 10, 2)
    fit = run(factorisation.gamma_factors, y, 2, families={"z": cvi.families.Gamma})
    z = np.asarray(fit.marginal("z").mean)
    error = z @ z.T + factorisation.NOISE * np.eye(10) - covariance
    assert fit.converged and np.linalg.norm(error) < 0.25 * np.linalg.norm(covariance)


@pytest.mark.slow
def test_the_direction_mixture_recovers_its_components():
    fit = run(
        mixture.direction_mixture, mixture.simulate_directions(200, [20, 50, 100]), 3
    )
    loc = np.asarray(fit.marginal("mu").loc)
    assert loc.max(0).min() > 0.99
    np.testing.assert_allclose(
        fit.marginal("kappa").mean[loc.argmax(0)], [20, 50, 100], rtol=0.2
    )


@pytest.mark.slow
def test_labels_that_no_row_isolates_are_sampled():
    y, stay = np.array([-1.2, -0.8, 0.1, 1.1, 0.9, 1.3]), 0.7

    def chain(y):
        z = sample("z", dist.Bernoulli(0.5).expand([6]))
        factor("links", jnp.log(jnp.where(z[1:] == z[:-1], stay, 1 - stay)))
        sample("y", dist.Normal(2.0 * z - 1, 1.0), obs=y)

    fit, z = run(chain, y), np.array(list(itertools.product([0, 1], repeat=6)))
    logs = np.log(np.where(z[:, 1:] == z[:, :-1], stay, 1 - stay)).sum(1)
    logs += stats.norm(2 * z - 1).logpdf(y).sum(1)
    found = special.expit(fit.marginal("z").logits)
    np.testing.assert_allclose(found, special.softmax(logs) @ z, atol=0.08)


@pytest.mark.slow
def test_labels_inside_a_likelihood_without_a_closed_form():
    rng = np.random.default_rng(0)
    x, present = rng.normal(size=400), rng.uniform(size=400) < 0.6
    y = present * rng.poisson(np.exp(1 + 0.5 * x))

    def zero_inflated(x, y):
        share = sample("share", dist.Beta(1.0, 1.0))
        beta = sample("beta", dist.Normal().expand([2]).to_event(1))
        with plate("rows", len(y)):
            z = sample("z", dist.Bernoulli(share))
            rate = jnp.logaddexp(0, 20 * jnp.exp(beta[0] + beta[1] * x)) / 20
            sample("y", dist.Poisson(z * rate), obs=y)

    draws = run(zero_inflated, x, y).sample(KEY, 500)
    assert draws["z"][:, y > 0].all() and abs(draws["share"].mean() - 0.6) < 0.07
    np.testing.assert_allclose(draws["beta"].mean(0), [1, 0.5], atol=0.1)
