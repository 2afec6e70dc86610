import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer import Predictive

from tests.tiers import tiered

KEY, N = jax.random.key(1), 4000
Y = np.array([3.0, 4.0, 5.0, 4.5, 6.0])


@pytest.mark.parametrize("double", tiered([False, True], quick=[False]))
def test_guide_describes_the_same_distribution(grouped, double):
    fit, x, group = grouped.fit, np.zeros(2), np.array([5, 6])
    with jax.enable_x64(double):
        sites = ["slope", "tau", "effect", "y"]
        predictive = Predictive(
            grouped.model,
            guide=fit.guide,
            params=fit.params,
            num_samples=N,
            return_sites=sites,
        )
        found = jax.device_get(predictive(KEY, x.copy(), group.copy(), 7))
    expected = fit.predict(KEY, x, group, 7, num_samples=N)
    for name in sites:
        assert found[name].dtype == (np.float64 if double else np.float32)
        sd = expected[name].std(0)
        assert np.all(np.abs(found[name].mean(0) - expected[name].mean(0)) < 0.1 * sd)
        np.testing.assert_allclose(found[name].std(0), sd, rtol=0.08)


def test_an_index_past_the_end_is_refused(grouped):
    fit, arguments = grouped.fit, (np.zeros(2), np.array([0, 6]), 6)
    with pytest.raises(ValueError, match="index 6"):
        fit.predict(KEY, *arguments)
    with pytest.raises(ValueError, match="index 6"):
        Predictive(grouped.model, guide=fit.guide, num_samples=2)(KEY, *arguments)


def test_fewer_groups_keep_the_leading_ones(grouped):
    found = grouped.fit.predict(
        KEY, np.zeros(1), np.array([1]), 3, return_sites="effect"
    )
    assert list(found) == ["effect"]
    np.testing.assert_array_equal(
        found["effect"], grouped.fit.sample(KEY)["effect"][:, :3]
    )


def scanned(length, y=None):
    def step(last, now):
        x = numpyro.sample("x", dist.Normal(last, 1))
        numpyro.sample("y", dist.Normal(x, 0.5), obs=now)
        return x, None

    scan(step, 0.0, y, length=length)


def walk(length, y=None):
    x = numpyro.sample("x", dist.GaussianRandomWalk(1.0, length))
    numpyro.sample("y", dist.Normal(x, 0.5), obs=y)


def summed(length, y=None):
    with numpyro.plate("time", length):
        x = numpyro.deterministic("x", jnp.cumsum(numpyro.sample("z", dist.Normal())))
        numpyro.sample("y", dist.Normal(x, 0.5), obs=y)


def process(length, y=None):
    time = np.arange(length) + 1.0
    prior = dist.MultivariateNormal(0.0, np.minimum.outer(time, time))
    numpyro.sample("y", dist.Normal(numpyro.sample("x", prior), 0.5), obs=y)


@pytest.mark.parametrize(
    "model", tiered([scanned, walk, summed, process], quick=[scanned, process])
)
def test_a_longer_series_is_a_forecast(fitted, model):
    fit = fitted(model, 5, Y)
    x = fit.predict(KEY, 8, num_samples=N)["x"]
    np.testing.assert_allclose(x[:, :5], fit.sample(KEY, N)["x"], atol=1e-12)
    steps = np.diff(x[:, 4:])
    np.testing.assert_allclose(steps.mean(0), 0, atol=0.06)
    np.testing.assert_allclose(np.cov(steps.T), np.eye(3), atol=0.08)
    np.testing.assert_allclose(fit.predict(KEY, 3, num_samples=N)["x"], x[:, :3])


@pytest.mark.slow
def test_a_plate_grows_inside_a_scan(fitted):
    def model(units, y=None):
        def step(last, now):
            with numpyro.plate("units", units):
                x = numpyro.sample("x", dist.Normal(last, 1))
                numpyro.sample("y", dist.Normal(x, 0.5), obs=now)
            return x, None

        scan(step, jnp.zeros(units), y, length=5)

    fit = fitted(model, 2, np.c_[Y, -Y])
    x = fit.predict(KEY, 3, num_samples=N)["x"]
    np.testing.assert_array_equal(x[..., :2], fit.sample(KEY, N)["x"])
    np.testing.assert_allclose(x[..., 2].var(0), [1, 2, 3, 4, 5], rtol=0.1)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_an_autoregression_conditioned_on_its_past_forecasts_paths(fitted):
    def model(y, future=0):
        drift = numpyro.sample("drift", dist.Normal(0, 0.01))

        def step(last, _):
            return numpyro.sample("y", dist.Normal(last + drift, 1)), None

        with handlers.condition(data={"y": y}):
            scan(step, 0.0, None, length=len(y) + future)

    fit = fitted(model, Y)
    with pytest.warns(UserWarning, match="observed values"):
        fit.predict(KEY, Y)
    predictive = Predictive(model, guide=fit.guide, num_samples=2)
    for call in (predictive, jax.jit(predictive, static_argnames="future")):
        assert call(KEY, jnp.array(Y), future=3)["y"].shape == (2, 8)
    y = fit.predict(KEY, Y, future=3, num_samples=N)["y"]
    np.testing.assert_allclose(y.mean(0), [0, *Y, 6, 6], atol=0.12)
    expected = np.minimum.outer([1, 2, 3], [1, 2, 3])
    np.testing.assert_allclose(np.cov(y[:, 5:].T), expected, atol=0.2)


