"""Families as a user would write them, with nothing but the five methods."""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import gammaln, log_ndtr
from numpyro.distributions import constraints, transforms

from cvi.families import Family


@dataclass(frozen=True)
class Own(Family):
    """`statistic` lists T(x); the other functions take the entries of η."""

    domain: constraints.Constraint
    statistic: Callable
    partition: Callable
    inside: Callable
    member: Callable
    start: tuple[float, ...]

    def __hash__(self):
        return id(self)

    @property
    def support(self):
        return self.domain

    def statistics(self, x):
        return jnp.stack(self.statistic(x), -1)

    def log_partition(self, eta):
        return self.partition(*jnp.unstack(eta, axis=-1))

    def contains(self, eta):
        return self.inside(*jnp.unstack(eta, axis=-1))

    def distribution(self, eta):
        return self.member(*jnp.unstack(eta, axis=-1))

    def initial(self):
        return np.array(self.start)


def mapped(base, *steps):
    return dist.TransformedDistribution(base, list(steps))


def gaussian_partition(a, b):
    return -(a**2) / (4 * b) + jnp.log(-jnp.pi / b) / 2


def betaln(a, b):
    """JAX's own has only seven digits once an argument reaches 8."""
    return gammaln(a) + gammaln(b) - gammaln(a + b)


def loc_scale(a, b):
    return -a / (2 * b), (-2 * b) ** -0.5


PARETO = Own(
    constraints.greater_than(1.0),
    lambda x: [-jnp.log(x)],
    lambda a: -jnp.log(a - 1),
    lambda a: a > 1,
    lambda a: dist.Pareto(1.0, a - 1),
    (3.0,),
)
LOG_NORMAL = Own(
    constraints.positive,
    lambda x: [jnp.log(x), jnp.log(x) ** 2],
    lambda a, b: gaussian_partition(a + 1, b),
    lambda a, b: b < 0,
    lambda a, b: dist.LogNormal(*loc_scale(a + 1, b)),
    (-1.0, -0.5),
)
NORMAL = Own(
    constraints.real,
    lambda x: [-(x**2) / 2, x],
    lambda p, a: gaussian_partition(a, -p / 2),
    lambda p, a: p > 0,
    lambda p, a: dist.Normal(a / p, p**-0.5),
    (1.0, 0.0),
)
TRUNCATED_NORMAL = Own(
    constraints.positive,
    lambda x: [x, x * x],
    lambda a, b: gaussian_partition(a, b) + log_ndtr(a * (-2 * b) ** -0.5),
    lambda a, b: b < 0,
    lambda a, b: dist.TruncatedNormal(*loc_scale(a, b), low=0.0),
    (0.5, -0.5),
)
GAMMA = Own(
    constraints.positive,
    lambda x: [-x, jnp.log(x)],
    lambda b, a: gammaln(a + 1) - (a + 1) * jnp.log(b),
    lambda b, a: (b > 0) & (a > -1),
    lambda b, a: dist.Gamma(a + 1, b),
    (1.0, 1.0),
)
NAKAGAMI = Own(
    constraints.positive,
    lambda x: [jnp.log(x), jnp.square(x)],
    lambda a, b: gammaln((a + 1) / 2) - (a + 1) / 2 * jnp.log(-b) - jnp.log(2.0),
    lambda a, b: (a > -1) & (b < 0),
    lambda a, b: mapped(dist.Gamma((a + 1) / 2, -b), transforms.PowerTransform(0.5)),
    (3.0, -2.0),
)
BETA = Own(
    constraints.unit_interval,
    lambda x: [jnp.log(1 - x), jnp.log(x)],
    lambda b, a: betaln(a + 1, b + 1),
    lambda b, a: (a > -1) & (b > -1),
    lambda b, a: dist.Beta(a + 1, b + 1),
    (1.0, 1.0),
)


def beta_prime(a, b):
    odds = transforms.SigmoidTransform().inv, transforms.ExpTransform()
    return mapped(dist.Beta(a, b), *odds)


BETA_PRIME = Own(
    constraints.positive,
    lambda x: [jnp.log(x), jnp.log1p(x)],
    lambda a, b: betaln(a + 1, -b - a - 1),
    lambda a, b: (a > -1) & (a + b < -1),
    lambda a, b: beta_prime(a + 1, -b - a - 1),
    (2.0, -7.0),
)


@dataclass(frozen=True)
class Dirichlet(Family):
    """With its statistics reversed, and the last part spelled by the others."""

    size: int

    event_dim = 1
    support = constraints.simplex

    def statistics(self, x):
        last = 1 - x[..., :-1].sum(-1, keepdims=True)
        return jnp.log(jnp.concatenate([x[..., :-1], last], -1))[..., ::-1]

    def log_partition(self, eta):
        return gammaln(eta + 1).sum(-1) - gammaln((eta + 1).sum(-1))

    def contains(self, eta):
        return (eta > -1).all(-1)

    def distribution(self, eta):
        return dist.Dirichlet(eta[..., ::-1] + 1)

    def initial(self):
        return np.ones(self.size)


@dataclass(frozen=True)
class Bivariate(Family):
    """T(x) = (x₀, x₁, x₀², x₀x₁, x₁²)."""

    event_dim = 1
    support = constraints.real_vector

    def statistics(self, x):
        a, b = x[..., 0], x[..., 1]
        return jnp.concatenate([x, jnp.stack([a * a, a * b, b**2], -1)], -1)

    def precision(self, eta):
        return -eta[..., np.array([[2, 3], [3, 4]])] * (1 + np.eye(2))

    def mean(self, eta):
        return jnp.linalg.solve(self.precision(eta), eta[..., :2, None])[..., 0]

    def log_partition(self, eta):
        volume = jnp.log(jnp.linalg.det(self.precision(eta) / (2 * jnp.pi)))
        return (jnp.sum(eta[..., :2] * self.mean(eta), -1) - volume) / 2

    def contains(self, eta):
        return (eta[..., 2] < 0) & (jnp.linalg.det(self.precision(eta)) > 0)

    def distribution(self, eta):
        precision = self.precision(eta)
        return dist.MultivariateNormal(self.mean(eta), precision_matrix=precision)

    def initial(self):
        return np.array([0.0, 0.0, -0.5, 0.0, -0.5])


@dataclass(frozen=True)
class Mixed(Family):
    """The same laws as `base`, with the statistics `matrix` · T(x) + `shift`."""

    base: Family
    matrix: tuple[tuple[float, ...], ...]
    shift: tuple[float, ...]

    @property
    def support(self):
        return self.base.support

    def statistics(self, x):
        return self.base.statistics(x) @ np.array(self.matrix).T + np.array(self.shift)

    def log_partition(self, eta):
        own = self.base.log_partition(eta @ np.array(self.matrix))
        return own + eta @ np.array(self.shift)

    def contains(self, eta):
        return self.base.contains(eta @ np.array(self.matrix))

    def distribution(self, eta):
        return self.base.distribution(eta @ np.array(self.matrix))

    def initial(self):
        return np.linalg.solve(np.array(self.matrix).T, self.base.initial())
