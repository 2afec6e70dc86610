"""The density of many rows, with their labels summed out, from a few weighted rows.

For any probabilities r of a row's states, whose log densities are l(θ),

    log Σₖ exp lₖ = Σₖ rₖ lₖ + KL(r ‖ softmax l) + H(r).

Summed over the rows, the first term depends on the data through sufficient statistics
alone, which a sample of rows is weighted to match (Deville and Särndal, 1992). The
second vanishes where a label is certain, so the sample favours the other rows. Nothing
here proves that the statistics suffice: `Sketch.errors` measures that on all rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp
from jax.stages import Wrapped

from cvi.devices.batching import batched
from cvi.devices.compile import FEW, jit
from cvi.graph.analyse.cost import work
from cvi.graph.analyse.rowwise import Rowwise
from cvi.graph.model import Data, Values

ROWS, DRAWS = 500, 10  # Of one call, whose arrays then stay in the cache.
SPARE = 3  # A state's rows for each of its statistics, which keeps their weights even.
UNCERTAIN = 1000  # Further rows, which leave the KL a relative error of a few percent.
# Nats by which a state trails once it has lost a row. At a wild draw it may trail by
# any amount, and weights of either sign would make a vast density of that.
LOST = 25.0
EMPTY = 1e-9  # The rows of a state that adds nothing to any density.
MOST_STATISTICS = 300  # Of a state. Beyond it only the squares are kept, of the pairs.


class Weighted(NamedTuple):
    """Rows that stand for Σᵢ wᵢ log Σₖ exp lᵢₖ + Σᵢₖ cᵢₖ lᵢₖ."""

    rows: np.ndarray
    w: np.ndarray
    c: np.ndarray

    def chunks(self) -> list["Weighted"]:
        """Of one length, filled up with rows of no weight."""
        lacking = -len(self.rows) % ROWS
        rows = np.pad(self.rows, (0, lacking), "edge")
        w, c = np.pad(self.w, (0, lacking)), np.pad(self.c, [(0, lacking), (0, 0)])
        parts = (np.split(x, len(rows) // ROWS) for x in (rows, w, c))
        return list(map(Weighted, *parts))


@dataclass(frozen=True, eq=False)
class Sums:
    """The compiled programs for one label."""

    rowwise: Rowwise
    values: Callable[[Values], Values]  # From a draw to the values of the latents.

    @cached_property
    def split(self) -> Wrapped:
        return jit(self.rowwise.split, FEW)

    def of_chunk(
        self, own: list, shared: list, params: Values, w: Array, c: Array, draw: Values
    ) -> tuple[Array, Array]:
        """The weighted sum, and the probabilities of each row's states."""
        values = {**params, **self.values(draw)}
        logits = jax.vmap(lambda row: self.rowwise.logits(row, shared, values))(own)
        summed = logsumexp(logits, -1)
        held = jnp.maximum(logits, summed[:, None] - LOST)
        total = jnp.sum(w * summed, where=w != 0) + jnp.sum(c * held, where=c != 0)
        return total, jnp.exp(logits - summed[:, None])

    @cached_property
    def at_draws(self) -> Wrapped:
        def at_draws(*arguments: Values) -> tuple[Array, Array]:
            *fixed, draws = arguments
            return batched(lambda x: self.of_chunk(*fixed, x), draws, 1)  # ty: ignore

        return jit(at_draws)


