import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from scipy import stats

Y = np.random.default_rng(0).normal(size=(8, 2))
MASK = np.array([1, 1, 0, 1, 0, 1, 1, 1], bool)


def values(idata, group, name):
    return idata[group][name].values[0]


def test_groups_are_paired_and_named(grouped):
    fit, key = grouped.fit, jax.random.key(0)
    idata = fit.to_arviz(
        prior=True,
        prior_predictive=True,
        posterior_predictive=True,
        coords={"groups": list("abcdef")},
        dims={"x": ["rows"]},
    )
    mu = values(idata, "posterior", "mu")
    np.testing.assert_array_equal(mu, fit.sample(key)["mu"])
    expected = stats.norm(mu, 0.5).logpdf(grouped.y)
    np.testing.assert_allclose(values(idata, "log_likelihood", "y"), expected)
    noise = values(idata, "posterior_predictive", "y") - mu
    assert noise.std() == pytest.approx(0.5, abs=0.005)
    noise = values(idata, "prior_predictive", "y") - values(idata, "prior", "mu")
    assert noise.std() == pytest.approx(0.5, abs=0.005)
    assert values(idata, "prior", "slope").std() == pytest.approx(5, rel=0.1)
    assert idata["posterior"]["effect"].sel(groups="f").mean() > 2
    assert idata["posterior"]["mu"].dims == ("chain", "draw", "rows")
    np.testing.assert_array_equal(idata["observed_data"]["y"], grouped.y)
    assert set(idata["constant_data"].data_vars) == {"x", "group"}
    assert idata["constant_data"]["x"].dims == ("rows",)
    assert idata.attrs["verdict"] == idata["posterior"].attrs["verdict"] == "good"


def test_wrong_labels_are_refused(grouped):
    with pytest.raises(ValueError, match="'groups' 2 labels"):
        grouped.fit.to_arviz(coords={"groups": ["a", "b"]})
    with pytest.raises(ValueError, match="'efect'"):
        grouped.fit.to_arviz(dims={"efect": ["a"]})
    with pytest.raises(ValueError, match="'effect' the axes"):
        grouped.fit.to_arviz(dims={"effect": ["a", "b"]})


def test_netcdf_round_trip(grouped, tmp_path):
    idata = grouped.fit.to_arviz()
    idata.to_netcdf(str(tmp_path / "fit.nc"))
    back = az.from_netcdf(str(tmp_path / "fit.nc"))
    assert back["posterior"].attrs["verdict"] == "good"
    np.testing.assert_array_equal(back["posterior"]["tau"], idata["posterior"]["tau"])


def every_kind(y, mask):
    m = numpyro.sample("m", dist.Normal(0, 1))
    normal = dist.Normal(m, 1)
    numpyro.factor("penalty", -(m**2))
    with numpyro.plate("rows", 8):
        pairs = normal.expand([2]).to_event(1)
        numpyro.sample("event", pairs, obs=y, infer={"event_dims": ["side"]})
        with handlers.mask(mask=mask):
            numpyro.sample("masked", normal, obs=jax.numpy.where(mask, y[:, 0], np.nan))
        with handlers.scale(scale=0.5):
            numpyro.sample("scaled", normal, obs=y[:, 0])
        numpyro.sample("gappy", normal, obs=y[:, 0], obs_mask=mask)
    numpyro.sample("unplated", normal, obs=y[:, 0])

    def step(last, now):
        return numpyro.sample("series", dist.Normal(m + last, 1), obs=now), None

    scan(step, 0.0, y[:, 0])


@pytest.mark.slow
def test_log_likelihood_is_by_observation(fitted):
    idata = fitted(every_kind, Y, MASK).to_arviz(posterior_predictive=True)
    m = values(idata, "posterior", "m")[:, None]
    first, second = (stats.norm(m).logpdf(column) for column in Y.T)
    expected = {
        "event": first + second,
        "masked": first[:, MASK],
        "scaled": first / 2,
        "gappy_observed": first[:, MASK],
        "unplated": first,
        "series": stats.norm(m).logpdf(np.diff(Y[:, 0], prepend=0)),
    }
    assert list(idata["log_likelihood"].data_vars) == list(expected)
    for name, truth in expected.items():
        np.testing.assert_allclose(values(idata, "log_likelihood", name), truth)
        replicas = values(idata, "posterior_predictive", name)
        assert replicas.shape[1:] == idata["observed_data"][name].shape
        assert np.all(replicas.std(0) > 0.9)
    assert idata["observed_data"]["event"].dims == ("rows", "side")
    np.testing.assert_array_equal(idata["observed_data"]["masked"], Y[MASK, 0])
    assert list(idata["observed_data"]["masked_row"]) == list(np.flatnonzero(MASK))
    az.loo(idata, var_name="masked")


def test_a_subsampled_plate_exports_every_row(fitted):
    def model(y):
        m = numpyro.sample("m", dist.Normal(0, 1))
        with numpyro.plate("rows", 8, subsample_size=3) as rows:
            numpyro.sample("y", dist.Normal(m, 1), obs=y[rows])

    y = Y[:, 0].copy()
    fit = fitted(model, y)
    y += 100  # The fit has its own copy.
    idata = fit.to_arviz(posterior_predictive=True)
    expected = stats.norm(values(idata, "posterior", "m")[:, None]).logpdf(Y[:, 0])
    np.testing.assert_allclose(values(idata, "log_likelihood", "y"), expected)
    assert values(idata, "posterior_predictive", "y").shape == (1000, 8)


def test_an_improper_prior_has_no_draws(fitted):
    def model(y):
        m = numpyro.sample("m", dist.ImproperUniform(dist.constraints.real, (), ()))
        numpyro.sample("y", dist.Normal(m, 1), obs=y)

    with pytest.raises(ValueError, match="'m' is improper"):
        fitted(model, Y[:, 0]).to_arviz(prior=True)
