"""Independent parts, held one by one to quadrature."""

import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from numpyro.infer import SVI, Trace_ELBO
from scipy import stats
from scipy.special import logsumexp, softmax

import cvi
from cvi.devices import threads
from cvi.devices.scope import working
from cvi.engine.search import Search
from cvi.graph.read.reader import read
from cvi.infer import apart, scout
from cvi.plan.apart import find_parts
from models.large import genes, genes_data

KEY = jax.random.key(0)


def fit(model, *args, **options):
    with warnings.catch_warnings(action="ignore"):
        return cvi.CVI(model, progress_bar=False, **options).run(KEY, *args)


def grid(*axes):
    """Points as columns, and the log volume of a cell."""
    points = np.stack(np.meshgrid(*axes, indexing="ij")).reshape(len(axes), -1, 1)
    return points, np.log([x[1] - x[0] for x in axes]).sum()


def assert_reference_grade(draws, values, weights, variances=0.0):
    """`values` and `weights` have a row for each point, and a column for each part."""
    mean = np.sum(weights * values, axis=0)
    sd = np.sqrt(np.sum(weights * ((values - mean) ** 2 + variances), axis=0))
    draws = draws.reshape(len(draws), -1)
    assert np.abs((draws.mean(axis=0) - mean) / sd).max() < 0.2
    assert np.abs(np.log(draws.std(axis=0) / sd)).max() < np.log(1.25)


def failing(result):
    named = re.search(r"These fail: (.*?)\. ", result.diagnostics.reason)
    return named and named[1]


def spreads(y, seen):
    with plate("unit", y.shape[1]):
        loc = sample("loc", dist.Normal(0, 2))
        scale = sample("scale", dist.LogNormal(0, 0.5))
        numpyro.deterministic("ratio", loc / scale)
        with plate("row", len(y)):
            sample("y", dist.Normal(loc, scale).mask(seen), obs=y)


# The first unit has no rows, and each further one has one more.
Y = np.random.default_rng(0).normal(np.linspace(-2, 2, 40), 1, (39, 40))
SEEN = np.arange(39)[:, None] < np.arange(40)


@pytest.fixture(scope="module")
def fitted():
    return fit(spreads, Y, SEEN)


def test_every_part_has_its_posterior_and_the_evidence_is_their_sum(fitted):
    (loc, log_scale), cell = grid(np.linspace(-9, 9, 300), np.linspace(-2.5, 2.5, 100))
    n, total, squares = (np.sum(SEEN * Y**power, axis=0) for power in range(3))
    logs = stats.norm.logpdf(loc, 0, 2) + stats.norm.logpdf(log_scale, 0, 0.5)
    logs = logs - n * (log_scale + np.log(2 * np.pi) / 2)
    logs -= (squares - 2 * loc * total + n * loc**2) / np.exp(2 * log_scale) / 2
    draws, weights = fitted.sample(KEY, 4000), softmax(logs, axis=0)
    assert fitted.diagnostics.verdict == "good"
    assert_reference_grade(draws["loc"], loc, weights)
    assert_reference_grade(draws["scale"], np.exp(log_scale), weights)
    truth = np.sum(logsumexp(logs, axis=0) + cell)
    assert abs(fitted.log_evidence - truth) < 3 * fitted.log_evidence_error < 0.5
    assert truth - 4 < fitted.elbo < truth


def test_the_draws_of_different_parts_are_independent(fitted):
    draws = fitted.sample(KEY, 4000)["loc"]
    for x in (draws, np.abs(draws - draws.mean(axis=0))):
        assert np.abs(np.corrcoef(x.T) - np.eye(40)).max() < 4.5 / 4000**0.5


def test_the_plan_and_the_verdict_name_the_plate(fitted):
    assert cvi.explain(spreads, Y, SEEN) == fitted.plan
    assert "40 independent parts along plate 'unit'" in str(fitted.plan)
    worst = re.search(r"unit\[(\d+)\]:.* of '\w+\[(\d+)\]'", fitted.diagnostics.reason)
    assert worst[1] == worst[2]


