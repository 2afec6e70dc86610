"""Models whose evidence SciPy gives, in closed form or by quadrature."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import stats
from scipy.special import expit, gammaln, log_expit, logsumexp

from models import hard
from models.truth import Data, Model, mesh, midpoints


class Case(NamedTuple):
    model: Model
    data: Data
    log_evidence: Callable[..., float]  # Of the data.


def integral(log_density: Callable[..., Any], **axes: np.ndarray) -> float:
    points, log_volumes = mesh(**axes)
    return float(logsumexp(log_density(**points) + log_volumes))


def rows(log_densities: np.ndarray) -> np.ndarray:
    return log_densities.sum(axis=0)


def line(x: Any, y: Any) -> None:
    w = numpyro.sample("w", dist.Normal(0, 2).expand([x.shape[1]]))
    numpyro.sample("y", dist.Normal(x @ w, 1), obs=y)


def of_line(x: Any, y: Any) -> float:
    return stats.multivariate_normal.logpdf(y, cov=4 * x @ x.T + np.eye(len(y)))


def noisy_line(x: Any, y: Any) -> None:
    sd = numpyro.sample("variance", dist.InverseGamma(3, 3)) ** 0.5
    w = numpyro.sample("w", dist.Normal(0, sd).expand([x.shape[1]]))
    numpyro.sample("y", dist.Normal(x @ w, sd), obs=y)


def of_noisy_line(x: Any, y: Any) -> float:
    return stats.multivariate_t.logpdf(y, shape=x @ x.T + np.eye(len(y)), df=6)


def walk(y: Any) -> None:
    drift, noise = (numpyro.sample(s, dist.HalfNormal(1)) for s in ("drift", "noise"))
    level = numpyro.sample("level", dist.GaussianRandomWalk(drift, len(y)))
    numpyro.sample("y", dist.Normal(level, noise), obs=y)


def of_walk(y: Any) -> float:
    steps = np.arange(1, len(y) + 1)
    values, vectors = np.linalg.eigh(np.minimum.outer(steps, steps))

    def log_density(drift: Any, noise: Any) -> Any:
        sd = np.sqrt(np.outer(values, drift**2) + noise**2)
        prior = rows(stats.halfnorm.logpdf([drift, noise]))
        return prior + rows(stats.norm.logpdf((y @ vectors)[:, None], 0, sd))

    return integral(log_density, drift=midpoints(0, 2, 200), noise=midpoints(0, 2, 200))


def of_logistic(x: Any, y: Any) -> float:
    def log_density(a: Any, b: Any) -> Any:
        margins = (2 * y[:, None] - 1) * (a + np.outer(x, b))
        return rows(stats.norm.logpdf([a, b], 0, 10)) + rows(log_expit(margins))

    return integral(log_density, a=midpoints(-4, 4, 200), b=midpoints(-3, 6, 200))


def counts(y: Any) -> None:
    """Each column is a group."""
    tau = numpyro.sample("tau", dist.HalfNormal(1))
    u = numpyro.sample("u", dist.Normal(1, tau).expand([y.shape[1]]))
    numpyro.sample("y", dist.Poisson(jnp.exp(u)), obs=y)


def scale_of_counts(y: Any, tau: np.ndarray) -> np.ndarray:
    """log p(y, tau)."""
    z = midpoints(-7, 7, 280)[:, None]
    totals, repeats = np.unique(y.sum(axis=0), return_counts=True)
    u = 1 + z[..., None] * tau[:, None]
    terms = stats.norm.logpdf(z)[..., None] + totals * u - len(y) * np.exp(u)
    groups = logsumexp(terms, axis=0) + np.log(14 / 280)
    return groups @ repeats - gammaln(y + 1).sum() + stats.halfnorm.logpdf(tau)


def of_counts(y: Any) -> float:
    return integral(lambda tau: scale_of_counts(y, tau), tau=midpoints(0, 1.5, 1000))


def of_ring(y: Any) -> float:
    def log_density(r: Any) -> Any:
        return stats.rayleigh.logpdf(r, scale=3) + rows(
            stats.norm.logpdf(y[:, None], r)
        )

    return integral(log_density, r=midpoints(0, 10, 2000))


def of_bend(y: Any) -> float:
    def log_density(a: Any, b: Any) -> Any:
        likelihood = rows(stats.t.logpdf(y[:, None], 5, a + b**2))
        return rows(stats.logistic.logpdf([a, b])) + likelihood

    return integral(log_density, a=midpoints(-14, 4, 600), b=midpoints(-4, 4, 500))


def of_no_events(y: Any) -> float:
    def log_density(u: Any) -> Any:
        return stats.norm.logpdf(u, 0, 10) - np.exp(u)

    return len(y) * integral(log_density, u=midpoints(-70, 10, 4000))


rng = np.random.default_rng(0)
X = rng.normal(size=(60, 3))
LINE = {"x": X, "y": rng.normal(X.sum(axis=1))}
LABELS = {"x": X[:, 0], "y": rng.binomial(1, expit(X[:, 0]))}
WALK = {"y": np.cumsum(rng.normal(size=150)) + 0.3 * rng.normal(size=150)}
FEW, MANY = (
    {"y": rng.poisson(np.exp(rng.normal(1, 0.5, n)), (4, n))} for n in (15, 4000)
)

CASES = {
    "line": Case(line, LINE, of_line),
    "noisy_line": Case(noisy_line, LINE, of_noisy_line),
    "logistic": Case(hard.logistic, LABELS, of_logistic),
    "walk": Case(walk, WALK, of_walk),
    "few_groups": Case(counts, FEW, of_counts),
    "many_groups": Case(counts, MANY, of_counts),
    "funnel": Case(hard.laplace_funnel, {}, lambda: 0.0),
    "ring": Case(hard.ring, {"y": rng.normal(3, 1, 30)}, of_ring),
    "bend": Case(hard.robust_banana, {"y": rng.normal(1, 1, 30)}, of_bend),
    "no_events": Case(hard.many_no_events, {"y": np.zeros(40, int)}, of_no_events),
}
NEED_MOVES = ("ring", "bend", "no_events")
