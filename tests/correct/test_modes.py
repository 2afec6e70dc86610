import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample
from scipy import stats

import cvi
from cvi.correct import modes
from cvi.correct.joint.maps import Maps


def fit(model, *args, seed=0, **options):
    with warnings.catch_warnings(action="ignore"):
        method = cvi.CVI(model, progress_bar=False, **options)
        return method.run(jax.random.key(seed), *args)


def test_a_scan_weighs_each_latents_other_peak():
    share, place = np.array([0.3, 0.01, 1e-30]), np.array([40.0, -7.0, 20.0])

    def heights(x):
        other = np.log(share) + stats.norm.logpdf(x, place, 0.2)
        return np.logaddexp(np.log1p(-share) + stats.norm.logpdf(x, 0, 0.1), other)

    peaks = modes.scan(heights, np.full(3, 0.1), np.zeros(3), np.full(3, 10.0))
    np.testing.assert_allclose(peaks.offset[:2], place[:2], atol=0.1)
    np.testing.assert_allclose(peaks.share, share, rtol=0.3, atol=1e-9)
    draws = np.random.default_rng(0).normal(0, 0.1, (1000, 3))
    assert modes.lacking_peaks(np.zeros(3), peaks, draws).tolist() == [
        True,
        True,
        False,
    ]
    draws[:300, 0] += 40
    assert not modes.lacking_peaks(np.zeros(3), peaks, draws)[0]


def robust_groups(group, y):
    tau = sample("tau", dist.HalfNormal(3))
    u = sample("u", dist.Normal(0, tau).expand([8]))
    sample("y", dist.StudentT(4, u[group], 0.2), obs=y)


@pytest.mark.slow
def test_a_group_with_two_modes_is_named_even_if_no_draw_finds_it(monkeypatch):
    monkeypatch.setattr(Maps, "reach", 6.0)
    rng, group = np.random.default_rng(0), np.repeat(np.arange(8), 20)
    y = 2 * rng.normal(size=(8, 1)) + 0.2 * rng.standard_t(4, size=(8, 20))
    assert fit(robust_groups, group, y.ravel()).diagnostics.verdict == "good"
    y[5] = np.repeat([1.0, 4.0], 10) + rng.normal(0, 0.05, 20)
    found = fit(robust_groups, group, y.ravel()).diagnostics
    assert found.verdict != "good" and "'u[5]' has a second mode" in found.reason


@pytest.mark.parametrize("centre", [0.0, 0.7])
def test_a_spike_in_a_prior_is_not_overlooked(centre):
    def model(centre):
        parts = dist.Normal(jnp.array([centre, 0]), jnp.array([1e-5, 3]))
        prior = dist.MixtureSameFamily(dist.Categorical(jnp.full(2, 0.5)), parts)
        sample("y", dist.Normal(sample("mu", prior), 1), obs=0.5)

    assert fit(model, np.array(centre)).diagnostics.verdict in ("doubtful", "bad")


def test_a_mirror_image_is_found_from_one_start():
    def model(x, y):
        a, b = (sample(name, dist.Normal(0, 2)) for name in "ab")
        sample("y", dist.Normal(a * jnp.tanh(b * x), 0.1), obs=y)

    x = np.linspace(-3, 3, 2000)
    found = fit(model, x, 2 * np.tanh(x), num_starts=1).diagnostics
    assert found.verdict != "good" and "several modes" in found.reason


@pytest.mark.slow
def test_starts_go_to_the_centre_of_a_hierarchy():
    """The likelihood has an optimum in every period, and the prior picks one."""

    def model(y):
        centre = sample("centre", dist.Normal(jnp.full(2, 25.0), 0.3).to_event(1))
        own = sample(
            "own", dist.MultivariateNormal(centre, jnp.eye(2) / 16).expand([8])
        )
        sample("y", dist.Normal(jnp.sin(own), 0.02), obs=y)

    for seed in range(3):
        result = fit(model, np.zeros((8, 2)), seed=seed)
        own = result.sample(jax.random.key(0))["own"]
        np.testing.assert_allclose(own.mean(0), 8 * np.pi, atol=0.01)
