import arviz
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from cvi.correct.space import log_normal
from cvi.correct.weights import Weights, draw
from tests.correct.spaces import log_gamma, space_of, weighed


@pytest.mark.parametrize("k", [0.5, 0.9])
def test_pareto_k_recovers_a_known_tail(k):
    weights = stats.genpareto(k).ppf((np.arange(20_000) + 0.5) / 20_000)
    assert Weights(np.log(weights)).pareto_k == pytest.approx(k, abs=0.05)


def arviz_k(logs):
    if arviz.__version__.startswith("0."):
        return float(arviz.psislw(logs.copy())[1])
    from arviz_stats.base import array_stats

    return float(array_stats.psislw(-logs)[1])  # It takes log likelihoods.


@pytest.mark.filterwarnings("ignore:overflow:RuntimeWarning:arviz")
@pytest.mark.parametrize("count", [100, 4096, 40_000])
@pytest.mark.parametrize("sd", [1, 3, 10])
def test_pareto_k_is_that_of_arviz(count, sd):
    """These counts have tails of whole length, which ArviZ 0 and 1 round apart."""
    logs = np.random.default_rng(count).normal(0, sd, count)
    assert Weights(logs).pareto_k == pytest.approx(arviz_k(logs), rel=1e-9)


def test_a_few_weights_that_hold_everything_have_an_infinite_k():
    assert Weights(np.r_[np.arange(4.0), np.full(96, -1e4)]).pareto_k == np.inf


def test_even_weights_have_no_tail_whatever_their_last_digits():
    constant = Weights(np.full(1000, -3.0))
    assert (constant.pareto_k, constant.ess) == (0.0, pytest.approx(1000))
    digits = 1e-9 * stats.genpareto(1.5).rvs(1000, random_state=0)
    assert 0 < Weights(digits).pareto_k < 0.01


def test_draws_without_a_density_get_no_weight():
    weights = Weights(np.r_[np.zeros(50), np.nan, -np.inf])
    np.testing.assert_allclose(weights.values, np.r_[np.full(50, 0.02), 0, 0])
    assert Weights(np.full(50, np.nan)).pareto_k == np.inf


@settings(max_examples=20)
@given(st.integers(1, 30), st.floats(-100, 100), st.integers(0, 1000))
def test_the_proposal_has_the_density_that_it_claims(size, log_z, seed):
    space = space_of(size, lambda u: log_normal(u) + log_z)
    sample = draw(space, np.random.default_rng(seed), 4096, lambda *_: None)
    error = sample.posterior.log_mean_error
    assert sample.posterior.log_mean == pytest.approx(log_z, abs=4 * error)
    assert error < 0.02 and sample.elbo() == pytest.approx(log_z)


def test_weights_integrate_a_skewed_target():
    sample, report = weighed(space_of(2, log_gamma))
    mean = sample.posterior.values @ sample.points.noise
    np.testing.assert_allclose(mean, stats.loggamma(1).mean(), atol=0.06)
    assert report.meets(1000) and report.ess.where.startswith("x[")
    # E[u − exp u] plus the entropy of a standard normal, for each coordinate.
    assert sample.elbo() == pytest.approx(2 * (1.4189 - np.exp(0.5)), abs=0.05)


@pytest.mark.parametrize("seed", range(3))
def test_one_wide_tail_among_many_coordinates_is_seen(seed):
    def log_density(u):
        return log_normal(u[:, 1:]) - (u[:, 0] / np.where(u[:, 0] > 0, 4, 1)) ** 2 / 2

    sample, report = weighed(space_of(20, log_density), seed)
    mean = sample.posterior.values @ sample.points.noise[:, 0]
    assert not report.meets(400) or mean == pytest.approx(3 * 0.7979, rel=0.1)


def test_a_nan_counts_only_where_the_density_has_not_fallen():
    def cut(u):
        return np.where(u[:, 0] > 2, np.nan, log_normal(u))

    def faded(u):
        return log_normal(u) + 6 * np.log(2 - u[:, 0])

    assert 0.01 < weighed(space_of(3, cut))[1].undefined.share < 0.1
    assert weighed(space_of(3, faded))[1].undefined is None
