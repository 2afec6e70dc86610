"""Every closed form, and every claim of conjugacy, is checked numerically."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cvi import families
from cvi.devices.compile import jit
from cvi.families.host import draw_members
from cvi.graph.read.reader import read
from cvi.messages.beliefs import Form
from cvi.messages.expected import expect
from tests.tiers import tiered

DRAWS = 40_000
INDEX, MASK = np.array([2, 0, 2]), np.array([True, False, True])
WEIGHTS = np.array([0.5, 1.5, 0.8])
MATRIX = np.array([[1.0, 0.4, 0.2], [0.4, 1.2, 0.3], [0.2, 0.3, 0.9]])
PRIORS = {
    "g": (lambda: dist.Gamma(1.0).expand([3]), families.Gamma()),
    "h": (lambda: dist.Gamma(1.0).expand([3]), families.InverseGamma()),
    "x": (lambda: dist.Normal().expand([3]), families.Normal()),
    "v": (lambda: dist.Normal().expand([3]), families.MultivariateNormal(3)),
    "u": (lambda: dist.Normal().expand([3, 3]), families.MultivariateNormal(3)),
    "p": (lambda: dist.Beta(1.0, 1.0).expand([3]), families.Beta()),
    "d": (lambda: dist.Dirichlet(jnp.ones(3)), families.Dirichlet(3)),
    "b": (lambda: dist.Bernoulli(0.5).expand([3]), families.Bernoulli()),
    "z": (
        lambda: dist.Categorical(jnp.ones(3) / 3).expand([3]),
        families.Categorical(3),
    ),
    "W": (lambda: dist.Wishart(5.0, MATRIX).expand([3]), families.Wishart(3)),
    "S": (lambda: dist.Wishart(5.0, MATRIX), families.InverseWishart(3)),
    "a": (lambda: dist.VonMises(0.0, 1.0).expand([3]), families.VonMises()),
}


def random_eta(form, rng):
    """Narrow members, so that the averages of their powers settle."""
    family, shape = form.family, form.batch_shape
    a = rng.uniform(30, 60, (*shape, 1))
    scaled = a * rng.uniform(0.7, 1.4, a.shape)
    rows, columns = np.tril_indices(3)
    packed = MATRIX[rows, columns] * np.where(rows == columns, 1, 2**0.5)
    return {
        families.Gamma: lambda: np.concatenate([a - 1, -scaled], -1),
        families.InverseGamma: lambda: np.concatenate([-a - 1, -scaled], -1),
        families.Normal: lambda: np.concatenate(
            [5 * rng.normal(size=a.shape), -a / 8], -1
        ),
        families.MultivariateNormal: lambda: np.concatenate(
            [5 * rng.normal(size=(*shape, 3)), -a / 8 * packed], -1
        ),
        families.Wishart: lambda: np.concatenate([-scaled * packed, a], -1),
        families.InverseWishart: lambda: np.concatenate([-scaled * packed, -a], -1),
        families.Beta: lambda: rng.uniform(3, 9, form.eta_shape),
        families.Dirichlet: lambda: rng.uniform(3, 9, form.eta_shape),
    }.get(type(family), lambda: rng.normal(size=form.eta_shape))()


def check(site):
    """Build `numpyro.sample("y", ...)` from source, test its claims and return them."""

    def model():
        names = {n: numpyro.sample(n, prior()) for n, (prior, _) in PRIORS.items()}
        scope = {"jnp": jnp, "dist": dist, "i": INDEX, "c": WEIGHTS, "M": MATRIX}
        fn, value = eval(site, scope | names | {"mask": MASK})
        numpyro.sample("y", fn, obs=value)

    graph = read(model, (), {})
    data, graph = graph.data, graph.build()
    forms = {n: Form(f, graph.latents[n].shape) for n, (_, f) in PRIORS.items()}
    term = expect(graph, graph.factors["y"], forms)
    if term.sampled or not term.forms:
        return term
    rng = np.random.default_rng(0)
    etas, others = (
        {n: random_eta(f, rng) for n, f in term.forms.items()} for _ in "ab"
    )
    draws = {
        n: draw_members(f.family, etas[n], rng, DRAWS) for n, f in term.forms.items()
    }
    conjugate = [name for name in term.forms if term.is_conjugate(name)]

    def compute(etas, others, draws):
        def pair(name, eta):
            return eta, forms[name].family.expectation(eta)

        at = {name: pair(name, eta) for name, eta in etas.items()}
        value, slopes = jax.value_and_grad(lambda x: term(data, {}, x))(at)
        # What is affine in m is predicted exactly by its tangent.
        errors = []
        for name in conjugate:
            there = pair(name, others[name])
            tangent = value + jnp.sum(slopes[name][1] * (there[1] - at[name][1]))
            errors.append(term(data, {}, at | {name: there}) - tangent)
        density = jax.vmap(lambda x: graph.log_density([term.factor], data, x))
        return value, errors, density(draws)

    value, errors, densities = jax.device_get(jit(compute)(etas, others, draws))
    margin = 5 * densities.std() / DRAWS**0.5 + 1e-9
    assert abs(value - densities.mean()) < margin, site
    np.testing.assert_allclose(errors, 0, atol=1e-8 * (1 + abs(value)), err_msg=site)
    return term


CONJUGATE = [
    "dist.Bernoulli(1 - p[i]), jnp.array([1, 0, 0])",
    "dist.Binomial(5, jnp.where(mask, p, 0.3)), i",
    "dist.Geometric(p[z]), i",
    "dist.Multinomial(4, d), i",
    "dist.Gamma(2.0, g), c",
    "dist.InverseGamma(2.0, g), c",
    "dist.Exponential(1 / h[0]), c",
    "dist.Laplace(0.0, h), c",
    "dist.LogNormal(x, g**-0.5), c",
    "dist.HalfNormal(jnp.sqrt(h)), c",
    "dist.StudentT(3.0, c * b, jnp.asarray(c)[z]), c",
    "dist.VonMises(a[z], 2.0), c",
]
COMPOUND = [
    "dist.Poisson(c * g[z] / h).mask(mask), i",
    "dist.Normal(u @ v + x[z[i]], 1 / jnp.sqrt(g)), c",
    "dist.Normal(v[0] + v[1] * c, 2.0), c",
    "dist.MultivariateNormal(u[z], precision_matrix=g[0] * W[z]), M",
    "dist.MultivariateNormal(v, covariance_matrix=S / g[1]), M",
]
CLOSED = [
    "dist.Normal(M @ (b * x), g), c",
    "dist.Poisson(jnp.exp(M @ v - x)), i",
    "dist.Normal(x[i] - x, 1.0), c",
    "dist.MultivariateNormal(x, scale_tril=jnp.tril(M)), c",
]
QUADRATURE = [
    "dist.Gamma(g[z], 1 / h), c",
    "dist.Bernoulli(logits=3 * x[i]), mask",
    "dist.Normal(g, g), c",
    "dist.Cauchy(0.0, h), c",
]
NEAR_MISSES = [
    "dist.Bernoulli(0.5 * p), mask",
    "dist.Normal(p, p), c",
    "dist.Poisson(g * g[i]), i",
    "dist.Poisson(g + h), i",
    "dist.Normal(b * b[i], 1.0), c",
    "dist.Normal(jnp.sqrt(v**2), 1.0), c",
    "dist.Normal(x, 1.0).mask(v > 0), c",
    "dist.Normal(v.astype(int), 1.0), c",
    "dist.Categorical(d[i] / d[i].sum()), i",
    "dist.MultivariateNormal(c, precision_matrix=W[0] * M), c",
    "dist.MultivariateNormal(c, precision_matrix=W[0] + W[1]), c",
]


@pytest.mark.parametrize("site", CONJUGATE + tiered(COMPOUND))
def test_conjugate_factors(x64, site):
    term = check(site)
    assert term.forms and all(map(term.is_conjugate, term.forms))


@pytest.mark.parametrize("site", CLOSED + QUADRATURE)
def test_exact_factors_that_are_not_conjugate(x64, site):
    term = check(site)
    assert not term.sampled and not all(map(term.is_conjugate, term.forms))
    assert bool(term.quadrature) == (site in QUADRATURE)


@pytest.mark.parametrize("site", NEAR_MISSES)
def test_near_misses_are_sampled(x64, site):
    assert check(site).sampled


def extend(*templates):
    def step(*parts):
        return st.builds(
            lambda t, *xs: t.format(*xs), st.sampled_from(templates), *parts
        )

    return step


MOVES = (
    "{0}[i]",
    "{0}[z]",
    "{0}[::-1]",
    "jnp.where(mask, {0}, {1})",
    "jnp.where(b, {0}, {1})",
    "({0}[1] * c)",
    "jnp.concatenate([{0}[:1], {1}[1:]])",
)
wrap = extend(
    *MOVES,
    "({0} * {1})",
    "({0} / {1})",
    "({0} + {1})",
    "jnp.sqrt({0})",
    "({0} ** 2)",
    "({0} ** -0.5)",
    "(2 / {0})",
    "(M @ {0})",
)
positive = st.recursive(
    st.sampled_from(["g", "h", "jnp.asarray(c)", "jnp.exp(x / 4)", "p"]),
    lambda x: wrap(x, x),
    max_leaves=3,
)
mix = extend(
    *MOVES,
    "({0} * {1})",
    "({0} + {1})",
    "({0} - {1})",
    "(-{0})",
    "(M @ {0})",
    "(u @ {0})",
    "({0} @ u)",
    "(u[i] * {0}).sum(-1)",
    "(u * {0}).sum(0)",
    "jnp.cumsum({0})",
    "({0} / g)",
    "({0} ** 2)",
    "(({0} ** 2) ** 0.5)",
    "({0}.sum() * c)",
)
real = st.recursive(
    st.sampled_from(
        ["x", "v", "g", "(1.0 * b)", "u[1]", "u[:, 0]", "jnp.asarray(c)", "jnp.log(h)"]
    ),
    lambda x: mix(x, x),
    max_leaves=3,
)
sites = extend(
    "dist.Normal({0}, 1.5), c",
    "dist.Normal({0}, {1}), c",
    "dist.Normal(0.0, {1}), c",
    "dist.Poisson({1}), i",
    "dist.Gamma(2.0, {1}).mask(mask), c",
    "dist.MultivariateNormal({0}, precision_matrix=W[0]), c",
    "dist.Laplace(0.0, {1}), c",
)(real, positive)


def fuzz(site):
    with jax.enable_x64(True):
        check(site)


@pytest.mark.slow
@settings(max_examples=15)
@given(sites)
def test_random_expressions(site):
    fuzz(site)


@pytest.mark.accuracy
@settings(max_examples=400)
@given(sites)
def test_many_random_expressions(site):
    fuzz(site)
