"""A precision factorised in a basis in which its design is well conditioned.

Forming AᵀWA squares the condition number of A, which for a column of years or of
timestamps loses every digit. With x = T z, for a T that makes the columns of A T nearly
orthogonal, the product is harmless: this is a square-root form, found as in shifted
Cholesky QR. T is the identity but for a few columns, so the sparsity of A survives.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from scipy.linalg import solve_triangular

from cvi.linalg.dense import dense_gram, is_long, summed_gram
from cvi.linalg.interface import PrecisionFactor, Structure, Term, Wrapper
from cvi.linalg.rows import Rows, gather, spread, take

PASSES = 4  # Each gains up to half of the digits.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Basis:
    """T. Its rows at `columns` form an upper triangle, which gives its determinant."""

    vectors: jax.Array | np.ndarray  # Of shape (size, len(columns)).
    columns: tuple[int, ...] = field(metadata={"static": True})

    def kept(self) -> np.ndarray:
        """Where T is the identity."""
        return ~np.isin(np.arange(self.vectors.shape[-2]), self.columns)

    def times(self, z: jax.Array) -> jax.Array:
        """T z."""
        return jnp.where(self.kept(), z, 0) + self.vectors @ take(z, self.columns)

    def transpose_times(self, b: jax.Array) -> jax.Array:
        """Tᵀ b."""
        own = spread(b @ self.vectors, self.columns, len(b))
        return jnp.where(self.kept(), b, own)

    def log_det(self) -> jax.Array:
        square = take(jnp.asarray(self.vectors), self.columns)
        return jnp.sum(jnp.log(jnp.diagonal(square)))

    def rows(self, rows: Rows) -> Rows:
        """A T, for an A whose dense columns are among this basis's."""
        dense = jax.vmap(rows.matvec, 1, -1)(jnp.asarray(self.vectors))
        width = rows.index.shape[1] * bool(self.kept().any())
        index, value = rows.index[:, :width], rows.value[..., :width]
        kept = gather(self.kept(), index)
        index, value = jnp.where(kept, index, -1), jnp.where(rows.align(kept), value, 0)
        return Rows(dense, self.columns, index, value, rows.size)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RebasedFactor(PrecisionFactor):
    """P⁻¹ = T Q⁻¹ Tᵀ, where `inner` is Q."""

    basis: Basis
    inner: PrecisionFactor

    @property
    def noise_size(self) -> int:
        return self.inner.noise_size

    def solve(self, b: jax.Array) -> jax.Array:
        return self.basis.times(self.inner.solve(self.basis.transpose_times(b)))

    def log_det(self) -> jax.Array:
        return self.inner.log_det() - 2 * self.basis.log_det()

    def variances(self, rows: Rows) -> jax.Array:
        return self.inner.variances(self.basis.rows(rows))

    def correlate(self, noise: jax.Array) -> jax.Array:
        return self.basis.times(self.inner.correlate(noise))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rebased(Wrapper):
    """Another structure, whose dense columns are those of `basis`."""

    basis: Basis
    inner: Structure
    refinements = 2

    @property
    def description(self) -> str:
        return f"{self.inner.description}, orthogonalised"

    @property
    def cost(self) -> float:
        return self.inner.cost

    def factor(self, terms: Sequence[Term]) -> RebasedFactor:
        terms = [(self.basis.rows(rows), weight) for rows, weight in terms]
        return RebasedFactor(self.basis, self.inner.factor(terms))

    def groups(self, rows: Rows) -> tuple[jax.Array, jax.Array, int] | None:
        return self.inner.groups(rows)


def projected(terms: Sequence[Term], vectors: jax.Array) -> jax.Array:
    """Vᵀ P V, by way of A V, so that nothing cancels after it has been squared."""
    gram = jnp.zeros((vectors.shape[1],) * 2, vectors.dtype)

    def image(rows: Rows) -> jax.Array:
        return jax.vmap(rows.matvec, 1, -1)(vectors)

    for rows, weight in terms:
        each = weight if jnp.ndim(weight) else jnp.broadcast_to(weight, len(rows.index))
        if is_long(rows.dense) and not rows.bundled:
            gram += summed_gram(image, rows, each)
        else:
            gram += dense_gram(image(rows), each)
    return gram


def triangle(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lengths of some vectors, and the R of their directions; NaN if there is none.

    A shift keeps R real where rounding has made the matrix indefinite.
    """
    shift = 100 * len(gram) * np.finfo(gram.dtype).eps * np.eye(len(gram))
    with np.errstate(all="ignore"):
        lengths = np.sqrt(np.diag(gram), dtype=float)
        cosines = gram / np.outer(lengths, lengths) + shift
    try:
        return lengths, np.linalg.cholesky(cosines, upper=True)
    except np.linalg.LinAlgError:
        return lengths, np.full_like(cosines, np.nan)


def is_ill_conditioned(gram: np.ndarray, count: int) -> bool:
    """Whether normal equations lose half the digits of any of the last columns."""
    pivots = np.diag(triangle(gram)[1])[len(gram) - count :] ** 2
    return bool(np.any(pivots < np.sqrt(np.finfo(gram.dtype).eps)))


def orthogonalise(
    gram: Callable[[np.ndarray], np.ndarray], vectors: np.ndarray
) -> np.ndarray | None:
    """Gram-Schmidt under `gram(V)` = Vᵀ P V; None if the vectors are collinear.

    Each of them marks its own set of entries with ones.
    """
    eps, sizes = np.finfo(vectors.dtype).eps, None
    for _ in range(PASSES):
        lengths, upper = triangle(gram(vectors))
        sizes = vectors @ lengths if sizes is None else sizes
        better = solve_triangular(upper, (vectors / lengths).T, "T", check_finite=False)
        # Columns that differ by no more than their rounding are one column.
        if not np.abs(better * sizes).max() < 1e-2 / eps:
            return None
        vectors = better.T.astype(vectors.dtype)
        if np.all(np.diag(upper) > 0.5):
            return vectors
    return None
