"""Let the states of a recurrence stand in for the innovations that drive it.

A state of `cumsum(z)` reads every earlier z, but each z = w − previous w reads two
states. So a state takes the place of its pivot: an entry that enters that one step,
with a multiple that is never zero. The change of variables is then triangular.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import Array

from cvi.devices.sharded import is_sharded
from cvi.graph.analyse.addends import Reading, addends_of, possible_zeros
from cvi.graph.analyse.affine import is_affine
from cvi.graph.analyse.recurrences import as_recurrence
from cvi.graph.analyse.rewrite import rebuild
from cvi.graph.entries import FRESH, numbered, pick
from cvi.graph.expression import Known, Node, NodeValue, ancestry, derive, evaluate
from cvi.graph.host import compute
from cvi.graph.model import Data, Model, Values
from cvi.graph.supports import is_real

# Steps at the start that no innovation drives, as in `cumsum(append(0, z))`. Each is
# computed in turn.
MAX_UNDRIVEN = 4


class Chain(NamedTuple):
    """One recurrence."""

    states: Node  # A leaf, with a row for each step.
    step: Node  # What they equal, given the earlier ones.
    pivots: np.ndarray  # The entry that each state replaces, after any undriven steps.
    results: dict[Node, Node]  # Its equation's, and the same from the states.
    multipliers: list[Node]  # Of the data; the pivots need them to have no zero.

    @property
    def undriven(self) -> int:
        return self.states.shape[0] - len(self.pivots) // self.states.shape[1]


class Restated(NamedTuple):
    values: Values
    results: Known | None = None  # Of the recurrences, which need not be run.
    log_jacobian: Array | float = 0.0  # From the coordinates to the latents.


@dataclass(frozen=True, eq=False)
class States:
    """Coordinates of the latents' shapes, which hold states in the place of pivots."""

    model: Model
    sites: tuple[str, ...]
    numbers: dict[Node, np.ndarray]  # Of the sites' entries, then of the states'.
    chains: tuple[Chain, ...]

    def replaces(self, site: str) -> bool:
        own = self.numbers.get(self.model.latents[site].node, ())
        return any(np.isin(chain.pivots, own).any() for chain in self.chains)

    def suits(self, data: Data) -> bool:
        nodes = [node for chain in self.chains for node in chain.multipliers]
        if any(map(is_sharded, data)):  # No process could see all the zeros.
            return not nodes
        found = compute(nodes, dict(zip(self.model.data, data, strict=True)))
        return all(np.all(np.isfinite(x) & (x != 0)) for x in found)

    def restate(self, data: Data, values: Values) -> Restated:
        """`values` hold the coordinates by the names of the sites, beside the rest."""
        known = self.model.known(data, values)
        for chain in self.chains:
            known |= self.opened(chain, known)
        solved, log_jacobian = dict(known), 0.0
        for chain in reversed(self.chains):  # Its states may be a later one's pivots.
            pivots, slopes = self.solve(
                chain, known | {chain.states: solved[chain.states]}
            )
            solved |= self.put(solved, chain.pivots, pivots)
            log_jacobian -= jnp.log(jnp.abs(slopes)).sum()
        results = {k: x for chain in self.chains for k, x in chain.results.items()}
        found = zip(results, evaluate(list(results.values()), solved), strict=True)
        latents = {x: solved[self.model.latents[x].node] for x in self.sites}
        return Restated({**values, **latents}, dict(found), log_jacobian)

    def opened(self, chain: Chain, known: Known) -> dict[Node, NodeValue]:
        """Move a chain's states out of the places of its pivots, and leave zeros."""
        shape, count = chain.states.shape, chain.undriven
        driven = self.take(known, chain.pivots).reshape(-1, shape[1])
        found = self.put(known, chain.pivots, jnp.zeros(driven.size, driven.dtype))
        first = jnp.zeros((count, shape[1]), driven.dtype)
        for _ in range(count):
            states = {chain.states: jnp.concatenate([first, driven])}
            first = evaluate(chain.step, {**known, **found, **states})[:count]
        return found | {chain.states: jnp.concatenate([first, driven])}

    def solve(self, chain: Chain, known: Known) -> tuple[Array, Array]:
        """The pivots that give some states, and the multiple of each in its step."""

        def step(given: Known) -> Array:
            return evaluate(chain.step, {**known, **given})[chain.undriven :].ravel()

        blank = {x: jnp.zeros(x.shape, x.aval.dtype) for x in self.numbers}
        none = jnp.zeros(len(chain.pivots), chain.states.aval.dtype)
        _, slopes = jax.jvp(
            lambda pivots: step(blank | self.put(blank, chain.pivots, pivots)),
            (none,),
            (none + 1,),
        )
        return (
            known[chain.states][chain.undriven :].ravel() - step({})
        ) / slopes, slopes

    def owners(self, entries: np.ndarray) -> dict[Node, tuple[np.ndarray, np.ndarray]]:
        """Which of some entries each leaf holds, and where."""
        found = {}
        for leaf, numbers in self.numbers.items():
            if len(which := np.flatnonzero(np.isin(entries, numbers))):
                found[leaf] = which, entries[which] - numbers.flat[0]
        return found

    def take(self, known: Known, entries: np.ndarray) -> Array:
        owners = self.owners(entries)
        parts = [pick(jnp.ravel(known[x]), at) for x, (_, at) in owners.items()]
        order = np.concatenate([which for which, _ in owners.values()])
        return pick(jnp.concatenate(parts), np.argsort(order))

    def put(self, known: Known, entries: np.ndarray, x: Array) -> dict[Node, Array]:
        found = {}
        for leaf, (which, at) in self.owners(entries).items():
            kept = np.setdiff1d(np.arange(leaf.size), at)
            parts = [pick(jnp.ravel(known[leaf]), kept)] if len(kept) else []
            whole = jnp.concatenate([*parts, pick(x, which)])
            found[leaf] = pick(whole, np.argsort(np.r_[kept, at])).reshape(leaf.shape)
        return found


