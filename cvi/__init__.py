"""Conjugate-computation variational inference for NumPyro."""

# ArviZ 1 leaves NumPyro to load lazily. If a submodule is imported first, it then
# loads twice, and `numpyro.factor` fails.
import numpyro  # noqa: F401

from cvi import families
from cvi.infer.autoguide import AutoCVI
from cvi.infer.cvi import CVI, explain
from cvi.infer.optimizer import NaturalGradient
from cvi.results.fit import Fit, load

__all__ = ["CVI", "AutoCVI", "Fit", "NaturalGradient", "explain", "families", "load"]
