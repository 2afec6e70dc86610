"""Permute the components of a mixture, and bring draws into one labelling."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from cvi.posterior.part import Draws


class Move(NamedTuple):
    """What a relabelling does to one site. Values have a leading axis of draws."""

    site: str
    axes: tuple[int, ...] = ()  # Those that run over the components.
    # A swap of two components takes x to pole − x: 1 for a weight, 0 for its logit.
    pole: float | None = None

    def apply(self, x: np.ndarray, orders: np.ndarray) -> np.ndarray:
        for axis in self.axes:
            others = tuple(i for i in range(1, x.ndim) if i != axis + 1)
            x = np.take_along_axis(x, np.expand_dims(orders, others), axis + 1)
        if self.pole is None:
            return x
        swapped = np.expand_dims(orders[:, 0] > 0, tuple(range(1, x.ndim)))
        return np.where(swapped, self.pole - x, x)

    def component(self, x: Any, k: int) -> Any:
        """The entries that are one component's own; on the host or in a trace."""
        own = x[:, *(k if i in self.axes else slice(None) for i in range(x.ndim - 1))]
        own = own.reshape(len(x), -1)
        return self.pole - own if k and self.pole is not None else own


class Relabelling(NamedTuple):
    """Moves that leave the likelihood of a mixture as it is."""

    moves: tuple[Move, ...]
    classes: tuple[int, ...]  # By component. Those of one class are exchangeable.
    exact: bool = True  # If not, a chain's first state tells them apart a little.

    @property
    def sites(self) -> tuple[str, ...]:
        return tuple(move.site for move in self.moves)

    @property
    def count(self) -> int:
        """Of the labellings that are one mode."""
        return math.prod(map(math.factorial, Counter(self.classes).values()))

    def apply(self, draws: Draws, orders: np.ndarray) -> Draws:
        """In each draw, put component `order[k]` in the place of component k."""
        return draws | {x.site: x.apply(draws[x.site], orders) for x in self.moves}

    def components(self, values: Mapping[str, Any]) -> Any:
        """By draw, component and entry; on the host or in a trace."""
        xp = values[self.sites[0]].__array_namespace__()
        rows = (
            xp.concat([x.component(values[x.site], k) for x in self.moves], axis=1)
            for k in range(len(self.classes))
        )
        return xp.stack(list(rows), axis=1)

    def shuffles(self, rng: np.random.Generator, n: int) -> np.ndarray:
        """Random orders that keep each component in its class."""
        keys = np.add(self.classes, rng.uniform(size=(n, len(self.classes))))
        places = np.argsort(self.classes, kind="stable")
        return np.argsort(keys, axis=1)[:, np.argsort(places)]


class Pivot(NamedTuple):
    """One labelling: that in which a draw lies nearest to some components."""

    relabelling: Relabelling
    centre: np.ndarray  # By component and entry, like the next.
    precision: np.ndarray

    @classmethod
    def of(cls, relabelling: Relabelling, draws: Draws) -> "Pivot":
        x = relabelling.components(draws)
        low, centre, high = np.nanquantile(x, [0.16, 0.5, 0.84], axis=0)
        return cls(relabelling, centre, ((high - low) ** 2 / 4 + 1e-100) ** -1)

    @np.errstate(all="ignore")
    def orders(self, draws: Draws) -> np.ndarray:
        """By draw, the best assignment. Cauchy distances forgive one stray entry."""
        x, classes = self.relabelling.components(draws), self.relabelling.classes
        places = zip(self.centre, self.precision, strict=True)
        costs = [np.log1p((x - c) ** 2 * w).sum(axis=2) for c, w in places]
        costs = np.nan_to_num(np.stack(costs, axis=1), nan=1e9, posinf=1e9)
        costs[:, np.not_equal.outer(classes, classes)] = np.inf
        orders, own = costs.argmin(axis=2), np.arange(len(classes))
        for row in np.flatnonzero((orders != own).any(axis=1)):
            orders[row] = linear_sum_assignment(costs[row])[1]
        return orders


def fold(pivots: tuple[Pivot, ...], draws: Draws) -> tuple[Draws, np.ndarray]:
    """Bring draws into the pivots' labelling; also say which of them were in it."""
    kept = np.ones(len(next(iter(draws.values()))), bool)
    for pivot in pivots:
        orders = pivot.orders(draws)
        kept &= (orders == np.arange(orders.shape[1])).all(axis=1)
        draws = pivot.relabelling.apply(draws, orders)
    return draws, kept
