"""A banded core, held as a block-tridiagonal matrix."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from cvi.linalg.small import checked, inverse_root, product


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BandFactor:
    """C = L Lᵀ with L = U R⁻¹.

    R is block-diagonal with blocks `root`. U has identities on its diagonal and
    `gain[t]` at block (t + 1, t); the last gain is zero. Right-hand sides have
    shape (blocks, width, columns).
    """

    root: jax.Array
    gain: jax.Array

    def forward(self, b: jax.Array) -> jax.Array:
        """L⁻¹ b."""

        def step(carried: jax.Array, at: tuple) -> tuple[jax.Array, jax.Array]:
            gain, b = at
            z = b - carried
            return product(gain, z), z

        return product(self.root, _sweep(step, self.gain, b))

    def backward(self, b: jax.Array) -> jax.Array:
        """L⁻ᵀ b."""

        def step(later: jax.Array, at: tuple) -> tuple[jax.Array, jax.Array]:
            gain, z = at
            x = z - product(gain.mT, later)
            return x, x

        return _sweep(step, self.gain, product(self.root.mT, b), reverse=True)

    def selected_inverse(self, u: jax.Array, v: jax.Array) -> list[jax.Array]:
        """The blocks (t, t) and (t + 1, t) of C⁻¹ + u vᵀ, by Takahashi's recursion."""

        def step(later: jax.Array, at: tuple) -> tuple[jax.Array, jax.Array]:
            gain, conditional = at
            marginal = conditional + product(gain.mT, product(later, gain))
            return marginal, marginal

        conditional = product(self.root.mT, self.root)
        marginal = _sweep(step, self.gain, conditional, reverse=True)
        return [
            marginal + product(u, v.mT),
            product(_next(u), v.mT) - product(_next(marginal), self.gain),
        ]


def factor_band(diagonal: jax.Array, below: jax.Array) -> BandFactor:
    """Factorise the matrix with these blocks at (t, t) and (t + 1, t)."""
    root = inverse_root(_pivots(diagonal, below))
    return BandFactor(checked(root, diagonal), _gain(below, root))


@jax.custom_jvp
def _pivots(diagonal: jax.Array, below: jax.Array) -> jax.Array:
    """The Schur complements S[t + 1] = diagonal[t + 1] − below[t] S[t]⁻¹ below[t]ᵀ."""

    def step(explained: jax.Array, at: tuple) -> tuple[jax.Array, jax.Array]:
        below, diagonal = at
        pivot = diagonal - explained
        lower = product(below, inverse_root(pivot).mT)
        return product(lower, lower.mT), pivot

    return _sweep(step, below, diagonal)


@_pivots.defjvp
def _pivots_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """A linear recursion in the gains, with no factorisation inside its loop."""

    def step(carried: jax.Array, at: tuple) -> tuple[jax.Array, jax.Array]:
        gain, direct = at
        tangent = direct + carried
        return product(gain, product(tangent, gain.mT)), tangent

    pivots = _pivots(*primals)
    gain = _gain(primals[1], inverse_root(pivots))
    cross = _previous(product(tangents[1], gain.mT))
    direct = tangents[0] - cross - cross.mT
    return pivots, _sweep(step, gain, direct)


def _gain(below: jax.Array, root: jax.Array) -> jax.Array:
    return product(product(below, root.mT), root)


def _sweep(
    step: Callable, links: jax.Array, blocks: jax.Array, reverse: bool = False
) -> jax.Array:
    """Scan over time from a carry of zeros, shaped like one of the blocks.

    Reverse mode recomputes each step, which is cheaper than storing its parts.
    """
    step = jax.checkpoint(step, prevent_cse=False)
    zeros = jnp.zeros(blocks.shape[1:], blocks.dtype)
    return jax.lax.scan(step, zeros, (links, blocks), reverse=reverse)[1]


def _next(stack: jax.Array) -> jax.Array:
    return jnp.pad(stack[1:], ((0, 1), (0, 0), (0, 0)))


def _previous(stack: jax.Array) -> jax.Array:
    return jnp.pad(stack[:-1], ((1, 0), (0, 0), (0, 0)))
