"""Choose, on the host, the order in which labels are summed out.

A *stage* sums over some sites. Their entries fall into *units*, which share no row and
are summed side by side. A unit is a chain of steps, or else one step, with a few
*lanes* in each. The sum over a unit is a new table, on the labels that it neighbours.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from cvi.labels.entries import Entries, Unsummable
from cvi.labels.tables import Scope

MAX_STATES = 2**17  # Of the labels that are summed at once, with their neighbours.
MAX_KINDS = 8  # Of units in a stage, each of which is compiled apart.
GIVEN = -1  # In place of an axis, for a slot whose state the data give.


class Rows(NamedTuple):
    """Some rows of a table, which is known by its place."""

    table: int
    rows: np.ndarray


class Piece(NamedTuple):
    """Rows whose slots lie along the same axes."""

    table: int
    rows: np.ndarray
    cells: np.ndarray  # By row: its step times the number of units, plus its unit.
    axes: tuple[int, ...]  # By slot: among the neighbours, then the steps' lanes.


class Sum(NamedTuple):
    """Over units of one kind."""

    entries: np.ndarray  # By step, unit and lane.
    neighbours: np.ndarray  # By unit.
    lanes: tuple[int, ...]  # Their numbers of states, like the next.
    beside: tuple[int, ...]
    window: int  # The steps that a later one looks back on.
    first: tuple[Piece, ...]  # The rows within the first window.
    later: tuple[Piece, ...]
    scaled: bool = False  # Whether a chain may be summed on probabilities.

    @property
    def states(self) -> int:
        steps = min(self.window + 1, len(self.entries))
        return math.prod(self.beside) * math.prod(self.lanes) ** steps

    @property
    def is_chain(self) -> bool:
        return len(self.entries) > self.window

    @property
    def scope(self) -> Scope:
        return Scope((len(self.neighbours),), self.neighbours, self.beside)


class Order(NamedTuple):
    scopes: tuple[Scope, ...]  # Those of the factors' tables, then one for each sum.
    sums: tuple[Sum, ...]
    left: tuple[Rows, ...]  # They read no label, and add up to the density.


def find_order(scopes: Sequence[Scope], entries: Entries) -> Order:
    """Always take the stage with the fewest joint states."""
    scopes, sums = list(scopes), []
    live = {i: np.arange(len(scope.codes)) for i, scope in enumerate(scopes)}

    @cache
    def sites_of(table: int, _: int) -> frozenset[int]:
        codes = scopes[table].codes[live[table]]
        return frozenset(np.flatnonzero(np.bincount(entries.site[codes[codes >= 0]])))

    @cache
    def stage(sites: tuple[int, ...], tables: tuple[tuple[int, int], ...]) -> list[Sum]:
        rows = [Rows(table, live[table]) for table, _ in tables]
        return Stage(entries, scopes, sites, rows).sums()

    left = [i for i, x in enumerate(entries.sites) if x.node.size]
    while left:
        tables = [(table, len(rows)) for table, rows in live.items()]
        options = {
            own: stage(own, tuple(x for x in tables if sites_of(*x).intersection(own)))
            for own in candidates(left, entries)
        }
        costs = {own: max(x.states for x in y) for own, y in options.items() if y}
        if not costs:
            raise Unsummable("too many of them are coupled")
        chosen = min(costs, key=costs.__getitem__)
        for found in options[chosen]:
            for piece in (*found.first, *found.later):
                live[piece.table] = np.setdiff1d(live[piece.table], piece.rows, True)
            live[len(scopes)] = np.arange(len(found.neighbours))
            scopes.append(found.scope)
            sums.append(found)
        live = {table: rows for table, rows in live.items() if len(rows)}
        left = [site for site in left if site not in chosen]
    return Order(tuple(scopes), tuple(sums), tuple(map(Rows._make, live.items())))


def candidates(left: Sequence[int], entries: Entries) -> list[tuple[int, ...]]:
    """Each site alone, and those together that may be the lanes of one chain."""
    lengths = {site: entries.sites[site].shape[:1] for site in left}
    alike = [tuple(s for s in left if lengths[s] == x) for x in lengths.values() if x]
    return list(dict.fromkeys([*((site,) for site in reversed(left)), *alike]))


@dataclass
class Stage:
    entries: Entries
    scopes: Sequence[Scope]
    sites: tuple[int, ...]
    live: Sequence[Rows]

    def __post_init__(self) -> None:
        self.own = np.isin(self.entries.site, self.sites)
        self.rows = [
            Rows(x.table, x.rows[self.is_own(self.codes(x)).any(axis=1)])
            for x in self.live
        ]

    def codes(self, rows: Rows) -> np.ndarray:
        return self.scopes[rows.table].codes[rows.rows]

    def is_own(self, codes: np.ndarray) -> np.ndarray:
        return (codes >= 0) & self.own[codes.clip(0)]

    def leaders(self, codes: np.ndarray) -> np.ndarray:
        """For each row, one of its entries that are to be summed."""
        return np.where(self.is_own(codes), codes, -1).max(axis=1)

    def sums(self) -> list[Sum]:
        """One for each kind of unit; none if the sites cannot be summed yet."""
        links = [np.zeros((2, 0), int)]
        for codes in map(self.codes, self.rows):
            row, slot = np.nonzero(codes >= 0)
            links.append(np.stack([self.leaders(codes)[row], codes[row, slot]]))
        pairs, size = np.hstack(links), self.entries.size
        inner, outer = (pairs[:, self.own[pairs[1]] == x] for x in (True, False))
        graph = sparse.coo_array((np.ones(inner.shape[1]), tuple(inner)), (size, size))
        # Chains of many lengths, one after another, are also one long chain.
        for unit in (connected_components(graph, False)[1], np.zeros(size, int)):
            kinds = list(self.kinds(unit.astype(int), outer))
            found = [self.cheapest(*x) for x in kinds[:MAX_KINDS]]
            if len(kinds) <= MAX_KINDS and all(found):
                return list(filter(None, found))
        return []

    def kinds(
        self, unit: np.ndarray, outer: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The members and neighbours, by unit, of units with as many of each site."""
        size, site = self.entries.size, self.entries.site
        members = np.flatnonzero(self.own)
        keys = unit[members] * size + members, unit[outer[0]] * size + outer[1]
        units, entries = np.divmod(np.unique(np.concatenate(keys)), size)
        units = np.unique(units, return_inverse=True)[1]
        counts = sparse.coo_array((np.ones(len(units), int), (units, site[entries])))
        for own in alike(counts.toarray()):
            found = entries[np.isin(units, own)].reshape(len(own), -1)
            yield found[:, self.own[found[0]]], found[:, ~self.own[found[0]]]

    def cheapest(self, members: np.ndarray, neighbours: np.ndarray) -> Sum | None:
        """Try each way to cut the units into steps, along an axis of their sites."""
        site, count = self.entries.site[members[0]], self.entries.count
        sizes = np.unique(site, return_counts=True)[1]
        found, shapes = [], [self.entries.sites[i].shape for i in self.sites]
        for steps in sorted({1, int(np.gcd.reduce(sizes))}.union(*shapes)):
            if np.any(sizes % steps):
                continue
            parts = np.split(members, np.cumsum(sizes)[:-1], axis=1)
            grid = np.concatenate([x.reshape(len(x), steps, -1) for x in parts], axis=2)
            bits = np.log2(count[np.r_[grid[0, 0], neighbours[0]]].clip(2)).sum()
            if bits <= math.log2(MAX_STATES):
                found.append(self.arranged(grid.swapaxes(0, 1), neighbours))
        usable = [x for x in found if x]
        return min(usable, key=lambda x: x.states) if usable else None

    def arranged(self, grid: np.ndarray, neighbours: np.ndarray) -> Sum | None:
        """Give each row its cell, and each of its slots an axis."""
        place = np.full((3, self.entries.size + 1), -1)  # The last is for given states.
        place[:, grid] = np.indices(grid.shape)
        (_, units, width), count = grid.shape, self.entries.count
        lanes, beside = (tuple(count[x].tolist()) for x in (grid[0, 0], neighbours[0]))
        tables, window = [], 1
        for table, rows in self.rows:
            rows = rows[place[0, self.leaders(self.codes(Rows(table, rows)))] >= 0]
            codes = self.codes(Rows(table, rows)).clip(-1)
            step, unit, lane = place[:, codes]
            last, unit = step.max(axis=1), unit.max(axis=1)
            window = int(np.max((last[:, None] - step) * (step >= 0), initial=window))
            tables.append((table, rows, codes, step, lane, last, unit))
        found = Sum(grid, neighbours, lanes, beside, window, (), ())
        if window > math.log2(MAX_STATES) or found.states > MAX_STATES:
            return None
        first, later = [], []
        for table, rows, codes, step, lane, last, unit in tables:
            start = np.maximum(last - window, 0)
            own = len(beside) + (step - start[:, None]) * width + lane
            other = (neighbours[unit, None] < codes[..., None]).sum(axis=2)
            axes = np.select([codes < 0, step < 0], [GIVEN, other], own)
            for x in alike(np.column_stack([axes, last < window])):
                cells = start[x] * units + unit[x]
                piece = Piece(table, rows[x], cells, tuple(axes[x[0]].tolist()))
                (first if last[x[0]] < window else later).append(piece)
        return found._replace(first=tuple(first), later=tuple(later))


def alike(rows: np.ndarray) -> list[np.ndarray]:
    """Group the places of equal rows."""
    order = np.lexsort(rows.T)
    changes = np.flatnonzero(np.diff(rows[order], axis=0).any(axis=1)) + 1
    return np.split(order, changes) if len(rows) else []