@pytest.mark.parametrize("plated", tiered([True, False], quick=[True]))
def test_row_latents_are_kept_only_for_their_own_rows(fitted, plated):
    def model(x, y=None):
        with numpyro.plate_stack("rows", [len(x)] * plated):
            noise = numpyro.sample("noise", dist.Normal(jnp.zeros(len(x)), 1))
            numpyro.sample("y", dist.Normal(x + noise, 0.1), obs=y)

    x = np.arange(5.0)
    fit = fitted(model, x, Y)
    noise = fit.sample(KEY)["noise"]
    np.testing.assert_array_equal(fit.predict(KEY, x)["noise"], noise)
    np.testing.assert_array_equal(
        fit.predict(KEY, np.arange(7.0))["noise"][:, :5], noise
    )
    with pytest.warns(UserWarning, match="'noise'.*'x' has changed"):
        same_size = fit.predict(KEY, x + 1)["noise"]
    for fresh in (same_size, fit.predict(KEY, np.ones(7))["noise"]):
        np.testing.assert_allclose(fresh.mean(0), 0, atol=0.12)
        np.testing.assert_allclose(fresh.std(0), 1, atol=0.1)


@pytest.mark.slow
def test_coefficients_in_a_plate_of_outputs_are_kept(fitted):
    def model(x, y=None):
        with numpyro.plate("outputs", 2):
            slope = numpyro.sample("slope", dist.Normal(0, 5))
            with numpyro.plate("rows", len(x)):
                numpyro.sample("y", dist.Normal(x[:, None] * slope, 1), obs=y)

    fit = fitted(model, np.arange(5.0), np.c_[Y, -Y])
    np.testing.assert_array_equal(
        fit.predict(KEY, Y)["slope"], fit.sample(KEY)["slope"]
    )


def test_a_constrained_vector_cannot_grow(fitted):
    def model(size, y=None):
        effect = numpyro.sample("effect", dist.ZeroSumNormal(1.0, (size,)))
        numpyro.sample("y", dist.Normal(effect, 1), obs=y)

    with pytest.raises(ValueError, match="'effect' was fitted with shape"):
        fitted(model, 5, Y).predict(KEY, 6)


@pytest.mark.slow
def test_obs_mask_never_returns_the_data(fitted):
    def model(y):
        m = numpyro.sample("m", dist.Normal(0, 5))
        with numpyro.plate("rows", 5):
            numpyro.sample("y", dist.Normal(m, 1), obs=y, obs_mask=Y > 3)

    with pytest.warns(UserWarning, match="observed values"):
        assert np.all(fitted(model, Y).predict(KEY, Y)["y"].std(0) > 0.9)


@pytest.mark.filterwarnings("ignore:subsample_size does not match")
@pytest.mark.slow
def test_guide_gives_a_subsampled_plate_all_its_rows(fitted):
    def model(y=None):
        with numpyro.plate("rows", 5, subsample_size=2) as rows:
            z = numpyro.sample("z", dist.Normal(0, 10))
            numpyro.sample("y", dist.Normal(z, 0.1), obs=y if y is None else y[rows])

    y = Predictive(model, guide=fitted(model, Y).guide, num_samples=100)(KEY)["y"]
    np.testing.assert_allclose(y.mean(0), Y, atol=0.1)


@pytest.mark.slow
def test_captured_data_survive_both_precisions(fitted):
    x = np.linspace(0.1, 1, 5)

    def model(y=None):
        mu = numpyro.deterministic("mu", numpyro.sample("m", dist.Normal()) * x)
        numpyro.sample("y", dist.Normal(mu, 1), obs=y)

    fit = fitted(model, Y)
    for _ in range(2):
        found = fit.predict(KEY)
        np.testing.assert_allclose(found["mu"], found["m"][:, None] * x, rtol=1e-13)
        y = Predictive(model, guide=fit.guide, num_samples=1000)(KEY)["y"]
        np.testing.assert_allclose(y.mean(0), found["mu"].mean(0), atol=0.15)
