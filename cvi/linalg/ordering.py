"""Orders latents so that their couplings fall in blocks or a band, on the host."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from cvi.linalg.arrow import arrow_cost
from cvi.linalg.layout import Layout


def coupling_graph(indices: list[np.ndarray], size: int) -> sparse.csr_array:
    """Which latents share a row; a latent in any row is its own neighbour."""
    graph = sparse.csr_array((size, size), dtype=bool)
    for index in indices:
        real = (index >= 0).ravel()
        starts = np.arange(len(index) + 1, dtype=np.int32) * index.shape[1]
        latents = np.maximum(index.ravel(), 0, dtype=np.int32)
        incidence = sparse.csr_array((real, latents, starts), (len(index), size))
        incidence.eliminate_zeros()
        product = incidence.T.tocsr() @ incidence
        graph = graph + product if graph.nnz else product
    return graph


def label_groupings(
    graph: sparse.csr_array, masks: list[np.ndarray], border: np.ndarray
) -> np.ndarray:
    """Merge sets of latents, unless they cross: then one component would hold most.

    The border's label is −1.
    """

    def largest(mask: np.ndarray) -> int:
        component = csgraph.connected_components(graph[mask][:, mask], False)[1]
        return int(np.bincount(component).max())

    def crosses(a: np.ndarray, b: np.ndarray) -> bool:
        apart = max(largest(a) + largest(b), np.count_nonzero(a | b) / 2)
        return bool(largest(a | b) > apart)

    label, count = np.full(len(border), -1, np.int32), 0
    for mask in sorted(masks, key=np.count_nonzero, reverse=True):
        if (new := mask & (label < 0) & ~border).any():
            fitting = (x for x in range(count) if not crosses(label == x, new))
            label[new] = chosen = next(fitting, count)
            count = max(count, chosen + 1)
    return np.where(border, -1, np.maximum(label, 0))


def layouts(
    graph: sparse.csr_array, border: np.ndarray, columns: tuple[int, ...], budget: float
) -> Iterator[Layout]:
    """The block and band layouts around this border that cost less than the budget."""
    core, edge = np.flatnonzero(~border), np.flatnonzero(border)
    edge = np.concatenate([columns, np.setdiff1d(edge, columns)]).astype(int)
    graph = graph[core][:, core] if len(edge) else graph
    for banded, arrange in ((False, _blocks), (True, _band)):
        slots, width = arrange(graph)
        count = int(slots.max()) // width + 1
        cost = arrow_cost(count, width, banded, len(edge))
        if cost < budget:
            budget, end = cost, count * width + len(edge)
            slot, latent = np.empty(len(border), np.int32), np.full(end, -1, np.int32)
            slot[core], slot[edge] = slots, np.arange(end - len(edge), end)
            latent[slot] = np.arange(len(border))
            yield Layout(slot, latent, count, width, banded, columns)
        if width == 1:
            return


def _blocks(graph: sparse.csr_array) -> tuple[np.ndarray, int]:
    """Slots that give each connected component a block as wide as the largest."""
    # In a symmetric graph strong components are the same, and need no transpose.
    count, component = csgraph.connected_components(graph, connection="strong")
    sizes = np.bincount(component)
    width = int(sizes.max())
    order = np.argsort(component, kind="stable")
    gaps = np.arange(count) * width - (np.cumsum(sizes) - sizes)
    return _ranks(order) + gaps[component], width


def _band(graph: sparse.csr_array) -> tuple[np.ndarray, int]:
    """Slots and a block width that make the graph block-tridiagonal."""
    row, column = graph.tocoo().coords
    given = np.arange(graph.shape[0], dtype=np.int32)
    width = _tridiagonal_width(row, column)
    if 3 * (width - 1) < np.diff(graph.indptr).max():  # no order is narrower
        return given, width
    slots = _ranks(csgraph.reverse_cuthill_mckee(graph, symmetric_mode=True))
    narrowed = _tridiagonal_width(slots[row], slots[column])
    return (slots, narrowed) if narrowed < width else (given, width)


def _tridiagonal_width(row: np.ndarray, column: np.ndarray) -> int:
    """The bandwidth, or about half of it where the entries line up in blocks."""
    bandwidth = int(np.max(row - column, initial=1))
    half = bandwidth // 2 + 1
    aligned = half < bandwidth and np.all(row // half - column // half <= 1)
    return half if aligned else bandwidth


def _ranks(order: np.ndarray) -> np.ndarray:
    ranks = np.empty(len(order), np.int32)
    ranks[order] = np.arange(len(order))
    return ranks
