"""The result of a run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from numpyro.distributions import Distribution

from cvi.graph.arguments import Arguments
from cvi.graph.model import Data, Model
from cvi.guide.posterior import Posterior, generator
from cvi.plan.table import Table
from cvi.results.verdict import Diagnostics


class Source(NamedTuple):
    """What was fitted."""

    function: Callable[..., Any]
    arguments: Arguments
    model: Model
    data: Data


class History(NamedTuple):
    """The ELBO and the step size at each step of each start."""

    elbos: list[np.ndarray]
    rates: list[np.ndarray]
    kept: int


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """A fitted posterior."""

    _posterior: Posterior
    elbo: float
    converged: bool
    diagnostics: Diagnostics
    plan: Table
    _history: History
    _source: Source

    @property
    def elbo_trace(self) -> np.ndarray:
        return self._history.elbos[self._history.kept]

    @property
    def num_steps(self) -> int:
        return len(self.elbo_trace)

    def sample(self, rng_key: Array, num_samples: int = 1000) -> dict[str, np.ndarray]:
        with jax.enable_x64(True):
            return self._posterior.sample(generator(rng_key), num_samples)

    def marginal(self, site: str) -> Distribution:
        with jax.enable_x64(True):
            for part in self._posterior.parts:
                if site in part.sites and (found := part.marginal(site)) is not None:
                    return found
        raise ValueError(f"{site!r} has no marginal in closed form; use Fit.sample.")
