"""The effective draws of a summary's rows are those that the correction measured."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import cvi


def test_each_row_has_its_own(grouped):
    ess = grouped.fit.summary(["slope", "tau", "variance", "effect", "mu"]).ess
    derived = ess.index.str.startswith("mu")
    assert ess[~derived].min(skipna=False) == round(grouped.fit.diagnostics.ess)
    assert ess["variance"] == ess["tau"] and ess[~derived].nunique() > 1
    assert ess[derived].isna().all()
    assert grouped.fit.summary("variance").ess.to_dict() == {"variance": ess["tau"]}


def schools(y):
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("school", len(y)):
        theta = numpyro.sample("theta", dist.Normal(0, tau))
        numpyro.sample("y", dist.Normal(theta, 10), obs=y)


def ring(y):
    a, b = (numpyro.sample(name, dist.Normal(0.5, 1)) for name in "ab")
    c = numpyro.sample("c", dist.Normal(a, 3))
    numpyro.sample("y", dist.Normal(a**2 + b + 0.01 * c, 0.2), obs=y)


def genes(y):
    with numpyro.plate("gene", len(y)):
        rate = numpyro.sample("rate", dist.LogNormal(0, 1))
        shape = numpyro.sample("shape", dist.LogNormal(0, 1))
        numpyro.sample("y", dist.Weibull(rate, shape), obs=y)


def mixture(y):
    centres = numpyro.sample("centres", dist.Normal(np.array([-3.0, 3.0]), 1))
    with numpyro.plate("rows", len(y)):
        label = numpyro.sample("label", dist.Bernoulli(0.5))
        numpyro.sample("y", dist.Normal(centres[label], 1), obs=y)


def two_modes(y):
    x = numpyro.sample("x", dist.Normal(0.5, 3))
    numpyro.sample("y", dist.Normal(x**2, 0.5), obs=y)


def two_models(y):
    schools(y)
    numpyro.handlers.scope(ring, "ring")(1.0)


Y = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "y"),
    [
        (ring, 1.0),
        (genes, np.linspace(1, 3, 40)),
        (mixture, Y / 5),
        (two_modes, 9.0),
        (two_models, Y),
    ],
)
def test_the_fewest_are_those_of_the_verdict(fitted, model, y):
    fit = fitted(model, y)
    sites = [x for x in fit.sample(jax.random.key(0), 1) if x != "label"]
    ess = fit.summary(sites).ess
    assert ess.min(skipna=False) == pytest.approx(fit.diagnostics.ess, rel=0.01)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Verdict")
def test_an_uncorrected_fit_has_none(fitted):
    assert fitted(schools, Y, options={"correct": False}).summary().ess.isna().all()


@pytest.mark.accuracy
@pytest.mark.parametrize(("model", "y"), [(schools, Y), (ring, 1.0)])
def test_they_bound_the_scatter_of_a_median_between_runs(model, y):
    """Its standard error is √(π / 2) sd / √n for a Gaussian, and less if peaked."""
    method = cvi.CVI(model, progress_bar=False)
    runs = np.array([method.run(jax.random.key(i), y).summary() for i in range(30)])
    _, sd, _, _, _, ess = np.median(runs, axis=0).T
    assert np.all(runs[..., 2].std(axis=0) < 1.4 * sd * np.sqrt(np.pi / 2 / ess))