def test_a_fit_repeats_whatever_the_threads_and_compiles_once(
    fitted, monkeypatch, caplog
):
    monkeypatch.setattr(threads, "MAX_THREADS", 1)
    with jax.log_compiles():
        again = fit(spreads, Y, SEEN)
    assert not [r for r in caplog.records if "Compiling" in r.getMessage()]
    assert (again.elbo, again.diagnostics) == (fitted.elbo, fitted.diagnostics)


def test_an_interrupt_keeps_the_parts_that_were_done(fitted, monkeypatch):
    finish = apart.Run.finish

    def stop(run, job):
        if job.index >= (3,):
            raise KeyboardInterrupt
        finish(run, job)

    monkeypatch.setattr(apart.Run, "finish", stop)
    result = fit(spreads, Y, SEEN)
    assert failing(result) == "unit[3] to unit[39]"
    assert "The other 3 may be trusted" in result.diagnostics.reason
    assert "interrupted" in result.diagnostics.reason
    assert np.isnan(result.log_evidence)
    means = (x.sample(KEY)["loc"].mean(axis=0) for x in (result, fitted))
    np.testing.assert_allclose(*means, atol=0.4)


@pytest.mark.slow
def test_an_interrupt_in_the_search_gives_a_fit_to_go_on_from(monkeypatch):
    search = apart.Run.search

    def stop(run, jobs):
        if jobs[0].index > (0,):
            raise KeyboardInterrupt
        search(run, jobs)

    with monkeypatch.context() as patch:
        patch.setattr(apart.Run, "search", stop)
        result = fit(spreads, Y, SEEN)
    assert (result.diagnostics.verdict, result.converged) == ("bad", False)
    assert fit(spreads, Y, SEEN, init=result).diagnostics.verdict == "good"


@pytest.mark.slow
def test_a_fit_is_saved_resumed_exported_and_predicts(fitted, tmp_path):
    fitted.save(tmp_path / "fit.npz")
    loaded = cvi.load(tmp_path / "fit.npz", spreads)
    np.testing.assert_equal(loaded.sample(KEY), fitted.sample(KEY))
    resumed = fit(spreads, Y, SEEN, init=loaded, num_starts=1)
    assert resumed.elbo_trace[0] == pytest.approx(fitted.elbo, abs=5)
    assert fitted.elbo_trace[0] < fitted.elbo - 100
    assert fitted.to_arviz().posterior["ratio"].dims == ("chain", "draw", "unit")
    with pytest.warns(UserWarning, match="still hold the observed values"):
        assert loaded.predict(KEY, Y, SEEN, num_samples=5)["y"].shape == (5, 39, 40)


@pytest.mark.slow
def test_the_options_of_a_run_hold_for_each_part():
    data = Y[:, -3:], SEEN[:, -3:]
    precise = fit(spreads, *data, effective_draws=6000)
    assert precise.diagnostics.verdict == "good"
    assert precise.diagnostics.ess >= 6000
    assert "tested the fit" in fit(spreads, *data, correct=False).diagnostics.reason
    short = fit(spreads, *data, max_steps=2)
    assert (short.diagnostics.verdict, short.num_steps) == ("bad", 2)
    assert "All of them fail" in short.diagnostics.reason


@pytest.mark.slow
def test_families_and_stock_svi_keep_the_plan_of_the_whole():
    data = Y[:, -3:], SEEN[:, -3:]
    assert "parts" not in str(fit(spreads, *data, blocks=[("loc",)]).plan)
    guide = cvi.AutoCVI(spreads)
    svi = SVI(spreads, guide, cvi.NaturalGradient(), Trace_ELBO())
    params = svi.run(KEY, 30, *data, progress_bar=False).params
    np.testing.assert_allclose(guide.median(params)["loc"], Y[:, -3:].mean(0), atol=0.2)


