"""Legal models of unusual kinds, fitted whole and held against a known answer."""

from dataclasses import dataclass
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.experimental.ode import odeint
from numpyro.contrib.control_flow import scan
from numpyro.infer import (
    SVI,
    Predictive,
    RenyiELBO,
    Trace_ELBO,
    TraceGraph_ELBO,
    TraceMeanField_ELBO,
)
from scipy import special, stats

import cvi

pytestmark = pytest.mark.slow
KEY = jax.random.key(0)
X = np.linspace(-1, 2, 12)
Y = 1.5 * X + np.random.default_rng(0).normal(size=12)


def fit(model, *args, **options):
    result = cvi.CVI(model, progress_bar=False, **options).run(KEY, *args)
    assert result.diagnostics.verdict in ("exact", "good")
    return result


def assert_moments(draws, mean, sd):
    assert np.all(np.abs(np.mean(draws, 0) - mean) < 0.15 * sd)
    np.testing.assert_allclose(np.std(draws, 0), sd, 0.12)


def on_grid(log_density, low, high):
    x = np.linspace(low, high, 801)[1:-1]
    weights = special.softmax(log_density(x[:, None]))
    return weights @ x, np.sqrt(weights @ (x - weights @ x) ** 2)


def slope(x, y):
    precision = 1 + x @ x
    return x @ y / precision, precision**-0.5


def line(x, y=None):
    numpyro.sample("y", dist.Normal(numpyro.sample("w", dist.Normal()) * x), obs=y)


def test_a_support_with_a_map_of_its_own_holds_in_a_block():
    def model(y):
        flat = dist.ImproperUniform(dist.constraints.softplus_positive, (), ())
        numpyro.sample("y", dist.Normal(numpyro.sample("level", flat)), obs=y)

    draws = fit(model, Y + 5, blocks=[("level",)]).sample(KEY, 4000)["level"]
    assert_moments(draws, Y.mean() + 5, 12**-0.5)


def test_a_reversed_scan_is_drawn_as_numpyro_substitutes_it():
    def model(y=None):
        def step(_, y):
            x = numpyro.sample("x", dist.Normal())
            numpyro.sample("y", dist.Normal(x), obs=y)
            return None, None

        scan(step, None, y, length=3, reverse=True)

    y = np.array([-6.0, 0.0, 8.0])
    result = fit(model, y)
    by_guide = Predictive(model, guide=result.guide, num_samples=2000)(KEY)
    by_draws = Predictive(model, result.sample(KEY, 2000))(KEY)
    for found in (by_guide, by_draws, result.predict(KEY, num_samples=2000)):
        assert_moments(found["y"], y / 2, 1.5**0.5)


def test_a_latent_in_a_scan_may_be_bounded_by_the_one_before():
    def model():
        def step(before, _):
            return (numpyro.sample("x", dist.Uniform(0, before)),) * 2

        scan(step, 1.0, None, length=3)

    steps = np.arange(1, 4)
    truth = 0.5**steps, np.sqrt(3.0**-steps - 4.0**-steps)
    assert_moments(fit(model).sample(KEY, 4000)["x"], *truth)


@pytest.mark.parametrize(
    "pick",
    [
        lambda z, group: z.at[group].get(mode="fill", fill_value=0),
        lambda z, group: jnp.where(group < 2, jnp.take(z, group), 0),
    ],
)
def test_rows_that_read_no_label_still_count(pick):
    def model(group, y):
        mu = numpyro.sample("mu", dist.Normal(0, 10))
        z = numpyro.sample("z", dist.Bernoulli(0.5).expand([2]))
        numpyro.sample("y", dist.Normal(mu + 5 * pick(z, group)), obs=y)

    def log_density(mu):
        means = [mu + 5 * np.r_[z, 0][group] for z in product((0, 1), repeat=2)]
        states = stats.norm.logpdf(y, means).sum(2)
        return special.logsumexp(states, 0) - mu[:, 0] ** 2 / 200

    group = np.repeat([0, 1, 2], [4, 4, 24])
    y = np.random.default_rng(2).normal(np.array([6, 1, 1.5])[group])
    draws = fit(model, group, y).sample(KEY, 4000)["mu"]
    assert_moments(draws, *on_grid(log_density, -2, 5))


