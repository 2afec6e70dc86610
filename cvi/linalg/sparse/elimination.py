"""A sparse pattern with its order, and the matrices that have it, on the host."""

import hashlib
import threading
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from cachetools import LRUCache
from scipy import sparse

from cvi.linalg.sparse.cholesky import Cholesky, factorise
from cvi.linalg.sparse.schedule import Schedule
from cvi.linalg.sparse.supernodes import (
    Supernode,
    fill_reducing_order,
    find_supernodes,
    panel_cost,
)

MAX_FLOPS = 1e11 / 3  # Of one factorisation: that of a dense matrix of side 4,600.
# The numbers in the factors that are remembered, each with its selected inverse: about
# 200 MB. However large they are, two are; and however small, at most 512.
REMEMBERED, FEWEST, MOST = 12_000_000, 2, 512
MAX_TERMS = 32  # Whose entries are remembered; a program asks for the same again.


@dataclass(frozen=True, eq=False)
class Elimination:
    """A symmetric matrix is a vector of entries, with each mirrored pair summed.

    First come those of an upper triangle by rank, in compressed rows that each begin
    on the diagonal. Then come the dense `columns`, at full height and by latent.
    Compiled programs hold this as a constant, so it is compared by its content.
    """

    order: np.ndarray  # The latent of each rank.
    starts: np.ndarray
    later: np.ndarray
    columns: tuple[int, ...]

    @classmethod
    def of(cls, graph: sparse.csr_array, columns: tuple[int, ...]) -> Self:
        size = graph.shape[0]
        order = fill_reducing_order(graph, np.isin(np.arange(size), columns))
        upper = sparse.triu(graph[order][:, order]) + sparse.eye_array(size, dtype=bool)
        upper = sparse.csr_array(upper).sorted_indices()
        starts, later = (x.astype(np.int32) for x in (upper.indptr, upper.indices))
        return cls(order, starts, later, columns)

    def __hash__(self) -> int:
        return hash(self._digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Elimination) and self._digest == other._digest

    def __reduce__(self) -> tuple:
        return Elimination, (self.order, self.starts, self.later, self.columns)

    @property
    def size(self) -> int:
        return len(self.order)

    @cached_property
    def rank(self) -> np.ndarray:
        return np.argsort(self.order).astype(np.int32)

    @cached_property
    def pairs(self) -> np.ndarray:
        """The two latents of each entry outside the dense columns."""
        earlier = np.repeat(self.order, np.diff(self.starts))
        return np.stack([earlier, self.order[self.later]])

    @cached_property
    def supernodes(self) -> list[Supernode] | None:
        """None if the fill is too great."""
        low, high = self._ranks
        upper = sparse.csr_array((np.ones(len(low)), (low, high)), (self.size,) * 2)
        return find_supernodes(upper, MAX_FLOPS)

    @cached_property
    def cost(self) -> float:
        if not self.supernodes:
            return np.inf
        return sum(panel_cost(len(x.own), len(x.below)) for x in self.supernodes)

    @cached_property
    def schedule(self) -> Schedule:
        assert self.supernodes
        return Schedule(self.supernodes, self.size)

    @cached_property
    def addresses(self) -> np.ndarray:
        """Of each entry, in the schedule's storage."""
        return self.schedule.address(*self._ranks)

    @cached_property
    def slot(self) -> np.ndarray:
        """Of each latent."""
        return self.schedule.slot[self.rank]

    def locate(self, index: np.ndarray) -> np.ndarray:
        """The entry of each pair of latents in a row; −1 for padding, or if none."""
        with _lock:
            known = self._located.get(key := (index.shape, index.sum()))
        if known and np.array_equal(known[0], index):
            return known[1]
        rank = np.where(index < 0, -1, self.rank.take(index, mode="clip")).astype(int)
        first, second = rank[..., :, None], rank[..., None, :]
        wanted = np.minimum(first, second) * self.size + np.maximum(first, second)
        keys = [self.size, 1] @ self._ranks[:, : len(self.later)]
        found = np.searchsorted(keys, wanted)
        found = np.where(keys[found] == wanted, found, -1).astype(np.int32)
        with _lock:
            self._located[key] = index.copy(), found
        return found

    def stored(self, entries: np.ndarray) -> np.ndarray:
        """The matrix in the schedule's storage."""
        return np.bincount(self.addresses, entries * self._halves, self.schedule.length)

    @cached_property
    def _ranks(self) -> np.ndarray:
        """The lower and the higher of each entry's."""
        columns = np.array(self.columns, int)
        tall = (
            np.repeat(np.arange(self.size), len(columns)),
            np.tile(columns, self.size),
        )
        return np.sort(self.rank[np.hstack([self.pairs, tall])], axis=0)

    @cached_property
    def _located(self) -> LRUCache:
        return LRUCache(MAX_TERMS)

    @cached_property
    def _halves(self) -> np.ndarray:
        return np.where(np.equal(*self._ranks), 1.0, 0.5)

    @cached_property
    def _digest(self) -> bytes:
        parts = self.order, self.starts, self.later, self.columns
        return hashlib.sha256(np.concatenate(parts).tobytes()).digest()