@pytest.mark.slow
def test_a_long_table_gives_the_same_plan_and_posterior(fitted):
    def model(unit, y):
        with plate("unit", 40):
            loc = sample("loc", dist.Normal(0, 2))
            scale = sample("scale", dist.LogNormal(0, 0.5))
        sample("y", dist.Normal(loc[unit], scale[unit]), obs=y)

    result = fit(model, np.nonzero(SEEN)[1], Y[SEEN])
    assert result.plan == fitted.plan
    assert result.elbo == pytest.approx(fitted.elbo, abs=0.5)
    np.testing.assert_allclose(
        *(x.sample(KEY, 4000)["loc"].mean(axis=0) for x in (result, fitted)), atol=0.15
    )


def test_a_parts_work_does_not_grow_with_their_number():
    def work(scale):
        with working():
            reading = read(genes, (), genes_data(0, scale)[0])
            return find_parts(reading.build(), reading.data).plan.work

    assert work(0.01) == work(10)


def test_closed_forms_are_not_split():
    def model(y):
        with plate("unit", 40):
            sample("y", dist.Poisson(sample("rate", dist.Gamma(1, 1))), obs=y)
            sample("z", dist.Poisson(jnp.exp(sample("x", dist.Normal()))), obs=y)

    assert "parts" not in str(cvi.explain(model, np.arange(40)))


@pytest.mark.slow
def test_a_part_keeps_two_modes_and_one_without_a_posterior_is_named():
    def model(square, direct):
        with plate("unit", 6):
            x = sample("x", dist.ImproperUniform(dist.constraints.real, (), ()))
            sample("a", dist.Normal(x**2, 0.1).mask(square), obs=4.0)
            sample("b", dist.Normal(x, 0.5).mask(direct), obs=2.0)

    units = np.arange(6)
    result = fit(model, units != 4, ~np.isin(units, [1, 4]))
    assert result.diagnostics.verdict == "bad"
    assert failing(result) == "unit[4]"
    assert "The other 5 may be trusted" in result.diagnostics.reason
    (x,), _ = grid(np.linspace(-3, 3, 3000))
    logs = stats.norm.logpdf(4, x**2, 0.1) + stats.norm.logpdf(2, x, 0.5)
    draws = result.sample(KEY, 4000)["x"]
    assert_reference_grade(draws[:, [0, 2, 3, 5]], x, softmax(logs, axis=0))
    assert np.mean(draws[:, 1] > 0) == pytest.approx(0.5, abs=0.05)
    np.testing.assert_allclose(np.abs(draws[:, 1]), 2, atol=0.15)


@pytest.mark.slow
def test_a_part_without_a_density_is_named_in_the_error():
    def model(low):
        with plate("unit", 3):
            x = sample("x", dist.Uniform(0, 1))
            sample("y", dist.Cauchy(jnp.sqrt(x - low)), obs=0.5)

    with pytest.raises(ValueError, match=r"Site 'y' cannot be fitted.*unit\[2\]"):
        fit(model, np.array([0.0, 0.0, 2.0]))


@pytest.mark.slow
def test_a_part_whose_density_turns_nan_is_named():
    def model(low):
        with plate("unit", 3):
            x = sample("x", dist.Normal())
            sample("y", dist.Cauchy(jnp.sqrt(x - low)), obs=0.5)

    result = fit(model, np.array([-9.0, -1.0, -9.0]))
    assert failing(result) == "unit[1]"
    assert "The density of 'y' turns NaN" in result.diagnostics.reason


