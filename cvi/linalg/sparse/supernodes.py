"""Orders latents to limit fill, and groups the factor's columns into dense panels."""

from typing import NamedTuple

import numpy as np
import pymetis
from scipy import sparse

HUB = 10  # A latent with this many times √n neighbours goes last, as in AMD.
# The zeros that a merged panel may hold: a few, and a share of its front.
FREE_ZEROS, ZERO_SHARE = 32, 0.15
# In flops at LAPACK's speed: to move one entry of an update, and to handle one latent.
MOVE, PER_LATENT = 100, 2000


class Supernode(NamedTuple):
    """Columns of the factor that have the same rows below them. Both are ranks."""

    own: list[int]
    below: set[int]
    level: int  # Its height in the elimination tree.
    zeros: int  # Those that it stores as if they were not.


def panel_cost(width: int, height: int) -> float:
    """Of its part in a factorisation and the selected inverse."""
    flops = width * (width**2 + 4 * width * height + 3 * height**2)
    moved = height**2 + width * (width + height)
    return flops / 3 + MOVE * moved / 2 + PER_LATENT * width


def fill_reducing_order(graph: sparse.csr_array, last: np.ndarray) -> np.ndarray:
    """Nested dissection by METIS; then the hubs, and the latents marked as `last`."""
    last = last | (np.diff(graph.indptr) > HUB * np.sqrt(len(last)))
    core = np.flatnonzero(~last)
    edges = sparse.triu(graph[core][:, core], 1)
    if edges.nnz:
        edges = sparse.csr_array(edges + edges.T)
        adjacency = pymetis.CSRAdjacency(edges.indptr, edges.indices)
        core = core[np.asarray(pymetis.nested_dissection(adjacency=adjacency)[0])]
    return np.concatenate([core, np.flatnonzero(last)]).astype(np.int32)


def find_supernodes(upper: sparse.csr_array, budget: float) -> list[Supernode] | None:
    """Eliminate each latent in turn; None once the factor is sure to exceed the budget.

    A latent's neighbours become a clique, which the earliest of them inherits.
    """
    starts, later = upper.indptr.tolist(), upper.indices.tolist()
    children: dict[int, list[Supernode]] = {}
    finished = []
    for rank in range(len(starts) - 1):
        waiting = children.pop(rank, [])
        below = set(later[starts[rank] : starts[rank + 1]])
        below.update(*(child.below for child in waiting))
        below.discard(rank)
        budget -= len(below) ** 2
        if budget < len(below) ** 3 / 3:
            return None
        node = _absorb(rank, below, waiting, finished)
        (children.setdefault(min(below), []) if below else finished).append(node)
    return finished


def _absorb(
    rank: int, below: set[int], children: list[Supernode], finished: list[Supernode]
) -> Supernode:
    """Merge a column with the children for which zeros cost less than an update.

    The other children are finished.
    """
    own, level, zeros = [rank], 0, 0
    for child in sorted(children, key=lambda x: (-len(x.below), -len(x.own))):
        front, height = len(own) + len(below), len(child.below)
        added = len(child.own) * (front - height)
        total = zeros + child.zeros + added
        pays = (added - FREE_ZEROS) * (front + height + MOVE) < MOVE * height**2 / 2
        allowed = FREE_ZEROS + ZERO_SHARE * (front + len(child.own)) ** 2 / 2
        if pays and total <= allowed:
            own, level, zeros = child.own + own, max(level, child.level), total
        else:
            finished.append(child)
            level = max(level, child.level + 1)
    return Supernode(own, below, level, zeros)
