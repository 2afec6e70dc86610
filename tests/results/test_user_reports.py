"""Faults that users of other variational tools have reported."""

import subprocess
import sys

import arviz as az
import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import Predictive

KEY = jax.random.key(1)
REGRESSION = """
import sys
import jax, numpy as np, numpyro, numpyro.distributions as dist, cvi

def model(x, y=None):
    slope = numpyro.sample("slope", dist.Normal(0, 5))
    numpyro.deterministic("double", 2 * slope)
    numpyro.sample("y", dist.Normal(numpyro.deterministic("mu", slope * x), 1), obs=y)
"""
LOAD_AND_DRAW = """
np.savez(sys.argv[2], **cvi.load(sys.argv[1], model).sample(jax.random.key(1)))
"""


@pytest.mark.slow
def test_row_10_a_new_process_draws_the_same_without_data(fitted, tmp_path):
    scope = {}
    exec(REGRESSION, scope)
    fit = fitted(scope["model"], np.arange(5.0), np.ones(5))
    paths = tmp_path / "fit.npz", tmp_path / "draws.npz"
    fit.save(paths[0])
    subprocess.run(
        [sys.executable, "-c", REGRESSION + LOAD_AND_DRAW, *paths], check=True
    )
    with np.load(paths[1]) as draws:
        assert list(draws) == ["slope", "double"]
        for name, x in draws.items():
            np.testing.assert_array_equal(x, fit.sample(KEY)[name])


def test_row_11_a_deterministic_site_follows_new_rows(grouped):
    x, group = np.array([-1.0, 0.0, 4.0]), np.array([5, 0, 2])
    found, draws = grouped.fit.predict(KEY, x, group, 6), grouped.fit.sample(KEY)
    expected = draws["slope"][:, None] * x + draws["effect"][:, group]
    np.testing.assert_allclose(found["mu"], expected, atol=1e-12)
    assert (found["y"] - expected).std() == pytest.approx(0.5, abs=0.02)


def test_row_12_an_unseen_group_comes_from_its_prior(grouped):
    n, fit = 4000, grouped.fit
    found = fit.predict(KEY, np.zeros(2), np.array([6, 7]), 8, num_samples=n)
    np.testing.assert_array_equal(found["effect"][:, :6], fit.sample(KEY, n)["effect"])
    standard = found["mu"] / found["tau"][:, None]
    np.testing.assert_allclose(standard.mean(0), 0, atol=0.06)
    np.testing.assert_allclose(np.cov(standard.T), np.eye(2), atol=0.08)


def test_row_13_observations_are_never_returned_as_predictions(grouped):
    fit, arguments = grouped.fit, (grouped.x, grouped.group, 6, grouped.y)
    with pytest.warns(UserWarning, match=r"observed values of \['y'\]"):
        found = fit.predict(KEY, *arguments)
    assert (found["y"] - found["mu"]).std() == pytest.approx(0.5, abs=0.01)
    assert np.all(found["y"] != grouped.y)
    with pytest.warns(UserWarning, match=r"observed values of \['y'\]"):
        Predictive(grouped.model, guide=fit.guide, num_samples=2)(KEY, *arguments)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Verdict")
def test_row_14_local_latents_follow_the_new_size(fitted):
    def model(size, y=None):
        centres = numpyro.sample("centres", dist.Normal(np.array([-3.0, 3.0]), 1))
        with numpyro.plate("rows", size):
            label = numpyro.sample("label", dist.Categorical(jnp.array([0.3, 0.7])))
            numpyro.sample("y", dist.Normal(centres[label], 0.5), obs=y)

    y = np.array([-3.2, -2.9, 3.1, 2.8, 3.3])
    fit = fitted(model, 5, y)
    np.testing.assert_allclose(fit.predict(KEY, 5)["label"].mean(0), y > 0, atol=0.01)
    sites = ["label", "y"]
    predictive = Predictive(
        model, guide=fit.guide, num_samples=1000, return_sites=sites
    )
    for found in (fit.predict(KEY, 180), predictive(KEY, 180)):
        assert found["y"].shape == (1000, 180)
        np.testing.assert_allclose(np.mean(found["label"], 0), 0.7, atol=0.06)


def test_row_16_draws_use_the_fitted_param(fitted):
    def model(y=None):
        scale = numpyro.param("scale", 1.0, constraint=dist.constraints.positive)
        numpyro.deterministic("variance", scale**2)
        m = numpyro.sample("m", dist.Normal(0, 1e-4))
        numpyro.sample("y", dist.Normal(m, scale), obs=y)

    fit = fitted(model, np.array([5.0, -5.0] * 10))
    predictive = Predictive(model, guide=fit.guide, params=fit.params, num_samples=10)
    for draws in (fit.sample(KEY), fit.predict(KEY), predictive(KEY)):
        np.testing.assert_allclose(draws["variance"], 25, rtol=0.01)


@pytest.mark.slow
def test_row_17_arviz_works_with_its_defaults(fitted, grouped):
    def pooled(x, y):
        slope = numpyro.sample("slope", dist.Normal(0, 5))
        with numpyro.plate("rows", len(x)):
            numpyro.sample("y", dist.Normal(slope * x, 2), obs=y)

    matplotlib.use("agg")
    idata = grouped.fit.to_arviz(posterior_predictive=True, return_sites=["effect"])
    assert idata["posterior"]["effect"].dims == ("chain", "draw", "groups")
    assert idata["log_likelihood"]["y"].dims == ("chain", "draw", "rows")
    assert "effect[5]" in az.summary(idata).index
    other = fitted(pooled, grouped.x, grouped.y).to_arviz()
    az.loo(other)
    assert az.compare({"pooled": other, "grouped": idata}).index[0] == "grouped"
    (az.plot_ppc if az.__version__ < "1" else az.plot_ppc_dist)(idata)
    az.plot_forest(idata)
    az.plot_trace(other)
