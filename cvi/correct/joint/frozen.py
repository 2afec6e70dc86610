"""A map from noise to the field that factorises nothing: x = μ(θ) + D(θ) L⁻ᵀ u.

L is the factor at the centre of q(θ). The mean μ and the diagonal D are fitted along
each axis of q(θ). Any map is valid, and this one is as good as q's own where θ moves
the field little or mostly by rescaling it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cvi.blocks.block import Inputs, Q
from cvi.blocks.conditional import FIELD
from cvi.blocks.gaussian import Gaussian
from cvi.blocks.joint import Joint
from cvi.linalg import PrecisionFactor

STAKE = 1.5  # The sds of q(θ) at which the map is fitted, on each side.
REACH = 6.0  # In those sds. Beyond it the map is linear, so that nothing overflows.
PROBES = 8  # Draws behind D. Their noise adds an eighth to the misfit.
FUNNEL = 0.1  # In log D for each sd of θ: nearly a doubling within that reach.
TRIALS = 4  # Draws of θ at which the misfit is measured.


class Frozen(NamedTuple):
    """Without θ, it is q's own map."""

    mean: Any
    precision: PrecisionFactor
    origin: Any = None  # Of θ.
    whitening: Any = None
    slopes: Any = None  # Of μ, with a row for each axis.
    bends: Any = None
    stretches: Any = None  # The slopes of log D.

    def moved(self, theta: Any) -> tuple[Any, Any]:
        """μ(θ) and log D(θ), on the host or in a trace."""
        v = self.whitening @ (theta - self.origin)
        near = v.clip(-REACH, REACH)
        return self.mean + v @ self.slopes + near**2 @ self.bends, near @ self.stretches

    def centre(self, theta: Array) -> Array:
        return self.mean if self.origin is None else self.moved(theta)[0]

    @property
    def has_funnel(self) -> bool:
        """Whether a tenth of the field widens fast with θ, as it will go on to do."""
        rates = np.linalg.norm(self.stretches, axis=0)
        return bool(np.quantile(rates, 0.9) > FUNNEL)

    def place(self, theta: Array, noise: Array) -> tuple[Array, Array]:
        """x, and the log Jacobian."""
        offset = self.precision.correlate(noise)
        log_jacobian = -self.precision.log_det() / 2
        if self.origin is None:
            return self.mean + offset, log_jacobian
        mean, log_scale = self.moved(theta)
        return mean + jnp.exp(log_scale) * offset, log_jacobian + log_scale.sum()


class Stake(NamedTuple):
    """q(x | θ) at one θ."""

    mean: Any
    precision: PrecisionFactor
    predictors: Any  # The mean of each likelihood's.
    offset: Any  # The first probe's draw, less the mean.
    sd: Any  # Of each coordinate, estimated by the probes.
    stiffness: Any  # The diagonal of the precision, likewise.
    misfit: Any  # The squared distance of another point from that draw, in sds.


def stake(
    joint: Joint, inputs: Inputs, q: Q, theta: Array, probes: Array, other: Array
) -> Stake:
    field, values = joint.field, joint.place(inputs, q, theta).values
    assert field
    gaussian = field.condition(inputs, values, q[FIELD])
    mean, offsets = gaussian.mean, jax.vmap(gaussian.precision.correlate)(probes)
    slope = jax.grad(partial(field.integrand, inputs.data, values, gaussian))
    slopes = jax.vmap(slope)(jnp.vstack([mean[None] + offsets, other]))
    misfit = (other - mean - offsets[0]) @ (slopes[0] - slopes[-1])
    sd, stiffness = (
        jnp.mean(offsets**2, axis=0) ** 0.5,
        jnp.mean(slopes[:-1] ** 2, axis=0),
    )
    predictors = [a(mean) for a in gaussian.predictors]
    return Stake(
        mean, gaussian.precision, predictors, offsets[0], sd, stiffness, misfit
    )


@np.errstate(all="ignore")
def freeze(
    at: Callable[[np.ndarray, np.ndarray], Stake], centre: Stake, outer: Gaussian
) -> tuple[Frozen, float]:
    """Fit the map; also give its mean squared distance from q's own, in sds."""
    origin, root, _ = outer
    mean, offset = np.asarray(centre.mean), np.asarray(centre.offset)

    def along(axes: np.ndarray) -> np.ndarray:
        found = (at(origin + STAKE * axis, mean) for axis in axes)
        pairs = [(x.mean, -np.log(x.stiffness) / 2) for x in found]
        return np.stack(pairs, axis=1)

    (up, grown), (down, shrunk) = along(root.T), along(-root.T)
    terms = (up - down) / 2, ((up + down) / 2 - mean) / STAKE, (grown - shrunk) / 2
    terms = (np.where(np.isfinite(x), x / STAKE, 0) for x in terms)
    frozen = Frozen(mean, centre.precision, origin, np.linalg.pinv(root), *terms)
    misfits, trials = [], np.random.default_rng(0).standard_normal((TRIALS, len(root)))
    for theta in origin + STAKE * trials @ root.T:
        moved, log_scale = frozen.moved(theta)
        misfits.append(at(theta, moved + np.exp(log_scale) * offset).misfit)
    # Where q is improper, it is no better than this map.
    return frozen, float(np.nan_to_num(misfits).mean())