@dataclass(frozen=True, eq=False)
class Factorised:
    """One matrix with its factor. Each method takes and gives a row for each vector."""

    elimination: Elimination
    entries: np.ndarray
    cholesky: Cholesky

    @cached_property
    def inverse(self) -> np.ndarray:
        return self.cholesky.selected_inverse()

    def log_det(self) -> np.ndarray:
        return np.log(self.cholesky.pivots()).sum()

    def selected(self) -> np.ndarray:
        """P⁻¹ at each entry."""
        return self.inverse[self.elimination.addresses]

    def selected_change(self, changes: np.ndarray) -> np.ndarray:
        """Its derivative along changes of the entries, which is a symmetric map."""
        stored = map(self.elimination.stored, changes)
        found = (self.cholesky.inverse_change(self.inverse, x) for x in stored)
        return np.stack([x[self.elimination.addresses] for x in found])

    def solve(self, b: np.ndarray) -> np.ndarray:
        return self._by_latent(self.cholesky.backward(self._forward(b)))

    def correlate(self, noise: np.ndarray) -> np.ndarray:
        return self._by_latent(self.cholesky.backward(self._by_slot(noise)))

    def correlate_transpose(self, b: np.ndarray) -> np.ndarray:
        return self._by_latent(self._forward(b))

    def _forward(self, b: np.ndarray) -> np.ndarray:
        return self.cholesky.forward(self._by_slot(b))

    def _by_slot(self, x: np.ndarray) -> np.ndarray:
        columns = np.zeros((self.elimination.schedule.slot[-1] + 1, len(x)))
        columns[self.elimination.slot] = x.T
        return columns

    def _by_latent(self, columns: np.ndarray) -> np.ndarray:
        return columns.take(self.elimination.slot, axis=0).T


def _room(found: Factorised) -> float:
    length = found.elimination.schedule.length
    return min(max(length, REMEMBERED // MOST), REMEMBERED // FEWEST)


_recent, _lock = LRUCache(REMEMBERED, _room), threading.Lock()


def factorised(elimination: Elimination, entries: np.ndarray) -> Factorised | None:
    """None unless the matrix is positive definite, with pivots clear of rounding.

    Programs pass the entries alone, and ask several things of each matrix in turn.
    """
    if not np.isfinite(total := entries.sum()):
        return None
    with _lock:
        found = _recent.get(key := (elimination, total))
    if found and np.array_equal(found.entries, entries):
        return found
    try:
        cholesky = factorise(elimination.schedule, elimination.stored(entries))
    except np.linalg.LinAlgError:
        return None
    diagonal = np.zeros(elimination.size)
    diagonal[elimination.order] = entries[elimination.starts[:-1]]
    tall = entries[len(elimination.later) :].reshape(elimination.size, -1)
    diagonal[list(elimination.columns)] += tall[list(elimination.columns)].diagonal()
    rounding = 50 * np.finfo(entries.dtype).eps * np.abs(diagonal)
    if not np.all(cholesky.pivots()[elimination.slot] > rounding):
        return None
    with _lock:
        found = _recent[key] = Factorised(elimination, entries.copy(), cholesky)
    return found