@pytest.mark.slow
def test_a_low_peak_that_is_only_rounding_gets_no_start(monkeypatch):
    def heights(view, theta):
        """Level with the optimum wherever the concentration is beyond its digits."""
        found = true_heights(view, theta)
        return np.where(
            (abs(theta[:, :2]).max(1) < 10) & (abs(theta[:, 2] - 120) < 75),
            found[0],
            found,
        )

    true_heights, starts = scout.heights, []
    monkeypatch.setattr(scout, "heights", heights)
    monkeypatch.setattr(Search, "attempt", lambda _, q: starts.append(q["outer"].mean))
    fit(genes, *genes_data(0, 0.004)[0].values())
    assert not starts


@pytest.mark.slow
def test_parts_lie_along_two_plates():
    def model(y):
        with plate("site", 3, dim=-2), plate("year", 4, dim=-1):
            sample("y", dist.Laplace(0, sample("s", dist.HalfNormal(2))), obs=y)

    y = np.arange(1.0, 13).reshape(3, 4) / 4
    result = fit(model, y)
    assert "12 independent parts along plate 'site' and plate 'year'" in str(result)
    (s,), _ = grid(np.linspace(1e-3, 15, 3000))
    logs = stats.halfnorm.logpdf(s, 0, 2) + stats.laplace.logpdf(y.ravel(), 0, s)
    assert_reference_grade(result.sample(KEY, 4000)["s"], s, softmax(logs, axis=0))


@pytest.mark.slow
def test_centred_hierarchies_side_by_side():
    def model(sigma, y):
        with plate("study", len(y), dim=-2):
            mu = sample("mu", dist.Normal(0, 5))
            tau = sample("tau", dist.HalfNormal(5))
            with plate("school", 8):
                sample(
                    "y", dist.Normal(sample("x", dist.Normal(mu, tau)), sigma), obs=y
                )

    rng = np.random.default_rng(0)
    sigma = np.geomspace(1, 15, 10)[:, None] * rng.uniform(0.7, 1.3, (10, 8))
    y = rng.normal(4, np.hypot(sigma, 3))
    result = fit(model, sigma, y)
    assert result.diagnostics.verdict == "good"
    (mu, tau), _ = grid(np.linspace(-20, 20, 160), np.arange(0.05, 25, 0.1))
    logs = stats.norm.logpdf(y, mu[..., None], np.hypot(sigma, tau[..., None])).sum(-1)
    weights = softmax(logs + stats.norm.logpdf(mu, 0, 5) - tau**2 / 50, axis=0)
    draws, variance = result.sample(KEY, 4000), 1 / (tau**-2 + sigma[:, 0] ** -2)
    assert_reference_grade(draws["mu"], mu, weights)
    assert_reference_grade(draws["tau"], tau, weights)
    mean = variance * (mu / tau**2 + y[:, 0] / sigma[:, 0] ** 2)
    assert_reference_grade(draws["x"][..., 0], mean, weights, variance)


@pytest.mark.accuracy
def test_genes_agree_with_a_grid():
    data, _ = genes_data(0, 0.1)
    result = fit(genes, *data.values())
    assert result.diagnostics.verdict == "good"
    draws = {name: x[..., 0] for name, x in result.sample(KEY, 4000).items()}
    free = np.stack([draws["base"], draws["effect"], np.log(draws["size"])], -1)
    for gene, (present, y) in enumerate(zip(data["present"], data["y"], strict=True)):
        centre, sd = free[:, gene].mean(axis=0), free[:, gene].std(axis=0)
        (base, effect, log_size), _ = grid(
            *np.linspace(centre - 8 * sd, centre + 8 * sd, 33).T
        )
        size, mean = np.exp(log_size), np.exp(base + effect * data["treated"][present])
        logs = stats.nbinom.logpmf(y[present], size, size / (size + mean)).sum(1)[
            :, None
        ]
        weights = softmax(
            logs - ((base - 3) ** 2 / 9 + effect**2 + (log_size - 1) ** 2) / 2
        )
        for x, values in zip(draws.values(), (base, effect, size), strict=True):
            assert_reference_grade(x[:, gene], values, weights)