def find_states(model: Model, names: Sequence[str], least: int) -> States | None:
    """Restate each recurrence that has pivots, and more than `least` states."""
    members, changes, found = frozenset(names), {}, []
    sites = tuple(name for name in names if is_real(model.latents[name].support))
    leaves = [model.latents[name].node for name in sites]
    for equation in ancestry(factor.log_prob for factor in model.factors_of(names)):
        outputs = equation.outputs
        moving = outputs and outputs[0].unknowns & members
        if not moving or sum(node.size for node in outputs) <= least:
            continue
        if not (recurrence := as_recurrence(equation)):
            continue
        if not all(is_affine(node, members) for node in outputs):
            continue
        aval = jax.core.ShapedArray(recurrence.shape, outputs[0].aval.dtype)
        states, operands = (
            Node(aval, outputs[0].unknowns),
            rebuild(equation.inputs, changes),
        )
        step = derive(recurrence.step, states, operands)
        numbers = numbered([*leaves, states])
        reading = addends_of(step, numbers, members)
        # The latents are better pivots than states, and long ones than short.
        ranked = sorted(
            leaves, key=lambda x: (x in [c.states for c, _ in found], -x.size)
        )
        rank = ranks(numbers, ranked, reading, found)
        if states.size > least and (chosen := choose_pivots(model, reading, rank)):
            results = derive(recurrence.results, states, operands)
            results = dict(zip(outputs, results, strict=True))
            found.append((Chain(states, step, chosen[0], results, chosen[1]), reading))
            # What was rebuilt stays valid, since none of it came after this equation.
            changes |= results
            leaves.append(states)
    chains = tuple(chain for chain, _ in found)
    return States(model, sites, numbered(leaves), chains) if chains else None


def ranks(
    numbers: Mapping[Node, np.ndarray],
    ranked: Sequence[Node],
    reading: Reading,
    earlier: Sequence[tuple[Chain, Reading]],
) -> np.ndarray:
    """Each entry's place among the possible pivots; the last is that of no entry."""
    size = sum(leaf.size for leaf in numbers)
    rank, counts = np.full(size + 1, np.inf), reading.counts(size)
    for place, leaf in enumerate(ranked):
        rank[numbers[leaf]] = place
    rank[:-1][counts != 1] = np.inf
    for chain, other in earlier:
        if counts[chain.pivots].any():
            return np.full_like(rank, np.inf)
        taken = other.counts(size) > 0
        taken[numbers[chain.states]] = False
        taken[numbers[chain.states][: chain.undriven]] = True
        rank[:-1][taken] = np.inf
    return rank


def choose_pivots(
    model: Model, reading: Reading, rank: np.ndarray
) -> tuple[np.ndarray, list[Node]] | None:
    """The best pivot of each driven state, and the multipliers that the data give."""
    candidates = []
    for addend in reading.addends:
        zeros = [possible_zeros(model, node) for node in addend.multipliers]
        if None not in zeros:
            candidates.append((addend.entries, [x for own in zeros for x in own or ()]))
    if not candidates:
        return None
    entries = np.stack([entries for entries, _ in candidates])
    entries = np.where(np.isfinite(rank[entries]), entries, FRESH)
    best = rank[entries].argmin(axis=0)
    pivots = np.take_along_axis(entries, best[None], axis=0)[0]
    undriven = np.flatnonzero((pivots == FRESH).any(axis=1)).max(initial=-1) + 1
    if undriven > min(MAX_UNDRIVEN, len(pivots) - 1):
        return None
    needed = [x for index in np.unique(best[undriven:]) for x in candidates[index][1]]
    return pivots[undriven:].ravel(), needed
