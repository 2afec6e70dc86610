import numpy as np
import pytest
from scipy import signal, stats

from cvi.correct.error import chain_error, moment_gap, weighted_ess


@pytest.mark.parametrize("memory, offset", [(0.0, 0), (0.8, 0), (0.5, 0.4)])
def test_the_diagnostics_of_chains_agree_with_arviz(memory, offset):
    import arviz as az

    noise = np.random.default_rng(0).normal(size=(8, 1000))
    x = np.exp(
        signal.lfilter([1], [1, -memory], noise) + offset * np.arange(8)[:, None]
    )
    ess, rhat, _ = chain_error({"x": x.T.ravel()}, 8)
    tails = az.ess(x, method="tail", prob=(0.05, 0.95))
    assert ess.value == pytest.approx(min(az.ess(x), tails), rel=0.1)
    assert rhat.value == pytest.approx(az.rhat(x), abs=1e-3)


def test_the_worst_entry_is_named_and_constant_ones_are_passed_over():
    x = np.random.default_rng(0).normal(size=(4000, 2, 3))
    x[:, 0, 0], x[::8, 1, 2] = 1.0, x[::8, 1, 2] + 3
    ess, rhat, each = chain_error({"a": x[:, 0, 1], "b": x}, 8)
    assert ess.where == rhat.where == "b[1,2]" and rhat.value > 1.1
    assert np.isnan(each["b"][0, 0]) and each["b"][1, 2] == ess.value < 100
    assert each["a"] == each["b"][0, 1] == pytest.approx(4000, rel=0.15)


def test_weighted_draws_have_the_error_that_their_ess_implies():
    """The proposal is too narrow, so a tail has fewer draws than it seems."""
    rng, found, tails = np.random.default_rng(0), [], []
    for _ in range(300):
        x = rng.normal(0, 0.9, 2000)
        weights = stats.norm.pdf(x) / stats.norm.pdf(x, 0, 0.9)
        weights /= weights.sum()
        found.append(weighted_ess({"x": x}, weights)[0].value)
        tails.append(weights @ (x > stats.norm.ppf(0.95)))
    assert np.median(found) == pytest.approx(0.0475 / np.var(tails), rel=0.25)
    assert np.median(found) < 0.7 / np.sum(weights**2)


def test_a_gap_is_measured_in_true_sds():
    x = np.linspace(-12, 12, 2001)
    truth, other = (p / p.sum() for p in stats.norm.pdf(x, [[0], [0.5]], 2))
    assert moment_gap({"x": x}, truth, other) == (pytest.approx(0.25, abs=1e-4), "x")


@pytest.mark.parametrize("fault", ["apart", "wider", "slow"])
def test_a_fault_in_one_entry_of_a_large_site_is_found(fault):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 8, 2000))
    bad = x[:, :, 1234]
    if fault == "slow":
        bad[:] = signal.lfilter([1], [1, -0.8], bad, axis=0)
    else:
        bad[:, 0] = bad[:, 0] + 1 if fault == "apart" else 3 * bad[:, 0]
    x = x.reshape(1600, -1)
    found, alone = chain_error({"x": x}, 8), chain_error({"x": x[:, 1234]}, 8)
    worst = 0 if fault == "slow" else 1
    assert found[worst] == (pytest.approx(alone[worst].value), "x[1234]")
