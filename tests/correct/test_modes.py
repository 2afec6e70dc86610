import warnings
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro import sample
from scipy import special, stats

import cvi
from cvi.correct import modes
from cvi.correct.cells import Cell, Chart, divide
from cvi.correct.error import Report, Worst
from cvi.correct.joint.maps import Maps
from cvi.correct.mixture import mixed

KEY = jax.random.key(1)
log_shares = jax.jit(jax.vmap(Cell.log_share, (None, 0)))


def fit(model, *args, seed=0, **options):
    with warnings.catch_warnings(action="ignore"):
        method = cvi.CVI(model, progress_bar=False, **options)
        return method.run(jax.random.key(seed), *args)


def assert_good(found, site, grid, logs, phrase):
    """Against the joint density on an even grid, which also gives the evidence."""
    assert found.diagnostics.verdict == "good" and phrase in found.diagnostics.reason
    draws, weights = found.sample(KEY, 4000)[site], special.softmax(logs)
    below = np.cumsum(weights) - weights / 2
    assert stats.kstest(draws, lambda x: np.interp(x, grid, below)).statistic < 0.04
    log_z = special.logsumexp(logs) + np.log(grid[1] - grid[0])
    assert abs(found.log_evidence - log_z) < 0.01 + 4 * found.log_evidence_error


def test_a_scan_weighs_each_latents_peaks():
    share = np.array([[0.6, 0.99, 1], [0.3, 0.01, 1e-30], [0.1, 1e-30, 1e-30]])
    place = np.array([[0, 0.3, 0], [40, -7, 20], [-9, 9, 30]])
    width = np.array([0.1, 0.2, 0.05])[:, None]

    def heights(x):
        return special.logsumexp(stats.norm.logpdf(x[:, None], place, width), 1, share)

    peaks = modes.scan(heights, np.full(3, 0.1), np.zeros(3), np.full(3, 10.0))
    real, order = share > 1e-3, np.argsort(-peaks.share, axis=0)
    ranked = (np.take_along_axis(x, order, axis=0) for x in peaks[:3])
    peaks = modes.Peaks(*ranked, peaks.undefined)
    np.testing.assert_allclose(peaks.offset[:3][real], place[real], atol=0.1)
    np.testing.assert_allclose(peaks.width[:3, 0], width[:, 0], rtol=0.1)
    np.testing.assert_allclose(peaks.share[:3], share, rtol=0.3, atol=1e-9)
    draws = np.random.default_rng(0).normal(place[0], 0.1, (1000, 3))
    assert (modes.lacking_peaks(np.zeros(3), peaks, draws)[:2] == real[1:]).all()
    draws[:300, 0] += 40
    assert not modes.lacking_peaks(np.zeros(3), peaks, draws)[0, 0]


@settings(max_examples=5)
@given(st.integers(0, 1000))
def test_the_cells_share_out_every_point_and_each_claims_its_own_mode(seed):
    rng, chart = np.random.default_rng(seed), Chart(("x",), (), ())
    marks = [{"x": rng.normal(k, 0.1 * (1 + k), (256, 40))} for k in range(3)]
    cells = divide(chart, marks, rng.normal(size=3))
    points = np.vstack([*(x["x"][0] for x in marks), 9 * rng.standard_cauchy((9, 40))])
    with jax.enable_x64(True):
        shares = np.exp([log_shares(cell, {"x": points}) for cell in cells])
    np.testing.assert_allclose(shares.sum(axis=0), 1)
    np.testing.assert_allclose(shares[:, :3], np.eye(3), atol=1e-3)


def test_unsure_evidence_counts_against_a_mixture_unless_the_mode_is_negligible():
    def mixture(log_z, error, **faults):
        report = Report(("x",), "moves", Worst(2000.0, "x"), log_evidence=0.0)
        report = replace(report, log_evidence_error=0.01)
        other = replace(report, log_evidence=log_z, log_evidence_error=error, **faults)
        return mixed([report, other], np.array([1.0, 3.0]))

    assert mixture(0.0, 0.01).meets(2000) and mixture(0.0, 0.01).log_evidence > 0.69
    # A share of ½ with an error of 0.3 / 4 is worth 44 draws.
    assert mixture(0.0, 0.3).ess.value == pytest.approx(44, abs=1)
    assert not mixture(-2.0, 0.01, rhat=Worst(1.2)).meets(400)
    assert mixture(-9.0, 0.3, rhat=Worst(1.2)).meets(400)


