"""Pass between the blocks of θ and one Gaussian over all of it.

The correction and the scan for modes work on the vector θ, whichever blocks hold it.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import biject_to

from cvi.blocks.block import Inputs, Q
from cvi.blocks.family import FamilyBlock
from cvi.blocks.gaussian import Gaussian
from cvi.blocks.joint import OUTER, Joint
from cvi.graph.model import constrain

PAIRS = 2048  # Of fixed draws, which give an sd to about 2%.
CLOUD = 1e-2  # The sd about a point from which a family starts; m loses a smaller one.


def places(joint: Joint, sites: tuple[str, ...]) -> np.ndarray:
    """Of some sites in θ."""
    by_site = joint.outer.unpack(np.arange(joint.outer.size))
    return np.concatenate([np.zeros(0, int), *(by_site[x].ravel() for x in sites)])


def summarise(joint: Joint, inputs: Inputs, q: Q) -> Gaussian:
    """The Gaussian with the moments of q(θ)."""
    size, parts = joint.outer.size, []
    if joint.dense.size:
        parts.append((joint.dense.names, q[OUTER]))
    drawn = joint.member_draws(q, jax.random.key(0), PAIRS)
    parts += [(b.sites, matched(b, drawn[b.latent])) for b in joint.members]
    mean, root, log_det = jnp.zeros(size), jnp.zeros((size, size)), 0.0
    for sites, part in parts:
        own = places(joint, sites)
        mean = mean.at[own].set(part.mean)
        root = root.at[np.ix_(own, own)].set(part.root)
        log_det += part.log_det
    return Gaussian(mean, root, log_det)


def matched(block: FamilyBlock, draws: Array) -> Gaussian:
    """In unconstrained space, where the block's members stay independent."""
    if block.form.discrete:
        return Gaussian.around(np.zeros(draws[0].size), 1.0)
    if not block.free:
        draws = jnp.asarray(biject_to(block.form.family.support).inv(draws))
    x = draws.reshape(len(draws), math.prod(block.form.batch_shape), -1)
    centred = x - x.mean(axis=0)
    roots = jnp.linalg.cholesky(jnp.einsum("nmi,nmj->mij", centred, centred) / len(x))
    root = jnp.einsum("mk,mij->mikj", np.eye(len(roots)), roots).reshape(x[0].size, -1)
    return Gaussian(x.mean(axis=0).ravel(), root, jnp.log(jnp.diagonal(root)).sum())


def member_values(joint: Joint, q: Q, theta: Array) -> tuple[dict[str, Array], Array]:
    """The members' latents at θ, and the log Jacobian of that."""
    values, log_jacobian = joint.label_values(q, theta)
    free = joint.outer.unpack(theta)
    for block in joint.members:
        name, form = block.latent, block.form
        if block.free:
            values[name] = theta[places(joint, block.sites)].reshape(form.shape)
        elif not form.discrete:
            values[name], change = constrain(form.family.support, free[name])
            log_jacobian += change.sum()
    return values, log_jacobian


def log_fitted(joint: Joint, inputs: Inputs, q: Q, theta: Array) -> Array:
    """log q(θ) itself."""
    values, total = member_values(joint, q, theta)
    for block in joint.members:
        total += block.form.log_density(q[block.name], values[block.latent]).sum()
    if joint.dense.size:
        gaussian = q[OUTER]
        offset = theta[places(joint, joint.dense.names)] - gaussian.mean
        white = jnp.linalg.solve(gaussian.root, offset)
        total += (len(white) - white @ white) / 2 - gaussian.entropy()
    return total


def concentrate(joint: Joint, inputs: Inputs, q: Q, theta: Array) -> Q:
    """Each member's η for a small cloud about θ, by matching its statistics."""
    cloud = theta + CLOUD * jax.random.normal(jax.random.key(0), (PAIRS, len(theta)))
    values, _ = jax.vmap(lambda point: member_values(joint, q, point))(cloud)

    def near(block: FamilyBlock) -> Array:
        family, x = block.form.family, values[block.latent]
        m = family.statistics(x).mean(axis=0)
        if block.form.discrete:  # A sure label has no η.
            m = (1 - CLOUD) * m + CLOUD / block.form.num_points
        return family.natural(m)

    return {block.name: near(block) for block in joint.members}