def test_states_may_be_the_int32_carry_of_a_scan():
    moves = np.array([[0.9, 0.1], [0.2, 0.8]])

    def model(y=None):
        mu = numpyro.sample("mu", dist.Normal())

        def step(before, y):
            z = numpyro.sample("z", dist.Categorical(jnp.asarray(moves)[before]))
            numpyro.sample("y", dist.Normal(mu + 9 * z), obs=y)
            return z, None

        scan(step, jnp.int32(0), y, length=6)

    z = np.array([0, 1, 1, 0, 0, 1])
    result = fit(model, 9 * z + X[:6])
    assert_moments(result.sample(KEY, 4000)["mu"], *slope(np.ones(6), X[:6]))
    assert np.all(result.predict(KEY, num_samples=50)["z"] == z)


def test_a_function_with_a_reverse_rule_alone_may_follow_a_predictor():
    def model(t, y):
        effects = numpyro.sample("effects", dist.Normal(1, 0.9).expand([9]))
        rate = numpyro.deterministic("rate", effects.mean())
        curve = odeint(lambda u, _, k: -k * u, 1.0, t, rate)
        numpyro.sample("y", dist.Normal(curve, 0.05), obs=y)

    def log_density(rate):
        fits = stats.norm.logpdf(y, np.exp(-rate * t), 0.05).sum(1)
        return fits + stats.norm.logpdf(rate[:, 0], 1, 0.3)

    t = np.linspace(0, 3, 10)
    y = np.random.default_rng(3).normal(np.exp(-0.7 * t), 0.05)
    draws = fit(model, t, y).sample(KEY, 4000)["rate"]
    assert_moments(draws, *on_grid(log_density, 0, 2))


def test_a_function_with_no_reverse_rule_is_named():
    def model():
        x = numpyro.sample("x", dist.LogNormal())
        halved = jax.lax.while_loop(lambda x: x > 1, lambda x: x / 2, x)
        numpyro.sample("y", dist.Normal(halved), obs=0.0)

    with pytest.raises(ValueError, match=r"Site 'y' .* gradient .* while_loop"):
        fit(model)


def test_a_float32_callback_is_fitted_and_predicted():
    def model(x, y=None):
        line(jax.pure_callback(np.tanh, jax.ShapeDtypeStruct(x.shape, "f4"), x), y)

    result, (mean, sd) = fit(model, X, Y), slope(np.tanh(X), Y)
    assert_moments(result.sample(KEY, 4000)["w"], mean, sd)
    new = result.predict(KEY, np.array([9.0]), num_samples=4000)["y"]
    assert_moments(new, mean, np.hypot(sd, 1))


def test_complex_observations_are_fitted_whole():
    class ComplexNormal(dist.Distribution):
        support, pytree_data_fields = dist.constraints.complex, ("loc",)

        def __init__(self, loc):
            self.loc = loc
            super().__init__(jnp.shape(loc))

        def log_prob(self, value):
            return -(jnp.abs(value - self.loc) ** 2) / 2

    def model(y):
        w = numpyro.sample("w", dist.Normal())
        numpyro.sample("y", ComplexNormal(w * X * (1 + 1j)), obs=y)

    draws = fit(model, Y + 1j * (Y + 1)).sample(KEY, 4000)["w"]
    assert_moments(draws, *slope(np.r_[X, X], np.r_[Y, Y + 1]))


def test_a_deterministic_site_draws_fresh_noise():
    def model(x, y):
        line(x, y)
        numpyro.deterministic("noise", jax.random.normal(numpyro.prng_key()))

    assert_moments(fit(model, X, Y).sample(KEY, 4000)["noise"], 0, 1)


