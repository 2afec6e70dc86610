"""The same laws for every family, a user's included, with SciPy as the oracle."""

from dataclasses import dataclass
from functools import cache, partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy import exp
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

from cvi import families
from tests.tiers import tiered

pytestmark = pytest.mark.usefixtures("x64")
few = settings(max_examples=10)
coordinates = arrays(float, 12, elements=st.floats(-2, 2, width=16), fill=st.nothing())


@dataclass(frozen=True)
class LogNormal(families.Family):
    """A user's family: nothing but the required methods."""

    support = dist.constraints.positive

    def statistics(self, x):
        return jnp.stack([jnp.log(x), jnp.log(x) ** 2], -1)

    def log_partition(self, eta):
        linear, quadratic = eta[..., 0] + 1, eta[..., 1]
        return -(linear**2) / (4 * quadratic) + jnp.log(-jnp.pi / quadratic) / 2

    def contains(self, eta):
        return eta[..., 1] < 0

    def distribution(self, eta):
        variance = -0.5 / eta[..., 1]
        loc = (eta[..., 0] + 1) * variance
        return dist.LogNormal(loc, jnp.sqrt(variance), validate_args=False)

    def initial(self):
        return np.array([-1.0, -0.5])


def definite(u):
    root = np.zeros((3, 3))
    root[np.tril_indices(3)] = u[:6] / 2
    return root @ root.T + np.eye(3) / 2


def packed(matrix):
    return (matrix * np.where(np.eye(3), 1, np.sqrt(2)))[np.tril_indices(3)]


def oracle(eta, law, *, axis=0):
    """A natural parameter with its SciPy law, whose density takes draws on `axis`."""
    log_prob = law.logpmf if hasattr(law, "logpmf") else law.logpdf
    return SimpleNamespace(
        eta=np.asarray(eta, float),
        draw=lambda size: law.rvs(size=size, random_state=np.random.default_rng(0)),
        log_prob=lambda x: log_prob(np.moveaxis(x, 0, axis)),
    )


def normal(u):
    precision = exp(-2 * u[1])
    return oracle([u[0] * precision, -precision / 2], stats.norm(u[0], exp(u[1])))


def log_normal(u):
    law = stats.lognorm(exp(u[1]), scale=exp(u[0]))
    return oracle(normal(u).eta - [1, 0], law)


def multivariate_normal(u):
    precision = np.linalg.inv(definite(u))
    law = stats.multivariate_normal(u[6:9], definite(u))
    return oracle([*precision @ u[6:9], *packed(-precision / 2)], law)


def gamma(u):
    a, b = exp(u[:2] + 1)
    return oracle([a - 1, -b], stats.gamma(a, scale=1 / b))


def inverse_gamma(u):
    a, b = exp(u[:2] + 1)
    return oracle([-a - 1, -b], stats.invgamma(a, scale=b))


def beta(u):
    return oracle(exp(u[:2] + 1.5) - 1, stats.beta(*exp(u[:2] + 1.5)))


def dirichlet(u):
    return oracle(exp(u[:3] + 1) - 1, stats.dirichlet(exp(u[:3] + 1)), axis=-1)


def bernoulli(u):
    return oracle(u[:1], stats.bernoulli(special.expit(u[0])))


def categorical(u):
    return oracle(
        u[:3] - u[3], stats.rv_discrete(values=(range(4), special.softmax(u[:4])))
    )


def wishart(u):
    df = 3 + exp(u[6] + 1)
    eta = [*packed(-np.linalg.inv(definite(u)) / 2), (df - 4) / 2]
    return oracle(eta, stats.wishart(df, definite(u)), axis=-1)


def inverse_wishart(u):
    df = 3 + exp(u[6] + 1)
    eta = [*packed(-definite(u) / 2), -(df + 4) / 2]
    return oracle(eta, stats.invwishart(df, definite(u)), axis=-1)


def von_mises(u):
    kappa = exp(2 * u[1])
    eta = [kappa * np.cos(u[0]), kappa * np.sin(u[0])]
    return oracle(eta, stats.vonmises(kappa, loc=u[0]))


def von_mises_fisher(u):
    loc, kappa = (u[:4] + 0.1) / np.linalg.norm(u[:4] + 0.1), exp(2 * u[4])
    return oracle(kappa * loc, stats.vonmises_fisher(loc, kappa))


