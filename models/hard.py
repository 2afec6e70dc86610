"""Posteriors that defeat Gaussian approximations, on simulated data, with answers."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpy.random import Generator
from scipy import stats
from scipy.special import expit, log_expit, softmax

from models.grade import Draws, Grade
from models.truth import (
    Data,
    Model,
    Truth,
    View,
    by_group,
    by_nuts,
    error,
    mesh,
    midpoints,
    on_grid,
    weighted,
)

NODES = midpoints(-7, 7, 280)[:, None]  # A rule for a standard normal effect.
LOG_WEIGHTS = stats.norm.logpdf(NODES)


@dataclass(frozen=True)
class Case:
    """A model, a simulator of its data and a way to its true moments.

    A site whose variance is infinite, or too noisy to estimate from draws, is graded
    through its `views` entry, and `solve` gives the moments of that view.
    """

    name: str
    model: Model
    solve: Callable[[Model, Data], Truth]
    simulate: Callable[[Generator], Data] = lambda rng: {}
    views: Mapping[str, View] = field(default_factory=dict)

    def load(self) -> Data:
        """Return the model's keyword arguments."""
        return self.simulate(np.random.default_rng(0))

    def truth(self) -> Truth:
        return self.solve(self.model, self.load())

    def error(self, truth: Truth, draws: Draws) -> Grade:
        viewed = {site: view(draws[site]) for site, view in self.views.items()}
        return error(truth, {**draws, **viewed})


# Several modes


def unknown_sign(y: Any, prior_mean: float) -> None:
    x = numpyro.sample("x", dist.Normal(prior_mean, 2))
    numpyro.sample("y", dist.Normal(x**2, 1), obs=y)


def squares(rng: Generator, prior_mean: float) -> Data:
    return {"y": rng.normal(4, 1, 10), "prior_mean": prior_mean}


def narrow_and_wide() -> None:
    """The narrow mode has the higher density; both hold half of the mass."""
    modes = dist.Normal(jnp.array([-1.0, 5.0]), jnp.array([1.0, 0.2]))
    numpyro.sample(
        "x", dist.MixtureSameFamily(dist.Categorical(jnp.ones(2) / 2), modes)
    )


def label_switching(y: Any) -> None:
    means = [numpyro.sample(name, dist.Normal(0, 5)) for name in ("a", "b")]
    parts = dist.Normal(jnp.stack(means), 1)
    mixture = dist.MixtureSameFamily(dist.Categorical(jnp.ones(2) / 2), parts)
    numpyro.sample("y", mixture, obs=y)


def frequency(t: Any, y: Any) -> None:
    """One dominant mode among many side lobes."""
    omega = numpyro.sample("omega", dist.Uniform(0, 6))
    numpyro.sample("y", dist.Normal(jnp.sin(omega * t), 0.5), obs=y)


def wave(rng: Generator) -> Data:
    t = rng.uniform(0, 10, 30)
    return {"t": t, "y": rng.normal(np.sin(4.6 * t), 0.5)}


def conflict(y: Any) -> None:
    """A Cauchy prior and a Cauchy likelihood that disagree."""
    x = numpyro.sample("x", dist.Cauchy(0, 1))
    numpyro.sample("y", dist.Cauchy(x, 1), obs=y)


# Curved ridges and funnels


def banana(y: Any) -> None:
    a = numpyro.sample("a", dist.Normal(0, 2))
    b = numpyro.sample("b", dist.Normal(0, 2))
    numpyro.sample("y", dist.Normal(a + b**2, 1), obs=y)


def robust_banana(y: Any) -> None:
    """A banana in which neither latent is Gaussian given the other."""
    a = numpyro.sample("a", dist.Logistic(0, 1))
    b = numpyro.sample("b", dist.Logistic(0, 1))
    numpyro.sample("y", dist.StudentT(5, a + b**2, 1), obs=y)


def ring(y: Any) -> None:
    a = numpyro.sample("a", dist.Normal(0, 3))
    b = numpyro.sample("b", dist.Normal(0, 3))
    numpyro.sample("y", dist.Normal(jnp.hypot(a, b), 1), obs=y)


def product(y: Any) -> None:
    """Only the product of two skewed latents is identified."""
    a = numpyro.sample("a", dist.Exponential(1))
    b = numpyro.sample("b", dist.Exponential(1))
    numpyro.sample("y", dist.Normal(a * b, 1), obs=y)


