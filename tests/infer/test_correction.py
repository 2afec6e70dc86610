"""What a user sees of the correction."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import Predictive
from scipy import stats
from scipy.special import expit, log_expit, softmax

import cvi
from cvi.correct.joint import whole
from models import evidence, hard
from models.truth import error, midpoints, on_grid
from tests.tiers import accuracy, tiered

KEY = jax.random.key(1)


def fit(model, data=None, seed=0, **options):
    with warnings.catch_warnings(action="ignore"):
        method = cvi.CVI(model, progress_bar=False, **options)
        return method.run(jax.random.key(seed), **data or {})


@pytest.mark.parametrize(
    "name",
    tiered(
        evidence.CASES, quick=["line", "noisy_line"], slow=["ring", "walk", "logistic"]
    ),
)
def test_the_evidence_is_within_three_of_its_errors(name):
    model, data, truth = evidence.CASES[name]
    found = fit(model, data)
    print(name, found.log_evidence - truth(**data), found.log_evidence_error, found)
    assert abs(found.log_evidence - truth(**data)) < 3 * found.log_evidence_error + 1e-8
    assert found.log_evidence_error < 1 and found.elbo < truth(**data) + 0.05
    if name in evidence.NEED_MOVES:
        assert "chains" in found.diagnostics.reason


def overdispersed(x, y):
    a, b = (numpyro.sample(name, dist.Normal(0, 1)) for name in "ab")
    size = numpyro.sample("size", dist.LogNormal(1, 1))
    numpyro.sample("y", dist.NegativeBinomial2(jnp.exp(a + b * x), size), obs=y)


def shared_rates(y):
    count = numpyro.sample("count", dist.LogNormal(3, 0.5))
    p = numpyro.sample("p", dist.Beta(count / 3, 2 * count / 3).expand([len(y)]))
    numpyro.sample("y", dist.Binomial(30, p), obs=y)


def summed_rates(y):
    count = numpyro.sample("count", dist.LogNormal(3, 0.5))
    numpyro.sample("y", dist.BetaBinomial(count / 3, 2 * count / 3, 30), obs=y)


@pytest.mark.slow
@pytest.mark.parametrize("model", [overdispersed, shared_rates])
def test_a_height_that_is_only_rounding_is_no_mode(model):
    """Far out, where a concentration is vast, these densities come out enormous."""
    rng = np.random.default_rng(0)
    if model is overdispersed:
        x, line = rng.normal(size=60), midpoints(-1, 1, 50)
        data = {"x": x, "y": rng.negative_binomial(5, 5 / (5 + np.exp(2.5 + x / 2)))}
        truth = on_grid(
            model, data, a=2.5 + line, b=0.5 + line, size=np.exp(2 + 2 * line)
        )
    else:
        data = {"y": rng.binomial(30, rng.beta(6, 12, 12))}
        truth = on_grid(summed_rates, data, count=midpoints(0, 200, 2000))
    for seed in range(20):
        found = fit(model, data, seed)
        assert found.diagnostics.verdict == "good", found.diagnostics
        assert error(truth, found.sample(KEY, 4000)).reference_grade


@pytest.mark.slow
def test_a_gradient_through_the_lesser_of_two_products_is_whole():
    """`betaln` sorts its arguments, and JAX 0.10 can lose the derivative of that."""

    def model(x, y):
        b = numpyro.sample("b", dist.Normal(0, 1))
        count = numpyro.sample("count", dist.Pareto(1, 1.5))
        p = jax.nn.sigmoid(0.5 + b * x)
        numpyro.sample("y", dist.BetaBinomial(p * count, (1 - p) * count, 20), obs=y)

    rng = np.random.default_rng(0)
    p = expit(0.5 + (x := rng.normal(size=200)) / 2)
    data = {"x": x, "y": rng.binomial(20, rng.beta(10 * p, 10 - 10 * p))}
    truth = on_grid(model, data, b=midpoints(0, 1, 60), count=midpoints(2, 30, 100))
    found = fit(model, data)
    assert found.diagnostics.verdict == "good" and found.num_steps < 100
    assert error(truth, found.sample(KEY, 4000)).reference_grade


def test_an_improper_prior_has_no_evidence():
    def model():
        flat = dist.ImproperUniform(dist.constraints.real, (), ())
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", flat)), obs=1.0)

    found = fit(model)
    assert np.isnan(found.log_evidence) and np.isnan(found.log_evidence_error)


def test_without_the_correction_the_fit_is_q_and_is_judged():
    data = {"y": np.zeros(10, int)}
    plain, corrected = (fit(hard.no_events, data, correct=x) for x in (False, True))
    q, truth = plain.marginal("log_rate"), hard.CASES["no_events"].truth()["log_rate"]
    prior = np.log(q.scale / 10) + 0.5 - (q.loc**2 + q.scale**2) / 200
    elbo = prior - 10 * np.exp(q.loc + q.scale**2 / 2)
    assert plain.elbo == pytest.approx(elbo, abs=1e-3) and q.scale < 0.7 * truth.sd
    assert plain.elbo == corrected.elbo < corrected.log_evidence
    assert plain.diagnostics.verdict == "doubtful"
    assert "correct=True" in plain.diagnostics.remedy
    assert corrected.diagnostics.verdict == "good"
    assert corrected.marginal("log_rate").scale == pytest.approx(truth.sd, rel=0.05)


def test_an_uncorrected_scale_is_log_normal():
    model, data, _ = evidence.CASES["noisy_line"]
    found = fit(model, data, correct=False)
    x = np.log(found.sample(KEY, 4000)["variance"])
    assert abs(stats.skew(x)) < 0.06 and found.diagnostics.verdict == "good"


def test_effective_draws_are_delivered():
    model, data, _ = evidence.CASES["noisy_line"]
    found = fit(model, data, effective_draws=20_000)
    assert found.diagnostics.verdict == "good" and found.diagnostics.ess >= 20_000
    assert len(np.unique(found.sample(KEY, 20_000)["variance"])) > 15_000
    with pytest.raises(ValueError, match="effective_draws must be at least 1"):
        cvi.CVI(model, effective_draws=0)


@pytest.mark.parametrize(
    "groups", [pytest.param(4000, marks=pytest.mark.slow), accuracy(100_000)]
)
def test_the_scale_of_a_large_field_is_fit_for_intervals(groups, tmp_path):
    """The scale is near zero, so its log has a long tail that q lacks."""
    rng, tau = np.random.default_rng(1), midpoints(0, 0.3, 1500)
    y = rng.poisson(np.exp(rng.normal(1, 0.02, groups)), (2, groups))
    found = fit(evidence.counts, {"y": y})
    assert found.diagnostics.verdict == "good" and found.diagnostics.ess >= 400
    x = found.sample(KEY, 2000, return_sites=["tau"])["tau"]
    assert len(np.unique(x)) >= 1000
    # The median of so few has a standard error of 0.011 in its level, so take many.
    scales = found._posterior.parts[0].restricted({"tau"})
    x = scales.sample(np.random.default_rng(0), 40_000)["tau"]
    cdf = np.cumsum(softmax(evidence.scale_of_counts(y, tau)))
    levels = np.interp(np.quantile(x, [0.025, 0.5, 0.975]), tau, cdf)
    np.testing.assert_allclose(levels, [0.025, 0.5, 0.975], atol=0.012)
    found.save(tmp_path / "fit")
    loaded = cvi.load(tmp_path / "fit", evidence.counts)
    np.testing.assert_array_equal(*(x.sample(KEY, 5)["u"] for x in (found, loaded)))
    assert loaded.log_evidence == found.log_evidence


def sharp_groups(y, size=1):
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.LogNormal(0, 1).expand([size])).prod()
    z = numpyro.sample("z", dist.Normal().expand([len(y)]))
    numpyro.sample(
        "y", dist.Normal(numpyro.deterministic("u", mu + tau * z), 0.01), obs=y
    )


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 4])
def test_a_collapsed_field_stays_in_step_with_its_scale(monkeypatch, size):
    """The effects are known a hundred times better than the scale that multiplies z."""
    monkeypatch.setattr(whole, "MAX_DRAWN", 0)
    y = np.random.default_rng(0).normal(size=12)
    found = fit(sharp_groups, {"y": y, "size": size})
    assert found.diagnostics.verdict == "good"
    guided = Predictive(sharp_groups, guide=found.guide, num_samples=1000)
    for draws in (found.sample(KEY, 2000), guided(KEY, y, size)):
        np.testing.assert_allclose(draws["u"].std(0), 0.01, rtol=0.12)


@pytest.mark.slow
def test_one_separated_group_gets_its_whole_tail():
    def model(y):
        u = numpyro.sample("u", dist.Normal(0, 15).expand([y.shape[1]]))
        numpyro.sample("y", dist.Bernoulli(logits=u), obs=y)

    y, u = np.random.default_rng(0).binomial(1, 0.5, (40, 10)), midpoints(-9, 90, 999)
    y[:, 0], weights = 1, softmax(40 * log_expit(u) - u**2 / 450)
    for seed in range(3):
        found = fit(model, {"y": y}, seed)
        assert found.diagnostics.verdict == "good"
        sd = np.sqrt(weights @ (u - weights @ u) ** 2)
        assert found.sample(KEY, 4000)["u"][:, 0].std() == pytest.approx(sd, rel=0.1)


def test_a_flat_elbo_that_never_converges_is_corrected_all_the_same(monkeypatch):
    monkeypatch.setattr("cvi.blocks.gaussian.GaussianBlock.tolerance", 0.0)

    def model():
        numpyro.factor("tilt", jnp.tanh(numpyro.sample("x", dist.Logistic())))

    found = fit(model, max_steps=200)
    assert not found.converged and found.diagnostics.verdict == "good"


@pytest.mark.slow
def test_starts_that_never_converge_are_still_compared(monkeypatch):
    monkeypatch.setattr("cvi.blocks.gaussian.GaussianBlock.tolerance", 0.0)

    def model():
        x = numpyro.sample("x", dist.Normal(0, 10))
        numpyro.sample("y", dist.Normal(jnp.abs(x), 0.01), obs=3.0)

    assert "2 modes" in fit(model, max_steps=200).diagnostics.reason


@pytest.mark.slow
def test_a_skewed_coefficient_beside_a_large_field_is_not_overlooked(monkeypatch):
    def model(rare, y):
        tau = numpyro.sample("tau", dist.HalfNormal(1))
        u = numpyro.sample("u", dist.Normal(1, tau).expand([y.shape[1]]))
        b = numpyro.sample("b", dist.Normal(0, 5))
        numpyro.sample("y", dist.Poisson(jnp.exp(u + b * rare)), obs=y)

    rare = np.zeros((4, 4000))
    rare[0, :200] = 1
    data = {"rare": rare, "y": evidence.MANY["y"] * (1 - rare).astype(int)}
    monkeypatch.setattr(
        "cvi.correct.correction.capacity", lambda _: 0
    )  # Too large for chains.
    found = fit(model, data).diagnostics
    assert found.verdict == "doubtful" and "sd in 'b'" in found.reason
