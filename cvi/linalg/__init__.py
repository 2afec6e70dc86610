"""Gaussian precision structures behind one interface."""

from cvi.linalg.choose import (
    MAX_BORDER,
    MAX_COST,
    MAX_DENSE,
    MAX_ENTRIES,
    SMALL,
    Pattern,
    choose_structure,
)
from cvi.linalg.dense import Dense
from cvi.linalg.interface import Factor, Structure
from cvi.linalg.rows import Rows

__all__ = [
    "MAX_BORDER",
    "MAX_COST",
    "MAX_DENSE",
    "MAX_ENTRIES",
    "SMALL",
    "Dense",
    "Factor",
    "Pattern",
    "Rows",
    "Structure",
    "choose_structure",
]
