"""A few wide rows, such as a soft sum to zero, added to any structure by Woodbury."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cvi.linalg.dense import checked_cholesky, diagonal_of, solve_lower
from cvi.linalg.interface import PrecisionFactor, Structure, Term, Wrapper
from cvi.linalg.rows import Pattern, Rows, SummedRows, gather, inner, sum_of

NARROW = 48  # A row with up to this many latents makes a clique that costs little.
ASPECT = 4  # Wide rows are at least this many times as long as they are many.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class UpdatedFactor(PrecisionFactor):
    """P = Q ± Vᵀ V, where `inner` is Q.

    With I ± V Q⁻¹ Vᵀ = L Lᵀ, `left` is L⁻¹ V Q⁻¹ and `right` is (L + I)⁻¹ V. Then
    P⁻¹ = Q⁻¹ ∓ leftᵀ left, and I ∓ leftᵀ right turns a draw under Q into one under P
    (Andrews, 1968).
    """

    inner: PrecisionFactor
    left: Array
    right: Array
    gained: Array  # log det P − log det Q.
    sign: int = field(metadata={"static": True})

    @classmethod
    def of(cls, factor: PrecisionFactor, v: Array, solved: Array, sign: int) -> Self:
        """`solved` is V Q⁻¹."""
        identity, gram = jnp.eye(len(v), dtype=v.dtype), solved @ v.T
        lower = checked_cholesky(identity + sign * gram, 1 + diagonal_of(gram))
        left, right = solve_lower(lower, solved), solve_lower(lower + identity, v)
        return cls(factor, left, right, 2 * jnp.log(diagonal_of(lower)).sum(), sign)

    @property
    def noise_size(self) -> int:
        return self.inner.noise_size

    def solve(self, b: Array) -> Array:
        return self.inner.solve(b) - self.sign * (self.left @ b) @ self.left

    def log_det(self) -> Array:
        return self.inner.log_det() + self.gained

    def variances(self, rows: Rows) -> Array:
        if isinstance(rows, SummedRows):
            solved = jax.vmap(self.solve)(rows.sums)
            image = jax.vmap(rows.short.matvec, 0, -1)(solved)
            half = inner(
                image + rows.loading @ (solved @ rows.sums.T) / 2, rows.loading
            )
            return (
                self.variances(rows.short) + half + (half.mT if rows.bundled else half)
            )
        if is_wide(rows):
            matrix = rows.to_dense()
            return inner(jax.vmap(self.solve)(matrix), matrix)
        image = jax.vmap(rows.matvec, 0, -1)(self.left)
        return self.inner.variances(rows) - self.sign * inner(image, image)

    def correlate(self, noise: Array) -> Array:
        x = self.inner.correlate(noise)
        return x - self.sign * (self.right @ x) @ self.left


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Updated(Wrapper):
    """Another structure holds all but the wide rows.

    Without them the matrix may be singular, as that of an intrinsic autoregression is.
    So each has a pin: a latent whose diagonal entry is raised first, and lowered last.
    """

    inner: Structure
    pins: Array | np.ndarray
    size: int = field(metadata={"static": True})

    @property
    def description(self) -> str:
        count = len(self.pins)
        return f"{self.inner.description}, {count} wide row{'s' * (count > 1)}"

    @property
    def cost(self) -> float:
        """A wide row takes two solves, each a twentieth of a factorisation."""
        rank = len(self.pins)
        return self.inner.cost * (1 + rank / 10) + 20.0 * self.size * rank**2

    def factor(self, terms: Sequence[Term]) -> UpdatedFactor:
        narrow = [term for term in terms if not is_wide(term[0])]
        wide = [term for term in terms if is_wide(term[0])]
        pins = self._pin_rows(narrow, wide)
        factor = self.inner.factor([*narrow, (pins, jnp.ones((), pins.value.dtype))])
        matrix = jnp.concatenate([pins.to_dense(), *(a.to_dense() for a, _ in wide)])
        weights = [jnp.broadcast_to(weight, a.shape) for a, weight in wide]
        weight = jnp.concatenate([-jnp.ones(pins.shape, matrix.dtype), *weights])[
            :, None
        ]
        solved, count = jax.vmap(factor.solve)(matrix), len(self.pins)
        up, down = _root(weight[count:]), _root(-weight)
        added = UpdatedFactor.of(factor, up * matrix[count:], up * solved[count:], 1)
        solved -= (matrix @ added.left.T) @ added.left
        return UpdatedFactor.of(added, down * matrix, down * solved, -1)

    def groups(self, rows: Rows) -> tuple[Array, Array, int] | None:
        return None if is_wide(rows) else self.inner.groups(rows)

    def _pin_rows(self, narrow: Sequence[Term], wide: Sequence[Term]) -> Rows:
        """Each is as strong as its latent's own entry, so few digits are lost."""
        index = jnp.asarray(self.pins)[:, None]
        own, other = (gather(_diagonal(x), index) for x in (narrow, wide))
        strength = jnp.where(own > 0, own, jnp.where(other > 0, other, 1))
        value = lax.stop_gradient(jnp.sqrt(strength))
        return Rows(value[:, :0], (), index, value, self.size)


def is_wide(rows: Rows | Pattern) -> bool:
    """Whether a term has so few rows, and each so many latents, as to be kept apart."""
    count, width = len(rows.index), len(rows.columns) + rows.index.shape[1]
    return not rows.bundled and width > NARROW and 0 < ASPECT * count <= width


def _root(x: Array) -> Array:
    """Of the positive part, with a finite derivative."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


def _diagonal(terms: Sequence[Term]) -> Array:
    """Roughly that of Σ Aᵀ |W| A."""
    parts = []
    for rows, weight in terms:
        weight = weight.diagonal(0, 1, 2) if jnp.ndim(weight) > 1 else weight
        parts.append(rows.squared().rmatvec(jnp.broadcast_to(abs(weight), rows.shape)))
    return sum_of(parts)
