"""Refit the centring of a hierarchy among the outer latents, from what q has learnt."""

from dataclasses import replace

import jax
import numpy as np

from cvi.blocks.block import PARAMS, Inputs, Q
from cvi.blocks.gaussian import Gaussian
from cvi.blocks.hierarchy import ROUGH_MOMENTS, moments
from cvi.blocks.joint import OUTER, Joint
from cvi.engine.climb import Climb
from cvi.engine.search import Search
from cvi.graph.host import compute
from cvi.graph.model import Values
from cvi.messages.quadrature import Pseudo


def recentre(search: Search, joint: Joint, values: Values) -> tuple[Inputs, Climb]:
    """Climb on from the best start, which has `values` at its centre, if that gains."""
    best, inputs = search.best, search.inputs
    if found := refit(joint, inputs, best.state.q, values):
        climb = replace(search, inputs=found[0], climbs=[]).attempt(found[1])
        if climb.converged and climb.elbo > best.elbo:
            return found[0], climb
    return inputs, best


def refit(
    joint: Joint, inputs: Inputs, q: Q, values: Values
) -> tuple[Inputs, Q] | None:
    """An effect's likelihood has the precision that q has beyond its prior's."""
    model, (mean, root, log_det) = joint.model, jax.device_get(q[OUTER])
    known = model.known(inputs.data, {**jax.device_get(q.get(PARAMS, {})), **values})
    mean, stretch = mean.copy(), np.ones(len(mean))
    precisions = joint.dense.unpack(np.sum(np.linalg.pinv(root) ** 2, axis=0))
    places, centring = joint.dense.unpack(np.arange(len(mean))), {}
    for name, old in inputs.layout[OUTER].items():
        factor, place = model.factors[name], places[name]
        keys, form = ROUGH_MOMENTS[factor.kind]
        loc, variance = form(*compute([factor.terms[key] for key in keys], known))
        centre, spread = moments(loc, variance, old)
        precision = np.maximum(precisions[name] / spread - 1 / variance, 0)
        value = centre + np.sqrt(spread) * mean[place]
        shift = (value * (precision + 1 / variance) - loc / variance) * (precision > 0)
        centring[name] = Pseudo(shift, precision)
        new_centre, new_spread = moments(loc, variance, centring[name])
        mean[place] = (value - new_centre) / np.sqrt(new_spread)
        stretch[place] = np.sqrt(spread / new_spread)
    if not np.isfinite(mean).all():
        return None
    start = Gaussian(mean, stretch[:, None] * root, log_det + np.log(stretch).sum())
    layout = {**inputs.layout, OUTER: centring}
    return inputs._replace(layout=layout), {**q, OUTER: start}
