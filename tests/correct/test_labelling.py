import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro import factor, sample
from numpyro.contrib.control_flow import scan
from scipy import special, stats

import cvi
from cvi.correct.labelling import Move, Pivot, Relabelling, fold
from tests.correct.test_modes import fit

KEY = jax.random.key(1)


@settings(max_examples=20)
@given(st.integers(0, 1000), st.sampled_from([(0, 0), (0, 0, 0), (0, 1, 0, 1)]))
def test_every_labelling_of_a_draw_folds_to_the_same_one(seed, classes):
    rng, k = np.random.default_rng(seed), len(classes)
    moves = [Move("mean", (1,)), Move("move", (0, 1))]
    moves += [Move("weight", (), 1.0), Move("stay", (0,), 1.0)] * (k == 2)
    shapes = {"mean": (5, k), "move": (k, k), "weight": (), "stay": (k,)}
    draws = {name: rng.uniform(size=(50, *shape)) for name, shape in shapes.items()}
    relabelling = Relabelling(tuple(moves), classes)
    pivots, orders = (Pivot.of(relabelling, draws),), relabelling.shuffles(rng, 50)
    assert (np.take(classes, orders) == classes).all()
    ours, _ = fold(pivots, draws)
    theirs, _ = fold(pivots, relabelling.apply(draws, orders))
    jax.tree.map(np.testing.assert_allclose, ours, theirs)
    assert fold(pivots, ours)[1].all()


def two_means(y, loc, scale):
    mean = sample("mean", dist.Normal(loc, scale))
    halves = dist.Categorical(jnp.ones(2) / 2)
    sample("y", dist.MixtureSameFamily(halves, dist.Normal(mean, 1)), obs=y)


def on_grid(y, loc, scale):
    """Every pair of means, its probability, and the evidence."""
    axis = np.linspace(-9, 9, 451)
    points = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    rows = special.logsumexp(stats.norm.logpdf(y[:, None, None], points), 2, b=0.5)
    logs = rows.sum(axis=0) + stats.norm.logpdf(points, loc, scale).sum(axis=1)
    return points, special.softmax(logs), special.logsumexp(logs) + 2 * np.log(0.04)


def assert_moments(draws, points, weights):
    mean = weights @ points
    sd = np.sqrt(weights @ (points - mean) ** 2)
    np.testing.assert_allclose((draws.mean(0) - mean) / sd, 0, atol=0.12)
    np.testing.assert_allclose(draws.std(0), sd, rtol=0.12)


@pytest.mark.parametrize("gap", [2.0, pytest.param(0.6, marks=pytest.mark.slow)])
def test_exchangeable_components_keep_one_labelling_and_the_whole_evidence(gap):
    y = np.random.default_rng(0).normal(np.repeat([-gap, gap], 15))
    found = fit(two_means, y, np.zeros(2), 2.0)
    assert found.diagnostics.verdict == "good"
    assert "keeps one labelling" in found.diagnostics.reason
    points, weights, log_z = on_grid(y, 0, 2)
    draws = found.sample(KEY, 4000)["mean"]
    assert_moments(np.sort(draws), np.sort(points), weights)
    assert gap < 1 or len(set(draws[:, 0] < draws[:, 1])) == 1
    assert abs(found.log_evidence - log_z) < 0.02 + 3 * found.log_evidence_error


def test_priors_that_tell_components_apart_get_the_labelling_that_they_favour():
    y, loc = np.random.default_rng(0).normal(np.repeat([-2, 2], 15)), np.r_[1.0, -1.0]
    points, weights, _ = on_grid(y, loc, 0.5)
    for seed in range(3):
        found = fit(two_means, y, loc, 0.5, seed=seed, num_starts=1)
        assert found.diagnostics.verdict == "good"
        assert "labelling" not in found.diagnostics.reason
        assert_moments(found.sample(KEY, 4000)["mean"], points, weights)