def unknown_sign(centre):
    x = sample("x", dist.Normal(centre, 2))
    sample("y", dist.Normal(x**2, 0.3), obs=4.0)


@pytest.mark.parametrize("centre", [0.0, 2.0, 4.5])
def test_modes_are_weighted_by_their_evidence(centre):
    grid = np.linspace(-4, 4, 4000)
    logs = stats.norm.logpdf(grid, centre, 2) + stats.norm.logpdf(4, grid**2, 0.3)
    assert_good(fit(unknown_sign, np.array(centre)), "x", grid, logs, "2 modes")


def test_q_itself_covers_one_mode_and_says_so():
    found = fit(unknown_sign, np.array(0.0), correct=False)
    assert found.diagnostics.verdict != "good"
    assert "several modes" in found.diagnostics.reason


@pytest.mark.slow
@pytest.mark.parametrize("centre", [0.0, 0.7])
def test_a_spike_within_a_slab_is_not_counted_twice(centre):
    def model(centre):
        parts = dist.Normal(jnp.array([centre, 0]), jnp.array([1e-5, 3]))
        prior = dist.MixtureSameFamily(dist.Categorical(jnp.full(2, 0.5)), parts)
        sample("y", dist.Normal(sample("mu", prior), 1), obs=0.5)

    found = fit(model, np.array(centre))
    masses = stats.norm.pdf(0.5, [centre, 0], [1, 10**0.5]) / 2
    spike = np.abs(found.sample(KEY, 4000)["mu"] - centre) < 1e-4
    assert found.diagnostics.verdict == "good"
    assert spike.mean() == pytest.approx(masses[0] / masses.sum(), abs=0.02)
    assert found.log_evidence == pytest.approx(np.log(masses.sum()), abs=0.03)


@pytest.mark.slow
def test_a_mirror_image_is_found_from_one_start():
    def model(x, y):
        a, b = (sample(name, dist.Normal(0, 2)) for name in "ab")
        sample("y", dist.Normal(a * jnp.tanh(b * x), 0.1), obs=y)

    x = np.linspace(-3, 3, 2000)
    found = fit(model, x, 2 * np.tanh(x), num_starts=1)
    draws = found.sample(KEY, 4000)
    assert found.diagnostics.verdict == "good" and (draws["a"] * draws["b"] > 0).all()
    assert np.mean(draws["a"] > 0) == pytest.approx(0.5, abs=0.02)


@pytest.mark.slow
def test_a_field_that_is_read_through_a_square_keeps_both_signs():
    def model(x, y):
        w = sample("w", dist.Normal().expand([6]))
        sample("y", dist.Normal((x @ w) ** 2, sample("sd", dist.HalfNormal(1))), obs=y)

    rng = np.random.default_rng(0)
    x = rng.normal(1, 0.3, (200, 6))
    found = fit(model, x, rng.normal(x.sum(axis=1) ** 2, 0.5))
    w = found.sample(KEY, 4000)["w"]
    assert found.diagnostics.verdict == "good"
    np.testing.assert_allclose(w * np.sign(w[:, :1]), 1, atol=0.1)
    assert np.mean(w > 0) == pytest.approx(0.5, abs=0.04)


def squares(y, plate):
    with plate("entry", y.shape[1]):
        noise = sample("noise", dist.HalfNormal(1))
    x = sample("x", dist.Normal(0.5, 2).expand([y.shape[1]]))
    sample("y", dist.Normal(x**2, noise), obs=y)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "shared", "phrase"),
    [(3, True, "8 modes"), (10, True, "more than one mode"), (3, False, "3 of them")],
)
def test_signs_that_flip_apart_are_all_kept(count, shared, phrase):
    """As a list of modes, as groups of a field, and as independent parts."""
    y = np.random.default_rng(0).normal(np.arange(2, 2 + count), 0.3, (10, count))
    found = fit(squares, y, (lambda *_: nullcontext()) if shared else numpyro.plate)
    assert found.diagnostics.verdict == "good" and phrase in found.diagnostics.reason
    positive = found.sample(KEY, 4000)["x"] > 0
    odds = np.sqrt(y.mean(axis=0)) / 4
    np.testing.assert_allclose(positive.mean(axis=0), special.expit(odds), atol=0.05)
    np.testing.assert_allclose(np.corrcoef(positive.T), np.eye(count), atol=0.12)


