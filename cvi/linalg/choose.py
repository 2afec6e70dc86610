"""Chooses the cheapest structure for a sparsity pattern, on the host."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from scipy import sparse

from cvi.linalg.arrow import Arrow, arrow_cost
from cvi.linalg.dense import Dense
from cvi.linalg.dual import Dual, is_diagonal
from cvi.linalg.interface import Structure
from cvi.linalg.ordering import coupling_graph, label_groupings, layouts
from cvi.linalg.rows import Pattern
from cvi.linalg.sparse.elimination import Elimination
from cvi.linalg.sparse.structure import Sparse
from cvi.linalg.sparse.supernodes import MOVE, PER_LATENT
from cvi.linalg.thinned import Groupings, Thinned
from cvi.linalg.updated import Updated, is_wide

SMALL = 48  # Up to this size a dense factor is cheap, and it compiles fastest.
TINY = 16  # The same, against a diagonal.
WIDE_FIELD = 128  # The same, against the longer program that keeps wide rows apart.
# The side of the largest dense matrix, whole or a border: 72 MB, and 10¹⁰ flops.
MAX_DENSE_SIDE = 3000
MAX_COST = 1e11  # The flops of one factorisation, which a fit repeats at each θ.
MAX_FACTOR_ENTRIES = 50_000_000  # In one array of a structured factorisation: 400 MB.
# A row with more sparse entries than this sends all of its latents to the border,
# since the pairs that it couples grow as the square of its width.
_WIDE = 256
HOST = 1e7  # The flops that fit in the time of a factorisation's calls to the host.


def choose_structure(patterns: Sequence[Pattern], size: int) -> Structure | None:
    """The cheapest structure that holds every pattern, or else one that drops some.

    None if all are too costly.
    """
    return (
        _lossless(patterns, size)
        or _updated(patterns, size, _thinned)
        or _thinned(patterns, size)
    )


def _lossless(patterns: Sequence[Pattern], size: int) -> Structure | None:
    diagonal = patterns and all(
        not p.columns and p.index.shape[1] <= 1 for p in patterns
    )
    if size <= (TINY if diagonal else SMALL):
        return Dense(size)
    best = Dense(size) if size <= MAX_DENSE_SIDE else None
    # Dense compiles fastest, so another structure must at least halve its cost.
    budget = best.cost / 2 if best else MAX_COST
    dual = _dual(patterns, size)
    if dual and dual.cost < budget:
        best, budget = dual, dual.cost
    updated = _updated(patterns, size, _lossless) if size > WIDE_FIELD else None
    if updated and updated.cost < budget:
        best, budget = updated, updated.cost
    best = _arrow(patterns, size, budget) or best
    # Compiled structures serve chains better, so the host's must halve their cost too.
    budget = best.cost / 2 if best else MAX_COST
    return _sparse(patterns, size, budget) or best


def _updated(
    patterns: Sequence[Pattern], size: int, choose: Callable[..., Structure | None]
) -> Updated | None:
    """The best structure for the narrow rows, if there are wide ones as well."""
    wide, narrow = ([p for p in patterns if is_wide(p) == x] for x in (True, False))
    rank = sum(len(p.index) for p in wide)
    if not (wide and narrow) or rank * size > MAX_FACTOR_ENTRIES / 10:
        return None
    inner = choose(narrow, size)
    return Updated(inner, _pins(wide, narrow, size), size) if inner else None


def _pins(wide: Sequence[Pattern], narrow: Sequence[Pattern], size: int) -> np.ndarray:
    """For each wide row, the latent in it that the fewest other rows hold."""
    held, pins = np.zeros(size), []
    for p in narrow:
        held += np.bincount(p.index[p.index >= 0], minlength=size)
        held[list(p.columns)] += len(p.index)
    for p in wide:
        for index in p.index:
            inside = _mask(index, size) | _mask(p.columns, size)
            pins.append(np.where(inside, held, np.inf).argmin())
            held[pins[-1]] = np.inf
    return np.array(pins, np.int32)


def _sparse(patterns: Sequence[Pattern], size: int, budget: float) -> Sparse | None:
    """The general structure, if it costs less than the budget."""
    columns = _columns(patterns)
    indices = [p.index for p in patterns if p.index.shape[1] > 1]
    least = size * (PER_LATENT + MOVE * len(columns) ** 2 / 2)
    pairs = sum(index.size * index.shape[1] for index in indices)
    if max(least, HOST) >= budget or pairs > MAX_FACTOR_ENTRIES:
        return None
    elimination = Elimination.of(coupling_graph(indices, size), columns)
    return Sparse(elimination) if elimination.cost < budget else None


def _thinned(patterns: Sequence[Pattern], size: int) -> Thinned | None:
    """Independent groupings, if there are several, and each alone is affordable."""
    columns, indices = _columns(patterns), [p.index for p in patterns if p.index.size]
    longest = max(size, *(len(p.index) for p in patterns))
    pairs = sum(index.size * index.shape[1] for index in indices)
    if max(longest * len(columns), pairs) > MAX_FACTOR_ENTRIES:
        return None
    masks = [_mask(x, size) for index in indices if index.shape[1] > 1 for x in index.T]
    label = label_groupings(coupling_graph(indices, size), masks, _mask(columns, size))
    if (count := int(label.max()) + 1) < 2:
        return None
    parts = [
        Pattern((), np.where(label[index] == grouping, index, -1), False)
        for index in indices
        for grouping in range(count)
    ]
    if not (inner := _lossless(parts, size)) or isinstance(inner, Updated):
        return None
    thinned = Thinned(Groupings(label, count, columns), inner)
    return thinned if thinned.cost < MAX_COST else None


def _columns(patterns: Sequence[Pattern]) -> tuple[int, ...]:
    return tuple(sorted({column for p in patterns for column in p.columns}))


def _dual(patterns: Sequence[Pattern], size: int) -> Dual | None:
    """The dual form, if priors alone make up the diagonal and cover every latent."""
    if any(p.bundled for p in patterns):
        return None
    diagonal = [p for p in patterns if is_diagonal(p.columns, p.index.shape[1])]
    rank = sum(len(p.index) for p in patterns) - sum(len(p.index) for p in diagonal)
    if not 0 < rank * size <= MAX_FACTOR_ENTRIES or not all(p.prior for p in diagonal):
        return None
    covered = np.zeros(size, bool)
    for pattern in diagonal:
        covered |= _mask(pattern.index, size) | _mask(pattern.columns, size)
    return Dual(size, rank) if covered.all() else None


def _arrow(patterns: Sequence[Pattern], size: int, budget: float) -> Arrow | None:
    """The cheapest arrow below the budget, searched in order of a bound on cost."""
    columns = _columns(patterns)
    forced, indices = _mask(columns, size), []
    for index in (p.index for p in patterns if p.index.shape[1] > 1):
        if index.size * index.shape[1] > 4 * MAX_FACTOR_ENTRIES:
            return None
        if index.shape[1] > _WIDE:
            wide = np.sum(index >= 0, axis=1) > _WIDE
            forced |= _mask(index[wide], size)
            index = index[~wide]
        indices.append(index)
    if not _fits(forced):
        return None
    graph = coupling_graph(indices, size)
    borders = {b.tobytes(): b for b in _borders(graph, indices, forced) if _fits(b)}
    bounded = [(_least_cost(graph, border), border) for border in borders.values()]
    best = None
    for bound, border in sorted(bounded, key=lambda pair: pair[0]):
        if bound >= budget:
            break
        for layout in layouts(graph, border, columns, budget):
            if layout.core * (layout.width + layout.border) <= MAX_FACTOR_ENTRIES:
                best = min(best or Arrow(layout), Arrow(layout), key=lambda a: a.cost)
                budget = best.cost
    return best


def _borders(
    graph: sparse.csr_array, indices: list[np.ndarray], forced: np.ndarray
) -> Iterator[np.ndarray]:
    """Candidate borders: the smallest groupings, or the latents of highest degree.

    A grouping is the set of latents in one column of a term's index.
    """
    yield forced
    groupings = [_mask(column, len(forced)) for index in indices for column in index.T]
    border = forced
    for grouping in sorted(groupings, key=np.count_nonzero):
        border = border | grouping
        yield border
    degree = _core_degrees(graph, forced)
    threshold = degree.max()
    while (threshold := threshold * 2 // 3) > 0:
        yield forced | (degree > threshold)


def _least_cost(graph: sparse.csr_array, border: np.ndarray) -> float:
    """A bound on cost: a latent's neighbours fill at most one block, or three."""
    degree, size = int(_core_degrees(graph, border).max()), int(border.sum())
    core, width = len(border) - size, degree // 3 + 1
    return min(
        arrow_cost(core / (degree + 1), degree + 1, False, size),
        # Wider blocks mean fewer sequential steps, so leave those steps out.
        arrow_cost(core / width, width, False, size) + 5 * core * width**2,
    )


def _core_degrees(graph: sparse.csr_array, border: np.ndarray) -> np.ndarray:
    """How many other latents of the core each one is coupled to."""
    core = (~border).astype(np.int32)
    return np.maximum(graph @ core - 1, 0) * core


def _fits(border: np.ndarray) -> bool:
    size = int(np.count_nonzero(border))
    return size <= min(
        MAX_DENSE_SIDE, len(border) - 1, MAX_FACTOR_ENTRIES // len(border)
    )


def _mask(index: np.ndarray | tuple[int, ...], size: int) -> np.ndarray:
    mask = np.zeros(size + 1, bool)  # padding marks the spare last entry
    mask[np.asarray(index, int)] = True
    return mask[:size]
