"""Number the entries of the labels, and follow them to where they are first used."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpyro.distributions import constraints

from cvi.graph.analyse.selection import moved
from cvi.graph.entries import on_host
from cvi.graph.expression import Equation, Known, Node, ancestry_until
from cvi.graph.host import compute
from cvi.graph.model import Latent
from cvi.graph.supports import bounds_of, unwrapped


class Unsummable(Exception):
    """Why some labels cannot be summed out."""


def states_of(latent: Latent, known: Known) -> range:
    """The values that any entry of a discrete latent can take."""
    support = unwrapped(latent.support)
    if type(support) is type(constraints.boolean):
        return range(2)
    if not isinstance(support, constraints.integer_interval) or latent.bounds:
        raise Unsummable(f"the states of {latent.name!r} are no fixed, finite range")
    ends = [compute([x], known)[0] for x in bounds_of(support) or ()]
    return range(int(ends[0].min()), int(ends[1].max()) + 1)


@dataclass(frozen=True)
class Entries:
    """The entries of some labels, numbered one site after another."""

    sites: tuple[Latent, ...]
    states: tuple[range, ...]  # By site.

    @cached_property
    def starts(self) -> np.ndarray:
        return np.array([0, *itertools.accumulate(x.node.size for x in self.sites)])

    @property
    def size(self) -> int:
        return int(self.starts[-1])

    @cached_property
    def site(self) -> np.ndarray:
        """By entry, the place of its site."""
        return np.repeat(np.arange(len(self.sites)), np.diff(self.starts))

    @cached_property
    def count(self) -> np.ndarray:
        """By entry, its number of states."""
        return np.array(list(map(len, self.states)))[self.site]

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(x.name for x in self.sites)


class Copy(NamedTuple):
    """An array that only rearranges labels, such as a chain's previous states."""

    codes: np.ndarray  # An entry's number, or −1 − k where the data give state k.
    states: range


def find_copies(rows: Node, entries: Entries, known: Known) -> dict[Node, Copy]:
    """The copies that a density computes with, through which alone it reads labels."""
    found = {
        x.node: Copy(start + np.arange(x.node.size).reshape(x.shape), states)
        for x, states, start in zip(
            entries.sites, entries.states, entries.starts, strict=False
        )
        if x.name in rows.unknowns
    }
    used = [rows]
    for e in ancestry_until([rows], lambda x: x.unknowns.isdisjoint(entries.names)):
        if copies := copied(e, found, known):
            found.update(zip(e.outputs, copies, strict=True))
        else:
            used += e.inputs
    return {x: found[x] for x in map(unspread, filter(found.__contains__, used))}


def unspread(node: Node) -> Node:
    """A copy before any axes were added to it or dropped, as the rules read it."""

    def lengths(x: Node) -> list[int]:
        return [length for length in x.shape if length > 1]

    while e := node.equation:
        reshaped = e.name in ("reshape", "squeeze") and lengths(node) == lengths(
            e.inputs[0]
        )
        if not (reshaped or e.name == "broadcast_in_dim"):
            break
        node = e.inputs[0]
    return node


def copied(
    equation: Equation, found: Mapping[Node, Copy], known: Known
) -> list[Copy] | None:
    """The results, if they hold nothing but labels and states that the data give."""
    inputs = equation.inputs
    # A mask would cut chains into pieces of many lengths.
    places = moved(equation) if equation.name != "select_n" else []
    labels = [i for i, node in enumerate(inputs) if node.unknowns]
    if not all(i in places and inputs[i] in found for i in labels):
        return None
    states, *others = {found[inputs[i]].states for i in labels}
    if others:
        return None

    def coded(place: int) -> np.ndarray:
        if place in labels:
            return found[inputs[place]].codes.astype(float)
        [x] = compute([inputs[place]], known)
        if place not in places:
            return x
        return np.where(np.isin(x, states), states.start - 1.0 - x, np.nan)

    results = on_host(equation, [coded(place) for place in range(len(inputs))])
    if not all(np.all(x >= -len(states)) for x in results):
        return None
    return [Copy(x.astype(int), states) for x in results]


def distinct(columns: Sequence[np.ndarray]) -> tuple[list[int], list[int]]:
    """The places of the first of each kind of array, and the kind of each."""
    firsts = [
        next(i for i, y in enumerate(columns) if np.array_equal(x, y)) for x in columns
    ]
    kept = sorted(set(firsts))
    return kept, [kept.index(first) for first in firsts]
