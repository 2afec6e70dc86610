"""Gaussian precision structures behind one interface."""

from cvi.linalg.choose import SMALL, choose_structure
from cvi.linalg.dense import Dense
from cvi.linalg.interface import PrecisionFactor, Structure
from cvi.linalg.rows import Pattern, Rows

__all__ = [
    "SMALL",
    "Dense",
    "Pattern",
    "PrecisionFactor",
    "Rows",
    "Structure",
    "choose_structure",
]
