"""Construction, domains, and the edges of Newton's method."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from cvi import families
from cvi.families.special import digamma_excess, trigamma_excess

pytestmark = pytest.mark.usefixtures("x64")


@dataclass(frozen=True)
class Geometric(families.Family):
    support = dist.constraints.nonnegative_integer

    def statistics(self, x):
        return x[..., None]

    def log_partition(self, eta):
        return -jnp.log(-jnp.expm1(eta[..., 0]))

    def contains(self, eta):
        return eta[..., 0] < 0

    def distribution(self, eta):
        return dist.Geometric(-jnp.expm1(eta[..., 0]), validate_args=False)

    def initial(self):
        return np.array([-1.0])


def test_for_event_reads_sizes():
    assert families.Gamma.for_event((5,)) == families.Gamma()
    assert families.Dirichlet.for_event((5, 3)) == families.Dirichlet(3)
    assert families.Wishart.for_event((2, 2)) == families.Wishart(2)
    support = dist.constraints.integer_interval(0, 3)
    assert families.Categorical.for_event((), support) == families.Categorical(4)
    assert len({families.Gamma(), families.Gamma(), families.InverseGamma()}) == 2


def test_for_event_refuses_the_wrong_kind_of_site():
    with pytest.raises(ValueError, match="Dirichlet needs values with 1 event"):
        families.Dirichlet.for_event(())
    for support in None, dist.constraints.real, dist.constraints.integer_interval(1, 3):
        with pytest.raises(ValueError, match="Categorical needs the support"):
            families.Categorical.for_event((), support)


@pytest.mark.parametrize(
    ("family", "etas", "m"),
    [
        (families.Normal(), [[0, 0], [np.nan, -1]], [1, 0.5]),
        (families.MultivariateNormal(2), [[0, 0, -1, 2, -1]], [1, 0, 0.5, 0, 1]),
        (families.Gamma(), [[-1, -1], [0, 0], [np.inf, -1]], [0.1, 1]),
        (families.InverseGamma(), [[-1, -1], [-2, 0]], [-0.1, 1]),
        (families.Beta(), [[-1, 0]], [-0.5, -0.5]),
        (families.Categorical(3), [[np.inf, 0]], [0.6, 0.6]),
        (families.Wishart(2), [[-1, 0, -1, -1], [-1, 2, -1, 0]], [1, 0, 1, 0.1]),
        (families.InverseWishart(2), [[-1, 0, -1, -2]], [1, 0, 1, -0.1]),
        (families.VonMises(), [[np.nan, 0]], [0.8, 0.8]),
        (Geometric(), [[0]], [-0.5]),
    ],
    ids=lambda value: repr(value) if isinstance(value, families.Family) else "",
)
def test_outside_the_domain(family, etas, m):
    assert not jax.jit(family.contains)(np.array(etas, float)).any()
    assert np.isnan(jax.jit(family.natural)(np.array(m, float))).all()


@pytest.mark.parametrize(
    ("family", "eta"),
    [
        (
            families.Gamma(),
            [[a - 1, -b] for a in (1e-3, 0.1, 1e3, 1e7) for b in (1e-8, 1, 1e8)],
        ),
        (
            families.Beta(),
            [[a - 1, b - 1] for a in (1e-3, 0.1, 1, 1e6) for b in (1e-2, 3, 1e6)],
        ),
        (
            families.Wishart(2),
            [[-b, 0, -1, a - 1.5] for a in (0.501, 2, 1e6) for b in (1e-6, 1e6)],
        ),
        (families.VonMisesFisher(3), [[0, k, 0] for k in (0, 1e-9, 1, 1e2, 1e5)]),
        (Geometric(), [[-1e-9], [-1], [-12]]),
    ],
    ids=lambda value: repr(value) if isinstance(value, families.Family) else "",
)
def test_natural_inverts_expectation_at_extremes(family, eta):
    round_trip = jax.jit(lambda eta: family.natural(family.expectation(eta)))
    assert_allclose(round_trip(np.array(eta, float)), eta, rtol=1e-6, atol=1e-7)


def test_moments_have_their_documented_layout():
    mean, matrix = np.array([1.0, -2.0]), np.array([[2.0, 0.5], [0.5, 1.0]])

    def moments(family, make):
        def compute():
            return family.moments(family.expectation(family.from_distribution(make())))

        return jax.jit(compute)()

    first, second = moments(
        families.MultivariateNormal(2), lambda: dist.MultivariateNormal(mean, matrix)
    )
    assert_allclose(first, mean)
    assert_allclose(second, matrix + np.outer(mean, mean))
    log_det = special.digamma([2.5, 2]).sum() + 2 * np.log(2)
    first, second = moments(families.Wishart(2), lambda: dist.Wishart(5, matrix))
    assert_allclose(first, stats.wishart(5, matrix).mean())
    assert_allclose(second, log_det + np.log(1.75))
    first, second = moments(
        families.InverseWishart(2), lambda: dist.InverseWishart(5, matrix)
    )
    assert_allclose(first, 5 * np.linalg.inv(matrix))
    assert_allclose(second, np.log(1.75) - log_det)
    probs = np.array([0.2, 0.3, 0.5])
    assert_allclose(
        moments(families.Categorical(3), lambda: dist.Categorical(probs)), probs
    )


def test_gamma_draws_stay_in_the_support_at_small_shapes():
    def statistics(eta):
        family = families.Gamma()
        return family.statistics(family.sample(jax.random.key(0), eta, (1000,)))

    assert np.isfinite(jax.jit(statistics)(np.array([1e-3 - 1, -1]))).all()


def test_from_distribution_refuses_a_lookalike():
    with pytest.raises(TypeError, match="InverseGamma distribution is not a member"):
        families.Gamma().from_distribution(dist.InverseGamma(2.0, 1.0))
    with pytest.raises(TypeError, match="pass a Normal"):
        families.Normal().from_distribution(dist.Cauchy())


def test_digamma_excess():
    x = np.logspace(-6, 2, 30)
    assert_allclose(digamma_excess(x), special.digamma(x) - np.log(x), rtol=1e-12)
    x = np.logspace(5, 12, 30)
    assert_allclose(digamma_excess(x), -1 / (2 * x) - 1 / (12 * x**2), rtol=1e-12)


def test_trigamma_excess():
    x = np.logspace(-6, 2, 30)
    assert_allclose(trigamma_excess(x), special.polygamma(1, x) - 1 / x, rtol=1e-12)
    x = np.logspace(5, 12, 30)
    assert_allclose(trigamma_excess(x), 1 / (2 * x**2) + 1 / (6 * x**3), rtol=1e-12)


@pytest.mark.parametrize(
    ("family", "eta", "other"),
    [
        (families.Gamma(), [1e6, -2e6], [1.001e6, -2e6]),
        (families.Beta(), [1e6, 3e6], [1.001e6, 3e6]),
        (families.Normal(), [1e6, -1e3], [1e6 + 32, -1e3]),
    ],
    ids=["Gamma", "Beta", "Normal"],
)
def test_kl_of_narrow_members_survives_float32(family, eta, other):
    eta, other = np.array(eta), np.array(other)
    bregman = jax.jit(families.Family.kl, static_argnums=0)(family, eta, other)
    with jax.enable_x64(False):
        assert_allclose(jax.jit(family.kl)(eta, other), float(bregman), rtol=1e-2)
