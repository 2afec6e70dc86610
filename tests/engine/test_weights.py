import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from cvi.engine.proposal import Proposal, Warp
from cvi.engine.weights import weigh


@pytest.mark.parametrize("k", [0.5, 0.9])
def test_pareto_k_recovers_a_known_tail(k):
    """Also the test of NumPyro's private `_psis_khat`."""
    weights = stats.genpareto(k).ppf((np.arange(20_000) + 0.5) / 20_000)
    assert weigh(np.log(weights)).pareto_k == pytest.approx(k, abs=0.05)


def test_constant_weights_have_no_tail():
    weights = weigh(np.full(1000, -3.0))
    assert (weights.pareto_k, weights.ess) == (0.0, pytest.approx(1000))


def test_draws_without_a_density_get_no_weight():
    weights = weigh(np.r_[np.zeros(50), np.nan, -np.inf])
    np.testing.assert_allclose(weights.values, np.r_[np.full(50, 0.02), 0, 0])
    assert weigh(np.full(50, np.nan)).pareto_k == np.inf


@given(st.floats(-0.6, 0.6), st.floats(-30, 30))
def test_the_warp_inverts(skew, y):
    warp = Warp(np.array([2.0]), np.array([0.3]), np.array([skew]))
    assert warp.invert(warp(np.array([[y]]))).item() == pytest.approx(y, abs=1e-9)


def test_adapted_proposals_integrate_a_skewed_target():
    rng, target = np.random.default_rng(0), stats.loggamma(1.0)
    root = np.array([[0.8, 0.0], [0.3, 0.8]])
    proposal, sizes = Proposal.of(np.zeros(2), root).stretched(), []
    for _ in range(4):
        theta = proposal.sample(rng, 8000)
        log_weights = target.logpdf(theta).sum(axis=1) - proposal.log_density(theta)
        weights = weigh(log_weights)
        sizes.append(weights.ess)
        proposal = proposal.refit(theta, weights)
    assert np.exp(log_weights).mean() == pytest.approx(1, abs=0.02)
    np.testing.assert_allclose(weights.values @ theta, target.mean(), atol=0.03)
    assert sizes[-1] > 2 * sizes[0]
    assert np.all(proposal.warp.skew < 0)
