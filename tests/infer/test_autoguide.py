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
from models import labels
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
    assert guide.to_fit(KEY, params).marginal("p").mean == pytest.approx(truth.mean())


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


GROUP = np.arange(24) % 4
SCORES = np.random.default_rng(0).normal(GROUP, 1.0)


def grouped(y, group=GROUP):
    tau = numpyro.sample("tau", dist.HalfNormal(2))
    with numpyro.plate("group", 4):
        u = numpyro.sample("u", dist.Normal(0, tau))
    numpyro.sample("y", dist.Normal(u[group], 1), obs=y)


def grouped_truth(y):
    """The evidence, and the mean and sd of tau, on a grid."""
    taus, same = np.linspace(0, 12, 1201), GROUP[:, None] == GROUP
    normals = (stats.multivariate_normal(cov=np.eye(24) + t**2 * same) for t in taus)
    density = stats.halfnorm(scale=2).pdf(taus) * [x.pdf(y) for x in normals]
    mean = np.average(taus, weights=density)
    sd = np.average((taus - mean) ** 2, weights=density) ** 0.5
    return np.log(np.trapezoid(density, taus)), mean, sd


def compiled(caplog):
    return [x.getMessage() for x in caplog.records if "Compiling" in x.getMessage()]


@pytest.mark.slow
def test_to_fit_goes_on_from_svi_and_corrects_with_nothing_to_compile(caplog):
    guide, svi = make(grouped)
    result = svi.run(KEY, 40, SCORES, progress_bar=False)
    with jax.log_compiles():
        fit = guide.to_fit(KEY, result.params, SCORES)
        assert not compiled(caplog)
        jax.jit(lambda x: x + 1)(0)
        assert compiled(caplog)
    evidence, mean, sd = grouped_truth(SCORES)
    assert fit.diagnostics.verdict == "good"
    assert fit.log_evidence == pytest.approx(evidence, abs=0.05)
    assert fit.history.elbo[0] == pytest.approx(fit.elbo, abs=0.5)
    tau = fit.sample(KEY, 8000)["tau"]
    assert (tau.mean(), tau.std()) == pytest.approx((mean, sd), abs=0.08 * sd)
    assert fit.to_arviz().posterior["u"].dims == ("chain", "draw", "group")
    assert guide.to_fit(KEY, result.params).elbo == fit.elbo


@pytest.mark.slow
def test_to_fit_finishes_a_short_run_on_the_data_that_it_is_given():
    guide, svi = make(grouped)
    state, _ = jax.jit(svi.update)(svi.init(KEY, SCORES), 2 * SCORES)
    with pytest.raises(ValueError, match=r"other data.*to_fit"):
        guide.to_fit(KEY, svi.get_params(state))
    with pytest.raises(ValueError, match=r"result\.params"):
        guide.to_fit(KEY, state, SCORES)
    fit = guide.to_fit(KEY, svi.get_params(state), 2 * SCORES)
    assert fit.diagnostics.verdict == "good"
    assert fit.log_evidence == pytest.approx(grouped_truth(2 * SCORES)[0], abs=0.05)


@pytest.mark.slow
def test_to_fit_goes_on_from_the_params_that_adam_left():
    def model(y):
        tau = numpyro.param("tau", 1.0, constraint=dist.constraints.positive)
        with numpyro.plate("row", len(y)):
            u = numpyro.sample("u", dist.Normal(0, tau))
            numpyro.sample("y", dist.Normal(u), obs=y)

    (guide, svi), y = make(model), np.random.default_rng(0).normal(0, 3, 200)
    fit = guide.to_fit(KEY, svi.run(KEY, 200, y, progress_bar=False).params, y)
    assert fit.params["tau"] == pytest.approx(np.sqrt(np.mean(y**2) - 1), rel=0.01)
    assert fit.history.elbo[0] == pytest.approx(fit.elbo, abs=2)


@pytest.mark.slow
def test_to_fit_sums_out_the_labels_that_svi_took_by_mean_field():
    guide, svi = make(labels.chain)
    with pytest.warns(UserWarning, match="discrete latent"):
        params = svi.run(KEY, 10, progress_bar=False).params
    fit, whole = guide.to_fit(KEY, params), cvi.CVI(labels.chain).run(KEY)
    assert fit.diagnostics.verdict == "good"
    assert fit.log_evidence == pytest.approx(whole.log_evidence, abs=0.05)


@pytest.mark.slow
def test_to_fit_after_batches_reads_all_rows():
    def model(y):
        mu = numpyro.sample("mu", dist.Normal())
        with numpyro.plate("row", 24, subsample_size=6) as rows:
            numpyro.sample("y", dist.Normal(mu, 1), obs=y[rows])

    (guide, svi), y = make(model), jnp.array(SCORES)
    fit = guide.to_fit(KEY, svi.run(KEY, 5, y, progress_bar=False).params, y)
    assert fit.marginal("mu").mean == pytest.approx(SCORES.sum() / 25, rel=1e-4)


