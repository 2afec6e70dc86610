"""Conjugate-computation variational inference for NumPyro."""

from cvi import families
from cvi.infer.cvi import CVI, explain
from cvi.results.fit import Fit

__all__ = ["CVI", "Fit", "explain", "families"]
