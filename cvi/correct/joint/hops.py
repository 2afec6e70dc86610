"""Sum the modes of single groups out, so that weights and chains see only one.

A latent x near q has an image y_m on each of its modes, of which r_m is the
share, as in `correct/cells.py`. A point takes the image m with a chance P_m that is in
proportion to p(y_m) r_m(y_m) |∂y_m / ∂x|, and its density is that over P_m. Where
groups are independent given the other latents, this is the sum over all their joint
modes, and smooth. Where they are not, it is still right on average.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from cvi.blocks.block import Inputs, Q
from cvi.blocks.conditional import FIELD, Field
from cvi.blocks.joint import Joint
from cvi.correct.cells import FREEDOM
from cvi.correct.joint.profile import Grouping, Slices
from cvi.graph.model import Data, Values
from cvi.linalg.rows import gather, scatter
from cvi.messages.quadrature import Pseudo

HOPS = "(hops)"  # Their place beside the blocks of q, in the programs' arguments.
ABSENT = -1e9  # The log mass of a mode that a latent lacks; −∞ would give NaN slopes.
DIGITS = 2.0**24  # So far down, the digits of a normal draw are a fresh uniform one.


class Pin(NamedTuple):
    """A grouping's pseudo-observations at each mode, which follow θ as q's own do."""

    direction: Any  # By predictor and row. They observe the predictors along it.
    shift: Any  # By mode and row, like the next.
    precision: Any

    def along(self, f: Array) -> Array:
        return jnp.sum(self.direction * jnp.atleast_2d(f), axis=0)


class Hops(NamedTuple):
    pins: Sequence[Pin]
    log_masses: Any  # By mode and latent.

    @property
    def moving(self) -> Any:
        """By latent, whether it has several modes."""
        return (self.log_masses[1:] > ABSENT).any(axis=0)

    def modes(self, slices: Slices) -> tuple[Array, Array]:
        """The mean and sd of each mode of each latent, given the other latents."""
        slope, precision = slices.slope[:, None], slices.curvature[:, None]
        for pin, (_, a, index, value) in zip(self.pins, slices.groupings, strict=True):
            gain, f = pin.along(value)[None], pin.along(a(slices.x).T)[None]
            slope += scatter(
                (gain * (pin.shift - pin.precision * f)).T, index, len(slope)
            )
            precision += scatter((gain**2 * pin.precision).T, index, len(slope))
        return newton(slices.x[None], slope.T, precision.T)

    def apply(
        self,
        field: Field,
        data: Data,
        values: Values,
        pseudo: Sequence[Pseudo],
        x: Array,
        mean: Array,
        noise: Array,
    ) -> tuple[Array, Array]:
        """An image of the field, and what the log density gains beyond the model's."""
        # No image reads another latent that hops, so the Jacobian is triangular.
        held = Slices.of(field, data, values, jnp.where(self.moving, mean, x))
        scaled = list(map(Pseudo.scaled, pseudo, field.gains(data, values)))
        (origin, spread), (centres, widths) = fitted(held, scaled), self.modes(held)
        scales = widths / spread[None]
        images = jnp.where(
            self.moving[None], centres + scales * (x - origin)[None], x[None]
        )
        white = (images[:, None] - centres[None]) / widths[None]
        kernels = (self.log_masses - jnp.log(widths))[None] - (
            FREEDOM + 1
        ) / 2 * jnp.log1p(white**2 / FREEDOM)
        gains = jnp.diagonal(jax.nn.log_softmax(kernels, axis=1)).T + jnp.log(scales)
        heights = jax.vmap(Slices.of(field, data, values, x).height)(images - x[None])
        chances = jax.nn.log_softmax(
            jnp.where(heights > ABSENT, heights, ABSENT) + gains, axis=0
        )
        taken = choose(chances, noise * DIGITS % 1)
        gain = jnp.sum(gains - chances, where=taken & self.moving[None])
        return jnp.sum(images, axis=0, where=taken), gain


def choose(log_chances: Array, uniform: Array) -> Array:
    """Mark one row in each column."""
    passed = jnp.cumsum(jnp.exp(log_chances), axis=0)[:-1] < uniform[None]
    return jnp.arange(len(log_chances))[:, None] == passed.sum(axis=0)[None]


def fitted(slices: Slices, pseudo: Sequence[Pseudo]) -> tuple[Array, Array]:
    """q's mean and sd of each latent, given the others."""
    slope, precision = slices.slope, slices.curvature
    for t, a in zip(pseudo, slices.predictors, strict=True):
        slope += a.pull(t.slope(a(slices.x)))
        precision += a.rows.squared().rmatvec(t.diagonal)
    return newton(slices.x, slope, precision)


def newton(x: Array, slope: Array, precision: Array) -> tuple[Array, Array]:
    """Any mean and sd are valid, so a latent without curvature gets a unit."""
    precision = jnp.where(precision > 0, precision, 1)
    return x + slope / precision, precision**-0.5


def pin_modes(
    joint: Joint, inputs: Inputs, q: Q, theta: Array, offsets: Array, widths: Array
) -> list[Pin]:
    """Fit each row at peaks that lie so far from q's mean, and an sd to either side."""
    field, values = joint.field, joint.place(inputs, q, theta).values
    assert field
    x = field.condition(inputs, values, q[FIELD]).mean

    def pin(grouping: Grouping) -> Pin:
        value = jnp.atleast_2d(grouping.value)
        squares = jnp.sum(value**2, axis=0, keepdims=True)
        direction = value / jnp.where(squares > 0, squares, 1)
        level = jnp.sum(direction * jnp.atleast_2d(grouping.predictor(x).T), axis=0)

        def at(offset: Array, width: Array) -> tuple[Array, Array]:
            low, top, high = (grouping.moved(x, offset + i * width) for i in (-1, 0, 1))
            step = gather(width, grouping.index, 1)
            precision = jnp.maximum(2 * top - low - high, 0) / step**2
            peak = level + gather(offset, grouping.index)
            found = (high - low) / (2 * step) + precision * peak, precision
            return jax.tree.map(lambda y: jnp.where(jnp.isfinite(y), y, 0), found)

        return Pin(direction, *jax.vmap(at)(offsets, widths))

    return list(map(pin, Slices.of(field, inputs.data, values, x).groupings))
