"""Mixtures of any size: the way that each goes, and what its verdict is worth."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from scipy import special, stats

import cvi
from models.mixture import diagonal_mixture, simulate_gaussian_mixture

pytestmark = pytest.mark.filterwarnings("ignore:Verdict")
KEY = jax.random.key(0)


def fitted(model, *args, **options):
    return cvi.CVI(model, progress_bar=False, **options).run(KEY, *args)


@pytest.mark.parametrize(
    "shape, method",
    [
        ((200, 2), "Monte Carlo"),
        ((20_000, 2), "closed form, then Monte Carlo"),
        ((30_000, 30), "closed form"),
    ],
)
def test_the_way_follows_the_size(shape, method):
    table = cvi.explain(diagonal_mixture, np.ones(shape), 4, labels=False)
    assert table.factors[-1].method == method
    assert [row.latent for row in table.latents] == ["weights", "mu", "sigma"]


def unit_mixture(x, centres, labels=True):
    weights = sample("weights", dist.Dirichlet(jnp.ones(len(centres))))
    mu = sample("mu", dist.Normal(centres, 10))
    with plate("points", len(x)):
        if labels:
            fn = dist.Normal(mu[sample("z", dist.Categorical(weights))])
        else:
            fn = dist.MixtureSameFamily(dist.Categorical(weights), dist.Normal(mu))
        sample("x", fn, obs=x)


def on_a_line(rows, gap):
    rng = np.random.default_rng(0)
    labels = rng.choice(3, rows, p=[0.5, 0.3, 0.2])
    return gap * (labels - 1) + rng.normal(size=rows), labels


BY_FAMILY = {"weights": cvi.families.Dirichlet, "mu": cvi.families.Normal}


@pytest.mark.slow
@pytest.mark.parametrize("labels", [True, False])
def test_a_sketch_passes_mean_field_only_where_components_lie_apart(labels):
    def model(x):
        unit_mixture(x, np.zeros(3), labels)

    x, truth = on_a_line(30_000, 14)
    fit, sizes = fitted(model, x, families=BY_FAMILY), np.bincount(truth)
    assert fit.diagnostics.verdict == "good"
    assert "one labelling" in fit.diagnostics.reason
    assert set(fit.sample(KEY, 1)) == {"weights", "mu", *["z"] * labels}
    evidence = special.gammaln([*(sizes + 1), 3, 4]).sum() - special.gammaln(30_003)
    for own in (x[truth == k] for k in range(3)):
        evidence += stats.norm.logpdf(own, own.mean()).sum()
        evidence += stats.norm.logpdf(own.mean(), 0, np.sqrt(100 + 1 / len(own)))
        evidence += np.log(2 * np.pi / len(own)) / 2
    np.testing.assert_allclose(fit.log_evidence, evidence, atol=0.15, rtol=0)
    near = fitted(model, on_a_line(30_000, 2.5)[0], families=BY_FAMILY)
    assert near.diagnostics.verdict == "doubtful"


@pytest.mark.slow
def test_components_with_priors_of_their_own_are_not_relabelled():
    centres, x = np.array([14.0, -14, 0]) * 5, on_a_line(600, 14)[0]
    fit = fitted(unit_mixture, x, centres, families=BY_FAMILY)
    assert "labelling" not in fit.diagnostics.reason
    np.testing.assert_allclose(fit.marginal("mu").mean, centres / 5, atol=0.3)


def curvature(x, mu, weights):
    """Of the summed likelihood, in the means and the first two weights."""
    parts = stats.norm.pdf(x[:, None], mu)
    parts /= (parts @ weights)[:, None]
    scores = np.hstack(
        [parts * weights * (x[:, None] - mu), parts[:, :2] - parts[:, 2:]]
    )
    return scores.T @ scores


@pytest.mark.slow
def test_components_that_overlap_are_corrected_after_a_few_costly_steps(monkeypatch):
    monkeypatch.setattr("cvi.plan.mixtures.SLOW", 0)
    x = on_a_line(6000, 2.5)[0]
    fit = fitted(unit_mixture, x, np.zeros(3))
    assert fit.diagnostics.verdict == "good"
    assert "Coordinate ascent" in str(fit.plan) and fit.num_steps < 12
    draws = fit.sample(KEY, 1000)
    assert draws["z"].shape == (1000, 6000)
    mu, weights = draws["mu"], draws["weights"]
    covariance = np.linalg.inv(curvature(x, mu.mean(0), weights.mean(0)))
    sds = np.r_[mu.std(0), weights.std(0)[:2]]
    np.testing.assert_allclose(sds, np.sqrt(np.diag(covariance)), rtol=0.15)


@pytest.mark.accuracy
@pytest.mark.parametrize("labels", [True, False])
def test_a_large_mixture_is_good(labels):
    x, truth, _ = simulate_gaussian_mixture(100_000, 10, 10)
    fit = fitted(diagonal_mixture, x, 10, labels)
    assert fit.diagnostics.verdict == "good"
    means = np.array([x[truth == k].mean(0) for k in range(10)])
    found = np.sort(fit.marginal("mu").mean, axis=0)
    np.testing.assert_allclose(found, np.sort(means, axis=0), atol=0.002)
