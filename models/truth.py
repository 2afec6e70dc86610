"""Posterior moments by methods independent of CVI: quadrature and long NUTS."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import log_density
from scipy.special import logsumexp, softmax

from models.grade import Draws, Grade, grade

WRONG_SHIFT, WRONG_RATIO = 0.3, 1.43

Data = dict[str, Any]
Model = Callable[..., None]
View = Callable[[np.ndarray], np.ndarray]


class Moments(NamedTuple):
    mean: np.ndarray
    sd: np.ndarray


Truth = dict[str, Moments]


def error(truth: Truth, draws: Draws) -> Grade:
    sites = {site: moments._asdict() for site, moments in truth.items()}
    return grade({"sites": sites, "noisy_sd": {}}, draws)


def is_wrong(found: Grade) -> bool:
    """Whether the errors rule out the verdicts "exact" and "good"."""
    ratios_hold = found.narrowest >= 1 / WRONG_RATIO and found.widest <= WRONG_RATIO
    return not (found.shift <= WRONG_SHIFT and ratios_hold)


def weighted(x: np.ndarray, weights: np.ndarray, variance: Any = 0.0) -> Moments:
    """The moments of a mixture whose components, on the first axis, have means `x`."""
    mean = np.sum(weights * x, axis=0)
    return Moments(
        mean, np.sqrt(np.sum(weights * ((x - mean) ** 2 + variance), axis=0))
    )


def mesh(**axes: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return the points of a product grid and the log volumes of their cells."""
    points = np.meshgrid(*axes.values(), indexing="ij")
    widths = np.meshgrid(*map(np.gradient, axes.values()), indexing="ij")
    flat = {name: x.ravel() for name, x in zip(axes, points, strict=True)}
    return flat, np.sum(np.log(widths), axis=0).ravel()


def midpoints(low: float, high: float, count: int) -> np.ndarray:
    return low + (high - low) * (np.arange(count) + 0.5) / count


def on_grid(model: Model, data: Data, view: View = np.asarray, **axes: Any) -> Truth:
    """Integrate the model's own density over a grid of its scalar latents."""
    points, log_volume = mesh(**axes)
    with jax.enable_x64(True):
        # JAX mistakes the type of a NumPy array that it has met in another precision.
        data = jax.tree.map(np.array, data)
        density = jax.vmap(lambda x: log_density(model, (), data, x)[0])
        weights = softmax(np.asarray(jax.jit(density)(points)) + log_volume)
    return {name: weighted(view(x), weights) for name, x in points.items()}


def by_group(
    log_prior: Callable[..., np.ndarray],
    groups: Callable[..., tuple[np.ndarray, np.ndarray]],
    labels: np.ndarray,
    site: str,
    **axes: np.ndarray,
) -> Truth:
    """Integrate out each group's effect at each point of a grid of the shared latents.

    `groups(**point)` returns the nodes of a rule for the effect, and the log of the
    rule's weights times the joint density, each broadcastable to (nodes, distinct
    groups). `labels` says which of the distinct groups each group is.
    """
    points, log_volume = mesh(**axes)
    counts, log_evidence, moments = np.bincount(labels), [], []
    for values in zip(*points.values(), strict=True):
        nodes, log_mass = groups(**dict(zip(points, values, strict=True)))
        total = logsumexp(log_mass, axis=0)
        log_evidence.append(total @ counts)
        moments.append(weighted(nodes, np.exp(log_mass - total)))
    weights = softmax(log_prior(**points) + log_volume + log_evidence)
    means, sds = np.moveaxis(np.array(moments), 1, 0)
    mean, sd = weighted(means, weights[:, None], sds**2)
    shared = {name: weighted(x, weights) for name, x in points.items()}
    return shared | {site: Moments(mean[labels], sd[labels])}


def by_nuts(
    model: Model, data: Data, *sites: str, num_samples: int = 20_000, **options: Any
) -> Truth:
    """Run one long NUTS chain; raise unless the named sites mixed well."""
    kernel = NUTS(model, **{"target_accept_prob": 0.9} | options)
    mcmc = MCMC(kernel, num_warmup=1000, num_samples=num_samples, progress_bar=False)
    with jax.enable_x64(True):
        mcmc.run(jax.random.key(0), **jax.tree.map(np.array, data))
        draws = jax.device_get(mcmc.get_samples())
        divergent = np.mean(jax.device_get(mcmc.get_extra_fields()["diverging"]))
    if divergent > 0.002:
        raise RuntimeError(f"{divergent:.1%} of NUTS's transitions diverged.")
    for site in sites:
        chain = draws[site][None]
        ess, r_hat = effective_sample_size(chain).min(), split_gelman_rubin(chain).max()
        if not (ess > 500 and r_hat < 1.01):
            raise RuntimeError(f"{site!r} mixed badly: ESS {ess:.0f}, R̂ {r_hat:.3f}.")
    return {site: Moments(draws[site].mean(0), draws[site].std(0)) for site in sites}
