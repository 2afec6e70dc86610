"""Renumber the states of labels, and with them the components of the other blocks."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import softmax

from cvi import families
from cvi.blocks.block import Block, Q
from cvi.blocks.family import FamilyBlock
from cvi.messages.beliefs import Form


def mixture_labels(blocks: Sequence[Block]) -> list[FamilyBlock]:
    """The discrete blocks of a mean field that have more elements than states."""
    return [
        x
        for x in blocks
        if isinstance(x, FamilyBlock)
        and x.creeps
        and x.form.discrete
        and np.prod(x.form.shape) > x.form.num_points
    ]


def responsibilities(form: Form, eta: np.ndarray) -> np.ndarray:
    return softmax(form.logits(eta), axis=1)


def renumbered(form: Form, eta: np.ndarray, order: np.ndarray) -> Iterator[np.ndarray]:
    """η with each choice of its axes of components put in this order."""
    count = len(order)
    if form.discrete and form.num_points == count:
        yield form.of_logits(form.logits(eta)[:, order])
    weights = type(form.family) in (families.Beta, families.Dirichlet)
    axes = [a for a in range(eta.ndim - (not weights)) if eta.shape[a] == count]
    for size in range(1, len(axes) + 1):
        for chosen in itertools.combinations(axes, size):
            index = [
                order if a in chosen else range(n) for a, n in enumerate(eta.shape)
            ]
            yield eta[np.ix_(*index)]


def matching(block: FamilyBlock, q: Q, other: Q) -> np.ndarray:
    """For each state in q, the state in `other` that holds most of the same rows."""
    ours, theirs = (responsibilities(block.form, x[block.name]) for x in (q, other))
    return linear_sum_assignment(ours.T @ theirs, maximize=True)[1]


def aligned(blocks: Sequence[Block], q: Q, other: Q) -> Q:
    """`other`, with each block renumbered if that brings it nearer to q."""
    orders, found = [matching(x, q, other) for x in mixture_labels(blocks)], dict(other)
    orders = [order for order in orders if np.any(np.diff(order) < 0)]
    for block in blocks:
        if orders and isinstance(block, FamilyBlock) and block.creeps:
            ours, eta = q[block.name], np.asarray(other[block.name])
            options = [
                eta,
                *(x for o in orders for x in renumbered(block.form, eta, o)),
            ]
            found[block.name] = min(options, key=lambda x: block.separation(ours, x))
    return found
