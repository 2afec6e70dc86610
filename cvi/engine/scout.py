"""Look far from the fit, for a mode that the starts missed or a tail without end."""

from collections.abc import Callable

import jax
import numpy as np
from numpyro.distributions import ImproperUniform
from scipy.special import logsumexp

from cvi.devices.compile import CHEAP
from cvi.engine.reweight import Sample
from cvi.engine.run import CLEARLY_WORSE, Search
from cvi.graph.cost import is_bounded
from cvi.messages.gaussian import Gaussian
from cvi.messages.joint import OUTER, Joint
from cvi.messages.probe import Probe

SPREADS = np.array([1.0, 3, 10, 30, 100, 1000])
MAX_SIZE = 12  # In more dimensions, a scan finds nothing.
MAX_STARTS = 3
FAR = 6.0  # Sds from an optimum, beyond those of a typical draw.
FIRST_SCALE = 1e-3  # Small, so that a narrow peak is not blurred away.


def scout(search: Search, joint: Joint, probe: Callable[..., Probe]) -> None:
    """Add starts at the highest points that lie far from every known optimum."""
    size, rows = joint.outer.size, [f.log_prob for f in joint.model.factors.values()]
    affordable = 0 < size <= MAX_SIZE and joint.work < CHEAP and is_bounded(rows)
    if not (affordable and search.climbs and search.best.converged):
        return
    q = search.best.state.q
    sample = Sample(joint, probe, search.inputs, q, search.rng)
    theta, log_volume = scatter(
        joint.prior_frame(search.inputs), sample.effort.batch, search.rng
    )
    theta[0] = q[OUTER].mean
    bound = sample.target_at(theta, corrected=False)
    # A point matters if it is nearly as high as the optimum, or may hold as much mass.
    breadth = np.maximum(log_volume - jax.device_get(q[OUTER]).entropy(), 0)
    score = np.nan_to_num(bound - bound[0] + breadth, nan=-np.inf, posinf=-np.inf)
    height = bound[0]
    for _ in range(MAX_STARTS):
        # A q that is blurred over a higher peak does not account for it.
        lower = ~(bound > height + CLEARLY_WORSE / 2)
        for climb in search.climbs:
            if climb.elbo > search.best.elbo - CLEARLY_WORSE:
                score[lower & is_near(climb.state.q[OUTER], theta)] = -np.inf
        if not score[index := np.argmax(score)] > -CLEARLY_WORSE:
            return
        score[index], height = -np.inf, max(height, bound[index])
        root, log_det = FIRST_SCALE * np.eye(size), np.array(size * np.log(FIRST_SCALE))
        search.attempt({**q, OUTER: Gaussian(theta[index], root, log_det)})


def scatter(
    frame: np.ndarray, n: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Draw from wide Gaussians and the priors; give the log volume for each point."""
    loc, scale = frame
    scales = [
        *np.outer(SPREADS, np.ones(len(loc))),
        *[np.where(scale > 0, scale, 2)] * 2,
    ]
    locs, scales = np.array([0 * loc] * len(SPREADS) + [loc] * 2), np.array(scales)
    part = np.arange(n) % len(locs)
    theta = locs[part] + scales[part] * rng.standard_normal((n, len(loc)))
    white = (theta[:, None] - locs) / scales
    densities = -np.sum(white**2 / 2 + np.log(scales * np.sqrt(2 * np.pi)), axis=2)
    return theta, -logsumexp(densities, axis=1) - np.log(n / len(locs))


def is_near(gaussian: Gaussian, theta: np.ndarray) -> np.ndarray:
    white = (theta - np.asarray(gaussian.mean)) @ np.linalg.pinv(gaussian.root).T
    return np.linalg.norm(white, axis=1) < FAR + np.sqrt(theta.shape[1])


def plateaus(sample: Sample) -> tuple[str, ...]:
    """Name outer latents with a flat prior along which the density stops falling."""
    joint, model = sample.joint, sample.joint.model
    places = joint.outer.unpack(np.arange(joint.outer.size))
    axes = [
        (name, index)
        for name, indices in places.items()
        if model.factors[name].kind is ImproperUniform
        for index in indices.ravel()
    ]
    if not axes or not is_bounded([f.log_prob for f in model.factors.values()]):
        return ()
    gaussian = jax.device_get(sample.q[OUTER])
    steps = np.diag(np.abs(gaussian.root).max(axis=1))[[index for _, index in axes]]
    theta = gaussian.mean + np.concatenate([r * steps for r in (1e3, -1e3, 1e6, -1e6)])
    near, far = sample.target_at(theta, corrected=False).reshape(2, 2, -1)
    # A density must fall faster than 1 / x to have an integral.
    level = np.isfinite(far) & (far > near - np.log(1e3))
    flagged = zip(axes, level.any(axis=0), strict=True)
    return tuple(dict.fromkeys(name for (name, _), flag in flagged if flag))