@pytest.mark.slow
@pytest.mark.parametrize("loc", [[0.0, 0.0], [-1.0, 1.0]])
def test_two_components_for_three_clusters_have_modes_beside_their_labellings(loc):
    noise = np.random.default_rng(0).normal(0, 0.3, 5)
    y = np.r_[noise, -noise] + np.c_[[-4, 0, 4.02]]
    # With some keys one q spans both modes, and chains cross between them instead.
    fitter = cvi.CVI(two_means, progress_bar=False)
    found = fitter.run(jax.random.key(1), y.ravel(), np.array(loc), 5.0)
    assert found.diagnostics.verdict == "good"
    assert f"{4 if any(loc) else 2} modes" in found.diagnostics.reason
    points, weights, log_z = on_grid(y.ravel(), loc, 5)
    view = np.asarray if any(loc) else np.sort
    assert_moments(view(found.sample(KEY, 4000)["mean"]), view(points), weights)
    assert found.log_evidence == pytest.approx(log_z, abs=0.03)


@pytest.mark.slow
def test_an_ordered_support_leaves_nothing_to_relabel():
    def model(y):
        mean = sample(
            "mean", dist.ImproperUniform(dist.constraints.ordered_vector, (), (2,))
        )
        factor("prior", dist.Normal(0, 2).log_prob(mean).sum())
        halves = dist.Categorical(jnp.ones(2) / 2)
        sample("y", dist.MixtureSameFamily(halves, dist.Normal(mean, 1)), obs=y)

    found = fit(model, np.random.default_rng(0).normal(np.repeat([-2, 2], 100)))
    assert found.diagnostics.verdict == "good"
    assert "labelling" not in found.diagnostics.reason


@pytest.mark.slow
def test_coordinates_that_can_be_swapped_are_no_components():
    def model():
        x = sample("x", dist.Normal(0, 5).expand([2]))
        factor("bumps", jnp.logaddexp(-jnp.sum((x - 0.3) ** 2), -jnp.sum(x**2)))

    found = fit(model)
    assert "labelling" not in found.diagnostics.reason
    assert np.mean(np.diff(found.sample(KEY, 4000)["x"]) > 0) == pytest.approx(
        0.5, abs=0.05
    )


@pytest.mark.slow
def test_a_weight_turns_into_its_complement():
    def model(y):
        weight = sample("weight", dist.Beta(2, 2))
        rows = dist.Normal(sample("mean", dist.Normal(0, 5).expand([2]))).log_prob(y)
        logs = rows[:, 0] + jnp.log(weight), rows[:, 1] + jnp.log1p(-weight)
        factor("y", jnp.logaddexp(*logs))

    found = fit(
        model, np.random.default_rng(0).normal(np.repeat([0, 8], [80, 20]))[:, None]
    )
    assert found.diagnostics.verdict == "good"
    assert "in 'weight', 'mean' gives the same" in found.diagnostics.reason
    weight = found.sample(KEY, 4000)["weight"]
    assert min(weight.mean(), 1 - weight.mean()) == pytest.approx(22 / 104, abs=0.01)


@pytest.mark.slow
def test_a_chain_from_a_given_state_keeps_one_labelling():
    """The states are as good as observed, so the evidence has a closed form."""

    def model(y):
        move = jnp.log(sample("move", dist.Dirichlet(jnp.ones((3, 3))).to_event(1)))
        rows = dist.Normal(sample("mean", dist.Normal(0, 3).expand([3])), 0.3).log_prob(
            y
        )

        def step(alpha, row):
            return jax.nn.logsumexp(alpha[:, None] + move, axis=0) + row, None

        factor(
            "y", jax.nn.logsumexp(jax.lax.scan(step, move[0] + rows[0], rows[1:])[0])
        )

    rng = np.random.default_rng(0)
    states = np.repeat(rng.integers(3, size=40), 3)
    y, logs = rng.normal(3.0 * states - 3, 0.3), []
    for order in itertools.permutations(range(3)):
        z, counts = np.take(order, states), np.ones((3, 3))
        np.add.at(counts, (np.r_[0, z[:-1]], z), 1)
        log_z = special.gammaln(counts).sum() - special.gammaln(counts.sum(1)).sum()
        spread = 9 * np.equal.outer(z, z) + 0.09 * np.eye(len(z))
        logs.append(
            log_z + 3 * np.log(2) + stats.multivariate_normal.logpdf(y, cov=spread)
        )
    found = fit(model, y[:, None])
    assert found.diagnostics.verdict == "good"
    assert "keeps one labelling" in found.diagnostics.reason
    assert found.sample(KEY, 1000)["mean"].std(axis=0).max() < 0.1
    assert (
        abs(found.log_evidence - special.logsumexp(logs)) < 4 * found.log_evidence_error
    )


