"""The log likelihood of each observation at each draw, on any data."""

from dataclasses import replace
from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from cvi.graph.check.values import check_values
from cvi.graph.expression import derive
from cvi.graph.model import Factor, Model
from cvi.graph.read.arguments import Arguments
from cvi.graph.read.sites import is_written
from cvi.posterior.part import Draws
from cvi.results.call import Call
from cvi.results.drawn import Drawn
from cvi.results.outline import FACTOR, OBSERVED, with_role
from cvi.results.source import Source
from cvi.results.vectorise import copies

UNOBSERVED = (
    "With these arguments the model observes nothing, so there is no likelihood. Pass "
    "the observations, as to CVI.run."
)
FACTORS = (
    " The factor sites {} do not count, as they may be priors: record a factor's rows "
    "by numpyro.deterministic, and get them from Fit.predict."
)


def observations(source: Source) -> dict[str, Factor]:
    """The observed sites, less `factor` sites and those that are masked out whole."""
    assert source.model
    observed = with_role(source.record.outline, OBSERVED)
    factors = (source.model.factors[name] for name in observed)
    return {f.name: f for f in factors if f.kind is not dist.ImproperUniform}


def event_axes(factor: Factor) -> tuple[int, ...]:
    """The axes of a factor's rows that `to_event` made part of one observation."""
    return tuple(range(len(factor.event_shape) - factor.event_dim, 0))


def log_likelihood(drawn: Drawn) -> Draws:
    """On the data of the draws' source."""
    nodes = {
        name: derive(partial(jnp.sum, axis=event_axes(factor)), factor.log_prob)
        for name, factor in observations(drawn.source).items()
    }
    found = drawn.compute(nodes)
    return {name: found[name] for name in nodes}


def score(drawn: Drawn, arguments: Arguments) -> Draws:
    """On other data, for which the latents that the fit lacks come from their prior."""
    call = Call.checked(drawn.source, arguments)
    source, model = call.source, call.source.model
    if not model:
        raise TypeError(
            "Fit.log_likelihood takes concrete arrays: call it outside jit."
        )
    refuse_unobserved(source, model)
    check_values(model, copies(source.data), "scored")
    call.warn(used := parents(model))
    latents = {
        name: drawn.latents[name] for name in used if call.is_as_fitted(name, drawn)
    }
    if new := [name for name in used if name not in latents]:
        latents |= call.simulate(new, drawn)
    found = log_likelihood(replace(drawn, source=source, latents=latents))
    for name, x in found.items():
        refuse_nan(name, x)
    return found


def parents(model: Model) -> list[str]:
    """The latents on which some other site depends."""
    factors = [x for x in model.factors.values() if is_written(x.name)]
    used = set().union(*(x.log_prob.unknowns - {x.name} for x in factors))
    return [name for name in model.latents if name in used]


def refuse_unobserved(source: Source, model: Model) -> None:
    if not (observed := observations(source)):
        factors = with_role(source.record.outline, FACTOR)
        raise ValueError(UNOBSERVED + FACTORS.format(factors) * bool(factors))
    for name in filter(model.random.__contains__, observed):
        raise ValueError(
            f"Site {name!r} cannot be scored: it depends on random numbers that are no "
            "latent's, as when a scan runs on past its data. Pass an observation for "
            "every step, and any other noise as data."
        )


def refuse_nan(name: str, x: np.ndarray) -> None:
    """Name the row that is NaN in the most draws."""
    counts = np.isnan(x).sum(axis=0)
    if counts.any():
        place = list(map(int, np.unravel_index(counts.argmax(), counts.shape)))
        raise ValueError(
            f"Site {name!r} cannot be scored{f' at row {place}' * bool(place)}: its "
            f"density is NaN in {counts.max():,} of {len(x):,} draws. The data behind "
            "its parameters contain NaN or infinity, or put a parameter out of "
            "range. Drop, impute or mask those rows."
        )
