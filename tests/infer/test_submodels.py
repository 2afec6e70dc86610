"""Sub-models that share no latent are fitted and judged one by one."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from scipy import stats
from scipy.special import logsumexp, softmax

import cvi
from tests.infer.test_apart import KEY, assert_reference_grade, fit, grid

Y = np.array([0.5, 1.0, 3.0])


def unrelated(square, y, link=jnp.square):
    x = sample("x", dist.Normal(0, 2))
    sample("square", dist.Normal(link(x), 0.1), obs=square)
    with plate("unit", 3):
        scale = sample("scale", dist.HalfNormal(2))
        sample("y", dist.Laplace(0, scale), obs=y)
    rate = sample("rate", dist.Gamma(2, 1))
    sample("count", dist.Poisson(rate), obs=3)
    numpyro.factor("constant", -1.5)
    numpyro.deterministic("all", x * rate * scale)


def test_the_plan_names_the_sub_models():
    table = cvi.explain(unrelated, 4.0, Y)
    assert [row.latent for row in table.latents] == ["x", "scale", "rate"]
    assert len(table.factors) == 7
    assert "apart: 'x'; 'scale'; 'rate'." in str(table)
    assert "3 independent parts" in str(table)


def test_a_sub_model_beside_closed_forms_stays_with_them():
    def model():
        sample("y", dist.Cauchy(sample("x", dist.Normal())), obs=1.0)
        sample("count", dist.Poisson(sample("rate", dist.Gamma(2, 1))), obs=3)

    assert not cvi.explain(model).notes


@pytest.mark.slow
def test_a_sub_model_keeps_two_modes():
    result = fit(unrelated, 4.0, Y)
    x = result.sample(KEY, 4000)["x"]
    assert result.diagnostics.verdict == "good"
    assert np.mean(x > 0) == pytest.approx(0.5, abs=0.05)
    np.testing.assert_allclose(np.abs(x), 2, atol=0.15)


@pytest.mark.slow
def test_the_one_that_fails_is_named_and_the_others_are_right():
    result = fit(unrelated, 0.1, Y, jnp.sqrt)  # NaN below zero.
    assert result.diagnostics.verdict == "doubtful"
    for words in (
        "'x' is doubtful",
        "'scale' is good and may be trusted",
        "'rate' is exact and may be trusted",
    ):
        assert words in result.diagnostics.reason
    assert result.marginal("rate").concentration == pytest.approx(5)
    assert result.plan == cvi.explain(unrelated, 0.1, Y, jnp.sqrt)


@pytest.mark.slow
def test_the_evidence_adds_up_and_the_fit_is_saved_and_resumed(tmp_path):
    result = fit(unrelated, -0.1, Y)
    assert result.diagnostics.verdict == "good"
    (u,), cell = grid(np.arange(5e-4, 15, 1e-3))
    scales = stats.halfnorm.logpdf(u, 0, 2) + stats.laplace.logpdf(Y, 0, u)
    xs = stats.halfnorm.logpdf(u, 0, 2) + stats.norm.logpdf(-0.1, u**2, 0.1)
    truth = np.sum(logsumexp(np.hstack([scales, xs]), axis=0) + cell)
    truth += stats.nbinom.logpmf(3, 2, 0.5) - 1.5
    assert abs(result.log_evidence - truth) < 3 * result.log_evidence_error < 0.1
    result.save(tmp_path / "fit.npz")
    loaded = cvi.load(tmp_path / "fit.npz", unrelated)
    draws = loaded.sample(KEY, 4000)
    assert_reference_grade(draws["scale"], u, softmax(scales, axis=0))
    np.testing.assert_allclose(
        draws["all"].T, draws["x"] * draws["rate"] * draws["scale"].T
    )
    resumed = fit(unrelated, -0.1, Y, init=loaded, num_starts=1)
    assert resumed.elbo_trace[0] == pytest.approx(result.elbo, abs=1.5)


@pytest.mark.slow
def test_an_interrupt_in_the_first_sub_model_still_gives_them_all(monkeypatch):
    def request(progress, *_):
        progress.interrupts.requested = True
        progress.interrupts.check()

    monkeypatch.setattr("cvi.infer.progress.Progress.watch", request)
    result = fit(unrelated, -0.1, Y)
    assert "interrupted" in result.diagnostics.reason
    assert set(result.sample(KEY, 2)) == {"x", "scale", "rate", "all"}
