"""Chooses the cheapest structure for a sparsity pattern, on the host."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cvi.linalg.dense import Dense
from cvi.linalg.interface import Structure

SMALL = 48
MAX_DENSE = 3000
MAX_BORDER = 3000


class Pattern(NamedTuple):
    """Where one term's `Rows` may be nonzero, and whether it is a latent's prior."""

    columns: tuple[int, ...]
    index: np.ndarray
    prior: bool


def choose_structure(patterns: Sequence[Pattern], size: int) -> Structure | None:
    """The cheapest structure that holds every pattern; None if all are too costly."""
    return Dense(size) if size <= MAX_DENSE else None
