"""A block-diagonal core."""

from dataclasses import dataclass

import jax

from cvi.linalg.small import checked, inverse_root, product


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BlockFactor:
    """C = L Lᵀ, held as the blocks of L⁻¹.

    Right-hand sides have shape (blocks, width, columns).
    """

    root: jax.Array

    def forward(self, b: jax.Array) -> jax.Array:
        """L⁻¹ b."""
        return product(self.root, b)

    def backward(self, b: jax.Array) -> jax.Array:
        """L⁻ᵀ b."""
        return product(self.root.mT, b)

    def selected_inverse(self, u: jax.Array, v: jax.Array) -> list[jax.Array]:
        """The diagonal blocks of C⁻¹ + u vᵀ."""
        return [product(self.root.mT, self.root) + product(u, v.mT)]


def factor_blocks(diagonal: jax.Array) -> BlockFactor:
    """Factorise a stack of symmetric blocks."""
    return BlockFactor(checked(inverse_root(diagonal), diagonal))
