"""Run the model forward from fitted latents, on arguments that may be new."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import handlers

from cvi.graph.check.indices import check_indices
from cvi.graph.model import Values
from cvi.graph.read.arguments import Arguments, named_arrays
from cvi.graph.read.reader import read
from cvi.graph.read.running import Trace, is_latent, run
from cvi.graph.read.sites import Site
from cvi.posterior.part import Draws
from cvi.posterior.resize import resize
from cvi.results.drawn import Drawn
from cvi.results.outline import (
    DETERMINISTIC,
    LATENT,
    OBSERVED,
    PARAM,
    Outline,
    outline_of,
    requested,
    with_arrays,
    with_role,
)
from cvi.results.rows import outdated
from cvi.results.source import Source
from cvi.results.vectorise import copies, for_each

LEFT_IN = "The arguments still hold the observed values of {}. "
REPLACED = (
    "They were replaced by fresh draws, each given the observed values before it. Pass "
    "None in their place to predict without them."
)


@dataclass(frozen=True)
class Call:
    """A call of the model, and the fitted latents that apply to it."""

    function: Callable[..., Any]
    arguments: Arguments
    outline: Outline
    kept: list[str]

    @classmethod
    def checked(cls, source: Source, arguments: Arguments) -> "Call":
        """Compare new arguments with those of the fit."""
        function, record = source.function, source.record
        before, now = record.outline, outline_of(function, arguments)
        for name in with_role(before, PARAM):
            if name in now and now[name].shape != before[name].shape:
                raise ValueError(
                    f"The param {name!r} was fitted with shape {before[name].shape} "
                    f"and now has shape {now[name].shape}. It has no prior to draw "
                    "from, so keep its size."
                )
        arrays = named_arrays(function, arguments)
        if not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(arguments)):
            with jax.core.eval_context():
                reading = read(function, *arguments)
                check_indices(reading.build(), copies(list(reading.data)), arrays)
        stale = outdated(record.ties, record.witnesses, before, now, arrays)
        latents = with_role(now, LATENT)
        kept = [n for n in with_role(before, LATENT) if n in latents and n not in stale]
        return cls(function, arguments, now, kept)

    def trace(self, arguments: Arguments, key: Array, values: Values) -> Trace:
        """Run the model once, given params and fitted latents."""

        def value_of(site: Site) -> Any:
            name = site["name"]
            if site["type"] == PARAM:
                return jax.tree.map(jnp.asarray, values.get(name))
            if not is_latent(site) or name not in self.kept:
                return None
            entry, value = self.outline[name], jnp.asarray(values[name])
            if entry.scanned:
                value = value[: entry.shape[0]]  # NumPyro draws any later steps.
            return resize(site, value, entry.scanned)

        return run(handlers.seed(self.function, key), arguments, value_of)

    def simulate(self, names: list[str], drawn: Drawn) -> Draws:
        """Draw the named sites once for each draw; an observed one is drawn afresh."""
        observed = with_role(self.outline, OBSERVED)

        def attempt(arrays: list[Any], merge: Callable[[Any], Arguments]) -> Any:
            def one(draw: tuple[Array, Values], fixed: tuple) -> tuple[dict, dict]:
                key = jax.random.wrap_key_data(draw[0], impl="threefry2x32")
                keys = jax.random.split(key, 1 + len(observed))
                trace = self.trace(merge(fixed[0]), keys[0], draw[1] | fixed[1])
                values, given = {}, {}
                for name in names:
                    twin = f"{name}_observed"  # `obs_mask` splits a site in three.
                    site = (
                        twin if twin in observed and "fn" not in trace[name] else name
                    )
                    values[name] = jax.tree.map(jnp.asarray, trace[site]["value"])
                    if site in observed:
                        if self.outline[site].scanned:
                            given[name] = values[name]
                        entry, key = self.outline[site], keys[1 + observed.index(site)]
                        fn = trace[site]["fn"].expand(entry.batch_shape)
                        values[name] = fn.sample(key)
                return values, given

            seeds = drawn.rng.integers(2**32, size=(drawn.n, 2), dtype=np.uint32)
            kept = {name: drawn.latents[name] for name in self.kept}
            fixed = arrays, dict(drawn.params)
            return for_each(one, (seeds, kept), fixed, drawn.n, drawn.source.memo)

        values, given = with_arrays(self.arguments, attempt)
        for name, x in given.items():
            # Steps past the end of the data were drawn in the scan, as whole paths.
            values[name] = np.where(np.any(x[1:] > x[:-1], axis=0), x, values[name])
        return {name: values[name] for name in names}


def predict(
    drawn: Drawn, arguments: Arguments, return_sites: Iterable[str] | None
) -> Draws:
    call = Call.checked(drawn.source, arguments)
    if observed := with_role(call.outline, OBSERVED):
        warnings.warn(LEFT_IN.format(observed) + REPLACED, stacklevel=3)
    available = with_role(call.outline, LATENT, OBSERVED, DETERMINISTIC)
    return call.simulate(requested(available, return_sites), drawn)
