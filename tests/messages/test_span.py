"""Conjugacy is read from a family's statistics and a factor's own density.

A claim of conjugacy says that the density is affine in T(x). So the expectation, given
T(x) for m, must be the density at x, which is checked far into the tails.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax.scipy.special import gammaln, logit, xlog1py, xlogy
from numpyro.distributions import biject_to, constraints, transforms

from cvi import families
from cvi.graph.read.reader import read
from cvi.messages.beliefs import LOG, Belief, Form
from cvi.messages.expected import expect
from tests.messages import families as own

Y, COUNTS = np.array([0.3, 0.9, 0.6]), np.array([2, 0, 1])
SCOPE = {
    **vars(dist),
    **{name: getattr(jnp, name) for name in ("exp", "log", "log1p", "sqrt", "where")},
    **{"jax": jax, "jnp": jnp, "np": np, "transforms": transforms},
    **{"gammaln": gammaln, "logit": logit, "xlogy": xlogy, "xlog1py": xlog1py},
    **{"beta_prime": own.beta_prime, "mapped": own.mapped},
}
SUPPORTS = {
    "real": constraints.real,
    "positive": constraints.positive,
    "unit": constraints.unit_interval,
    "above one": constraints.greater_than(1.0),
    "circle": constraints.circular,
}


@dataclass(frozen=True)
class Written(own.Family):
    """Only the statistics, which are all that conjugacy depends on."""

    domain: str
    source: str

    log_partition = contains = distribution = None

    @property
    def support(self):
        return SUPPORTS[self.domain]

    def statistics(self, x):
        return jnp.stack(eval(f"[{self.source}]", SCOPE | {"x": x}), -1)

    def initial(self):
        return np.zeros(jax.eval_shape(self.statistics, 0.5).shape)


def is_conjugate(family, source, shape=()):
    """Plan a factor that is a log density, or a distribution and its value."""

    def model(y, n, k):
        event = shape[len(shape) - family.event_dim :]
        flat = dist.ImproperUniform(family.support, shape[: -len(event) or None], event)
        x = numpyro.sample("x", flat)
        found = eval(source, SCOPE | {"x": x, "y": y, "n": n, "k": k})
        if isinstance(found, tuple):
            numpyro.sample("y", found[0], obs=found[1])
        else:
            numpyro.factor("y", found)

    reading = read(model, (Y, COUNTS, 1.7), {})
    graph, form = reading.build(), Form(family, shape)
    term = expect(graph, graph.factors["y"], {"x": form})
    if not term.is_conjugate("x"):
        return False
    transform = biject_to(family.support)
    noise = np.random.default_rng(0).uniform(
        -5, 5, (20, *transform.inverse_shape(shape))
    )

    def both(free):
        x = transform(free)
        m = family.statistics(x)
        density = graph.log_density([term.factor], reading.data, {"x": x})
        return term(reading.data, {}, {"x": (m, m)}), density

    expected, density = jax.jit(jax.vmap(both))(noise)
    assert np.isfinite(density).all()
    np.testing.assert_allclose(expected, density, 1e-9, 1e-9)
    return True


GAMMA = Written("positive", "-2 * x, log(x) + 1")
GIG = Written("positive", "x**-1, log(x), x")
LOG_NORMAL = Written("positive", "log(x), log(x) * log(x)")
NORMAL = Written("real", "-(x**2) / 2, x")
BETA = Written("unit", "log1p(-x), log(x)")
BETA_PRIME = Written("positive", "log(x / (1 + x)), log(1 / (x + 1))")
PARETO = Written("above one", "log(x)")
CONJUGATE = [
    (PARETO, "Uniform(0.0, x), y"),
    (PARETO, "Uniform(-x, x), y"),
    (PARETO, "Uniform(0.0, k * x), y"),
    (PARETO, "Uniform(0.0, x).mask(n > 0), where(n > 0, y, jnp.nan)"),
    (PARETO, "Pareto(1.0, k), x"),
    (PARETO, "where(y > x, -jnp.inf, -log(x))"),
    (Written("unit", "log(x)"), "Pareto(x, k), 1 + y"),
    (LOG_NORMAL, "LogNormal(y, k), x"),
    (LOG_NORMAL, "LogNormal(log(x), k), y"),
    (LOG_NORMAL, "Normal(log(y * x), k), y"),
    (LOG_NORMAL, "Normal(jnp.log10(x**2), k), y"),
    (GIG, "Normal(0.0, sqrt(x)), y"),
    (GIG, "Normal(k * x, sqrt(x)), y"),
    (GIG, "InverseGamma(k, 2.0), x"),
    (GIG, "Levy(0.0, k), x"),
    (GIG, "-((x - y) ** 2) / (2 * y**2 * x)"),
    (GAMMA, "Pareto(y / 2, x), y"),
    (GAMMA, "Laplace(k, 1 / x), y"),
    (GAMMA, "Weibull(x ** (-1 / 3), 3.0), y"),
    (GAMMA, "Weibull(x ** (-1 / k), k), y"),
    (GAMMA, "Gompertz(x, k), y"),
    (GAMMA, "Kumaraswamy(k, x), y"),
    (GAMMA, "Poisson(x * n).log_prob(n).sum()"),
    (GAMMA, "Poisson(exp(log(x) + y)), n"),
    (GAMMA, "Exponential(x).mask(n > 0), y"),
    (families.Gamma(), "Pareto(y / 2, x), y"),
    (families.Beta(), "NegativeBinomialProbs(k, x), n"),
    (BETA, "NegativeBinomialProbs(k, 1 - x), n"),
    (BETA, "Beta(k, y).log_prob(x)"),
    (BETA, "Binomial(3, x).log_prob(n)"),
    (BETA, "Geometric(x).log_prob(n)"),
    (BETA, "Binomial(3, logits=logit(x)), n"),
    (BETA, "log(where(n > 0, x, 1 - x) * y)"),
    (BETA, "log(x - 2 * x**2 + x**3)"),
    (BETA_PRIME, "beta_prime(k, 3.0), x"),
    (BETA_PRIME, "Bernoulli(x / (1 + x)), n > 0"),
    (BETA_PRIME, "NegativeBinomialProbs(k, x / (1 + x)), n"),
    (BETA_PRIME, "GammaPoisson(k, x), n"),
    (NORMAL, "Normal(k * x + y, y), n"),
    (NORMAL, "x * (y - x / 2)"),
    (Written("positive", "x * x"), "HalfNormal(y), x"),
    (Written("positive", "x, x**2"), "TruncatedNormal(k, 2.0, low=0.0), x"),
    (Written("positive", "log(x), x**2"), "Normal(k, 1 / x), y"),
    (Written("positive", "log(x), x**-2.0"), "Weibull(x, 2.0), y"),
    (Written("real", "jnp.abs(x)"), "Laplace(0.0, k), x"),
    (Written("real", "(x - 1) ** 2"), "Normal(1.0, k).log_prob(x)"),
    (Written("real", "x, exp(x)"), "Poisson(exp(x + y)), n"),
    (Written("real", "x, jax.nn.softplus(x)"), "Bernoulli(logits=x), n > 0"),
    (Written("real", "x, log(1 + exp(-x))"), "Bernoulli(jax.nn.sigmoid(x)), n > 0"),
    (Written("real", "log(1 + x**2)"), "Cauchy(0.0, 1.0), x"),
    (Written("positive", "x, gammaln(x)"), "Gamma(x, k), y"),
    (Written("circle", "jnp.sin(x), jnp.cos(x)"), "k * jnp.cos(y - x)"),
]
NEAR_MISSES = [
    (GAMMA, "log(x + 1e-12)"),
    (GAMMA, "x**1.000000001"),
    (GAMMA, "x + 1e-30 * x**2"),
    (GAMMA, "x**k"),
    (GAMMA, "log(x + y)"),
    (GAMMA, "-jnp.minimum(x, 1e9)"),
    (GAMMA, "-jnp.abs(x - 1e-9)"),
    (GAMMA, "-jnp.maximum(x, y)"),
    (GAMMA, "where(x > 1e6, 0.0, -x)"),
    (GAMMA, "where(x > y, -2 * x, -x)"),
    (GAMMA, "where(jax.nn.relu(x - 5) ** 2 > 0, -2 * x, -x)"),
    (GAMMA, "-jnp.round(x, 9)"),
    (GAMMA, "-x.astype(jnp.float16)"),
    (GAMMA, "Uniform(0.0, x), y"),
    (GAMMA, "Poisson(x + 1e-9), n"),
    (GAMMA, "TruncatedNormal(0.0, x**-0.5, low=0.1), y"),
    (PARETO, "where(y > x, -1e9, -log(x))"),
    (PARETO, "where(y < x + 1 / x, -log(x), -jnp.inf)"),
    (PARETO, "Uniform(0.0, x + 1), y"),
    (BETA, "Bernoulli(0.999999 * x), n > 0"),
    (BETA, "log(jnp.clip(x, 1e-12, 1))"),
    (NORMAL, "sqrt(x**2)"),
    (NORMAL, "sqrt(x) * sqrt(x)"),
    (NORMAL, "exp(log(x))"),
    (NORMAL, "TruncatedNormal(x, 1.0, low=0.0), y"),
    (LOG_NORMAL, "Normal(log1p(x), k), y"),
    (Written("real", "(x - 1) ** 2"), "Normal(y, k).log_prob(x)"),
    (Written("positive", "log(x), jnp.minimum(x, 1e9)"), "Poisson(x), n"),
    (Written("positive", "log(x + 1e-12), x"), "Poisson(x), n"),
    (Written("positive", "log(x) + jnp.floor(x / 1e9), x"), "Poisson(x), n"),
]
ARRAYS = [
    (GAMMA, "Laplace(0.0, (1 / x)[n]), y", (3,), True),
    (GIG, "Normal(k * x[n], sqrt(x)[n]), y", (3,), True),
    (LOG_NORMAL, "Normal(log(x)[:, None], k), y", (2,), True),
    (BETA, "NegativeBinomialProbs(k, x[n]).log_prob(n).sum()", (3,), True),
    (GAMMA, "Weibull(k, 1.0).mask(n > 0), x", (3,), True),
    (PARETO, "Uniform(0.0, x[n]), y", (3,), True),
    (PARETO, "Uniform(0, x), y", (3,), True),
    (GAMMA, "Weibull(x**-0.5, 2.0), y", (3,), True),
    (NORMAL, "x * x[::-1]", (3,), False),
    (NORMAL, "x * x[n]", (3,), False),
    (NORMAL, "x * x[:, None]", (3,), False),
    (NORMAL, "-(x.sum() ** 2)", (3,), False),
    (own.Dirichlet(3), "Multinomial(3, x), n", (2, 3), True),
    (own.Dirichlet(3), "Dirichlet(y).log_prob(x)", (3,), True),
    (own.Dirichlet(3), "log1p(-x[0])", (3,), False),
    (own.Bivariate(), "Normal(x[0] + y * x[1], k), n", (2,), True),
    (own.Bivariate(), "Normal(jnp.outer(y, y[:2]) @ x, k), n", (2,), True),
    (own.Bivariate(), "y * x[:, 0] * x[:, 1]", (3, 2), True),
    (own.Bivariate(), "x[0] ** 2 * x[1]", (2,), False),
    (own.Bivariate(), "x[0, 0] * x[1, 1]", (2, 2), False),
]


def label(value):
    return getattr(value, "source", None)


@pytest.mark.parametrize("family, source", CONJUGATE, ids=label)
def test_densities_that_are_affine_in_the_statistics(x64, family, source):
    assert is_conjugate(family, source)


@pytest.mark.parametrize("family, source", NEAR_MISSES, ids=label)
def test_near_misses(x64, family, source):
    assert not is_conjugate(family, source)


@pytest.mark.parametrize("family, source, shape, conjugate", ARRAYS, ids=label)
def test_plates_and_vectors(x64, family, source, shape, conjugate):
    assert is_conjugate(family, source, shape) == conjugate


entries = st.floats(-3, 3).map(lambda x: round(x, 3))
rows = st.tuples(entries, entries, entries)


@settings(max_examples=20)
@given(st.tuples(rows, rows, rows), rows)
def test_moments_do_not_depend_on_an_affine_map_of_the_statistics(matrix, shift):
    assume(abs(np.linalg.det(matrix)) > 0.1)
    m = np.array([2.0, -0.4, 0.9])
    with jax.enable_x64(True):
        form = Form(
            own.Mixed(Written("positive", "1 / x, log(x), x"), matrix, shift), (1,)
        )
        belief = Belief(form, m[None], (np.array(matrix) @ m + shift)[None])
        moments = [belief.moment(statistic)[0] for statistic in (-1.0, LOG, 1.0)]
        assert not form.is_sufficient(2.0)
    np.testing.assert_allclose(moments, m, atol=1e-10)