def normal_rows(mean: float, rows: int) -> Callable[[Generator], Data]:
    return lambda rng: {"y": rng.normal(mean, 1, rows)}


def funnel() -> None:
    v = numpyro.sample("v", dist.Normal(0, 3))
    numpyro.sample("x", dist.Normal(0, jnp.exp(v / 2)).expand([9]))


def laplace_funnel() -> None:
    v = numpyro.sample("v", dist.Normal(0, 3))
    numpyro.sample("x", dist.Laplace(0, jnp.exp(v / 2)).expand([9]))


def solve_funnel(noise: Any, model: Model, data: Data) -> Truth:
    points, _ = mesh(v=midpoints(-20, 20, 200), z=midpoints(-20, 20, 2000))
    weights = softmax(stats.norm.logpdf(points["v"], 0, 3) + noise.logpdf(points["z"]))
    x = np.arcsinh(np.exp(points["v"] / 2) * points["z"])
    return {"v": weighted(points["v"], weights), "x": weighted(x, weights)}


# Tails and bounds


def cauchy() -> None:
    numpyro.sample("x", dist.Cauchy(0, 1))


def three_points(y: Any) -> None:
    """Too few rows to pin down a scale, so the mean has heavy tails."""
    mu = numpyro.sample("mu", dist.Normal(0, 100))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(5))
    numpyro.sample("y", dist.Normal(mu, sigma), obs=y)


def at_bound(y: Any) -> None:
    """The data ask for a value that the prior forbids."""
    x = numpyro.sample("x", dist.Uniform(0, 1))
    numpyro.sample("y", dist.Normal(x, 1), obs=y)


def cliff(y: Any) -> None:
    """The density drops at a bound that the support does not declare."""
    x = numpyro.sample("x", dist.Normal(0, 1))
    numpyro.factor("wall", jnp.where(x > 0, 0.0, -30.0))
    numpyro.sample("y", dist.Normal(x, 1), obs=y)


def no_events(y: Any) -> None:
    log_rate = numpyro.sample("log_rate", dist.Normal(0, 10))
    numpyro.sample("y", dist.Poisson(jnp.exp(log_rate)), obs=y)


def many_no_events(y: Any) -> None:
    """Each latent is as skewed as in `no_events`, and they are too many to weigh."""
    with numpyro.plate("rows", len(y)):
        no_events(y)


# Regressions


def logistic(x: Any, y: Any) -> None:
    a = numpyro.sample("a", dist.Normal(0, 10))
    b = numpyro.sample("b", dist.Normal(0, 10))
    numpyro.sample("y", dist.Bernoulli(logits=a + b * x), obs=y)


def separable(rng: Generator) -> Data:
    x = rng.normal(size=30)
    return {"x": x, "y": (x > 0.2).astype(int)}


def wide_logistic(x: Any, y: Any) -> None:
    w = numpyro.sample("w", dist.Normal(0, 5).expand([x.shape[1]]))
    numpyro.sample("y", dist.Bernoulli(logits=x @ w), obs=y)


def nearly_separable(rng: Generator, scale: float = 1.0) -> Data:
    x = rng.normal(0, scale, (80, 25))
    return {"x": x, "y": rng.binomial(1, expit(x @ rng.normal(size=25)))}


def robust(x: Any, y: Any) -> None:
    a = numpyro.sample("a", dist.Normal(0, 5))
    b = numpyro.sample("b", dist.Normal(0, 5))
    sigma = numpyro.sample("sigma", dist.HalfNormal(2))
    numpyro.sample("y", dist.StudentT(2, a + b * x, sigma), obs=y)


def outliers(rng: Generator) -> Data:
    x = rng.normal(size=20)
    return {"x": x, "y": rng.normal(1 + 2 * x, 0.5) + 12 * (np.arange(20) < 4)}


def horseshoe(y: Any) -> None:
    tau = numpyro.sample("tau", dist.HalfCauchy(1))
    with numpyro.plate("rows", len(y)):
        local = numpyro.sample("local", dist.HalfCauchy(1))
        beta = numpyro.sample("beta", dist.Normal(0, tau * local))
        numpyro.sample("y", dist.Normal(beta, 1), obs=y)