@pytest.mark.slow
def test_modes_that_are_too_many_to_list_are_flagged():
    def model():
        sample(
            "y", dist.Normal(jnp.sin(sample("x", dist.Normal(0, 100))), 0.1), obs=0.5
        )

    found = fit(model, max_steps=100).diagnostics
    assert found.verdict != "good" and "several modes" in found.reason


def robust_groups(group, y, centred):
    tau = sample("tau", dist.HalfNormal(3))
    u = sample("u", dist.Normal(0, tau if centred else 1).expand([8]))
    sample("y", dist.StudentT(4, (u if centred else tau * u)[group], 0.2), obs=y)


@pytest.mark.slow
@pytest.mark.parametrize("centred", [True, False])
def test_groups_keep_their_modes_even_if_no_draw_finds_them(centred, monkeypatch):
    monkeypatch.setattr(Maps, "reach", 6.0)
    rng, group = np.random.default_rng(0), np.repeat(np.arange(8), 20)
    y = 2 * rng.normal(size=(8, 1)) + 0.2 * rng.standard_t(4, size=(8, 20))
    for row, ends in {1: [-2.0, 0.5], 5: [1.0, 4.0], 6: [-3.0, 2.0]}.items():
        y[row] = (np.c_[ends] + np.outer([1, -1], rng.normal(0, 0.05, 10))).ravel()
    u, tau = np.linspace(-10, 10, 2001), np.linspace(0.3, 12, 400)
    rows = np.exp(stats.t.logpdf(y[..., None], 4, u, 0.2).sum(axis=1))
    priors = stats.norm.pdf(u, 0, tau[:, None]) * 0.01
    logs = np.log(priors @ rows.T).sum(axis=1) + stats.halfnorm.logpdf(tau, 0, 3)
    found = fit(robust_groups, group, y.ravel(), centred)
    assert_good(found, "tau", tau, logs, "mode of 'u[1]', 'u[5]', 'u[6]'")
    marginals = (special.softmax(logs) / (rows @ priors.T)) @ priors * rows
    draws = found.sample(KEY, 4000)
    effects = draws["u"] * (1 if centred else draws["tau"][:, None])
    for own, marginal in zip(effects.T, marginals.cumsum(axis=1), strict=True):
        assert (
            stats.kstest(own, partial(np.interp, xp=u + 0.005, fp=marginal)).statistic
            < 0.05
        )
    left = fit(robust_groups, group, y.ravel(), centred, correct=False).diagnostics
    assert left.verdict != "good" and "'u[5]', 'u[6]' has a second mode" in left.reason


@pytest.mark.slow
@pytest.mark.parametrize(("low", "turns"), [(-np.pi, 1), (0.0, 1), (-np.pi, 2)])
def test_an_angle_is_whole_across_the_ends_of_its_support(low, turns):
    def model(y):
        prior = dist.VonMises(0.0, 1e-9) if low else dist.Uniform(0, 2 * np.pi)
        sample("y", dist.Normal(jnp.cos(turns * sample("x", prior) + t), 0.5), obs=y)

    t, grid = np.arange(20.0), np.linspace(low, low + 2 * np.pi, 4000)
    y = np.random.default_rng(0).normal(np.cos(turns * low + t), 0.5)
    logs = stats.norm.logpdf(y, np.cos(turns * grid[:, None] + t), 0.5).sum(axis=1)
    found = fit(model, y)
    assert_good(found, "x", grid, logs - np.log(2 * np.pi), "2 modes" * (turns > 1))
    assert ("mode" in found.diagnostics.reason) == (turns > 1)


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
