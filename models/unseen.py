"""Thirty models for calibration, written after the verdict's limits were fixed.

Each observes one site, `y`, and has proper priors. Nothing may be tuned on them: a
model that leads to a change belongs among the tests, and a new one takes its place.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import sample

MODELS: dict[str, Callable[..., None]] = {}

rng = np.random.default_rng(2027)
X, WIDE = rng.normal(size=(60, 3)), rng.normal(size=(30, 12))
T, GROUP, OTHER = np.linspace(0.1, 6, 60), rng.integers(10, size=60), np.arange(60) % 6
PAIRS = np.array([rng.choice(8, 2, replace=False) for _ in range(80)])


def unseen(model: Callable[..., None]) -> Callable[..., None]:
    MODELS[model.__name__] = model
    return model


def normal(name: str, scale: Any = 1.0, *shape: int, loc: Any = 0.0) -> Any:
    return sample(
        name,
        dist.Normal(loc, scale).expand(shape) if shape else dist.Normal(loc, scale),
    )


def half(name: str, scale: float = 1.0) -> Any:
    return sample(name, dist.HalfNormal(scale))


def positive(name: str, median: float = 1.0, spread: float = 0.5) -> Any:
    return sample(name, dist.LogNormal(np.log(median), spread))


# Regressions


@unseen
def probit(y: Any = None) -> None:
    p = jax.scipy.special.ndtr(X @ normal("w", 0.7, 3))
    sample("y", dist.Bernoulli(0.001 + 0.998 * p), obs=y)


@unseen
def waiting_times(y: Any = None) -> None:
    sample(
        "y", dist.Geometric(logits=normal("a", loc=-1) + X @ normal("w", 0.5, 3)), obs=y
    )


@unseen
def gamma_regression(y: Any = None) -> None:
    shape = positive("shape", 3)
    sample("y", dist.Gamma(shape, shape * jnp.exp(-X @ normal("w", 0.5, 3))), obs=y)


@unseen
def beta_regression(y: Any = None) -> None:
    mean, count = jax.nn.sigmoid(X @ normal("w", 0.4, 3)), positive("count", 20)
    sample("y", dist.Beta(mean * count, (1 - mean) * count), obs=y)


@unseen
def unknown_tails(y: Any = None) -> None:
    df = 1 + sample("df", dist.Gamma(2, 0.2))
    sample("y", dist.StudentT(df, X @ normal("w", 2, 3), half("sd")), obs=y)


@unseen
def varying_noise(y: Any = None) -> None:
    sd = jnp.exp(normal("level") + X @ normal("v", 0.4, 3))
    sample("y", dist.Normal(X @ normal("w", 1, 3), sd), obs=y)


@unseen
def lasso(y: Any = None) -> None:
    w = sample("w", dist.Laplace(0, positive("scale")).expand([12]))
    sample("y", dist.Normal(WIDE @ w, positive("sd", 2)), obs=y)


@unseen
def ordinal(y: Any = None) -> None:
    ordered = dist.transforms.OrderedTransform()
    base = dist.Normal(np.array([-1.0, 0, 0]), 0.5).to_event(1)
    cuts = sample("cuts", dist.TransformedDistribution(base, ordered))
    sample("y", dist.OrderedLogistic(X @ normal("w", 1, 3), cuts), obs=y)


@unseen
def softmax(y: Any = None) -> None:
    sample("y", dist.Categorical(logits=X @ normal("w", 1.5, 3, 3)), obs=y)


@unseen
def extra_zeros(y: Any = None) -> None:
    rate = jnp.exp(normal("a", 0.7, loc=0.5) + X[:, 0] * normal("b", 0.5))
    sample("y", dist.ZeroInflatedPoisson(sample("gate", dist.Beta(2, 4)), rate), obs=y)


@unseen
def rare_events(y: Any = None) -> None:
    logits = normal("a", 2, loc=-3) + X @ normal("w", 2.5, 3)
    sample("y", dist.Bernoulli(logits=logits), obs=y)


# Curves


@unseen
def enzyme(y: Any = None) -> None:
    speed = positive("top", 5, 1) * T / (positive("half", 2, 1) + T)
    sample("y", dist.Normal(speed, positive("sd", 0.5)), obs=y)


@unseen
def decay(y: Any = None) -> None:
    level = normal("floor") + positive("start", 3) * jnp.exp(
        -positive("rate", 0.7, 1) * T
    )
    sample("y", dist.Normal(level, positive("sd", 0.4)), obs=y)


@unseen
def dose_response(y: Any = None) -> None:
    lapse = sample("lapse", dist.Beta(2, 20))
    p = jax.nn.sigmoid(positive("slope", 1.5) * (T - normal("middle", loc=3)))
    sample("y", dist.Binomial(4, lapse / 2 + (1 - lapse) * p), obs=y)


@unseen
def blend(y: Any = None) -> None:
    shares = sample("shares", dist.Dirichlet(np.full(5, 0.8)))
    sample("y", dist.Normal(WIDE[:, :5] @ shares, positive("sd", 0.5)), obs=y)


@unseen
def lifetimes(y: Any = None) -> None:
    scale = jnp.exp(normal("a") + X[:15, 0] * normal("b"))
    sample("y", dist.Weibull(scale, positive("shape", 1.5)), obs=y)


@unseen
def floods(y: Any = None) -> None:
    law = dist.Gumbel(normal("place", 5), positive("scale", 2, 1))
    sample("y", law.expand([6]), obs=y)


# Hierarchies


@unseen
def three_studies(y: Any = None) -> None:
    effects = normal("effects", half("tau"), 3, loc=normal("mu", 2))
    sample("y", dist.Normal(effects, np.array([0.2, 0.5, 1.0])), obs=y)


@unseen
def crossed_counts(y: Any = None) -> None:
    u, v = normal("u", half("tau_u", 0.7), 10), normal("v", half("tau_v", 0.7), 6)
    sample("y", dist.Poisson(jnp.exp(normal("a") + u[GROUP] + v[OTHER])), obs=y)


@unseen
def correlated_slopes(y: Any = None) -> None:
    sds = sample("sds", dist.HalfNormal(1).expand([2]))
    u = (
        normal("z", 1, 10, 2)
        @ (sds[:, None] * sample("root", dist.LKJCholesky(2, 2))).T
    )
    sample("y", dist.Normal(u[GROUP, 0] + u[GROUP, 1] * X[:, 0], positive("sd")), obs=y)


@unseen
def polls(y: Any = None) -> None:
    shares = sample("shares", dist.Dirichlet(2 * np.ones(4)))
    votes = dist.DirichletMultinomial(positive("count", 15, 0.8) * shares, 40)
    sample("y", votes.expand([12]), obs=y)


@unseen
def frailties(y: Any = None) -> None:
    shape = positive("shape", 4)
    frailty = sample("frailty", dist.Gamma(shape, shape).expand([10]))
    sample(
        "y", dist.Exponential(frailty[GROUP] * jnp.exp(normal("b") * X[:, 0])), obs=y
    )


@unseen
def tournament(y: Any = None) -> None:
    skill = half("spread", 1.5) * sample("z", dist.ZeroSumNormal(1, (8,)))
    logits = normal("home", 0.5) + skill[PAIRS[:, 0]] - skill[PAIRS[:, 1]]
    sample("y", dist.Bernoulli(logits=logits), obs=y)


@unseen
def group_variances(y: Any = None) -> None:
    sds = sample(
        "sds", dist.LogNormal(normal("level"), half("spread", 0.5)).expand([6])
    )
    sample("y", dist.Normal(normal("means", 2, 6)[OTHER], sds[OTHER]), obs=y)


@unseen
def robust_groups(y: Any = None) -> None:
    u = normal("u", half("tau"), 10)
    sample("y", dist.StudentT(4, u[GROUP], positive("sd")), obs=y)


@unseen
def noisy_covariate(y: Any = None) -> None:
    true = normal("true", 1, 25)
    means = jnp.stack([true, normal("a") + normal("b", 0.5, loc=1) * true])
    sample(
        "y", dist.Normal(means, jnp.stack([0.5, positive("sd", 0.5)])[:, None]), obs=y
    )


# Processes


@unseen
def drifting_share(y: Any = None) -> None:
    walk = sample("walk", dist.GaussianRandomWalk(half("step", 0.3), 40))
    sample("y", dist.Binomial(5, logits=normal("level") + walk), obs=y)


@unseen
def smooth_curve(y: Any = None) -> None:
    gaps = (T[::3, None] - T[::3]) / positive("length")
    kernel = positive("height") ** 2 * jnp.exp(-(gaps**2) / 2)
    noise = positive("sd", 0.3) ** 2 * np.eye(20)
    sample("y", dist.MultivariateNormal(np.zeros(20), kernel + noise), obs=y)


@unseen
def autoregressive_errors(y: Any = None) -> None:
    memory, lags = (
        sample("memory", dist.Beta(3, 2)),
        np.abs(np.arange(25)[:, None] - np.arange(25)),
    )
    covariance = positive("sd") ** 2 * memory**lags
    sample(
        "y",
        dist.MultivariateNormal(normal("a") + normal("b") * T[:25], covariance),
        obs=y,
    )


@unseen
def spline_counts(y: Any = None) -> None:
    basis = np.exp(-((T[:, None] - np.linspace(0, 6, 10)) ** 2))
    log_rate = normal("a", 0.5, loc=1) + basis @ normal("w", half("tau", 0.7), 10)
    sample("y", dist.Poisson(jnp.exp(log_rate)), obs=y)
