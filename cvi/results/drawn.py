"""Draws of a fit's latents, and what the model computes from them."""

import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np

from cvi.graph.model import Data, Model, Values
from cvi.posterior.part import Draws
from cvi.posterior.posterior import Posterior
from cvi.results.outline import DETERMINISTIC, LATENT, requested, with_role
from cvi.results.source import Source
from cvi.results.vectorise import for_each


@dataclass(frozen=True)
class Drawn:
    """n draws of the latents, with the generator that any further draws go on from."""

    source: Source
    params: Values
    latents: Draws
    rng: np.random.Generator
    n: int

    @classmethod
    def of(
        cls, posterior: Posterior, source: Source, rng: np.random.Generator, n: int
    ) -> Self:
        if not isinstance(n, numbers.Integral) or n < 1:
            raise ValueError(f"num_samples must be a positive integer, not {n!r}.")
        return cls(source, posterior.params, posterior.sample(rng, n), rng, n)

    def sites(self, return_sites: Iterable[str] | None) -> Draws:
        """Add the deterministic sites, and keep what was asked for in model order."""
        source, model, found = self.source, self.source.model, self.latents
        if model and not model.deterministic:
            return {n: found[n] for n in requested(model.latents, return_sites)}
        available = with_role(source.record.outline, LATENT, DETERMINISTIC)
        names = requested(available, return_sites)
        nodes = {
            name: x
            for name, x in (model.deterministic if model else {}).items()
            if name in names and source.can_compute(x)
        }
        if nodes:
            found = found | self.compute(nodes, noisy=True)
        if return_sites is not None and (gone := [x for x in names if x not in found]):
            raise ValueError(
                f"{gone[0]!r} needs the training data, which a loaded fit lacks. Use "
                "Fit.predict with the model's arguments."
            )
        return {name: found[name] for name in names if name in found}

    def compute(self, nodes: Any, noisy: bool = False) -> Any:
        """Evaluate a pytree of the model's nodes at each draw.

        If `noisy`, what a deterministic site draws for itself is new for each draw.
        """
        assert self.source.model
        model: Model = self.source.model
        needed = frozenset().union(*(x.unknowns for x in jax.tree.leaves(nodes)))

        def one(draw: tuple[Values, Any], fixed: tuple[Data, Values]) -> Any:
            cast = {
                name: x.astype(model.latents[name].node.aval.dtype)
                for name, x in draw[0].items()
            }
            seed = {} if draw[1] is None else {model.seed: draw[1]}
            return model.evaluate(nodes, fixed[0], {**fixed[1], **cast}, seed)

        draws, seeds = {n: x for n, x in self.latents.items() if n in needed}, None
        if noisy and model.random:
            seeds = self.rng.integers(2**32, size=self.n, dtype="u4")
        fixed = list(self.source.data), dict(self.params)
        return for_each(one, (draws, seeds), fixed, self.n, self.source.memo)
