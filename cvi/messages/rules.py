"""E log p by row, for each exact type of distribution that has a conjugate prior.

Any other density is read from its own `log_prob`; `docs/rules.md` lists the outcome.
A rule multiplies expectations of different terms, so its terms must be independent.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import gammaln, i0e, multigammaln

from cvi.families import VonMisesFisherDistribution
from cvi.families.arrays import inverse, log_determinant, matvec
from cvi.families.bessel import normaliser
from cvi.graph.analyse.compact import expand
from cvi.graph.expression import Node
from cvi.messages.beliefs import COS, LOG1M, SIN
from cvi.messages.covariances import Expectation, stretch


class Rule(NamedTuple):
    rows: Callable[..., Array]
    event_dims: Mapping[str, int]  # Of each term that `rows` takes.


RULES: dict[type, Rule] = {}


def rule(kind: type, **event_dims: int) -> Callable[[Callable], Callable]:
    def register(rows: Callable) -> Callable:
        RULES[kind] = Rule(rows, event_dims)
        return rows

    return register


def times(count: Array, log: Array) -> Array:
    """A product in which 0 · log 0 = 0."""
    return count * jnp.where(count == 0, 0.0, log)


def event_sum(x: Array, like: Node) -> Array:
    """Sum a compact array over the last axis of a node."""
    return expand(x, x.shape[:-1] + like.shape[-1:]).sum(-1)


@rule(dist.BernoulliProbs, value=0, probs=0)
def bernoulli(e: Expectation, value: Node, probs: Node) -> Array:
    y = e.known(value)
    return times(y, e.log(probs)) + times(1 - y, e.of(probs, LOG1M))


@rule(dist.BinomialProbs, value=0, probs=0, total_count=0)
def binomial(e: Expectation, value: Node, probs: Node, total_count: Node) -> Array:
    y, n = e.known(value), e.known(total_count)
    choices = gammaln(n + 1) - gammaln(y + 1) - gammaln(n - y + 1)
    return choices + times(y, e.log(probs)) + times(n - y, e.of(probs, LOG1M))


@rule(dist.GeometricProbs, value=0, probs=0)
def geometric(e: Expectation, value: Node, probs: Node) -> Array:
    return e.log(probs) + times(e.known(value), e.of(probs, LOG1M))


@rule(dist.CategoricalProbs, value=0, probs=1)
def categorical(e: Expectation, value: Node, probs: Node) -> Array:
    logs, index = stretch(e.log(probs), probs.shape[-1], -1), e.raw(value)
    rank = max(logs.ndim, jnp.ndim(index) + 1)
    index = jnp.asarray(index, int)[..., None]
    logs, index = (x.reshape((1,) * (rank - x.ndim) + x.shape) for x in (logs, index))
    return jnp.take_along_axis(logs, index, -1, mode="clip")[..., 0]


@rule(dist.MultinomialProbs, value=1, probs=1, total_count=0)
def multinomial(e: Expectation, value: Node, probs: Node, total_count: Node) -> Array:
    y = e.known(value)
    terms = times(y, e.log(probs)) - gammaln(y + 1)
    return gammaln(e.known(total_count) + 1) + event_sum(terms, probs)


@rule(dist.Poisson, value=0, rate=0)
def poisson(e: Expectation, value: Node, rate: Node) -> Array:
    y = e.known(value)
    return times(y, e.log(rate)) - e.mean(rate) - gammaln(y + 1)


@rule(dist.Beta, value=0, concentration1=0, concentration0=0)
def beta(
    e: Expectation, value: Node, concentration1: Node, concentration0: Node
) -> Array:
    a, b = e.known(concentration1), e.known(concentration0)
    logs = (a - 1) * e.log(value) + (b - 1) * e.of(value, LOG1M)
    return logs - gammaln(a) - gammaln(b) + gammaln(a + b)


@rule(dist.Uniform, value=0, low=0, high=0)
def uniform(e: Expectation, value: Node, low: Node, high: Node) -> Array:
    return -jnp.log(e.known(high) - e.known(low))


@rule(dist.Dirichlet, value=1, concentration=1)
def dirichlet(e: Expectation, value: Node, concentration: Node) -> Array:
    a = e.known(concentration)
    terms = (a - 1) * e.log(value) - gammaln(a)
    return event_sum(terms, concentration) + gammaln(event_sum(a, concentration))


@rule(dist.Normal, residual=0, scale=0)
def normal(e: Expectation, residual: Node, scale: Node) -> Array:
    quadratic = e.power(residual, 2.0) * e.power(scale, -2.0)
    return -(quadratic + math.log(2 * math.pi)) / 2 - e.log(scale)


@rule(dist.HalfNormal, value=0, scale=0)
def half_normal(e: Expectation, value: Node, scale: Node) -> Array:
    return normal(e, value, scale) + math.log(2)


@rule(dist.Exponential, value=0, rate=0)
def exponential(e: Expectation, value: Node, rate: Node) -> Array:
    return e.log(rate) - e.mean(rate) * e.mean(value)


@rule(dist.Gamma, value=0, concentration=0, rate=0)
@rule(dist.Chi2, value=0, concentration=0, rate=0)
def gamma(e: Expectation, value: Node, concentration: Node, rate: Node) -> Array:
    a = e.known(concentration)
    kernel = (a - 1) * e.log(value) - e.mean(rate) * e.mean(value)
    return kernel + a * e.log(rate) - gammaln(a)


@rule(dist.InverseGamma, value=0, concentration=0, rate=0)
def inverse_gamma(
    e: Expectation, value: Node, concentration: Node, rate: Node
) -> Array:
    a = e.known(concentration)
    kernel = -(a + 1) * e.log(value) - e.mean(rate) * e.power(value, -1.0)
    return kernel + a * e.log(rate) - gammaln(a)


@rule(dist.VonMises, value=0, loc=0, concentration=0)
def von_mises(e: Expectation, value: Node, loc: Node, concentration: Node) -> Array:
    kappa = e.known(concentration)
    cosine = sum(e.of(value, f) * e.of(loc, f) for f in (COS, SIN))
    return kappa * (cosine - 1) - jnp.log(2 * math.pi * i0e(kappa))


@rule(VonMisesFisherDistribution, value=1, loc=1, concentration=0)
def von_mises_fisher(
    e: Expectation, value: Node, loc: Node, concentration: Node
) -> Array:
    kappa, cosine = e.known(concentration), event_sum(e.mean(value) * e.mean(loc), loc)
    return kappa * (cosine - 1) - normaliser(loc.shape[-1], kappa).log_value


@rule(
    dist.MultivariateNormal,
    value=1,
    loc=1,
    given_precision_matrix=2,
    given_covariance_matrix=2,
    given_scale_tril=2,
)
def multivariate_normal(
    e: Expectation, value: Node, loc: Node, **matrix: Node
) -> Array:
    ((name, node),) = matrix.items()
    size = node.shape[-1]
    if name == "given_scale_tril":
        tril = e.known(node)
        tril = jnp.tril(expand(tril, (*tril.shape[:-2], size, size)))
        precision, log_det = inverse(tril), -log_determinant(tril)
    else:
        sign = 1 if name == "given_precision_matrix" else -1
        precision, log_det = e.matrix(node, sign)
        log_det = sign * log_det[..., 0, 0]
    means = (stretch(jnp.atleast_1d(e.mean(x)), size, -1) for x in (value, loc))
    quadratic = mahalanobis(precision, *means)
    for x in filter(e.random, (value, loc)):
        last = len(x.shape) - 1
        spread = e.dense(x, last, e.covariance(x, last))
        quadratic += jnp.sum(precision * spread, (-2, -1))
    return (log_det - quadratic - size * math.log(2 * math.pi)) / 2


@jax.custom_jvp
def mahalanobis(precision: Array, x: Array, loc: Array) -> Array:
    return jnp.sum((x - loc) * matvec(precision, x - loc), -1)


@mahalanobis.defjvp
def mahalanobis_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """Ordered so that a shared `loc` takes its message from a weighted sum of x."""
    (precision, x, loc), (d_precision, d_x, d_loc) = primals, tangents
    pull = 2 * matvec(precision, d_loc)
    rest = matvec(d_precision, x - loc) + 2 * matvec(precision, d_x)
    change = jnp.sum((x - loc) * rest, -1) + jnp.sum(loc * pull, -1)
    return mahalanobis(*primals), change - jnp.einsum("...i,...i", x, pull)


def power_of_wishart(
    e: Expectation, sign: int, value: Node, concentration: Node, scale_tril: Node
) -> Array:
    """The density of X for which X^sign is Wishart."""
    size, a, tril = value.shape[-1], e.known(concentration) / 2, e.known(scale_tril)
    tril = expand(tril, (*tril.shape[:-2], size, size))
    rate = inverse(tril) if sign > 0 else tril @ tril.mT
    mean, log_det = e.matrix(value, sign)
    kernel = (sign * a - (size + 1) / 2) * log_det[..., 0, 0]
    kernel -= jnp.sum(rate * mean, (-2, -1)) / 2
    return (
        kernel
        - a * (sign * log_determinant(tril) + size * math.log(2))
        - multigammaln(a, size)
    )


@rule(dist.Wishart, value=2, concentration=0, scale_tril=2)
def wishart(e: Expectation, **terms: Node) -> Array:
    return power_of_wishart(e, 1, **terms)


@rule(dist.InverseWishart, value=2, concentration=0, scale_tril=2)
def inverse_wishart(e: Expectation, **terms: Node) -> Array:
    return power_of_wishart(e, -1, **terms)