def needles(rng: Generator, rows: int) -> Data:
    return {"y": rng.normal(6.0 * (np.arange(rows) < rows // 5), 1)}


def solve_horseshoe(model: Model, data: Data) -> Truth:
    """Integrate over the log scales, given which beta is Gaussian."""
    y, log_tau = data["y"], midpoints(-9, 5, 140)[:, None]
    log_local = midpoints(-14, 18, 320)[:, None, None]
    variance = np.exp(2 * (log_tau + log_local))  # Axes: local, tau, row.
    mass = stats.norm.pdf(y, 0, np.sqrt(1 + variance)) / np.cosh(log_local)
    evidence = mass.sum(axis=0)
    on_tau = softmax(np.log(evidence).sum(1, keepdims=True) - np.log(np.cosh(log_tau)))
    weights, shrink = mass / evidence * on_tau, variance / (1 + variance)

    def flat(x: np.ndarray) -> np.ndarray:
        return np.broadcast_to(x, weights.shape).reshape(-1, len(y))

    return {
        "tau": weighted(log_tau[:, 0], on_tau[:, 0]),
        "local": weighted(flat(log_local), flat(weights)),
        "beta": weighted(flat(shrink * y), flat(weights), flat(shrink)),
    }


SPIKE, SLAB = 0.1, 2.0


def spike_and_slab(x: Any, y: Any) -> None:
    with numpyro.plate("columns", x.shape[1]):
        included = numpyro.sample("included", dist.Bernoulli(0.5))
        w = numpyro.sample("w", dist.Normal(0, jnp.where(included, SLAB, SPIKE)))
    numpyro.sample("y", dist.Normal(x @ w, 1), obs=y)


def summed_spike_and_slab(x: Any, y: Any) -> None:
    """The same model with its indicators summed out."""
    parts = dist.Normal(0, jnp.array([SPIKE, SLAB]))
    prior = dist.MixtureSameFamily(dist.Categorical(jnp.ones(2) / 2), parts)
    w = numpyro.sample("w", prior.expand([x.shape[1]]))
    numpyro.sample("y", dist.Normal(x @ w, 1), obs=y)


def twin_columns(rng: Generator) -> Data:
    x = rng.normal(size=(40, 6))
    x[:, 1] = x[:, 0] + 0.1 * x[:, 1]
    return {"x": x, "y": rng.normal(1.5 * x[:, 0] + 0.5 * x[:, 2], 1)}


def solve_spike_and_slab(model: Model, data: Data) -> Truth:
    """Enumerate the indicators."""
    x, y = data["x"], data["y"]
    scales = np.array(list(itertools.product([SPIKE, SLAB], repeat=x.shape[1])))
    covariance = np.linalg.inv(x.T @ x + np.eye(x.shape[1]) / scales[:, None] ** 2)
    mean, log_det = covariance @ (y @ x), np.linalg.slogdet(covariance)[1]
    weights = softmax((mean @ (y @ x) + log_det) / 2 - np.log(scales).sum(axis=1))
    return {"w": weighted(mean, weights[:, None], np.diagonal(covariance, 0, 1, 2))}


# Groups with little data each


def group_effects(groups: int) -> Any:
    mu = numpyro.sample("mu", dist.Normal(0, 2))
    tau = numpyro.sample("tau", dist.HalfNormal(2))
    return numpyro.sample("u", dist.Normal(mu, tau).expand([groups]))


def binary_groups(y: Any) -> None:
    """Each column of `y` is a group."""
    numpyro.sample("y", dist.Bernoulli(logits=group_effects(y.shape[1])), obs=y)


def poisson_groups(y: Any) -> None:
    numpyro.sample("y", dist.Poisson(jnp.exp(group_effects(y.shape[1]))), obs=y)


def binary_pairs(rng: Generator, groups: int, tau: float = 2.0) -> Data:
    return {"y": rng.binomial(1, expit(rng.normal(-0.5, tau, groups)), (2, groups))}


def rare_counts(rng: Generator, groups: int) -> Data:
    return {"y": rng.poisson(np.exp(rng.normal(-1.5, 1.5, groups)), (1, groups))}


def binary_totals(total: np.ndarray, rows: int, u: np.ndarray) -> np.ndarray:
    return total * u + rows * log_expit(-u)


def poisson_totals(total: np.ndarray, rows: int, u: np.ndarray) -> np.ndarray:
    return total * u - rows * np.exp(u)


def solve_groups(log_likelihood: Callable[..., Any], model: Model, data: Data) -> Truth:
    totals, labels = np.unique(data["y"].sum(axis=0), return_inverse=True)

    def log_prior(mu: np.ndarray, tau: np.ndarray) -> np.ndarray:
        return -(mu**2 + tau**2) / 8

    def groups(mu: float, tau: float) -> tuple[np.ndarray, np.ndarray]:
        u = mu + tau * NODES
        return u, LOG_WEIGHTS + log_likelihood(totals, len(data["y"]), u)

    axes = {"mu": midpoints(-3.5, 1, 90), "tau": midpoints(0, 6, 100)}
    return by_group(log_prior, groups, labels, "u", **axes)


def student_groups(y: Any) -> None:
    mu = numpyro.sample("mu", dist.Normal(0, 2))
    tau = numpyro.sample("tau", dist.HalfNormal(2))
    u = numpyro.sample("u", dist.StudentT(3, mu, tau).expand([len(y)]))
    numpyro.sample("y", dist.Normal(u, 1), obs=y)


def solve_student_groups(model: Model, data: Data) -> Truth:
    y, stretched = data["y"], midpoints(-8, 8, 400)[:, None]
    log_weights = stats.t.logpdf(np.sinh(stretched), 3) + np.log(np.cosh(stretched))

    def log_prior(mu: np.ndarray, tau: np.ndarray) -> np.ndarray:
        return -(mu**2 + tau**2) / 8

    def groups(mu: float, tau: float) -> tuple[np.ndarray, np.ndarray]:
        u = mu + tau * np.sinh(stretched)
        return u, log_weights - (y - u) ** 2 / 2

    axes = {"mu": midpoints(-2, 2, 40), "tau": midpoints(0, 3, 60)}
    return by_group(log_prior, groups, np.arange(len(y)), "u", **axes)


# Latent processes


def volatility(y: Any) -> None:
    step = numpyro.sample("step", dist.HalfNormal(0.5))
    level = numpyro.sample("level", dist.Normal(0, 2))
    h = numpyro.sample("h", dist.GaussianRandomWalk(step, len(y)))
    numpyro.sample("y", dist.Normal(0, jnp.exp((level + h) / 2)), obs=y)


def non_centred_volatility(y: Any) -> None:
    step = numpyro.sample("step", dist.HalfNormal(0.5))
    level = numpyro.sample("level", dist.Normal(0, 2))
    z = numpyro.sample("z", dist.Normal().expand([len(y)]))
    h = numpyro.deterministic("h", step * jnp.cumsum(z))
    numpyro.sample("y", dist.Normal(0, jnp.exp((level + h) / 2)), obs=y)


def returns(rng: Generator) -> Data:
    return {"y": rng.normal(0, np.exp(np.cumsum(rng.normal(0, 0.3, 100)) / 2))}


def gp_labels(root: Any, y: Any) -> None:
    f = numpyro.sample("f", dist.MultivariateNormal(scale_tril=root))
    numpyro.sample("y", dist.Bernoulli(logits=f), obs=y)


def whitened_gp_labels(root: Any, y: Any) -> None:
    z = numpyro.sample("z", dist.Normal().expand([len(y)]))
    f = numpyro.deterministic("f", root @ z)
    numpyro.sample("y", dist.Bernoulli(logits=f), obs=y)


def sharp_labels(rng: Generator, amplitude: float) -> Data:
    x = rng.uniform(-3, 3, (60, 2))
    kernel = np.exp(-np.sum((x[:, None] - x) ** 2, axis=-1) / 2) + 1e-4 * np.eye(60)
    root = amplitude * np.linalg.cholesky(kernel)
    return {"root": root, "y": rng.binomial(1, expit(root @ rng.normal(size=60)))}


def nuts_on(twin: Model, *sites: str, **options: Any) -> Callable[[Model, Data], Truth]:
    return lambda model, data: by_nuts(twin, data, *sites, **options)


def grid(view: View = np.asarray, **axes: Any) -> Callable[[Model, Data], Truth]:
    return partial(on_grid, view=view, **axes)


LINE, PLANE = midpoints(-10, 10, 4000), midpoints(-15, 15, 600)
WHOLE_LINE = np.sinh(midpoints(-14, 14, 1400))
HALF_LINE = np.exp(midpoints(-9, 9, 600))
TAMED = {"x": np.arcsinh}
LOG_SCALES = {"tau": np.log, "local": np.log}
BINARY = partial(solve_groups, binary_totals)
POISSON = partial(solve_groups, poisson_totals)
GP_NUTS = nuts_on(whitened_gp_labels, "f")

# fmt: off
CASES = {case.name: case for case in [
    Case("equal_modes", unknown_sign, grid(x=LINE), partial(squares, prior_mean=0.0)),
    Case("unequal_modes", unknown_sign, grid(x=LINE), partial(squares, prior_mean=2.0)),
    Case("minor_mode", unknown_sign, grid(x=LINE), partial(squares, prior_mean=4.5)),
    Case("narrow_and_wide", narrow_and_wide, grid(x=LINE)),
    Case("label_switching", label_switching, grid(a=PLANE / 3, b=PLANE / 3),
         lambda rng: {"y": rng.normal(np.repeat([-2, 2], 15))}),
    Case("frequency", frequency, grid(omega=midpoints(0, 6, 6000)), wave),
    Case("conflict", conflict, grid(np.arcsinh, x=WHOLE_LINE), normal_rows(15, 1),
         TAMED),
    Case("banana", banana, grid(a=PLANE, b=PLANE / 3), normal_rows(1, 30)),
    Case("robust_banana", robust_banana, grid(a=PLANE, b=PLANE / 3),
         normal_rows(1, 30)),
    Case("ring", ring, grid(a=PLANE / 3, b=PLANE / 3), normal_rows(3, 30)),
    Case("product", product, grid(a=HALF_LINE, b=HALF_LINE), normal_rows(1, 30)),
    Case("funnel", funnel, partial(solve_funnel, stats.norm), views=TAMED),
    Case("laplace_funnel", laplace_funnel, partial(solve_funnel, stats.laplace),
         views=TAMED),
    Case("cauchy", cauchy, grid(np.arcsinh, x=WHOLE_LINE), views=TAMED),
    Case("three_points", three_points, grid(np.arcsinh, mu=WHOLE_LINE, sigma=HALF_LINE),
         normal_rows(0, 3), {"mu": np.arcsinh, "sigma": np.arcsinh}),
    Case("at_bound", at_bound, grid(x=midpoints(0, 1, 4000)), normal_rows(-1, 30)),
    Case("cliff", cliff, grid(x=LINE), normal_rows(0, 5)),
    Case("no_events", no_events, grid(log_rate=6 * LINE),
         lambda rng: {"y": np.zeros(10, int)}),
    Case("many_no_events", many_no_events,
         lambda model, data: on_grid(no_events, {"y": 0}, log_rate=6 * LINE),
         lambda rng: {"y": np.zeros(100, int)}),
    Case("separable", logistic, grid(a=2 * PLANE, b=4 * PLANE), separable),
    Case("wide_logistic", wide_logistic, nuts_on(wide_logistic, "w"), nearly_separable),
    Case("wide_separable", wide_logistic, nuts_on(wide_logistic, "w"),
         partial(nearly_separable, scale=3.0)),
    Case("outliers", robust,
         grid(a=midpoints(-2, 4, 80), b=midpoints(-1, 5, 80),
              sigma=midpoints(0, 5, 80)),
         outliers),
    Case("horseshoe_5", horseshoe, solve_horseshoe, partial(needles, rows=5),
         LOG_SCALES),
    Case("horseshoe_50", horseshoe, solve_horseshoe, partial(needles, rows=50),
         LOG_SCALES),
    Case("spike_and_slab", spike_and_slab, solve_spike_and_slab, twin_columns),
    Case("summed_spike_and_slab", summed_spike_and_slab, solve_spike_and_slab,
         twin_columns),
    Case("binary_pairs_200", binary_groups, BINARY, partial(binary_pairs, groups=200)),
    Case("binary_pairs_2000", binary_groups, BINARY,
         partial(binary_pairs, groups=2000)),
    Case("mild_binary_pairs", binary_groups, BINARY,
         partial(binary_pairs, groups=200, tau=0.8)),
    Case("rare_counts_200", poisson_groups, POISSON, partial(rare_counts, groups=200)),
    Case("rare_counts_2000", poisson_groups, POISSON,
         partial(rare_counts, groups=2000)),
    Case("student_groups", student_groups, solve_student_groups,
         lambda rng: {"y": rng.normal(rng.standard_t(3, 30))}),
    Case("volatility", volatility,
         nuts_on(non_centred_volatility, "step", "level", "h", target_accept_prob=0.99),
         returns),
    Case("gp_amplitude_3", gp_labels, GP_NUTS, partial(sharp_labels, amplitude=3)),
    Case("gp_amplitude_20", gp_labels, GP_NUTS, partial(sharp_labels, amplitude=20)),
]}
# fmt: on
