"""The sparse structure, as compiled programs see it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array

from cvi.linalg.dense import dense_gram
from cvi.linalg.interface import PrecisionFactor, Structure, Term
from cvi.linalg.rows import Rows, gather, scatter, spread, sum_of, take
from cvi.linalg.sparse import calls
from cvi.linalg.sparse.elimination import Elimination, Factorised


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SparseFactor(PrecisionFactor):
    """Holds P itself. Its factor is far larger, and stays on the host."""

    elimination: Elimination = field(metadata={"static": True})
    entries: Array

    @property
    def noise_size(self) -> int:
        return self.elimination.size

    def solve(self, b: Array) -> Array:
        solve = Factorised.solve
        return calls.linear(solve, solve, *self._matrix, b, self._times)

    def log_det(self) -> Array:
        return calls.log_det(*self._matrix)

    def variances(self, rows: Rows) -> Array:
        rows, places = _arrange(self.elimination, rows)
        inverse, tall = self._split(calls.selected(*self._matrix))
        pairs = cross = square = None
        if rows.index.shape[1]:
            address, stray = _addresses(self.elimination, rows)
            pairs = jnp.where(stray, jnp.nan, gather(inverse, address))
        if places:
            tall = take(tall, places, axis=1)
            cross = gather(tall, rows.index) if rows.index.shape[1] else None
            square = take(tall, rows.columns)
        return rows.forms(pairs, cross, square)

    def correlate(self, noise: Array) -> Array:
        maps = Factorised.correlate, Factorised.correlate_transpose
        return calls.linear(*maps, *self._matrix, noise)

    @property
    def _matrix(self) -> tuple[Elimination, Array]:
        return self.elimination, jnp.asarray(self.entries)

    def _split(self, entries: Array) -> tuple[Array, Array]:
        pairs, tall = jnp.split(entries, [len(self.elimination.later)])
        return pairs, tall.reshape(self.noise_size, len(self.elimination.columns))

    def _times(self, x: Array) -> Array:
        """P x."""
        pairs, columns = self.elimination.pairs, self.elimination.columns
        entries, tall = self._split(self.entries / 2)
        product = scatter(entries[None] * gather(x, pairs[::-1]), pairs, len(x))
        if columns:
            product += tall @ take(x, columns) + spread(x @ tall, columns, len(x))
        return product


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sparse(Structure):
    """Any pattern of couplings, in an order that limits fill."""

    elimination: Elimination = field(metadata={"static": True})
    on_host = True

    @property
    def description(self) -> str:
        return (
            f"sparse, {len(self.elimination.later) - self.elimination.size} couplings"
        )

    @property
    def cost(self) -> float:
        return self.elimination.cost

    def factor(self, terms: Sequence[Term]) -> SparseFactor:
        entries = sum_of([self._gram(rows, weight) for rows, weight in terms])
        return SparseFactor(self.elimination, entries)

    def _gram(self, rows: Rows, weight: Array) -> Array:
        """The entries of Aᵀ W A. A scalar weight multiplies last."""
        elimination, each = self.elimination, weight if jnp.ndim(weight) else None
        rows, places = _arrange(elimination, rows)
        pairs = jnp.zeros(len(elimination.later), rows.value.dtype)
        tall = jnp.zeros((rows.size, len(places)), rows.value.dtype)
        if rows.index.shape[1]:
            address, stray = _addresses(elimination, rows)
            products = jnp.where(stray, jnp.nan, rows.pairs(each))
            pairs = scatter(products, jnp.maximum(address, 0), len(pairs))
        if places:
            tall = spread(dense_gram(rows.dense, each), rows.columns, rows.size)
            if rows.index.shape[1]:
                tall += 2 * scatter(rows.cross(each), rows.index, rows.size)
        tall = spread(tall, places, len(elimination.columns), axis=1)
        entries = jnp.concatenate([pairs, tall.ravel()])
        return weight * entries if each is None else entries


def _arrange(elimination: Elimination, rows: Rows) -> tuple[Rows, tuple[int, ...]]:
    """The rows, and the places of their dense columns among the pattern's."""
    if not set(rows.columns) <= set(elimination.columns):
        rows = rows.to_sparse()
    return rows, tuple(map(elimination.columns.index, rows.columns))


def _addresses(elimination: Elimination, rows: Rows) -> tuple[Array, Array]:
    """Where each pair of a row's sparse entries lies, and which stray.

    A pair that has no place strays, unless its product is zero.
    """
    if rows.index.shape[1] == 1:
        diagonal = elimination.starts[elimination.rank]
        return gather(diagonal, rows.index, -1)[:, None], jnp.array(False)
    address = calls.locate(elimination, rows.index)
    used = jnp.any(rows.value != 0, range(1, len(rows.shape)))
    return address, (address < 0) & used[:, :, None] & used[:, None, :]
