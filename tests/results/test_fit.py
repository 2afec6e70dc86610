import gc
import subprocess
import sys
import weakref
from dataclasses import replace

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC
from scipy import stats

import cvi
from cvi.results.history import History
from tests.results.saved.cases import CASES, FOLDER

KEY = jax.random.key(1)


def location(y):
    m = numpyro.sample("m", dist.Normal(0, 1))
    numpyro.deterministic("residual", y - m)
    numpyro.sample("y", dist.Normal(m, 1), obs=y)


def test_sample_is_in_model_order_with_deterministic_sites(grouped):
    draws = grouped.fit.sample(KEY, 7)
    assert list(draws) == ["slope", "tau", "variance", "effect", "mu"]
    assert all(type(x) is np.ndarray and x.dtype == np.float64 for x in draws.values())
    mu = draws["slope"][:, None] * grouped.x + draws["effect"][:, grouped.group]
    np.testing.assert_allclose(draws["mu"], mu, atol=1e-12)
    some = grouped.fit.sample(KEY, 7, return_sites=["effect", "slope"])
    assert list(some) == ["slope", "effect"]
    np.testing.assert_array_equal(some["effect"], draws["effect"])


def test_chunks_give_the_same_draws(fitted, monkeypatch):
    monkeypatch.setattr("cvi.results.vectorise.batch_size", lambda width: 3)
    y = np.arange(11.0)
    draws = fitted(location, y).sample(KEY, 10)
    np.testing.assert_allclose(draws["residual"], y - draws["m"][:, None])


def test_bad_requests(grouped):
    with pytest.raises(ValueError, match="no site 'y'"):
        grouped.fit.sample(KEY, return_sites=["y"])
    with pytest.raises(ValueError, match="num_samples"):
        grouped.fit.sample(KEY, 0)
    with pytest.raises(TypeError, match="key"):
        grouped.fit.sample(100)
    with pytest.raises(ValueError, match="no site 'slop'"):
        grouped.fit.marginal("slop")
    for site in ("tau", "mu"):
        with pytest.raises(ValueError, match=r"Fit\.sample"):
            grouped.fit.marginal(site)


def test_later_fits_compile_nothing_and_are_freed(fitted, compilations):
    def cycle(shift):
        y = np.arange(4.0) + shift
        fit = fitted(location, y)
        draws = fit.sample(KEY, 5)
        np.testing.assert_allclose(draws["residual"], y - draws["m"][:, None])
        with pytest.warns(UserWarning, match="observed"):
            fit.predict(KEY, y, num_samples=5)
        return weakref.ref(fit._source)

    cycle(0)
    assert compilations
    compilations.clear()
    sources = [cycle(shift) for shift in (1, 2, 3)]
    gc.collect()
    assert not compilations
    assert not any(source() for source in sources)


def test_a_loaded_fit_without_a_graph_keeps_its_programs(
    fitted, tmp_path, compilations
):
    def model(prior):
        numpyro.sample("m", prior())

    fitted(model, dist.Normal).save(tmp_path / "fit")
    with pytest.warns(UserWarning, match="nothing checks"):
        fit = cvi.load(tmp_path / "fit", model)
    first = fit.predict(KEY, dist.Normal)
    compilations.clear()
    np.testing.assert_equal(fit.predict(KEY, dist.Normal), first)
    assert not compilations


def test_marginal_works_in_single_precision(fitted):
    marginal = fitted(location, np.arange(4.0)).marginal("m")
    assert float(marginal.mean) == pytest.approx(1.2)
    assert float(marginal.variance) == pytest.approx(0.2)
    assert marginal.log_prob(1.0) == pytest.approx(
        stats.norm(1.2, 0.2**0.5).logpdf(1.0), rel=1e-5
    )
    assert marginal.sample(KEY, (4000,)).mean() == pytest.approx(1.2, abs=0.03)


def test_plot_shows_and_explains_every_start(grouped):
    import matplotlib

    matplotlib.use("agg")
    elbos = [[-90, -50.0], [-30, -2.0, -1.0], [-9, -1.2], [np.nan, -3.0], [-1e6]]
    history = History([np.array(x) for x in elbos], [np.ones(len(x)) for x in elbos], 1)
    figure = replace(grouped.fit, _history=history).plot_convergence()
    assert [len(axis.lines) for axis in figure.axes] == [5, 5]
    kept, near, behind = (x.get_text() for x in figure.legends[0].get_texts())
    assert kept == "Start 2 of 5 was kept"
    assert near.startswith("2 starts ended near") and "joining" in near
    assert behind.startswith("2 starts lagged far behind")


@pytest.mark.slow
def test_nuts_takes_the_start_and_the_metric(grouped):
    fit = grouped.fit
    kernel = fit.to_nuts(target_accept_prob=0.9)
    mcmc = MCMC(kernel, num_warmup=50, num_samples=400, progress_bar=False)
    mcmc.run(KEY, grouped.x, grouped.group, 6, grouped.y, extra_fields=["num_steps"])
    draws = fit.sample(KEY, 4000)
    free = np.c_[draws["effect"], draws["slope"], np.log(draws["tau"])]
    (matrix,) = mcmc.last_state.adapt_state.inverse_mass_matrix.values()
    np.testing.assert_allclose(np.diag(matrix), free.var(0), rtol=0.15)
    assert mcmc.get_extra_fields()["num_steps"].mean() < 12
    for name in ("slope", "tau", "effect"):
        error = mcmc.get_samples()[name].mean(0) - draws[name].mean(0)
        assert np.all(np.abs(error) < 0.3 * draws[name].std(0))


@pytest.mark.slow
def test_nuts_starts_where_a_scan_indexes_a_latent(fitted):
    def model(group):
        mean = numpyro.sample("mean", dist.Normal(0, 1).expand([2]).to_event(1))

        def step(carry, own):
            numpyro.sample("y", dist.Normal(mean[own], 1), obs=1.0)
            return carry, None

        scan(step, 0, group)

    group = np.array([0, 1, 1])
    kernel = fitted(model, group).to_nuts()
    state = kernel.init(KEY, 10, model_args=(group,), model_kwargs={})
    assert np.isfinite(state.potential_energy)


def test_nuts_with_a_diagonal_metric(fitted):
    y = np.arange(4.0)
    kernel = fitted(location, y).to_nuts(dense_mass=False)
    state = kernel.init(KEY, 10, model_args=(y,), model_kwargs={})
    matrix = state.adapt_state.inverse_mass_matrix[("m",)]
    np.testing.assert_allclose(matrix, [0.2], rtol=0.3)


@pytest.mark.slow
def test_import_is_light():
    code = (
        "import sys, cvi; assert not {'arviz', 'matplotlib', 'pandas'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_history_has_a_row_for_each_step_of_each_start(grouped, tmp_path):
    elbos, rates = (
        [np.array([-9.0, -7]), np.array([-5.0])],
        [np.ones(2), np.ones(1) / 2],
    )
    history = History(elbos, rates, 1, [np.array([1.0, 2]), np.array([3.0])])
    replace(grouped.fit, _history=history).save(tmp_path / "fit.npz")
    assert cvi.load(tmp_path / "fit.npz", grouped.model).history.to_dict("list") == {
        "start": [1, 1, 2],
        "step": [1, 2, 1],
        "elbo": [-9, -7, -5],
        "step_size": [1, 1, 0.5],
        "seconds": [1, 2, 3],
        "kept": [False, False, True],
    }
    old = CASES["dual"].load(FOLDER / "1" / "dual.npz")
    assert old.history.seconds.isna().all()
    np.testing.assert_array_equal(old.history.query("kept").elbo, old.elbo_trace)
