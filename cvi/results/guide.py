"""A fit as an ordinary NumPyro guide."""

import warnings
from dataclasses import dataclass
from itertools import count
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from cvi.graph.read.sites import as_executed
from cvi.posterior.posterior import Posterior
from cvi.results.call import Call
from cvi.results.outline import LATENT, PARAM, Outline, with_role
from cvi.results.predict import LEFT_IN, left_in
from cvi.results.source import Source
from cvi.results.vectorise import copies

RETURNED = "Predictive will return them unchanged: pass None in their place."


@dataclass(frozen=True, eq=False)
class FittedGuide:
    """Draws the latents as `Fit.predict` does. It has no density."""

    _posterior: Posterior
    _source: Source

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Array]:
        key = numpyro.prng_key()
        if key is None:
            raise ValueError("Fit.guide needs a key: wrap it in numpyro.handlers.seed.")
        call = Call.checked(self._source, (args, kwargs))
        call.warn(call.outline)
        # The mask is False under `Predictive`.
        if numpyro.get_mask() is False and (observed := left_in(call)):
            warnings.warn(LEFT_IN.format(observed) + RETURNED, stacklevel=2)
        first, second = jax.random.split(key)
        values = self._posterior.draw(first) | copies(self._posterior.params)
        keys = (jax.random.fold_in(second, i) for i in count())
        trace = call.trace(call.arguments, keys, values)

        fitted = with_role(self._source.record.outline, LATENT)
        entries = {
            n: call.outline[n] for n in with_role(call.outline, LATENT) if n in fitted
        }
        # Under a plate's name, these give a model that subsamples all of its rows.
        for plate, size in self._plates(entries).items():
            numpyro.deterministic(plate, jnp.arange(size))
        # `Predictive` hands these on as JAX arrays, which a latent can index.
        for name in with_role(call.outline, PARAM):
            numpyro.deterministic(name, trace[name]["value"])
        values = {
            name: as_executed(trace[name], trace[name]["value"]) for name in entries
        }
        return {
            name: jnp.asarray(
                numpyro.sample(
                    name, dist.Delta(values[name], event_dim=entry.event_dim)
                )
            )
            for name, entry in entries.items()
        }

    def _plates(self, entries: Outline) -> dict[str, int]:
        """The sizes of the plates around some latents."""
        model, sizes = self._source.model, {}
        for name, entry in entries.items():
            for plate in entry.plates:
                sizes[plate] = entry.shape[entry.dims.index(plate)]
                if entry.scanned and model and plate in model.subsamples:
                    raise ValueError(
                        f"{name!r} lies in a subsampled plate inside a scan, where a "
                        "guide cannot give NumPyro all rows. Use Fit.predict."
                    )
        return sizes
