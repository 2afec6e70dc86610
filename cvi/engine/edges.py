"""Find where a field's likelihood turns NaN, and how much of the posterior is there.

A step is refused once a quadrature node meets a NaN, so q shrinks away from such an
edge, and none of its draws shows it. The true density is followed out to the nearest.
"""

from collections.abc import Callable
from functools import lru_cache

import jax.numpy as jnp
import numpy as np
from jax import Array

from cvi.devices.compile import jit_for_few_calls
from cvi.devices.sharded import fetch
from cvi.engine.reweight import Sample
from cvi.engine.weights import NEGLIGIBLE_MASS, Undefined, normalise
from cvi.graph.model import Values
from cvi.messages.batching import batch_size, batched
from cvi.messages.block import Inputs, Q
from cvi.messages.field import FIELD, Field
from cvi.messages.joint import Joint

STEP = 0.5
REACH = np.arange(0, 16, STEP)  # In sds of a predictor; twice as far as any node.


def field_edge(sample: Sample) -> Undefined | None:
    """Look along each likelihood that is not known to be safe, at the centre of θ."""
    joint, theta = sample.joint, sample.gaussian().warp.centre
    for index, likelihood in enumerate(joint.field.likelihoods if joint.field else ()):
        if not likelihood.predictor.log_concave:
            along = compiled(joint, index)(sample.inputs, fetch(sample.q), theta)
            if (share := share_beyond(fetch(along))) >= NEGLIGIBLE_MASS:
                return Undefined(share, {}, (likelihood.factor.name,))
    return None


def share_beyond(log_density: np.ndarray) -> float:
    """The mass past the first NaN, if the density there went on for one more sd."""
    defined = log_density[: np.argmin(log_density < np.inf)]  # Empty if there is none.
    return float(normalise(defined)[-1] / STEP / 2) if np.isfinite(defined).any() else 0


@lru_cache(maxsize=8)
def compiled(joint: Joint, index: int) -> Callable[[Inputs, Q, np.ndarray], Array]:
    def at(inputs: Inputs, q: Q, theta: Array) -> Array:
        assert joint.field
        values = joint.place(inputs, q, theta).values
        return profile(joint.field, index, inputs, values, q)

    return jit_for_few_calls(at, joint.work)


def profile(field: Field, index: int, inputs: Inputs, values: Values, q: Q) -> Array:
    """The log density from the mean on, towards the row that is first to turn NaN."""
    gaussian, data = field.condition(inputs, values, q[FIELD]), inputs.data
    f, rows = gaussian.marginals(index), gaussian.predictors[index].rows
    bound = [likelihood.bind(data, values) for likelihood in field.likelihoods]
    batch, nodes = batch_size(len(f.mean)), jnp.array(np.outer(REACH, [1, -1]).ravel())
    first = batched(lambda node: first_nan(bound[index](f.at(node))), nodes, batch)
    nearest = jnp.argmax(first >= 0)
    row = jnp.arange(len(f.mean)) == first[nearest]
    direction = gaussian.precision.solve(
        rows.rmatvec(row * jnp.sign(nodes[nearest]) / f.sd)
    )

    def log_density(distance: Array) -> Array | float:
        x = gaussian.mean + distance * direction
        pairs = zip(bound, gaussian.predictors, strict=True)
        return field.gaussian_density(data, values, x) + sum(
            g(a(x)).sum() for g, a in pairs
        )

    return batched(log_density, jnp.asarray(REACH), batch)


def first_nan(x: Array) -> Array:
    """Its place, or −1 if there is none."""
    return jnp.where(jnp.isnan(x).any(), jnp.argmax(jnp.isnan(x)), -1)
