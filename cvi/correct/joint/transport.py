"""q as a change of variables: from θ and the field's noise to the model's latents."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import biject_to, constraints

from cvi.blocks.angles import on_circles, turned
from cvi.blocks.block import PARAMS, Inputs, Q
from cvi.blocks.conditional import FIELD
from cvi.blocks.hierarchy import moments, prior_moments
from cvi.blocks.joint import OUTER, Joint
from cvi.correct.cells import CELL
from cvi.correct.joint.frozen import Frozen
from cvi.correct.joint.hops import HOPS
from cvi.correct.joint.outcome import has_closed_form
from cvi.devices.sharded import fetch
from cvi.graph.analyse.rounding import rounding_error
from cvi.graph.model import Values
from cvi.graph.supports import unwrapped
from cvi.messages.quadrature import Pseudo

FOLLOWED = 0.7  # The log of about two.


def lone_gaussian(joint: Joint, inputs: Inputs, q: Q) -> Frozen:
    """The field of a model without θ."""
    assert joint.field
    values = joint.place(inputs, q, jnp.zeros(0)).values
    found = joint.field.condition(inputs, values, q[FIELD])
    if not has_closed_form(joint):
        return Frozen(found.mean, found.precision)
    return Frozen(*joint.field.of_latents(inputs.data, values, found))


def latents(
    joint: Joint, damped: bool, inputs: Inputs, q: Q, fixed: Frozen | None, point: Array
) -> tuple[Values, Any]:
    """Map (θ, u) by x = μ(θ) + L(θ)⁻ᵀ u; give the values, and the log Jacobian.

    A map that is `fixed` takes the place of q's own.
    """
    model, field = joint.model, joint.field
    theta, noise = jnp.split(point, [joint.outer.size])
    placed = joint.place(inputs, q, theta)
    values, log_jacobian = placed.values, placed.log_jacobian
    if field:
        if not fixed:
            guiding = damp(joint, inputs, q, values) if damped else values
            fixed = Frozen(*field.condition(inputs, guiding, q[FIELD])[:2])
        x, stretch = fixed.place(theta, noise)
        if HOPS in q:
            drawn = x, fixed.centre(theta), noise
            x, gain = q[HOPS].apply(field, inputs.data, values, q[FIELD], *drawn)
            stretch += gain
        # A lone Gaussian that may be stored is in the latents already.
        free, restating = (
            field.free(inputs.data, values, x)
            if not has_closed_form(joint)
            else (field.packing.unpack(x), 0.0)
        )
        values, change = model.constrain(free, inputs.data, values)
        log_jacobian += stretch + restating + change
    return values, log_jacobian


def transport(
    joint: Joint, damped: bool, inputs: Inputs, q: Q, fixed: Frozen | None, point: Array
) -> tuple[Array, Values]:
    """The model's density at (θ, u), and its latents there."""
    values, log_jacobian = latents(joint, damped, inputs, q, fixed, point)
    model = joint.model
    density = model.log_density(model.factors_of(joint.sites), inputs.data, values)
    density = in_cell(inputs, q, values, density)
    return density + log_jacobian, {name: values[name] for name in joint.sites}


def in_cell(inputs: Inputs, q: Q, values: Values, density: Any) -> Any:
    """Of several modes, the share of the one that is being corrected."""
    if CELL not in q:
        return density
    return density + q[CELL].log_share(on_circles(inputs.layout, values))


def tried(
    joint: Joint, inputs: Inputs, q: Q, _: None, point: Array
) -> tuple[Array, Values]:
    """`transport` at one θ, which several draws of u follow."""
    assert joint.field
    theta, noise = jnp.split(point, [joint.outer.size])
    values = joint.place(inputs, q, theta).values
    fixed = Frozen(*joint.field.condition(inputs, values, q[FIELD])[:2])

    def at(u: Array) -> tuple[Array, Values]:
        return transport(joint, False, inputs, q, fixed, jnp.concatenate([theta, u]))

    return jax.vmap(at)(noise.reshape(-1, joint.field.packing.size))


def unplace(joint: Joint, inputs: Inputs, q: Q, _: None, x: Array) -> tuple[Array, Any]:
    """θ from its latents' own values, and the log Jacobian of the way back.

    That is not finite outside their supports.
    """
    model, free = joint.model, []
    for name, value in joint.outer.unpack(x).items():
        support = model.evaluate(
            model.latents[name].support, inputs.data, q.get(PARAMS, {})
        )
        inverse = jnp.ravel(
            biject_to(support).inv(turned(inputs.layout, name, value, -1))
        )
        free.append(jnp.where(jnp.all(support.check(value)), inverse, jnp.nan))
    theta = jnp.concatenate(free)
    return theta, joint.place(inputs, q, theta).log_jacobian + 0 * theta.sum()


def position(joint: Joint, inputs: Inputs, q: Q, values: Values) -> Array:
    """The θ at which the outer latents have these values."""
    model, known, theta = joint.model, {**q.get(PARAMS, {}), **values}, []
    for name in joint.outer.names:
        support = model.evaluate(model.latents[name].support, inputs.data, known)
        free = biject_to(support).inv(turned(inputs.layout, name, values[name], -1))
        if name in joint.effects:
            prior = prior_moments(model, name, inputs.data, known)
            mean, variance = moments(*prior, inputs.layout[OUTER][name])
            free = (free - mean) / jnp.sqrt(variance)
        theta.append(jnp.ravel(free))
    return jnp.concatenate(theta)


def rounding(joint: Joint, inputs: Inputs, q: Q, values: Values) -> Array:
    """The nats by which the model's density may be off at these latents."""
    rows = [factor.log_prob for factor in joint.model.factors_of(joint.sites)]
    known = joint.model.known(inputs.data, {**q.get(PARAMS, {}), **values})
    return rounding_error(rows, known)


def damp(joint: Joint, inputs: Inputs, q: Q, values: Values) -> Values:
    """Let the map follow a positive effect only to about twice or half its centre.

    Pseudo-observations that were fitted at one slope are far too sure at several times
    that slope, and would put a funnel in its tail. Any values give a valid map.
    """
    likelihoods = joint.field.likelihoods if joint.field else ()
    entering = frozenset().union(*(x.predictor.node.unknowns for x in likelihoods))
    damped = dict(values)
    for name in filter(entering.__contains__, joint.effects):
        if unwrapped(joint.model.latents[name].support) == constraints.positive:
            middle = joint.locate(inputs, q, joint.centre(q)).values[name]
            change = jnp.log(values[name] / middle)
            damped[name] = middle * jnp.exp(FOLLOWED * jnp.tanh(change / FOLLOWED))
    return damped


def firm(t: Pseudo, predictor: np.ndarray) -> Pseudo:
    """Replace negative precisions, which make q improper at some θ, by their slopes."""
    if not t.bundled:
        excess = np.minimum(t.precision, 0)
        return Pseudo(t.shift - excess * predictor, t.precision - excess)
    unit = np.sqrt(np.abs(t.diagonal).mean(axis=0))[None, :, None] + 1e-150
    values, vectors = np.linalg.eigh(t.precision / unit / unit.mT)
    axes = unit * vectors
    excess = axes * np.minimum(values, 0)[:, None] @ axes.mT
    return Pseudo(
        t.shift - (excess @ predictor[..., None])[..., 0], t.precision - excess
    )


def is_infirm(t: Pseudo) -> bool:
    """Whether `firm` may change them."""
    return t.bundled or bool(np.any(fetch(t.precision) < 0))
