from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from cvi.correct.chains import in_halves
from cvi.correct.evidence import bridge
from cvi.correct.metric import Metric
from cvi.correct.record import Record
from cvi.correct.shear import Shear
from cvi.correct.space import Points
from cvi.correct.walk import Stance, Throws, Walk, transitions
from tests.correct.spaces import corrector, log_gamma, moved

pytestmark = pytest.mark.usefixtures("x64")


def log_normal(u):
    return -jnp.sum(u**2 + np.log(2 * np.pi), axis=1) / 2


def test_chains_find_the_moments_and_evidence_of_a_skewed_target():
    (x, report), truth = moved(30, log_gamma), stats.loggamma(1)
    assert report.meets(1000) and report.distinct >= 1000
    np.testing.assert_allclose(x.mean(0), truth.mean(), atol=0.15)
    assert x.std(0).mean() == pytest.approx(truth.std(), rel=0.02)
    assert abs(report.log_evidence) < 3 * report.log_evidence_error < 0.5


def test_chains_go_on_to_the_effective_draws_that_are_asked_for():
    assert moved(2, log_gamma, corrector(wanted=8000))[1].ess.value >= 8000


def test_chains_in_two_modes_disagree_and_stop_early():
    def log_density(u):
        return log_normal(8 * (jnp.abs(u) - 1.5))

    method = corrector()
    report = moved(1, log_density, method)[1]
    assert report.unmixed and not report.meets(400)
    assert method.spent < method.budget / 2


def test_a_far_mode_that_only_the_weights_saw_is_reported():
    def log_density(u):
        return jnp.logaddexp(log_normal(u), log_normal(u - 30) - 1)

    x, report = moved(1, log_density)
    assert x.max() < 10 and not report.meets(400)
    assert report.missed == (pytest.approx(0.27, abs=0.1), "x[0]")


def test_a_nan_in_the_way_of_chains_is_a_finding():
    def log_density(u):
        return jnp.where(u[:, 0] > 1, np.nan, log_normal(u))

    report = moved(2, log_density)[1]
    assert report.undefined.point["x"][0] > 1 and not report.meets(400)


def test_a_wall_is_no_divergence():
    def log_density(u):
        return jnp.where(u[:, 0] > 1, -np.inf, log_normal(u))

    x, report = moved(2, log_density)
    assert report.meets(1000) and not report.divergent
    mean = stats.truncnorm(-np.inf, 1).mean()
    assert x[:, 0].mean() == pytest.approx(mean, abs=0.08)


@given(st.integers(1, 200), st.integers(2, 30))
def test_a_full_record_keeps_evenly_spaced_transitions(length, room):
    record = Record(3, 3 * room)
    for time in range(length):
        state = time + np.arange(3)[:, None] / 4
        record.add(Points(state, np.zeros(3), {"x": state}))
    kept = record.draws["x"].reshape(-1, 3)
    expected = np.arange(0, length, record.stride)[:, None] + np.arange(3) / 4
    np.testing.assert_array_equal(kept, expected)
    assert min(length, room // 2) <= len(kept) <= room
    assert (record.made, record.distinct) == (3 * length, kept.size)


@given(st.integers(1, 5), st.integers(0, 1000))
def test_the_metric_of_a_gaussian_is_that_gaussian(size, seed):
    rng = np.random.default_rng(seed)
    mean, root = (
        rng.normal(size=size),
        np.eye(size) + 0.15 * rng.normal(size=(size, size)),
    )
    noise = mean + rng.normal(size=(2000, size)) @ root.T
    metric = Metric.fit(noise, (mean - noise) @ np.linalg.inv(root @ root.T))
    np.testing.assert_allclose(metric.place(metric.whiten(noise)), noise, atol=1e-9)
    np.testing.assert_allclose(metric.centre, mean, atol=0.03)
    assert metric.log_det == pytest.approx(np.linalg.slogdet(root)[1], abs=0.03 * size)


@pytest.mark.parametrize("shift", [0.5, 3.0, 12.0])
def test_the_error_of_a_bridge_is_honest_however_little_the_overlap(shift):
    rng, scores = np.random.default_rng(0), []
    for _ in range(100):
        ours, theirs = rng.normal(shift, size=(8, 100)), rng.normal(size=500)
        log_z, error = bridge(*(7 + shift * (x - shift / 2) for x in (ours, theirs)))
        scores.append((log_z - 7) / error)
    assert np.max(np.abs(scores)) < 4 and (shift > 10 or np.std(scores) > 0.7)


def test_a_shear_is_learnt_and_its_gradient_is_that_of_the_change_of_variables():
    rng = np.random.default_rng(0)
    truth = Shear(*rng.normal(size=(2, 6, 30)) * [[[0.3]], [[0.02]]])

    def log_density(u):
        return log_normal(truth.undo(u)) - truth.log_jacobian(u)

    def sheared(shear, v):
        return log_density(u := shear.apply(v)) + shear.log_jacobian(u)

    v = rng.normal(size=(2000, 32))
    noise = truth.apply(v)
    slopes = np.asarray(jax.jit(jax.grad(lambda u: log_density(u).sum()))(noise))
    np.testing.assert_allclose(truth.pull(noise, slopes), -v, atol=1e-9)
    found = Shear.fit(noise, slopes, 2)
    before, after = (
        np.var(jax.jit(sheared)(x, v) - log_normal(v))
        for x in (Shear.none(32, 2), found)
    )
    assert after < before / 50


def test_chains_walk_alike_on_two_threads(x64):
    one = jax.value_and_grad(lambda u: (log_gamma(u[None])[0], {"x": u}), has_aux=True)
    program = jax.jit(partial(transitions, jax.vmap(one), 0))
    rng = np.random.default_rng(0)
    (height, _), slopes = jax.vmap(one)(noise := rng.normal(size=(8, 3)))
    start = Stance(noise, np.asarray(height), np.asarray(slopes), np.full(8, 0.4))
    throws = Throws.none(5, 8, 3).fill(rng, np.zeros(5))
    walk = Walk(start, throws, np.array(5), Metric.standard(3), 1.5, 1.5, False)
    halved, whole = in_halves(program, walk), program(walk)
    assert whole.accepted.any()
    for a, b in zip(*map(jax.tree.leaves, (halved, whole)), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-10)
