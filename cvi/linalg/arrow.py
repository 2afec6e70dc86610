"""A block-diagonal or banded core inside a dense border, which may be empty."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from cvi.linalg import small
from cvi.linalg.band import BandFactor, factor_band
from cvi.linalg.blocks import BlockFactor, factor_blocks
from cvi.linalg.dense import DenseFactor, checked_cholesky, diagonal_of, solve_lower
from cvi.linalg.interface import PrecisionFactor, ScaledTerm, Structure, Term
from cvi.linalg.layout import Layout
from cvi.linalg.rows import Rows, gather, sum_of


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ArrowFactor(PrecisionFactor):
    """[[C, B], [Bᵀ, D]] = G Gᵀ with G = [[L, 0], [Wᵀ, S]].

    The `core` is C = L Lᵀ, the `coupling` is W = L⁻¹ B, and the `border` is the
    Schur complement D − Wᵀ W = S Sᵀ.
    """

    layout: Layout
    core: BlockFactor | BandFactor
    coupling: jax.Array
    border: DenseFactor

    @property
    def noise_size(self) -> int:
        return self.layout.slot.shape[-1]

    def solve(self, b: jax.Array) -> jax.Array:
        core, border = self._split(b)
        core = self.core.forward(_by_block(core, self.layout)).ravel()
        if self.layout.border:
            border = solve_lower(self.border.cholesky, border - core @ self.coupling)
        return self._backward(core, border)

    def log_det(self) -> jax.Array:
        core = small.log_det(self.core.root)
        return core + self.border.log_det() if self.layout.border else core

    def variances(self, rows: Rows) -> jax.Array:
        layout, coupling = self.layout, self.coupling
        regression, square = _by_block(coupling, layout), self.border.cholesky
        if layout.border:
            regression, square = self.core.backward(regression), self.border.inverse()
        cross = regression.reshape(coupling.shape) @ square
        bands = self.core.selected_inverse(_by_block(cross, layout), regression)
        return layout.quadratic_forms(rows, bands, jnp.concatenate([-cross, square]))

    def correlate(self, noise: jax.Array) -> jax.Array:
        return self._backward(*self._split(noise))

    def _split(self, x: jax.Array) -> list[jax.Array]:
        return jnp.split(gather(x, self.layout.latent), [self.layout.core])

    def _backward(self, core: jax.Array, border: jax.Array) -> jax.Array:
        """G⁻ᵀ times a split vector, in the order of the latents."""
        if self.layout.border:
            border = self.border.correlate(border)
            core = core - self.coupling @ border
        core = self.core.backward(_by_block(core, self.layout)).ravel()
        return gather(jnp.concatenate([core, border]), self.layout.slot)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Arrow(Structure):
    """Latents are coupled within a block or band, and to any latent of the border."""

    layout: Layout

    @property
    def description(self) -> str:
        count, width, border = self.layout.count, self.layout.width, self.layout.border
        kind = "banded" if self.layout.banded else "block-diagonal"
        core = f"{kind}, {count} blocks of {width} × {width}"
        return f"arrow: {core}, border {border}" if border else core

    @property
    def cost(self) -> float:
        layout = self.layout
        return arrow_cost(layout.count, layout.width, layout.banded, layout.border)

    def factor(self, terms: Sequence[Term]) -> ArrowFactor:
        return self.factor_scaled([(*term, None) for term in terms])

    def factor_scaled(self, terms: Sequence[ScaledTerm]) -> ArrowFactor:
        layout = self.layout
        grams = [(layout.gram(rows, weight), s) for rows, weight, s in terms]
        packed = sum_of([x if s is None else x * layout.outer(s) for x, s in grams])
        bands, coupling, square = layout.unpack(packed)
        core = factor_band(*bands) if layout.banded else factor_blocks(*bands)
        if layout.border:
            coupling = core.forward(_by_block(coupling, layout)).reshape(coupling.shape)
            square = checked_cholesky(
                square - coupling.T @ coupling, diagonal_of(square)
            )
        return ArrowFactor(layout, core, coupling, DenseFactor(square))

    @property
    def has_scalar_groups(self) -> bool:
        return not self.layout.banded and self.layout.width == 1

    def groups(self, rows: Rows) -> tuple[jax.Array, jax.Array, int] | None:
        layout = self.layout
        if layout.banded or rows.bundled:
            return None
        rows = layout.arrange(rows)
        slot, value = rows.index, rows.value
        if not slot.shape[1]:
            ones = jnp.ones(len(slot), value.dtype)
            return jnp.full(len(slot), layout.count, jnp.int32), ones, layout.count + 1
        same = (slot[:, :, None] == slot[:, None, :]) & (slot < layout.core)[:, None, :]
        coefficients = jnp.sum(same * value[:, None, :], axis=2)
        largest = jnp.argmax(jnp.abs(coefficients), axis=1, keepdims=True)
        coefficient = jnp.take_along_axis(coefficients, largest, axis=1)[:, 0]
        block = jnp.take_along_axis(slot, largest, axis=1)[:, 0] // layout.width
        group = jnp.where(coefficient == 0, layout.count, block)
        return group, jnp.sign(coefficient) + (coefficient == 0), layout.count + 1


def arrow_cost(count: float, width: int, banded: bool, border: int) -> float:
    """Rough flops, counting the overhead of sequential steps and library calls."""
    block = float(width) * (width**2 + 2 * width * border + 3 * border**2)
    if banded:
        block += 5 * width**3 + 2 * width**2 * border
        block += 100 if width <= small.MAX_UNROLLED else 5000
    return count * block + float(border) ** 3


def _by_block(x: jax.Array, layout: Layout) -> jax.Array:
    """A vector or matrix over the core's slots, as (blocks, width, columns)."""
    return x.reshape(layout.count, layout.width, x.size // layout.core)