@pytest.mark.slow
def test_components_with_different_bounds_are_not_exchangeable():
    low = np.array([-4.0, -0.5])

    def model(y):
        mean = sample("mean", dist.Uniform(low, 4.0))
        halves = dist.Categorical(jnp.ones(2) / 2)
        sample("y", dist.MixtureSameFamily(halves, dist.Normal(mean, 1)), obs=y)

    y = np.random.default_rng(0).normal(np.repeat([-0.8, 0.8], 10))
    axis = (np.arange(300) + 0.5) / 300
    points = low + (4 - low) * np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    rows = special.logsumexp(stats.norm.logpdf(y[:, None, None], points), 2, b=0.5)
    logs, found = rows.sum(axis=0), fit(model, y)
    assert found.diagnostics.verdict == "good"
    assert "labelling" not in found.diagnostics.reason
    assert_moments(found.sample(KEY, 4000)["mean"], points, special.softmax(logs))
    log_z = special.logsumexp(logs) - np.log(len(logs))
    assert found.log_evidence == pytest.approx(log_z, abs=0.05)


@pytest.mark.slow
def test_a_chain_with_known_emissions_has_no_relabelling():
    """The states are as good as observed, so each row of moves is a Dirichlet."""

    def model(y):
        move = sample("move", dist.Dirichlet(jnp.ones((2, 2))).to_event(1))

        def step(state, y):
            state = sample("state", dist.Categorical(move[state]))
            sample("y", dist.Normal(state, 0.1), obs=y)
            return state, None

        scan(step, 0, y)

    states, counts = np.tile([0, 0, 0, 0, 1, 1, 1], 6), np.ones((2, 2))
    np.add.at(counts, (np.r_[0, states[:-1]], states), 1)
    found = fit(model, 1.0 * states)
    assert found.diagnostics.verdict == "good"
    assert "labelling" not in found.diagnostics.reason
    stay = np.diagonal(found.sample(KEY, 4000)["move"], 0, 1, 2)
    truth = stats.beta(np.diag(counts), np.diag(counts[:, ::-1]))
    np.testing.assert_allclose(stay.mean(0), truth.mean(), atol=0.01)
    np.testing.assert_allclose(stay.std(0), truth.std(), rtol=0.08)


@pytest.mark.slow
def test_modes_that_pair_the_components_entries_in_other_ways_are_told_apart():
    """Two mixtures in one site, whose means rise in the same or opposite ways."""

    def model(y, tilt):
        mean = sample("mean", dist.Normal(0, 3).expand([2, 2]))
        halves = dist.Categorical(jnp.ones(2) / 2)
        sample("y", dist.MixtureSameFamily(halves, dist.Normal(mean, 1)), obs=y)
        factor("tilt", tilt * jnp.tanh(jnp.diff(mean).prod()))

    y = np.random.default_rng(0).normal(np.repeat([-3, 3], 10))
    found = fit(model, np.c_[y, y + 1], 0.5)
    assert found.diagnostics.verdict == "good"
    parallel = np.diff(found.sample(KEY, 4000)["mean"]).prod(axis=(1, 2)) > 0
    assert parallel.mean() == pytest.approx(special.expit(1), abs=0.03)
    log_z = on_grid(y, 0, 3)[2] + on_grid(y + 1, 0, 3)[2] + np.log(np.cosh(0.5))
    assert found.log_evidence == pytest.approx(log_z, abs=0.05)
