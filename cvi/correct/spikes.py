"""Look for a state that the draws left out, in a prior with a spike and a slab.

Neither weights nor chains need ever touch a spike whose place other latents set.
"""

from collections.abc import Iterator

import jax
import numpy as np
from jax.stages import Wrapped

from cvi.correct.error import MAX_MISSED, entry
from cvi.correct.verdict import Finding, names
from cvi.devices.compile import jit
from cvi.graph.model import Data, Model, Values, per_model
from cvi.labels.marginal import Summed
from cvi.labels.priors import components
from cvi.posterior.part import Part

DRAWS = 1000
NARROW = 30.0  # Times narrower than another component or the draws, which step over it.
WITHIN = 4.0  # Of its own scales.
SHORTFALL = 10.0  # The factor by which draws must fall short of a rough share.
REMEDY = "Widen the spike, or use a continuous prior such as a regularised horseshoe."


def of_spikes(
    summed: Summed, data: Data, params: Values, part: Part, rng: np.random.Generator
) -> Iterator[Finding]:
    if not (program := standardise(summed.whole, summed)):
        return
    found, entries = program(data, dict(params), part.sample(rng, DRAWS)), []
    for site, (offsets, scales) in jax.device_get(found).items():
        lacking = is_lacking(offsets, scales).any(axis=-1)
        entries += [entry(site, lacking.shape, i) for i in np.flatnonzero(lacking)]
    if entries:
        reason = (
            f"The prior of {names(entries)} has a spike and a slab, and the draws keep "
            "to one of them where the other may have mass."
        )
        yield Finding("doubtful", reason, REMEDY)


def is_lacking(offsets: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """By entry and component, whether it is a spike that has all the draws or too few.

    Its odds are about the draws' density at it over the slab's (Savage and Dickey).
    """
    inside = np.mean(np.abs(offsets) < WITHIN * scales, axis=0)
    scale, mean, sd = np.median(scales, axis=0), offsets.mean(0), offsets.std(0)
    slab = scale.max(axis=-1, keepdims=True)
    odds = slab / sd * np.exp(-((mean / sd) ** 2) / 2)
    share = odds / (1 + odds)
    missed = (sd > NARROW * scale) & (share > MAX_MISSED) & (SHORTFALL * inside < share)
    return (slab > NARROW * scale) & (missed | (inside == 1))


@per_model
def standardise(model: Model, summed: Summed) -> Wrapped | None:
    latents = (x for x in model.latents.values() if not x.discrete)
    nodes = {
        x.name: found
        for x in latents
        if x.name in summed.absorbed
        if (found := components(model.factors[x.name], x, summed.entries))
    }

    def at(data: Data, params: Values, draw: Values) -> dict:
        return model.evaluate(nodes, data, {**params, **draw})

    return jit(jax.vmap(at, (None, None, 0)), 0) if nodes else None
