"""Challenge the best start of a mixture, with starts from other labels for its rows."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from scipy.sparse.csgraph import connected_components

from cvi.blocks.block import Q
from cvi.blocks.clusters import regrouped
from cvi.blocks.family import FamilyBlock
from cvi.blocks.relabel import aligned, matching, mixture_labels
from cvi.blocks.starts import AT_RANDOM
from cvi.devices.sharded import fetch
from cvi.engine.climb import Climb
from cvi.engine.search import TIE, Search

MOST_REGROUPINGS = 3  # Each may mend many clusters at once.


def challenge(search: Search) -> None:
    """Two starts may well agree on merging two clusters, or on a poor labelling."""
    for block in mixture_labels(search.engine.blocks):
        if block.starter.measured:
            regroup(search, block)
            relabel(search, block)


def regroup(search: Search, block: FamilyBlock) -> None:
    """Split what looks like two clusters, for as long as the ELBO gains by it."""
    points = block.starter.points(search.inputs.data)
    for _ in range(MOST_REGROUPINGS):
        height, labels = search.best.elbo, likeliest(search, block)
        other = regrouped(points, labels, block.form.num_points)
        if np.array_equal(labels, other):
            return
        attempt(search, block, other)
        if search.best.elbo < height + TIE:
            return


def relabel(search: Search, block: FamilyBlock) -> None:
    """Shift every label by one. If the priors mind that, try each swap of two."""
    states = np.arange(block.form.num_points)
    if not (search.best.converged and search.confirmed()):
        return
    best, labels = search.best, likeliest(search, block)
    if not classes(search, block).any():
        return
    if search.tie(best, attempt(search, block, np.roll(states, 1)[labels])):
        return
    for a, b in itertools.combinations(states, 2) if len(states) > 2 else ():
        kinds = classes(search, block)
        if kinds[a] != kinds[b] and search.confirmed():
            swapped = np.where(labels == a, b, np.where(labels == b, a, labels))
            attempt(search, block, swapped)


def likeliest(search: Search, block: FamilyBlock) -> np.ndarray:
    return block.form.logits(fetch(search.best.state.q[block.name])).argmax(axis=1)


def attempt(search: Search, block: FamilyBlock, labels: np.ndarray) -> Climb:
    q = search.start(AT_RANDOM)
    return search.attempt({**q, block.name: block.starter.at(labels)})


def twins(search: Search) -> list[Q]:
    """The q of the best start, and of those that differ at most in their labels."""
    best = search.best
    others = [x for x in search.climbs if x is not best and search.agree(x, best)]
    return fetch([climb.state.q for climb in (best, *others)])


def classes(search: Search, block: FamilyBlock) -> np.ndarray:
    """By component. Some start has exchanged those of one class at no loss."""
    best, *others = twins(search)
    joined = np.eye(block.form.num_points)
    for other in others:
        joined[np.arange(len(joined)), matching(block, best, other)] = 1
    return connected_components(joined, directed=False)[1]


def relabellings(
    search: Search, blocks: Sequence[FamilyBlock]
) -> tuple[tuple[str, ...], float]:
    """The sites that starts have relabelled, and the log count of labellings."""
    if not (labels := mixture_labels(blocks)):
        return (), 0.0
    best, *others = twins(search)
    pairs = [(other, aligned(blocks, best, other)) for other in others]
    moved = (x for x in blocks if any(a[x.name] is not b[x.name] for a, b in pairs))
    sizes = [n for block in labels for n in np.bincount(classes(search, block))]
    count = sum(math.lgamma(n + 1) for n in sizes)
    return tuple(site for block in moved for site in block.sites), count
