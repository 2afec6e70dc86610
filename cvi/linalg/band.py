"""A banded core, held as a block-tridiagonal matrix."""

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

        _, z = jax.lax.scan(step, _zero_block(b), (self.gain, b))
        return product(self.root, z)

    def backward(self, b: jax.Array) -> jax.Array:
        """L⁻ᵀ b."""

        def step(later: jax.Array, at: tuple) -> tuple[jax.Array, jax.Array]:
            gain, z = at
            x = z - product(gain.mT, later)
            return x, x

        z = product(self.root.mT, b)
        return jax.lax.scan(step, _zero_block(z), (self.gain, z), reverse=True)[1]

    def selected_inverse(self, u: jax.Array, v: jax.Array) -> list[jax.Array]:
        """The blocks (t, t) and (t + 1, t) of C⁻¹ + u vᵀ, by Takahashi's recursion."""

        def step(later: jax.Array, at: tuple) -> tuple[jax.Array, jax.Array]:
            gain, conditional = at
            marginal = conditional + product(gain.mT, product(later, gain))
            return marginal, marginal

        conditional = product(self.root.mT, self.root)
        _, marginal = jax.lax.scan(
            step, _zero_block(conditional), (self.gain, conditional), reverse=True
        )
        return [
            marginal + product(u, v.mT),
            product(_next(u), v.mT) - product(_next(marginal), self.gain),
        ]


def factor_band(diagonal: jax.Array, below: jax.Array) -> BandFactor:
    """Factorise the matrix with these blocks at (t, t) and (t + 1, t)."""

    # Only the pivot blocks leave the loop, which keeps it and its derivative small.
    def step(explained: jax.Array, at: tuple) -> tuple[jax.Array, jax.Array]:
        diagonal, below = at
        pivot = diagonal - explained
        lower = product(below, inverse_root(pivot).mT)
        return product(lower, lower.mT), pivot

    _, pivots = jax.lax.scan(step, _zero_block(diagonal), (diagonal, below))
    root = checked(inverse_root(pivots), diagonal)
    return BandFactor(root, product(product(below, root.mT), root))


def _zero_block(stack: jax.Array) -> jax.Array:
    return jnp.zeros(stack.shape[1:], stack.dtype)


def _next(stack: jax.Array) -> jax.Array:
    return jnp.pad(stack[1:], ((0, 1), (0, 0), (0, 0)))
