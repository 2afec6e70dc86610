"""Run the model forward from fitted latents, on arguments that may be new."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from threading import Lock
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from cachetools import LRUCache, cached
from jax import Array

from cvi.devices.arrays import is_traced
from cvi.graph.check.indices import check_indices
from cvi.graph.model import Model, Values
from cvi.graph.read.arguments import Arguments, named_arrays
from cvi.graph.read.reader import Reading, read
from cvi.graph.read.running import Trace, is_latent, run
from cvi.graph.read.sites import Site
from cvi.posterior.part import Draws
from cvi.posterior.resize import resize
from cvi.results.drawn import Drawn
from cvi.results.keys import consecutive, keyed
from cvi.results.outline import (
    LATENT,
    OBSERVED,
    PARAM,
    Outline,
    outline_of,
    with_arrays,
    with_role,
)
from cvi.results.rows import find_masks, outdated
from cvi.results.source import Record, Source
from cvi.results.vectorise import copies, for_each


@cached(LRUCache(8), key=lambda reading: reading.fingerprint, lock=Lock())
def graph_of(reading: Reading) -> Model:
    """Its memo holds what is compiled for such a call, whichever fit makes it."""
    return reading.build()


@dataclass(frozen=True)
class Call:
    """A call of the model, and the fitted latents that apply to it."""

    source: Source  # Without a graph if the arguments are traced.
    kept: list[str]
    doubts: Mapping[str, str] = field(default_factory=dict)  # Warnings, by latent.

    @property
    def outline(self) -> Outline:
        return self.source.record.outline

    @property
    def arguments(self) -> Arguments:
        assert self.source.arguments
        return self.source.arguments

    @classmethod
    def checked(cls, fitted: Source, arguments: Arguments) -> "Call":
        """Compare new arguments with those of the fit."""
        source, before = called(fitted.function, arguments), fitted.record.outline
        now = source.record.outline
        for name in with_role(before, PARAM):
            if name in now and now[name].shape != before[name].shape:
                raise ValueError(
                    f"The param {name!r} was fitted with shape {before[name].shape} "
                    f"and now has shape {now[name].shape}. It has no prior to draw "
                    "from, so keep its size."
                )
        arrays, masks = named_arrays(source.function, arguments), {}
        if source.model:
            with jax.core.eval_context():
                check_indices(source.model, copies(source.data), arrays)
            masks = find_masks(source.model, source.data, arrays)
        record = fitted.record
        stale, doubts = outdated(
            record.ties, record.witnesses, before, now, arrays, masks
        )
        latents = with_role(now, LATENT)
        kept = [n for n in with_role(before, LATENT) if n in latents and n not in stale]
        return cls(source, kept, doubts)

    def warn(self, sites: Iterable[str]) -> None:
        """Tell of any doubt whether some sites were fitted to these rows."""
        for name in filter(self.doubts.__contains__, sites):
            warnings.warn(self.doubts[name], stacklevel=4)

    def is_as_fitted(self, name: str, drawn: Drawn) -> bool:
        shape = self.outline[name].shape
        return name in self.kept and drawn.latents[name].shape[1:] == shape

    def trace(
        self, arguments: Arguments, keys: Iterator[Array], values: Values
    ) -> Trace:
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

        return run(keyed(self.source.function, keys), arguments, value_of)

    def simulate(self, names: list[str], drawn: Drawn) -> Draws:
        """Draw the named sites once for each draw; an observed one is drawn afresh."""
        observed = with_role(self.outline, OBSERVED)

        def attempt(arrays: list[Any], merge: Callable[[Any], Arguments]) -> Any:
            def one(draw: tuple[Array, Values], fixed: tuple) -> tuple[dict, dict]:
                keys = consecutive(draw[0])
                trace = self.trace(merge(fixed[0]), keys, draw[1] | fixed[1])
                own = dict(zip(observed, keys, strict=False))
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
                        fn = trace[site]["fn"].expand(self.outline[site].batch_shape)
                        values[name] = fn.sample(own[site])
                return values, given

            seeds = drawn.rng.integers(2**32, size=(drawn.n, 2), dtype=np.uint32)
            kept = {name: drawn.latents[name] for name in self.kept}
            fixed = arrays, dict(drawn.params)
            return for_each(one, (seeds, kept), fixed, drawn.n, self.source.memo)

        values, given = with_arrays(self.arguments, attempt)
        for name, x in given.items():
            # Steps past the end of the data were drawn in the scan, as whole paths.
            values[name] = np.where(np.any(x[1:] > x[:-1], axis=0), x, values[name])
        return {name: values[name] for name in names}


def called(function: Callable[..., Any], arguments: Arguments) -> Source:
    """The model on some arguments, with its graph unless they are traced."""
    record = Record(outline_of(function, arguments), {}, {})
    if is_traced(arguments):
        return Source(function, arguments, None, [], record)
    with jax.core.eval_context():
        reading = read(function, *arguments)
        return Source(function, arguments, graph_of(reading), reading.data, record)
