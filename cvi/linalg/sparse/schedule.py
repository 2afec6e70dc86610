"""Stacks the supernodes of one level and a like size, so NumPy takes them at once."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from cvi.linalg.sparse.supernodes import Supernode, panel_cost

RATIO = 1.2  # Panels whose sides differ by less are of one kind.
CALLS = 1e6  # The flops that fit in the time of NumPy's calls for one stack.
CACHED = 2**18  # The numbers in a stack's updates, which stay in the processor's cache.


class Stack(NamedTuple):
    """Panels of shape (width, width + height): rows of an upper triangle, padded."""

    shape: tuple[int, int, int]  # The count, width and height.
    panels: slice  # Their place in the storage.
    own: slice  # The slots of their own latents.
    below: np.ndarray  # The slots of the others, by panel.
    updates: np.ndarray  # The addresses of the triangle among those, by panel.
    triangle: np.ndarray  # That triangle's places in its square,
    square: np.ndarray  # and the square's in the triangle.
    targets: np.ndarray  # The distinct slots in `below`,
    summing: sparse.csr_array  # and the matrix that sums by them.

    def view(self, storage: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The blocks among their own latents, and between those and the others."""
        count, width, height = self.shape
        panels = storage[self.panels].reshape(count, width, width + height)
        return panels[..., :width], panels[..., width:]


class Schedule:
    """Where the factor's entries are stored, and the order in which they are computed.

    Padding has the rank `size`, the last slot and the last address, which hold zeros.
    """

    def __init__(self, supernodes: Sequence[Supernode], size: int) -> None:
        fronts = [
            [
                _padded([x.own for x in nodes], size),
                _padded([x.below for x in nodes], size),
            ]
            for nodes in _stacked(supernodes)
        ]
        self.size = size
        self._lay_out(fronts)
        self.stacks, start, slot = [], 0, 0
        for own, below in fronts:
            panels = slice(start, start := start + own.size * _length(own, below))
            slots = slice(slot, slot := slot + own.size)
            self.stacks.append(self._stack(own.shape[1], below, panels, slots))

    def address(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Of the entries between these ranks."""
        found = np.searchsorted(self._keys, self._panel[low] * (self.size + 1) + high)
        found = self._row[low] + self._column.take(found, mode="clip")
        return np.where(high < self.size, found, self.length - 1)

    def _lay_out(self, fronts: list[list[np.ndarray]]) -> None:
        """Give each rank a slot and a row in a panel, and index the panels' columns."""
        size, keys, columns, count = self.size, [], [], 0
        ranks = np.concatenate([own.ravel() for own, _ in fronts])
        lengths = np.concatenate([np.full(x.size, _length(x, y)) for x, y in fronts])
        panels, diagonals = [], []
        for own, below in fronts:
            front = np.hstack([own, below])
            panel = np.arange(count, count := count + len(own))
            keys.append((panel[:, None] * (size + 1) + front)[front < size])
            columns.append(np.nonzero(front < size)[1])
            panels.append(np.repeat(panel, own.shape[1]))
            diagonals.append(np.tile(np.arange(own.shape[1]), len(own)))
        self.slot = np.empty(size + 1, int)
        self.slot[ranks], self.slot[size] = np.arange(len(ranks)), len(ranks)
        rows = np.cumsum(np.r_[0, lengths])
        self.length = int(rows[-1]) + 1
        self.unused = (rows[:-1] + np.concatenate(diagonals))[ranks == size]
        self._row = rows[self.slot]
        self._panel = np.concatenate([*panels, [count]])[self.slot]
        self._keys, self._column = np.concatenate(keys), np.concatenate(columns)

    def _stack(self, width: int, below: np.ndarray, panels: slice, own: slice) -> Stack:
        count, height = below.shape
        low, high = np.triu_indices(height)
        square = np.empty((height, height), int)
        square[low, high] = square[high, low] = np.arange(len(low))
        updates = self.address(below[:, low], below[:, high]).astype(np.int32, "C")
        slots = self.slot[below]
        targets, target = np.unique(slots.ravel(), return_inverse=True)
        ones = np.ones(slots.size), (target, np.arange(slots.size))
        summing = sparse.csr_array(ones, (len(targets), slots.size))
        places = updates, low * height + high, square, targets, summing
        return Stack((count, width, height), panels, own, slots, *places)


def _stacked(supernodes: Sequence[Supernode]) -> Iterator[list[Supernode]]:
    """Level by level, from the leaves; kinds share a stack where padding costs less."""
    levels = defaultdict(lambda: defaultdict(list))
    for node in supernodes:
        sizes = len(node.own), len(node.below) + 1
        levels[node.level][tuple(int(math.log(x, RATIO)) for x in sizes)].append(node)
    for _, kinds in sorted(levels.items()):
        groups: list[_Group] = []
        for _, nodes in sorted(kinds.items(), reverse=True):
            group = _Group.of(nodes)
            waste = [x.join(group).cost - x.cost - group.cost for x in groups]
            if waste and min(waste) < CALLS:
                group = groups.pop(int(np.argmin(waste))).join(group)
            groups.append(group)
        for nodes, _, height in groups:
            count = max(CACHED // (height + 1) ** 2, 1)
            yield from (nodes[i : i + count] for i in range(0, len(nodes), count))


class _Group(NamedTuple):
    nodes: list[Supernode]
    width: int
    height: int

    @classmethod
    def of(cls, nodes: list[Supernode]) -> "_Group":
        width = max(len(x.own) for x in nodes)
        return cls(nodes, width, max(len(x.below) for x in nodes))

    @property
    def cost(self) -> float:
        return len(self.nodes) * panel_cost(self.width, self.height)

    def join(self, other: "_Group") -> "_Group":
        sizes = max(self.width, other.width), max(self.height, other.height)
        return _Group(self.nodes + other.nodes, *sizes)


def _length(own: np.ndarray, below: np.ndarray) -> int:
    return own.shape[1] + below.shape[1]


def _padded(sets: Sequence[Collection[int]], padding: int) -> np.ndarray:
    """Each set as a sorted row."""
    lengths = np.array([len(x) for x in sets])
    rows = np.full((len(sets), lengths.max()), padding)
    filled = np.arange(rows.shape[1]) < lengths[:, None]
    rows[filled] = np.fromiter(itertools.chain.from_iterable(sets), int)
    return np.sort(rows)
