"""Subsampled plates and streams, against closed forms and fits of all rows."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from numpyro.infer import SVI, Predictive, Trace_ELBO
from scipy.optimize import minimize
from scipy.special import expit

import cvi
from cvi.engine.step import take_batch
from cvi.graph.read.batches import Plate
from models import batched, large
from models.lda import simulate_documents

KEY = jax.random.key(0)
DISCRETE = "ignore:Currently, SVI with Trace_ELBO"
COUNTS = np.random.default_rng(0).poisson(3.0, 103)


def run(model, *args, **options):
    return cvi.CVI(model, progress_bar=False, **options).run(KEY, *args)


def make_svi(model):
    guide = cvi.AutoCVI(model)
    return guide, SVI(model, guide, cvi.NaturalGradient(), Trace_ELBO())


def stream(model, batches):
    """Feed batches to a jitted update; also count its traces."""
    guide, svi = make_svi(model)
    state, traces = svi.init(KEY, *batches[0]), []

    @jax.jit
    def update(state, *batch):
        traces.append(None)
        return svi.update(state, *batch)

    for batch in batches:
        state, loss = update(state, *batch)
        assert np.isfinite(loss)
    return guide, svi.get_params(state), len(traces)


def draws(guide, params, *args, count=4000):
    return guide.sample_posterior(KEY, params, *args, sample_shape=(count,))


def assert_moments(x, mean, sd, mean_error=0.1, sd_error=0.05):
    assert np.max(np.abs(np.mean(x, axis=0) - mean) / sd) < mean_error
    assert np.max(np.abs(np.std(x, axis=0) / sd - 1)) < sd_error


def notes(table):
    return " ".join(table.notes)


def counts(y, batch):
    rate = sample("rate", dist.Gamma(2.0, 1.0))
    with plate("row", len(y), batch):
        sample("y", dist.Poisson(rate), obs=numpyro.subsample(y, 0))


def streamed_counts(y):
    rate = sample("rate", dist.Gamma(2.0, 1.0))
    with plate("row", len(COUNTS), len(y)):
        sample("y", dist.Poisson(rate), obs=y)


def gamma_moments():
    shape, rate = 2 + COUNTS.sum(), 1 + len(COUNTS)
    return shape / rate, shape**0.5 / rate


def logistic_data(rows):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(rows, 3)) + 0.5
    return x, rng.binomial(1, expit(x @ [1.0, -1.0, 0.3]))


def laplace(x, y):
    def loss(w):
        return np.sum(np.logaddexp(0, x @ w) - y * (x @ w)) + w @ w / 50

    mode = minimize(loss, np.zeros(3)).x
    p = expit(x @ mode)
    return mode, np.diag(np.linalg.inv(x.T * (p * (1 - p)) @ x + np.eye(3) / 25)) ** 0.5


def components():
    weights = sample("weights", dist.Dirichlet(jnp.ones(2)))
    with plate("component", 2):
        return weights, sample("mu", dist.Normal(0, 10))


def mixture(y, batch):
    weights, mu = components()
    with plate("row", len(y), batch) as rows:
        z = sample("z", dist.Categorical(weights))
        sample("y", dist.Normal(mu[z], 1.0), obs=y[rows])


def streamed_mixture(y):
    weights, mu = components()
    with plate("row", 2000, len(y)):
        z = sample("z", dist.Categorical(weights))
        sample("y", dist.Normal(mu[z], 1.0), obs=y)


def mixture_data():
    """Clusters so far apart that the labels are certain."""
    rng = np.random.default_rng(2)
    labels = rng.random(2000) < 0.3
    y = 20 + 12 * labels + rng.normal(size=2000)
    sizes = np.bincount(labels)
    return y, labels, np.bincount(labels, y) / (sizes + 0.01), sizes**-0.5


def regression(x, y, batch):
    w = sample("w", dist.Normal(0, 100).expand([2]).to_event(1))
    sigma = sample("sigma", dist.HalfNormal(50))
    with plate("row", len(y), batch) as rows:
        sample("y", dist.Normal(x[rows] @ w, sigma), obs=y[rows])


def regression_data():
    rng = np.random.default_rng(3)
    x = rng.normal(size=(5000, 2)) + 1
    y = x @ [30.0, -2.0] + 10 * rng.normal(size=5000)
    mean, (squares,), *_ = np.linalg.lstsq(x, y)
    return x, y, mean, np.diag(np.linalg.inv(x.T @ x) * squares / 5000) ** 0.5


@pytest.mark.parametrize("size, batch", [(20, 3), (12, 4), (7, 6), (5, 1)])
def test_a_pass_weighs_every_row_alike(size, batch):
    rows, total = Plate("row", size, batch), np.zeros(size)
    order = jnp.array(np.random.default_rng(0).permutation(size))
    steps = np.arange(rows.steps, 2.0 * rows.steps)
    found = jax.jit(jax.vmap(lambda count: take_batch(rows, order, count)))(steps)
    np.add.at(total, np.asarray(found.rows), found.weights * found.share[:, None])
    np.testing.assert_allclose(total, 1, rtol=1e-6)


def test_conjugate_batches_give_the_exact_posterior():
    fit = run(counts, COUNTS, 10)
    assert "10 of the 103 rows" in notes(fit.plan)
    assert fit.diagnostics.verdict == "exact"
    rate = fit.marginal("rate")
    np.testing.assert_allclose([rate.mean, rate.variance**0.5], gamma_moments(), 1e-6)


@pytest.mark.slow
def test_one_pass_of_svi_is_exact_and_shares_its_rows_with_the_model():
    guide, svi = make_svi(counts)
    params = svi.run(KEY, 11, COUNTS, 10, progress_bar=False).params
    assert_moments(draws(guide, params)["rate"], *gamma_moments())
    seeded = numpyro.handlers.seed(numpyro.handlers.substitute(guide, params), 0)
    rows = jax.jit(
        lambda: numpyro.handlers.trace(seeded).get_trace(COUNTS, 10)["row"]["value"]
    )()
    assert len(set(rows.tolist())) == 10


@pytest.mark.parametrize(
    "size, shapes", [pytest.param(1, 1, marks=pytest.mark.slow), (10, 2)]
)
def test_a_stream_gives_the_posterior_of_all_its_batches(size, shapes):
    ordered = np.sort(COUNTS)  # The last batch is far from typical, and may be short.
    batches = [(ordered[i : i + size],) for i in range(0, len(ordered), size)]
    guide, params, traces = stream(streamed_counts, batches)
    assert traces == shapes
    assert_moments(draws(guide, params)["rate"], *gamma_moments())


@pytest.mark.slow
def test_a_streamed_logistic_regression_compiles_once():
    def model(x, y=None):
        w = sample("w", dist.Normal(0, 5).expand([3]).to_event(1))
        with plate("row", 20_000, len(x)):
            sample("y", dist.Bernoulli(logits=x @ w), obs=y)

    x, y = logistic_data(20_000)
    batches = list(zip(np.split(x, 100), np.split(y, 100), strict=True))
    guide, params, traces = stream(model, 3 * batches)
    assert traces == 1
    assert_moments(draws(guide, params)["w"], *laplace(x, y), mean_error=0.3)
    new = Predictive(model, guide=guide, params=params, num_samples=5)(KEY, x[:7])
    assert new["y"].shape == (5, 7)


@pytest.mark.parametrize("size", [1, 10])
def test_run_refuses_a_stream(size):
    with pytest.raises(ValueError, match="hold one batch"):
        run(streamed_counts, COUNTS[:size])


def test_a_stream_refuses_locals_that_it_cannot_fit():
    def model(y):
        scale = sample("scale", dist.HalfNormal(1))
        with plate("row", 100, len(y)):
            sample("y", dist.Normal(sample("z", dist.Normal(0, scale)), 1), obs=y)

    with pytest.raises(ValueError, match=r"cannot fit a stream.*'z'"):
        make_svi(model)[1].init(KEY, np.ones(5))


def test_a_stream_refuses_a_change_of_size():
    def model(y, size):
        rate = sample("rate", dist.Gamma(2.0, 1.0))
        with plate("row", size, len(y)):
            sample("y", dist.Poisson(rate), obs=y)

    svi = make_svi(model)[1]
    with pytest.raises(ValueError, match="had 50 rows"):
        svi.update(svi.init(KEY, COUNTS[:5], 50), COUNTS[:5], 60)


def test_the_plan_says_why_it_reads_every_row():
    def model(group, y):
        scale = sample("scale", dist.HalfNormal(1))
        with plate("group", 10):
            u = sample("u", dist.Normal(0, scale))
        with plate("row", len(y), 10) as rows:
            sample("y", dist.Poisson(jnp.exp(u[group[rows]])), obs=y[rows])

    assert "every row" in notes(cvi.explain(model, np.arange(103) % 10, COUNTS))
    assert not cvi.explain(counts, COUNTS, len(COUNTS)).notes


@pytest.mark.slow
def test_row_9_every_local_latent_is_fitted_and_drawn():
    def model(y, batch):
        with plate("row", len(y), batch) as rows:
            sample("y", dist.Normal(sample("z", dist.Normal()), 1), obs=y[rows])

    y = np.linspace(-5, 5, 20)
    guide, svi = make_svi(model)
    params = svi.run(KEY, 3, jnp.array(y), 3, progress_bar=False).params
    for batch in (3, 7):
        assert_moments(run(model, y, batch).sample(KEY, 4000)["z"], y / 2, 0.5**0.5)
        assert_moments(draws(guide, params, y, batch)["z"], y / 2, 0.5**0.5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Verdict")
def test_row_9_with_conjugate_locals_below_a_global():
    def model(y, batch):
        rate = sample("rate", dist.Gamma(2.0, 1.0))
        with plate("row", len(y), batch) as rows:
            sample("y", dist.Poisson(sample("z", dist.Gamma(3.0, rate))), obs=y[rows])

    families = dict.fromkeys(["rate", "z"], cvi.families.Gamma)
    y = COUNTS[:20]
    full = run(model, y, None, families=families).marginal("z")
    for batch in (3, 7):
        fit = run(model, y, batch, families=families)
        assert fit.converged
        assert f"{batch} of the 20 rows" in notes(fit.plan)
        assert_moments(fit.sample(KEY, 8000)["z"], full.mean, full.variance**0.5)


@pytest.mark.accuracy
def test_large_logistic_matches_the_fit_of_all_rows():
    data = large.logistic_data()[0].values()
    fit = run(batched.logistic, *data, 2000)
    assert "2,000 of the 290,000 rows" in notes(fit.plan)
    assert fit.diagnostics.verdict == "good"
    full = run(batched.logistic, *data, None).sample(KEY, 4000)["w"]
    assert_moments(fit.sample(KEY, 4000)["w"], full.mean(0), full.std(0), 0.3, 0.25)


@pytest.mark.slow
def test_a_regression_with_unknown_scale_in_both_entry_points():
    x, y, mean, sd = regression_data()
    fit = run(regression, x, y, 128)
    assert "128 of the 5,000 rows" in notes(fit.plan)
    assert fit.diagnostics.verdict == "good"
    assert_moments(fit.sample(KEY, 4000)["w"], mean, sd)
    guide, svi = make_svi(regression)
    params = svi.run(KEY, 400, *map(jnp.array, (x, y)), 128, progress_bar=False).params
    assert_moments(draws(guide, params)["w"], mean, sd, 0.3, 0.1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Verdict", DISCRETE)
def test_every_label_of_a_mixture_is_fitted():
    y, labels, mean, sd = mixture_data()
    fit = run(mixture, y, 150, num_starts=1)
    assert fit.converged
    guide, svi = make_svi(mixture)
    params = svi.run(KEY, 14 * 15, jnp.array(y), 150, progress_bar=False).params
    for found in (fit.sample(KEY, 4000), draws(guide, params)):
        assert_moments(np.sort(found["mu"]), mean, sd, 0.2)
        np.testing.assert_array_equal(found["mu"][0][found["z"][0]] > 26, labels)


@pytest.mark.slow
@pytest.mark.filterwarnings(DISCRETE)
def test_a_streamed_mixture_labels_the_batch_that_it_is_given():
    y, labels, mean, sd = mixture_data()
    batches = [(part,) for part in np.split(y, 10)]
    guide, params, traces = stream(streamed_mixture, 20 * batches)
    found = draws(guide, params, y[-50:])
    assert traces == 1
    assert_moments(np.sort(found["mu"]), mean, sd, 0.2)
    np.testing.assert_array_equal(found["mu"][0][found["z"][0]] > 26, labels[-50:])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Verdict")
def test_lda_finds_the_topics():
    words, truth = simulate_documents(1000, 30, 3, 40)
    fit = run(batched.lda, words, 3, 40, 100)
    assert fit.converged and fit.num_steps < 30
    found = np.asarray(fit.marginal("phi").mean)
    assert np.abs(found[:, None] - truth).sum(axis=2).min(axis=0).max() < 0.1
    assert fit.sample(KEY, 2)["z"].shape == (2, 1000, 30)


@pytest.mark.slow
def test_batches_that_disagree_with_all_rows_do_not_converge():
    def model(y):
        weights, mu = components()
        with plate("row", len(y), 50) as rows:
            z = sample("z", dist.Categorical(weights))
            sample("y", dist.Normal(mu[z], 1.0), obs=y[rows] - y[rows].min())

    with pytest.warns(UserWarning, match="Verdict: bad"):
        assert not run(model, mixture_data()[0], num_starts=1).converged


@pytest.mark.slow
def test_a_field_is_checked_against_all_rows():
    def model(x, y):
        w = sample("w", dist.Normal(0, 5).expand([2]).to_event(1))
        with plate("row", len(y), 100) as rows:
            rate = jnp.exp(w[0] + w[1] * (x[rows] - x[rows].min()))
            sample("y", dist.Poisson(rate), obs=y[rows])

    rng = np.random.default_rng(0)
    x = rng.normal(size=2000)
    with pytest.warns(UserWarning, match="Verdict: bad.*disagrees with a step on all"):
        run(model, x, rng.poisson(np.exp(1 + 0.8 * x)))


@pytest.mark.parametrize("sharded", [False, True])
def test_a_batch_that_is_rescaled_by_hand_is_refused(sharded):
    def model(y):
        rate = sample("rate", dist.Gamma(2.0, 1.0))
        with plate("row", len(y), 10) as rows:
            batch = y[rows]
        with numpyro.handlers.scale(scale=len(y) / 10):
            sample("y", dist.Poisson(rate), obs=batch)

    mesh = jax.make_mesh((1,), ("rows",)) if sharded else None
    with pytest.raises(ValueError, match=r"'y' reads a batch of plate 'row'"):
        run(model, COUNTS, mesh=mesh)


@pytest.mark.slow
def test_a_stream_of_sorted_groups_is_exact_or_refused():
    def model(prior, group, y):
        mean = sample("mean", prior.expand([2]))
        with plate("row", 200, len(y)):
            sample("y", dist.Normal(mean[group], 10.0), obs=y)

    group = np.repeat([0, 1], 100)
    y = 100 + 400 * group + np.random.default_rng(0).normal(0, 10, 200)
    batches = list(zip(np.split(group, 10), np.split(y, 10), strict=True))
    guide, params, _ = stream(partial(model, dist.Normal(0, 1e4)), batches)
    assert_moments(draws(guide, params)["mean"], y.reshape(2, -1).mean(axis=1), 1.0)
    flat = dist.ImproperUniform(dist.constraints.real, (), ())
    with pytest.raises(ValueError, match="'mean' has a flat prior"):
        stream(partial(model, flat), batches)