MEMBERS = {
    families.Normal(): normal,
    families.MultivariateNormal(3): multivariate_normal,
    families.Gamma(): gamma,
    families.InverseGamma(): inverse_gamma,
    families.Beta(): beta,
    families.Dirichlet(3): dirichlet,
    families.Bernoulli(): bernoulli,
    families.Categorical(4): categorical,
    families.Wishart(3): wishart,
    families.InverseWishart(3): inverse_wishart,
    families.VonMises(): von_mises,
    families.VonMisesFisher(4): von_mises_fisher,
    LogNormal(): log_normal,
}
every_family = pytest.mark.parametrize("family", MEMBERS, ids=repr)
every_family_in_ci = pytest.mark.parametrize(
    "family",
    tiered(MEMBERS, quick=[families.Gamma(), families.Categorical(4), LogNormal()]),
    ids=repr,
)
close = partial(assert_allclose, rtol=1e-8, atol=1e-9, equal_nan=False)


@cache
def compiled(family):
    """The family's methods and a few of their derivatives, each compiled once."""
    functions = {
        "partition": jax.value_and_grad(family.log_partition),
        "conjugate": jax.value_and_grad(family.conjugate),
        "fisher": jax.hessian(family.log_partition),
        "log_prob": lambda eta, x: family.distribution(eta).log_prob(x),
    }
    for name in "statistics expectation entropy kl contains".split():  # noqa: SIM905
        functions[name] = getattr(family, name)
    return SimpleNamespace(**{name: on_host(f) for name, f in functions.items()})


def on_host(function):
    # Each program runs a few times only, so optimising it would be a loss.
    jitted = jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})
    return lambda *args: jax.device_get(jitted(*args))


def assert_mean(draws, expected):
    error = draws.std(0) / np.sqrt(len(draws))
    assert np.all(np.abs(draws.mean(0) - expected) <= 5 * error + 1e-9)


def objective(m, weights):
    return jnp.sum(jnp.sin(m * weights[: m.shape[-1]]))


def test_every_built_in_family_is_covered():
    covered = {type(family).__name__ for family in MEMBERS}
    assert set(families.__all__) - covered == {"Family", "VonMisesFisherDistribution"}


@every_family
@few
@given(u=coordinates)
def test_density_and_mean_of_statistics(family, u):
    member, f = MEMBERS[family](u), compiled(family)
    x = member.draw(4000)
    statistics = f.statistics(x)
    log_partition, gradient = f.partition(member.eta)
    close(statistics[:20] @ member.eta - log_partition, member.log_prob(x[:20]))
    close(f.log_prob(member.eta, x[:20]), member.log_prob(x[:20]))
    assert_mean(statistics, gradient)
    close(f.expectation(member.eta), gradient)
    assert f.contains(member.eta)
    assert f.contains(family.initial())


@every_family
@few
@given(u=coordinates)
def test_gradient_of_conjugate_inverts_gradient_of_log_partition(family, u):
    eta, f = MEMBERS[family](u).eta, compiled(family)
    log_partition, m = f.partition(eta)
    conjugate, gradient = f.conjugate(m)
    close(gradient, eta)
    close(conjugate, eta @ m - log_partition)
    close(f.entropy(eta), -conjugate)


@every_family
@few
@given(u=coordinates, v=coordinates)
def test_kl_is_both_bregman_divergences(family, u, v):
    p, q, f = MEMBERS[family](u), MEMBERS[family](v), compiled(family)
    (a_p, m_p), (a_q, m_q) = f.partition(p.eta), f.partition(q.eta)
    (conjugate_p, _), (conjugate_q, slope_q) = f.conjugate(m_p), f.conjugate(m_q)
    kl = f.kl(p.eta, q.eta)
    close(kl, a_q - a_p - m_p @ (q.eta - p.eta))
    close(kl, conjugate_p - conjugate_q - slope_q @ (m_p - m_q))


@every_family_in_ci
def test_gradient_in_m_is_inverse_fisher_times_gradient_in_eta(family):
    @on_host
    def gradients(eta, weights):
        of_m = partial(objective, weights=weights)
        in_eta = jax.grad(lambda eta: of_m(family.expectation(eta)))(eta)
        in_m = family.natural_gradient(of_m, eta)
        to_m = family.inverse_fisher_vector_product(eta, in_eta)
        return in_eta, in_m, to_m, family.fisher_vector_product(eta, in_m)

    @few
    @given(coordinates, coordinates)
    def law(u, weights):
        eta = MEMBERS[family](u).eta
        in_eta, in_m, to_m, to_eta = gradients(eta, weights)
        close(in_m, np.linalg.solve(compiled(family).fisher(eta), in_eta))
        close(to_m, in_m)
        close(to_eta, in_eta)

    law()


