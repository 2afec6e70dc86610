"""`AutoCVI` and `NaturalGradient` inside stock SVI."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import SVI, Predictive, Trace_ELBO, TraceMeanField_ELBO
from numpyro.infer.autoguide import AutoNormal
from scipy import special, stats

import cvi
from tests.tiers import tiered

KEY = jax.random.key(0)
FLIPS = np.array([1.0, 1, 0, 1, 1, 1, 0, 1])


def coin(y=None):
    p = numpyro.sample("p", dist.Beta(2.0, 3.0))
    numpyro.deterministic("odds", p / (1 - p))
    with numpyro.plate("flip", 8):
        numpyro.sample("y", dist.Bernoulli(p), obs=y)


def location(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal()), 1), obs=y)


def make(model, loss=None, optimizer=None):
    guide = cvi.AutoCVI(model)
    return guide, SVI(
        model, guide, optimizer or cvi.NaturalGradient(), loss or Trace_ELBO()
    )


@pytest.mark.parametrize(
    "loss",
    [Trace_ELBO(), *tiered([Trace_ELBO(num_particles=3), TraceMeanField_ELBO()])],
)
def test_one_step_is_exact_and_the_loss_is_the_log_evidence(loss, x64):
    _, svi = make(coin, loss)
    result = svi.run(KEY, 2, FLIPS.copy(), progress_bar=False)
    evidence = special.betaln(8, 5) - special.betaln(2, 3)
    assert result.losses[1] == pytest.approx(-evidence, abs=1e-8)


def test_summaries_and_prediction_in_float32():
    guide, svi = make(coin)
    state, _ = jax.jit(svi.stable_update)(svi.init(KEY, FLIPS), FLIPS)
    params, truth = svi.get_params(state), stats.beta(8, 5)
    assert guide.median(params)["p"] == pytest.approx(truth.median(), abs=0.005)
    quantiles = guide.quantiles(params, [0.1, 0.9])["p"]
    np.testing.assert_allclose(quantiles, truth.ppf([0.1, 0.9]), atol=0.005)
    draws = guide.sample_posterior(KEY, params, sample_shape=(2, 3))
    assert draws["p"].shape == (2, 3) and draws["p"].dtype == jnp.float32
    np.testing.assert_allclose(draws["odds"], draws["p"] / (1 - draws["p"]), rtol=1e-5)
    predicted = Predictive(coin, guide=guide, params=params, num_samples=2000)(KEY)
    assert predicted["y"].mean() == pytest.approx(truth.mean(), abs=0.02)


@pytest.mark.parametrize("optimizer", [numpyro.optim.Adam(0.1), numpyro.optim.SGD(1.0)])
def test_another_optimizer_is_refused(optimizer):
    with pytest.raises(ValueError, match="NaturalGradient"):
        make(coin, optimizer=optimizer)[1].run(KEY, 1, FLIPS, progress_bar=False)


def test_another_guide_is_refused():
    with pytest.raises(ValueError, match="AutoCVI"):
        SVI(location, AutoNormal(location), cvi.NaturalGradient(), Trace_ELBO()).init(
            KEY, 1.0
        )


def test_model_params_go_to_adam():
    y = np.random.default_rng(0).normal(0, 3, 200)

    def model():
        tau = numpyro.param("tau", 1.0, constraint=dist.constraints.positive)
        with numpyro.plate("row", len(y)):
            numpyro.sample(
                "y", dist.Normal(numpyro.sample("u", dist.Normal(0, tau))), obs=y
            )

    result = make(model)[1].run(KEY, 400, progress_bar=False)
    assert result.params["tau"] == pytest.approx(np.sqrt(np.mean(y**2) - 1), rel=0.05)


def test_a_field_is_never_drawn_from_other_data_than_the_last_update_saw():
    guide, svi = make(location)
    state = svi.init(KEY, np.zeros(4))
    state, _ = jax.jit(svi.update)(state, np.full(4, 5.0))
    with pytest.raises(ValueError, match="other data"):
        guide.median(svi.get_params(state))
    draws = guide.sample_posterior(
        KEY, svi.get_params(state), np.full(4, 5.0), sample_shape=(2000,)
    )
    assert draws["mu"].mean() == pytest.approx(4, abs=0.05)
    with pytest.raises(ValueError, match="'y'"):
        svi.update(state, np.zeros(5))


@pytest.mark.slow
def test_reordered_data_count_as_other_data():
    def model(y):
        slope = numpyro.sample("slope", dist.Normal())
        numpyro.sample("y", dist.Normal(slope * jnp.arange(4)), obs=y)

    guide, svi = make(model)
    state, _ = svi.update(svi.init(KEY, np.arange(4.0)), np.arange(4.0)[::-1])
    with pytest.raises(ValueError, match="other data"):
        guide.median(svi.get_params(state))


@pytest.mark.slow
def test_a_hierarchy_in_a_funnel_takes_the_plan_of_cvi():
    def model():
        v = numpyro.sample("v", dist.Normal(0, 3))
        numpyro.sample("x", dist.Normal(jnp.zeros(5), jnp.exp(v / 2)))

    guide, svi = make(model)
    result = svi.run(KEY, 60, progress_bar=False)
    draws = guide.sample_posterior(KEY, result.params, sample_shape=(4000,))
    assert draws["v"].std() == pytest.approx(3, rel=0.05)
    assert result.losses[-1] == pytest.approx(0, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("batch", [None, 100])
def test_bounds_hold_without_a_correction(batch):
    centres = np.linspace(-0.1, 0.9, 60)

    def model(y):
        b = numpyro.sample("b", dist.Uniform(0, 1).expand([60]).to_event(1))
        numpyro.factor("faint ties", -1e-3 * jnp.sum(jnp.diff(b) ** 2))
        with numpyro.plate("row", 400, subsample_size=batch) as rows:
            numpyro.sample("y", dist.Normal(b, 1).to_event(1), obs=y[rows])

    guide, svi = make(model)
    result = svi.run(KEY, 300, jnp.tile(centres, (400, 1)), progress_bar=False)
    draws = guide.sample_posterior(KEY, result.params, sample_shape=(1000,))["b"]
    truth = stats.truncnorm(-centres * 20, (1 - centres) * 20, centres, 1 / 20)
    assert np.abs((draws.mean(0) - truth.mean()) / truth.std()).max() < 0.4


@pytest.mark.slow
def test_a_later_design_may_be_fuller_than_the_first(x64):
    def model(x, y):
        b = numpyro.sample("b", dist.Normal().expand([60]).to_event(1))
        numpyro.sample("y", dist.Normal(x @ b, 1), obs=y)

    (_, svi), y = make(model), np.ones(60)
    state, later = svi.init(KEY, np.eye(60), y), np.eye(60) + np.eye(60, k=7)
    evidence = stats.multivariate_normal(cov=np.eye(60) + later @ later.T).logpdf(y)
    assert svi.update(state, later, y)[1] == pytest.approx(-evidence)
