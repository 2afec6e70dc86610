"""q as a change of variables: from θ and the field's noise to the model's latents."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from cvi import linalg
from cvi.graph.model import Values
from cvi.messages.block import Inputs, Q
from cvi.messages.field import FIELD
from cvi.messages.joint import Joint
from cvi.messages.quadrature import Pseudo


class Centre(NamedTuple):
    """q(x | θ) at one θ."""

    mean: Any
    precision: linalg.Factor
    predictors: Any = ()  # The mean of each likelihood's.


def centre(joint: Joint, inputs: Inputs, q: Q, theta: Array) -> Centre:
    assert joint.field
    values = joint.place(inputs, q, theta).values
    mean, precision, predictors = joint.field.condition(inputs, values, q[FIELD])
    return Centre(mean, precision, [a(mean) for a in predictors])


def transport(
    joint: Joint, inputs: Inputs, q: Q, fixed: Centre | None, point: Array
) -> tuple[Array, Values]:
    """Map (θ, u) by x = μ(θ) + L(θ)⁻ᵀ u; give the model's density there, and latents.

    Without θ there is one Gaussian, which is passed as `fixed`.
    """
    model, field = joint.model, joint.field
    theta, noise = jnp.split(point, [joint.outer.size])
    placed = joint.place(inputs, q, theta)
    values, log_jacobian = placed.values, placed.log_jacobian
    if field:
        gaussian = fixed or field.condition(inputs, values, q[FIELD])
        x = gaussian.mean + gaussian.precision.correlate(noise)
        values, _ = model.constrain(field.packing.unpack(x), inputs.data, values)
        log_jacobian -= gaussian.precision.log_det() / 2
    density = model.log_density(model.factors_of(joint.sites), inputs.data, values)
    return density + log_jacobian, {name: values[name] for name in joint.sites}


def firm(t: Pseudo, predictor: np.ndarray) -> Pseudo:
    """Replace negative precisions, which make q improper at some θ, by their slopes."""
    excess = np.minimum(t.precision, 0)
    return Pseudo(t.shift - excess * predictor, t.precision - excess)