@every_family
@few
@given(u=coordinates, v=coordinates, step_size=st.floats(0.1, 1))
def test_mirror_step_solves_its_proximal_problem(family, u, v, step_size):
    eta, f = MEMBERS[family](u).eta, compiled(family)
    m, root = f.expectation(eta), np.linalg.cholesky(f.fisher(eta))
    gradient = np.linalg.solve(root.T, v[: len(m)] / 100)

    def loss(whitened):
        shift = root @ whitened
        conjugate, slope = f.conjugate(m + shift)
        value = (conjugate - eta @ shift) / step_size - gradient @ shift
        return value, root.T @ ((slope - eta) / step_size - gradient)

    best = optimize.minimize(loss, np.zeros_like(m), jac=True, tol=1e-8).x
    stepped = f.expectation(family.mirror_step(eta, gradient, step_size))
    assert_allclose(np.linalg.solve(root, stepped - m), best, atol=1e-6)


@every_family_in_ci
def test_linear_change_of_parameters_leaves_the_step_unchanged(family):
    size = len(family.initial())

    @on_host
    def steps(eta, change, weights):
        class Changed(type(family)):
            """η = change · ξ, with its geometry from the log-partition alone."""

            expectation = families.Family.expectation
            solve = families.Family.inverse_fisher_vector_product

            def log_partition(self, xi):
                return family.log_partition(change @ xi)

        changed = Changed(**vars(family))
        of_m = partial(objective, weights=weights)
        xi = jnp.linalg.solve(change, eta)
        in_xi = jax.grad(lambda xi: of_m(family.expectation(change @ xi)))(xi)
        return (
            change @ changed.mirror_step(xi, changed.solve(xi, in_xi), 0.5),
            family.mirror_step(eta, family.natural_gradient(of_m, eta), 0.5),
        )

    @few
    @given(
        coordinates, coordinates, arrays(float, (size, size), elements=st.floats(-1, 1))
    )
    def law(u, weights, noise):
        change = 2 * np.eye(size) + noise / size
        close(*steps(MEMBERS[family](u).eta, change, weights))

    law()


def toolkit(family, eta, other):
    m = family.expectation(eta)
    results = [
        family.log_partition(eta),
        family.natural(m),
        family.entropy(eta),
        family.kl(eta, other),
        family.inverse_fisher_vector_product(eta, other),
        family.contains(eta),
        family.moments(m),
    ]
    if hasattr(family, "from_distribution"):
        results.append(family.from_distribution(family.distribution(eta)))
    return jax.tree.leaves(results)


def batch(family):
    draws = np.random.default_rng(0).uniform(-1, 1, (6, 12))
    return np.stack([MEMBERS[family](u).eta for u in draws]).reshape(2, 3, -1)


@every_family_in_ci
def test_batches_in_float32(family):
    eta, f = batch(family), compiled(family)
    other = eta[0, 0]
    with jax.enable_x64(False):
        results = on_host(partial(toolkit, family))(eta, other)
    log_partition, natural, entropy, kl, solved, contains, *rest = results
    roughly = partial(assert_allclose, rtol=2e-3, atol=1e-4)
    assert contains.shape == (2, 3)
    assert contains.all()
    roughly(natural, eta)
    if hasattr(family, "from_distribution"):
        roughly(rest[-1], eta)
    for index in np.ndindex(2, 3):
        roughly(log_partition[index], f.partition(eta[index])[0])
        roughly(entropy[index], f.entropy(eta[index]))
        roughly(kl[index], f.kl(eta[index], other))
        roughly(solved[index], np.linalg.solve(f.fisher(eta[index]), other))


@pytest.mark.slow
@every_family
def test_vmap_equals_batching(family):
    eta, function = batch(family), partial(toolkit, family)
    mapped = on_host(jax.vmap(jax.vmap(function)))(eta, eta[::-1])
    jax.tree.map(close, mapped, on_host(function)(eta, eta[::-1]))


@pytest.mark.slow
@every_family
def test_draws_and_their_gradients_are_unbiased(family):
    eta, f = batch(family)[0], compiled(family)
    tangent = np.random.default_rng(1).normal(size=eta.shape)

    def statistics(eta):
        # In chunks: jaxlib 0.10 can deadlock on large batches of triangular solves.
        chunks = jax.lax.map(
            lambda key: family.statistics(family.sample(key, eta, (100,))),
            jax.random.split(jax.random.key(0), 200),
        )
        return chunks.reshape(-1, *eta.shape)

    draws, slopes = on_host(lambda: jax.jvp(statistics, (eta,), (tangent,)))()
    assert_mean(draws, f.expectation(eta))
    if not family.support.is_discrete:
        assert_mean(
            slopes, [f.fisher(e) @ t for e, t in zip(eta, tangent, strict=True)]
        )
