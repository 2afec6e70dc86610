"""The usual Gaussian effects, centred and non-centred, each beside its covariance.

Each function takes the scale `tau`, samples its own sites and returns one value for
each of `ROWS` rows. Under `regression` a small grid then gives the posterior.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array, lax
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import LocScaleReparam
from scipy import linalg, sparse, stats
from scipy.special import expit, softmax

from models.truth import Truth, by_group, mesh, midpoints, weighted

ROWS, GROUPS, REGIONS, ITEMS = 180, 60, 6, 7
ROW = np.arange(ROWS)
GROUP, ITEM = ROW % GROUPS, ROW % ITEMS
REGION = np.arange(GROUPS) % REGIONS  # Of each group.
X = np.linspace(-2, 2, ROWS)
NEIGHBOURS = 1.0 * (abs(ROW[:, None] - ROW) == 1)
SLOPE_SCALE = 0.5  # In units of tau.
TREND, TREND_NOISE = np.array([[1.0, 1.0], [0.0, 0.8]]), np.array([0.5, 0.1])


def regression(effect: Callable[[Any], Any], y: Any) -> None:
    intercept = numpyro.sample("intercept", dist.Normal(0, 1))
    tau = numpyro.sample("tau", dist.HalfNormal(1))
    mean = numpyro.deterministic("mean", intercept + effect(tau))
    numpyro.sample("y", dist.Normal(mean, 1), obs=y)


def normals(name: str, loc: Any, scale: Any, count: int, centred: bool) -> Any:
    with numpyro.plate(f"{name}_plate", count):
        if centred:
            return numpyro.sample(name, dist.Normal(loc, scale))
        return loc + scale * numpyro.sample(name, dist.Normal(0, 1))


def same(labels: np.ndarray) -> np.ndarray:
    return 1.0 * (labels[:, None] == labels)


def intercepts(tau: Array, centred: bool) -> Array:
    return normals("u", 0, tau, GROUPS, centred)[GROUP]


def reparameterised_intercepts(tau: Array) -> Array:
    with numpyro.handlers.reparam(config={"u": LocScaleReparam(0)}):
        return intercepts(tau, centred=True)


def slopes(tau: Array, centred: bool) -> Array:
    slope = normals("v", 0, SLOPE_SCALE * tau, GROUPS, centred)
    return intercepts(tau, centred) + slope[GROUP] * X


def correlated_slopes(tau: Array, centred: bool) -> Array:
    correlation = numpyro.sample("correlation", dist.LKJCholesky(2, 1.0))
    numpyro.deterministic("rho", correlation[1, 0])
    root = tau * jnp.array([[1], [SLOPE_SCALE]]) * correlation
    if centred:
        with numpyro.plate("groups", GROUPS):
            u = numpyro.sample("u", dist.MultivariateNormal(scale_tril=root))
    else:
        u = (root @ numpyro.sample("u", dist.Normal().expand([2, GROUPS]))).T
    return u[GROUP, 0] + u[GROUP, 1] * X


def slopes_covariance(rho: float = 0.0) -> np.ndarray:
    x = SLOPE_SCALE * X
    return same(GROUP) * (1 + rho * np.add.outer(x, x) + np.outer(x, x))


def nested(tau: Array, centred: bool) -> Array:
    region = normals("v", 0, tau, REGIONS, centred)
    return normals("u", region[REGION], tau, GROUPS, centred)[GROUP]


def crossed(tau: Array, centred: bool) -> Array:
    return intercepts(tau, centred) + normals("v", 0, tau, ITEMS, centred)[ITEM]


def zero_sum(tau: Array, centred: bool) -> Array:
    u = numpyro.sample("u", dist.ZeroSumNormal(tau if centred else 1.0, (GROUPS,)))
    return u[GROUP] if centred else tau * u[GROUP]


def walk(tau: Array, centred: bool) -> Array:
    u = numpyro.sample("u", dist.GaussianRandomWalk(tau if centred else 1.0, ROWS))
    return u if centred else tau * u


def summed_steps(tau: Array, centred: bool) -> Array:
    return jnp.cumsum(normals("u", 0, tau, ROWS, centred))


def autoregression(tau: Array, centred: bool) -> Array:
    rho = numpyro.sample("rho", dist.Uniform(-1, 1))

    def draw(previous: Array, _: None) -> tuple[Any, Any]:
        return (numpyro.sample("u", dist.Normal(rho * previous, tau)),) * 2

    def push(previous: Array, shock: Array) -> tuple[Any, Any]:
        return (rho * previous + shock,) * 2

    if centred:
        return scan(draw, jnp.zeros(()), None, length=ROWS)[1]
    return lax.scan(push, jnp.zeros(()), normals("u", 0, tau, ROWS, centred))[1]


def autoregression_covariance(rho: float) -> np.ndarray:
    response = np.tril(linalg.toeplitz(rho**ROW))
    return response @ response.T


def damped_trend(tau: Array, centred: bool) -> Array:
    """A state-space model whose state is a level and its slope."""

    def step(state: Array, _: None) -> tuple[Array, Array]:
        state = normal_state(TREND @ state)
        return state, state[0]

    def normal_state(loc: Any) -> Any:
        if centred:
            return numpyro.sample("u", dist.Normal(loc, tau * TREND_NOISE).to_event(1))
        shock = numpyro.sample("u", dist.Normal(np.zeros(2), 1).to_event(1))
        return loc + tau * TREND_NOISE * shock

    return scan(step, jnp.zeros(2), None, length=ROWS)[1]


def trend_covariance() -> np.ndarray:
    impulses = [np.linalg.matrix_power(TREND, lag)[0] * TREND_NOISE for lag in ROW]
    responses = [np.tril(linalg.toeplitz(x)) for x in np.transpose(impulses)]
    return np.sum([response @ response.T for response in responses], axis=0)


def areal(tau: Array, is_sparse: bool) -> Array:
    rho = numpyro.sample("rho", dist.Uniform(-1, 1))
    neighbours = sparse.csr_matrix(NEIGHBOURS) if is_sparse else NEIGHBOURS
    prior = dist.CAR(0.0, rho, tau**-2, neighbours, is_sparse=is_sparse)
    return jnp.asarray(numpyro.sample("u", prior))


def areal_covariance(rho: float) -> np.ndarray:
    return np.linalg.inv(np.diag(NEIGHBOURS.sum(axis=0)) - rho * NEIGHBOURS)


def kernel(rho: Any) -> Any:
    """A squared exponential with length scale 3^rho / 2."""
    squares = np.subtract.outer(X, X) ** 2
    return np.e ** (-2 * squares / 9.0**rho) + 1e-6 * np.eye(ROWS)


def process(tau: Array, centred: bool) -> Any:
    covariance = tau**2 * kernel(numpyro.sample("rho", dist.Uniform(-1, 1)))
    if centred:
        return numpyro.sample("u", dist.MultivariateNormal(0, covariance))
    return jnp.linalg.cholesky(covariance) @ normals("u", 0, 1, ROWS, centred)


class Effect(NamedTuple):
    """An effect, and the covariance of its rows at tau = 1.

    The covariance takes the value of the site `rho`, uniform on (-1, 1), if it exists.
    """

    sample: Callable[[Any], Any]
    covariance: Callable[..., np.ndarray]
    has_rho: bool = False

    @property
    def model(self) -> Callable[..., None]:
        return partial(regression, self.sample)

    def simulate(self, tau: float = 0.5, rho: float = 0.5) -> np.ndarray:
        covariance = self.covariance(rho) if self.has_rho else self.covariance()
        root = np.linalg.cholesky(tau**2 * covariance + np.eye(ROWS))
        return 1 + root @ np.random.default_rng(0).normal(size=ROWS)

    def truth(self, y: np.ndarray) -> Truth:
        """Condition in closed form at each point of a grid of tau and rho."""
        taus, rhos = midpoints(0, 3, 120), midpoints(-1, 1, 40)
        if self.has_rho:
            points, _ = mesh(rho=rhos, tau=taus)
            parts = [condition(self.covariance(rho), taus, y) for rho in rhos]
        else:
            points, parts = {"tau": taus}, [condition(self.covariance(), taus, y)]
        log_evidence, means, variances = map(np.concatenate, zip(*parts, strict=True))
        weights = softmax(log_evidence - points["tau"] ** 2 / 2)
        outer = {name: weighted(x, weights) for name, x in points.items()}
        return outer | {"mean": weighted(means, weights[:, None], variances)}


def condition(covariance: np.ndarray, taus: np.ndarray, y: np.ndarray) -> tuple:
    """For each tau, log p(y | tau) up to a constant and the moments of each mean.

    The covariance of y is S + 11ᵀ, with S = tau² covariance + I. With P its inverse, by
    Sherman and Morrison's formula, the means have mean y − P y and covariance I − P.
    """
    values, vectors = np.linalg.eigh(covariance)
    inverse = 1 / (1 + np.outer(taus**2, values))
    on_y, on_ones = (inverse * (x @ vectors) @ vectors.T for x in (y, np.ones(ROWS)))
    pivot = 1 + on_ones.sum(axis=1, keepdims=True)
    residual = on_y - on_ones * on_y.sum(axis=1, keepdims=True) / pivot
    diagonal = inverse @ vectors.T**2 - on_ones**2 / pivot
    log_det = np.log(pivot[:, 0]) - np.log(inverse).sum(axis=1)
    return -(residual @ y + log_det) / 2, y - residual, 1 - diagonal


def both(sample: Callable[..., Any], *rest: Any) -> dict[str, Effect]:
    return {
        f"{sample.__name__}_{form}": Effect(partial(sample, centred=centred), *rest)
        for form, centred in (("centred", True), ("non_centred", False))
    }


EFFECTS = {
    **both(intercepts, lambda: same(GROUP)),
    "intercepts_reparam": Effect(reparameterised_intercepts, lambda: same(GROUP)),
    **both(slopes, slopes_covariance),
    **both(correlated_slopes, slopes_covariance, True),
    **both(nested, lambda: same(GROUP) + same(REGION[GROUP])),
    **both(crossed, lambda: same(GROUP) + same(ITEM)),
    **both(zero_sum, lambda: same(GROUP) - 1 / GROUPS),
    **both(walk, lambda: autoregression_covariance(1.0)),
    **both(summed_steps, lambda: autoregression_covariance(1.0)),
    **both(autoregression, autoregression_covariance, True),
    **both(damped_trend, trend_covariance),
    "areal_dense": Effect(partial(areal, is_sparse=False), areal_covariance, True),
    "areal_sparse": Effect(partial(areal, is_sparse=True), areal_covariance, True),
    **both(process, kernel, True),
}


class Likelihood(NamedTuple):
    """Rows that are not Gaussian, given a predictor and a positive `shape` parameter.

    `twin` is the same distribution in SciPy.
    """

    distribution: Callable[[Any, Any], dist.Distribution]
    twin: Callable[[Any, Any], Any]

    def model(self, y: Any, centred: bool) -> None:
        """Each column of `y` is a group."""
        tau = numpyro.sample("tau", dist.HalfNormal(1))
        shape = numpyro.sample("shape", dist.Gamma(4, 2))
        mean = numpyro.deterministic("mean", normals("u", 0, tau, GROUPS, centred))
        numpyro.sample("y", self.distribution(mean, shape), obs=y)

    def simulate(self) -> np.ndarray:
        rng = np.random.default_rng(0)
        return self.twin(rng.normal(size=GROUPS), 2.0).rvs((5, GROUPS), rng)

    def truth(self, y: np.ndarray) -> Truth:
        nodes = midpoints(-6, 6, 80)[:, None]
        values, places = np.unique(y, return_inverse=True)

        def log_prior(tau: np.ndarray, shape: np.ndarray) -> np.ndarray:
            return 3 * np.log(shape) - 2 * shape - tau**2 / 2

        def groups(tau: float, shape: float) -> tuple[np.ndarray, np.ndarray]:
            twin = self.twin(tau * nodes, shape)
            rows = (twin.logpmf if y.dtype.kind == "i" else twin.logpdf)(values)
            return tau * nodes, rows[:, places].sum(axis=1) - nodes**2 / 2

        axes = {"tau": midpoints(0, 2, 24), "shape": midpoints(0.5, 7, 60)}
        return by_group(log_prior, groups, np.arange(GROUPS), "mean", **axes)


class Ordinal(NamedTuple):
    """Three ordered categories, cut at ±cut, with SciPy's method names."""

    mean: np.ndarray
    cut: float

    def logpmf(self, y: np.ndarray) -> np.ndarray:
        cuts = np.array([-np.inf, -self.cut, self.cut, np.inf])
        return np.log(expit(cuts[y + 1] - self.mean) - expit(cuts[y] - self.mean))

    def rvs(self, size: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        return np.digitize(rng.logistic(self.mean, size=size), [-self.cut, self.cut])


LIKELIHOODS = {
    "negative_binomial": Likelihood(
        lambda mean, shape: dist.NegativeBinomial2(jnp.exp(mean), shape),
        lambda mean, shape: stats.nbinom(shape, shape / (shape + np.exp(mean))),
    ),
    "student": Likelihood(
        lambda mean, shape: dist.StudentT(4, mean, shape),
        lambda mean, shape: stats.t(4, mean, shape),
    ),
    "ordinal": Likelihood(
        lambda mean, shape: dist.OrderedLogistic(mean, shape * np.array([-1.0, 1.0])),
        Ordinal,
    ),
}
