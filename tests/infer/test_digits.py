"""Designs whose normal equations would lose every digit."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special

import cvi
from tests.tiers import accuracy, slow

KEY = jax.random.key(0)
ROWS, EPOCH = 600, 1.7e9
RNG = np.random.default_rng(0)
UNIT, NOISE = RNG.uniform(-1, 1, ROWS), RNG.normal(size=ROWS)
GROUP = np.arange(ROWS) % 60
FLAT = dist.ImproperUniform(dist.constraints.real, (), ())


def fit(model, *args):
    return cvi.CVI(model, progress_bar=False).run(KEY, *args)


def assert_near(draws, mean, sd, shift=0.08, ratio=0.06):
    assert np.all(np.abs(draws.mean(0) - mean) < shift * sd)
    np.testing.assert_allclose(draws.std(0), sd, ratio)


def least_squares(x, y):
    """Means and sds under unit noise, by QR."""
    q, r = np.linalg.qr(x)
    return np.linalg.solve(r, q.T @ y), np.linalg.norm(np.linalg.inv(r), axis=1)


def regression(x, y):
    w = numpyro.sample("w", dist.Normal(0, 1e12).expand([x.shape[1]]))
    numpyro.sample("y", dist.Normal(x @ w, 0.1), obs=y)


def test_a_cubic_in_the_year_is_exact_and_can_be_saved(tmp_path):
    x, y = np.vander(2022 + 3 * UNIT, 4), 400 + UNIT**3 + 0.1 * NOISE
    result = fit(regression, x, y)
    result.save(tmp_path / "fit.npz")
    draws = cvi.load(tmp_path / "fit.npz", regression).sample(KEY, 4000)["w"]
    stacked = np.r_[x / 0.1, np.eye(4) / 1e12], np.r_[y / 0.1, np.zeros(4)]
    assert result.diagnostics.verdict == "exact"
    assert_near(draws, *least_squares(*stacked))
    np.testing.assert_array_equal(draws, result.sample(KEY, 4000)["w"])
    assert_near(draws @ x[:5].T, *centred_predictions(y))


def centred_predictions(y):
    q, _ = np.linalg.qr(np.vander(UNIT, 4))
    return (q @ (q.T @ y))[:5], 0.1 * np.linalg.norm(q[:5], axis=1)


def with_effects(t, y):
    mean = numpyro.sample("a", FLAT) + numpyro.sample("b", FLAT) * t
    tau = numpyro.sample("tau", dist.HalfNormal(1))
    u = numpyro.sample("u", dist.Normal(0, tau).expand([60]))
    numpyro.sample("y", dist.Normal(mean + u[GROUP], 0.1), obs=y)


def with_intercepts_by_group(t, y):
    a = numpyro.sample("a", FLAT.expand([60]))
    noise = numpyro.sample("noise", dist.HalfNormal(1))
    mean = a[GROUP] + numpyro.sample("b", FLAT) * t
    numpyro.sample("y", dist.Normal(mean, noise), obs=y)


def logistic(t, y):
    logits = numpyro.sample("a", FLAT) + numpyro.sample("b", FLAT) * t
    numpyro.sample("y", dist.Bernoulli(logits=logits), obs=y > 0)


def robust(t, y):
    mean = numpyro.sample("a", FLAT) + numpyro.sample("b", FLAT) * t
    numpyro.sample("y", dist.StudentT(5, mean, 0.3), obs=y)


def subsampled(t, y):
    a, b = (numpyro.sample(name, dist.Normal(0, 1e12)) for name in "ab")
    with numpyro.plate("row", ROWS, subsample_size=100) as rows:
        numpyro.sample("y", dist.Normal(a + b * t[rows], 0.3), obs=y[rows])


@pytest.mark.parametrize(
    "model",
    [
        *map(slow, (with_intercepts_by_group, robust)),
        *map(accuracy, (with_effects, logistic, subsampled)),
    ],
)
def test_a_slope_on_timestamps_is_that_on_centred_times(model):
    y = special.expit(UNIT) - 0.5 + 0.3 * np.sin(GROUP) + 0.1 * NOISE
    fits = [fit(model, origin + 60 * UNIT, y) for origin in (0, EPOCH)]
    centred, raw = (x.sample(KEY, 4000)["b"] for x in fits)
    assert fits[1].diagnostics.verdict == fits[0].diagnostics.verdict != "doubtful"
    assert_near(raw, centred.mean(), centred.std(), 0.1, 0.08)