class Holder:
    """Its arrays are out of the reach of `with_new_views`."""

    group, y = GROUP.copy(), SCORES.copy()

    def __call__(self):
        grouped(self.y, self.group)


@pytest.mark.slow
@pytest.mark.parametrize("model", [Holder(), lambda: grouped(SCORES)])
def test_captured_arrays_serve_svi_in_float32_and_the_steps_in_float64(model):
    guide, svi = make(model)
    for _ in range(2):
        result = svi.run(KEY, 40, progress_bar=False)
    evidence = grouped_truth(SCORES)[0]
    assert -result.losses[-20:].mean() == pytest.approx(evidence, abs=0.5)
    fit = guide.to_fit(KEY, result.params)
    assert fit.log_evidence == pytest.approx(evidence, abs=0.05)


@pytest.mark.slow
def test_steps_inside_the_callers_program_reach_the_same_optimum(monkeypatch):
    """As on an accelerator."""
    monkeypatch.setattr("cvi.infer.autoguide.can_step_aside", lambda _: False)
    guide, svi = make(grouped)
    result, (evidence, _, _) = svi.run(KEY, 40, SCORES), grouped_truth(SCORES)
    assert -result.losses[-20:].mean() == pytest.approx(evidence, abs=0.5)
    loss = Trace_ELBO(200).loss(KEY, result.params, grouped, guide, SCORES)
    assert -loss == pytest.approx(evidence, abs=0.2)


@pytest.mark.slow
def test_many_particles_are_independent_draws_and_runs_can_be_mapped():
    guide, svi = make(grouped)
    state = svi.init(KEY, SCORES)

    def run(y):
        return jax.lax.scan(lambda x, _: svi.update(x, y), state, length=40)[0]

    params = svi.get_params(jax.vmap(run)(np.array([SCORES, 2 * SCORES])))
    for row, y in enumerate([SCORES, 2 * SCORES]):
        own = jax.tree.map(lambda x, row=row: x[row], params)
        loss = Trace_ELBO(200).loss(KEY, own, grouped, guide, y)
        assert -loss == pytest.approx(grouped_truth(y)[0], abs=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [jax.jit, jax.disable_jit()])
def test_an_update_takes_a_python_integer_with_jit_and_with_none(wrap):
    def model(trials, y):
        logit = numpyro.sample("logit", dist.Normal(0, 10))
        numpyro.sample("y", dist.Binomial(trials, logits=logit), obs=y)

    (guide, svi), y = make(model), np.array([90, 110, 100])
    state, update = svi.init(KEY, 400, y), wrap(svi.update)
    for _ in range(8):
        state, _ = update(state, 400, y)
    median = guide.median(svi.get_params(state))["logit"]
    assert median == pytest.approx(special.logit(1 / 4), abs=0.01)
    with pytest.raises(ValueError, match="other data"):
        guide.median(svi.get_params(update(state, 400, y + 1)[0]))


@pytest.mark.slow
def test_draws_next_to_a_bound_have_a_density_in_float32():
    def model(y):
        p = numpyro.sample("p", dist.Dirichlet(np.full(100, 0.01)))
        numpyro.sample("y", dist.Categorical(p), obs=y)

    result = make(model)[1].run(KEY, 10, np.arange(30) % 3, progress_bar=False)
    evidence = special.gammaln([10.01, 0.01, 1, 31]) @ [3, -3, 1, -1]
    np.testing.assert_allclose(-result.losses[1:], evidence, atol=0.1)


@pytest.mark.slow
def test_a_fixed_key_gives_the_steps_the_numbers_that_it_gives_svi():
    def features():
        return jax.random.normal(jax.random.key(3), (50,))

    def model(y):
        slope = numpyro.sample("slope", dist.Normal(0, 10))
        numpyro.sample("y", dist.Normal(slope * features(), 0.1), obs=y)

    guide, svi = make(model)
    params = svi.run(KEY, 2, 2 * features(), progress_bar=False).params
    assert guide.median(params)["slope"] == pytest.approx(2, abs=0.01)


@pytest.mark.slow
def test_a_gap_under_a_mask_spoils_no_step():
    def model(x, y, seen):
        slope = numpyro.sample("slope", dist.Laplace(0, 10))
        numpyro.sample("y", dist.Normal(slope * x, 0.1).mask(seen), obs=y)

    (guide, svi), x = make(model), np.array([1, np.nan, 2, 3])
    params = svi.run(KEY, 30, np.nan_to_num(x), 2 * x, x > 0, progress_bar=False).params
    assert guide.median(params)["slope"] == pytest.approx(2, abs=0.01)
