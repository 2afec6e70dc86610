"""A diagonal precision plus a few rows, factorised in the space of those rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from cvi.linalg.dense import checked_cholesky, diagonal_of, nan_unless, solve_lower
from cvi.linalg.interface import PrecisionFactor, Structure, Term
from cvi.linalg.rows import Rows, sum_of


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LowRankRoot:
    """T = I − leftᵀ right, which satisfies T Tᵀ = (I ± Vᵀ V)⁻¹ (Andrews, 1968).

    With I ± V Vᵀ = L Lᵀ, `left` is L⁻¹ V and `right` is ±(L + I)⁻¹ V.
    """

    left: jax.Array
    right: jax.Array
    log_det: jax.Array

    def times(self, x: jax.Array) -> jax.Array:
        """x T, for a row vector or a matrix."""
        return x - (x @ self.left.T) @ self.right

    def times_transpose(self, x: jax.Array) -> jax.Array:
        """x Tᵀ, for a row vector or a matrix."""
        return x - (x @ self.right.T) @ self.left


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DualFactor(PrecisionFactor):
    """P⁻¹ = G Gᵀ with G = diag(scale) T₊ T₋: rows are added, then some removed."""

    scale: jax.Array
    added: LowRankRoot
    removed: LowRankRoot

    @property
    def noise_size(self) -> int:
        return self.scale.shape[-1]

    def solve(self, b: jax.Array) -> jax.Array:
        return self.correlate(self.removed.times(self.added.times(b * self.scale)))

    def log_det(self) -> jax.Array:
        rows = self.added.log_det + self.removed.log_det
        return rows - 2 * jnp.sum(jnp.log(self.scale))

    def variances(self, rows: Rows) -> jax.Array:
        if is_diagonal(rows.columns, rows.index.shape[1]):
            lost = jnp.square(self.added.left)
            regained = jnp.square(self.added.times_transpose(self.removed.left))
            marginal = jnp.square(self.scale) * (1 - jnp.sum(lost - regained, axis=0))
            return rows.squared().matvec(marginal)
        whitened = self.added.times(rows.to_dense() * self.scale[None])
        return jnp.sum(jnp.square(self.removed.times(whitened)), axis=1)

    def correlate(self, noise: jax.Array) -> jax.Array:
        whitened = self.added.times_transpose(self.removed.times_transpose(noise))
        return self.scale * whitened


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Dual(Structure):
    """One-entry rows form a positive diagonal; there are `rank` other rows."""

    size: int = field(metadata={"static": True})
    rank: int = field(metadata={"static": True})

    @property
    def description(self) -> str:
        return f"dual, {self.rank} rows for {self.size} latents"

    @property
    def cost(self) -> float:
        return 16.0 * self.size * self.rank**2

    def factor(self, terms: Sequence[Term]) -> DualFactor:
        diagonals, matrices, weights = [], [], []
        for rows, weight in terms:
            weight = jnp.broadcast_to(weight, len(rows.index))
            if is_diagonal(rows.columns, rows.index.shape[1]):
                diagonals.append(rows.squared().rmatvec(weight))
            else:
                matrices.append(rows.to_dense())
                weights.append(weight)
        precision = sum_of(diagonals)
        scale = jax.lax.rsqrt(precision) * nan_unless(jnp.all(precision > 0), precision)
        whitened = jnp.concatenate(matrices or [scale[None][:0]]) * scale[None]
        weight = jnp.concatenate(weights or [scale[:0]])
        root = _root_shift(whitened, weight)
        added = _low_rank_root(jnp.sqrt(weight + root**2)[:, None] * whitened, 1)
        removed = _low_rank_root(root[:, None] * added.times(whitened), -1)
        return DualFactor(scale, added, removed)


def is_diagonal(columns: tuple[int, ...], entries: int) -> bool:
    """Whether rows with these columns and sparse entries touch one latent each."""
    return len(columns) + entries <= 1


def _root_shift(whitened: jax.Array, weight: jax.Array) -> jax.Array:
    """The square root of what is added, then removed, to make each weight positive."""
    variance = jnp.sum(jnp.square(whitened), axis=1)
    shift = 1 / (1 + variance) + 2 * jnp.abs(weight)
    return jnp.where(weight > 0, 0, jnp.sqrt(shift))


def _low_rank_root(v: jax.Array, sign: int) -> LowRankRoot:
    identity, gram = jnp.eye(len(v), dtype=v.dtype), v @ v.T
    lower = checked_cholesky(identity + sign * gram, 1 + diagonal_of(gram))
    return LowRankRoot(
        solve_lower(lower, v),
        sign * solve_lower(lower + identity, v),
        2 * jnp.sum(jnp.log(diagonal_of(lower))),
    )