@pytest.mark.parametrize(
    "loss", [Trace_ELBO, TraceGraph_ELBO, TraceMeanField_ELBO, RenyiELBO]
)
def test_every_stock_loss_takes_the_step_with_a_key_among_the_data(loss):
    def model(key, x, y):
        noise = jax.random.normal(key, x.shape, jnp.float32)
        w = numpyro.sample("w", dist.Normal())
        with numpyro.plate("row", len(y)):
            numpyro.sample("y", dist.Normal(w * (x + noise)), obs=y)

    guide, key = cvi.AutoCVI(model), jax.random.key(4)
    svi = SVI(model, guide, cvi.NaturalGradient(), loss())
    params = svi.run(KEY, 3, key, X.copy(), Y.copy(), progress_bar=False).params
    draws = guide.sample_posterior(KEY, params, sample_shape=(4000,))["w"]
    assert_moments(draws, *slope(X + np.array(jax.random.normal(key, X.shape)), Y))


@dataclass(frozen=True)
class Exponential(cvi.families.Family):
    support = dist.constraints.positive

    def statistics(self, x):
        return x[..., None]

    def log_partition(self, eta):
        return -jnp.log(-eta[..., 0])

    def contains(self, eta):
        return eta[..., 0] < 0

    def distribution(self, eta):
        return dist.Exponential(-eta[..., 0])

    def initial(self):
        return np.array([-1.0])


@pytest.mark.parametrize(
    "method, slip",
    [
        # The first is right at the initial member, and nowhere else.
        ("log_partition", lambda self, eta: -2 * jnp.log(-eta[..., 0])),
        ("statistics", lambda self, x: 2 * x[..., None]),
        ("distribution", lambda self, eta: dist.Exponential(-1 / eta[..., 0])),
        ("expectation", lambda self, eta: -eta),
        ("entropy", lambda self, eta: -jnp.log(-eta[..., 0])),
    ],
)
def test_a_family_whose_methods_disagree_is_refused(method, slip):
    def model():
        numpyro.sample("wait", dist.Exponential(3))

    slipped = type("Slipped", (Exponential,), {method: slip})
    with pytest.raises(ValueError, match=f"'wait' the family Slipped.*{method}"):
        fit(model, families={"wait": slipped})


def test_predictive_may_index_a_fitted_param_by_a_latent():
    def model(y=None):
        means = numpyro.param("means", jnp.array([-1.0, 1.0]))
        with numpyro.plate("row", 4):
            z = numpyro.sample("z", dist.Bernoulli(0.5))
            numpyro.sample("y", dist.Normal(means[z], 0.1), obs=y)

    y = np.array([-2.0, 3.0, 3.0, -2.0])
    result = cvi.CVI(model, progress_bar=False, num_starts=1).run(KEY, y)
    new = Predictive(model, guide=result.guide, params=result.params, num_samples=200)
    np.testing.assert_allclose(new(KEY)["y"].mean(0), y, atol=0.05)


def test_an_ode_with_one_positive_rate():
    times = np.linspace(0, 1, 20)
    y = np.exp(-times) + np.random.default_rng(0).normal(0, 0.1, 20)

    def model(y):
        rate = numpyro.sample("rate", dist.Gamma(2, 2))
        curve = odeint(lambda u, _, k: -k * u, 1.0, jnp.asarray(times), rate)
        numpyro.sample("y", dist.Normal(curve, 0.1), obs=y)

    rates = np.linspace(0.01, 3, 1000)
    rows = stats.norm(np.exp(-np.outer(rates, times)), 0.1).pdf(y)
    density = stats.gamma(2, scale=0.5).pdf(rates) * rows.prod(axis=1)
    evidence = np.log(np.trapezoid(density, rates))
    assert cvi.CVI(model).run(KEY, y).log_evidence == pytest.approx(evidence, abs=0.03)
