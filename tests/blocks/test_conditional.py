"""With Gaussian rows and no outer latent, one step gives the posterior."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from scipy import stats

import cvi
from models import gp, series
from tests.tiers import tiered

STEPS = 200


def exact_fit(model, *args):
    fit = cvi.CVI(model, progress_bar=False).run(jax.random.key(0), *args)
    assert (fit.num_steps, fit.converged, fit.diagnostics.verdict) == (1, True, "exact")
    return fit


def gaussian_marginal(fit, site):
    """The mean and covariance of a site, flattened."""
    marginal = fit.marginal(site)
    marginal = getattr(marginal, "base_dist", marginal)
    root = np.asarray(marginal.scale_tril)
    return np.asarray(marginal.loc), root @ root.T


def assert_close(actual, desired):
    np.testing.assert_allclose(actual, desired, rtol=0, atol=1e-8)


def kalman_smoother(transition, noise, loading, sigma, y):
    """Rauch, Tung and Striebel's means and covariances, and the log evidence."""
    mean, covariance = np.zeros(len(noise)), np.zeros_like(noise)
    filtered, log_evidence = [], 0.0
    for observed in y:
        mean = transition @ mean
        covariance = transition @ covariance @ transition.T + noise
        variance = loading @ covariance @ loading + sigma**2
        log_evidence += stats.norm.logpdf(observed, loading @ mean, np.sqrt(variance))
        gain = covariance @ loading / variance
        mean = mean + gain * (observed - loading @ mean)
        covariance = covariance - variance * np.outer(gain, gain)
        filtered.append((mean, covariance))
    smoothed = [filtered.pop()]
    for mean, covariance in reversed(filtered):
        next_mean, next_covariance = smoothed[-1]
        predicted = transition @ covariance @ transition.T + noise
        gain = np.linalg.solve(predicted, transition @ covariance).T
        mean = mean + gain @ (next_mean - transition @ mean)
        covariance = covariance + gain @ (next_covariance - predicted) @ gain.T
        smoothed.append((mean, covariance))
    return *map(np.array, zip(*smoothed[::-1], strict=True)), log_evidence


def assert_equals_smoother(fit, *system):
    means, covariances, log_evidence = kalman_smoother(*system)
    mean, covariance = gaussian_marginal(fit, "x")
    assert_close(mean, means.ravel())
    blocks = covariance.reshape(means.shape * 2)
    assert_close(np.einsum("titj->tij", blocks), covariances)
    assert_close(fit.elbo, log_evidence)


def scanned_walk(y):
    def step(previous, observed):
        x = numpyro.sample("x", dist.Normal(previous, 0.3))
        numpyro.sample("y", dist.Normal(x, 0.8), obs=observed)
        return x, None

    scan(step, jnp.zeros(()), y)


def library_walk(y):
    x = numpyro.sample("x", dist.GaussianRandomWalk(0.3, len(y)))
    numpyro.sample("y", dist.Normal(x, 0.8), obs=y)


@pytest.fixture
def y():
    rng = np.random.default_rng(0)
    return rng.normal(np.cumsum(rng.normal(0, 0.3, STEPS)), 0.8)


@pytest.mark.parametrize(
    "model", tiered([scanned_walk, library_walk], quick=[scanned_walk])
)
def test_a_random_walk_equals_a_kalman_smoother(model, y):
    system = np.eye(1), 0.3**2 * np.eye(1), np.ones(1), 0.8, y
    assert_equals_smoother(exact_fit(model, y), *system)


@pytest.mark.slow
def test_a_state_space_model_equals_a_kalman_smoother(y):
    transition = np.array([[0.95, 0.4], [-0.2, 0.7]])
    noise = np.array([[0.2, 0.05], [0.05, 0.1]])
    system = transition, noise, np.array([1.0, -0.5]), 0.8, y
    assert_equals_smoother(exact_fit(series.state_space, *system), *system)


@pytest.mark.slow
def test_gp_regression_equals_its_closed_form():
    rng = np.random.default_rng(0)
    x = rng.uniform(-3, 3, (80, 1))
    y = rng.normal(np.sin(2 * x[:, 0]), 0.3)
    prior = 1.5**2 * (np.exp(-((x - x.T) ** 2) / (2 * 0.7**2)) + gp.JITTER * np.eye(80))
    total = prior + 0.3**2 * np.eye(80)

    fit = exact_fit(gp.regression, x, 1.5, 0.7, 0.3, y)

    mean, covariance = gaussian_marginal(fit, "f")
    assert_close(mean, prior @ np.linalg.solve(total, y))
    assert_close(covariance, prior - prior @ np.linalg.solve(total, prior))
    assert_close(fit.elbo, stats.multivariate_normal.logpdf(y, cov=total))