@dataclass(frozen=True)
class Sketch:
    """A weighted sample of one data set's rows, the most uncertain first."""

    sums: Sums
    own: Sequence[np.ndarray]
    shared: Sequence[Array]
    params: Values
    sample: Weighted
    whole: Weighted

    @classmethod
    def of(
        cls,
        sums: Sums,
        data: Data,
        params: Values,
        r: np.ndarray,
        rng: np.random.Generator,
    ) -> Self:
        """`r` has the probabilities of each row's states, under q."""
        own, shared = sums.split(data)
        own = jax.device_get(own)
        numbers = np.hstack([x.reshape(len(x), -1) for x in own], dtype=float)
        numbers = np.nan_to_num(numbers, posinf=0, neginf=0)
        rows, counts = distinct(numbers)
        whole = Weighted(rows, counts.astype(float), np.zeros((len(rows), r.shape[1])))
        varied = numbers[rows][:, np.ptp(numbers, axis=0) > 0]
        columns = varied[:, distinct(varied.T)[0]]
        sample = calibrated(columns, whole.w, r[rows], rng)
        return cls(
            sums, own, shared, params, sample._replace(rows=rows[sample.rows]), whole
        )

    @property
    def watched(self) -> np.ndarray:
        """The rows whose probabilities are returned."""
        return self.sample.chunks()[0].rows

    def work(self, draw: Values) -> float:
        """Of one draw."""
        traced = jax.make_jaxpr(self.sums.of_chunk)
        chunks = self.sample.chunks()
        equations = traced(*self.arguments(chunks[0]), draw).eqns
        return len(chunks) * sum(map(work, equations))

    def arguments(self, chunk: Weighted) -> tuple:
        return (
            [x[chunk.rows] for x in self.own],
            self.shared,
            self.params,
            chunk.w,
            chunk.c,
        )

    def total(self, rows: Weighted, draws: Values) -> tuple[np.ndarray, np.ndarray]:
        """The log density at each draw, and the first rows' probabilities there."""
        count = len(jax.tree.leaves(draws)[0])
        parts = [
            jax.device_put(jax.tree.map(lambda x, at=at: x[at], draws))
            for at in np.arange(count).reshape(-1, DRAWS)
        ]
        total, first = np.zeros(count), None
        for chunk in rows.chunks():
            arguments = jax.device_put(self.arguments(chunk))
            found = [self.sums.at_draws(*arguments, part) for part in parts]
            total += np.concatenate([x for x, _ in found])
            first = np.concatenate([x for _, x in found]) if first is None else first
        return total, np.asarray(first)

    def errors(self, draws: Values) -> np.ndarray:
        """What the sample's log density lacks of that of all rows."""
        return self.total(self.whole, draws)[0] - self.total(self.sample, draws)[0]


def distinct(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The place of one of each kind of row, and how many are like it."""
    x = np.ascontiguousarray(x)
    keys = x.view(f"V{x.itemsize * x.shape[1]}").ravel()
    return np.unique(keys, return_index=True, return_counts=True)[1:]


def calibrated(
    x: np.ndarray, counts: np.ndarray, r: np.ndarray, rng: np.random.Generator
) -> Weighted:
    """Sample rows, and match each state's sums of 1, x and the products of two x."""
    pairs = np.triu_indices(x.shape[1] + 1)
    if len(pairs[0]) > MOST_STATISTICS:
        kept = (pairs[0] == 0) | (pairs[0] == pairs[1])
        pairs = pairs[0][kept], pairs[1][kept]
    members, doubt = counts[:, None] * r, np.sqrt(np.maximum(1 - r.max(axis=1), 0))
    wanted = SPARE * len(pairs[0])
    odds = members @ (wanted / np.maximum(members.sum(axis=0), wanted))
    odds += UNCERTAIN * counts * doubt / max(counts @ doubt, 1)
    if len(x) < UNCERTAIN + wanted * r.shape[1]:
        odds[:] = 1
    (rows,) = np.nonzero(rng.uniform(size=len(x)) < odds)
    rows = rows[np.argsort(-doubt[rows])]
    w = counts[rows] / np.minimum(odds[rows], 1)
    c = np.zeros((len(rows), r.shape[1]))
    for state, (mass, held) in enumerate(zip(members.T, w * r[rows].T, strict=True)):
        if mass.sum() < EMPTY:
            continue
        white = with_ones(standardised(x, mass))
        statistics = white[rows][:, pairs[0]] * white[rows][:, pairs[1]]
        lacking = ((white.T * mass) @ white)[pairs] - held @ statistics
        gram = (statistics.T * held) @ statistics
        c[:, state] = held * (statistics @ np.linalg.lstsq(gram, lacking)[0])
    return Weighted(rows, w, c)


def standardised(x: np.ndarray, mass: np.ndarray) -> np.ndarray:
    """By the rows of one state. A column that hardly varies there keeps its scale."""
    share = mass / max(mass.sum(), 1)
    centred = x - share @ x
    return centred / np.sqrt(share @ centred**2 + 1e-12 * x.var(axis=0))


def with_ones(x: np.ndarray) -> np.ndarray:
    return np.column_stack([np.ones(len(x)), x])
