"""Where the priors put the outer latents, roughly, found on the host."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from numpyro.distributions import constraints

from cvi.blocks.hierarchy import LOCATION_SCALE, ROUGH_MOMENTS
from cvi.graph.host import compute
from cvi.graph.model import Data, Model
from cvi.graph.packing import Packing
from cvi.graph.supports import fits, unwrapped

Stray = Callable[[np.ndarray], np.ndarray]  # From a prior's scale to an offset.


class Frame(NamedTuple):
    """By unconstrained entry; zero where nothing is known."""

    loc: np.ndarray
    scale: np.ndarray  # Unknown where other latents set it.
    peaks: np.ndarray  # Rows of the components' centres, where a prior is a mixture.
    nested: np.ndarray  # Whether other latents set the location.


def prior_frame(
    model: Model,
    outer: Packing,
    data: Data,
    stray: Stray = np.zeros_like,
) -> Frame:
    """Go down the hierarchy, with each parent `stray(scale)` from its own centre."""
    ones = jax.tree.map(lambda x: np.ones(x.shape, x.aval.dtype), model.unknowns)
    known, frame, peaks = (
        dict(zip(model.data, data, strict=True)),
        np.zeros((3, outer.size)),
        [],
    )
    known |= dict(zip(*map(jax.tree.leaves, (model.unknowns, ones)), strict=True))
    parts, places = outer.unpack(frame), outer.unpack(np.arange(outer.size))
    wanted = set(outer.names)
    for name in reversed(list(model.latents)):
        if name in wanted and (node := model.factors[name].terms.get("loc")):
            wanted |= node.unknowns
    for name, latent in model.latents.items():
        terms, support = model.factors[name].terms, unwrapped(latent.support)
        logged = ROUGH_MOMENTS.get(model.factors[name].kind) is LOCATION_SCALE
        real = type(support) is type(constraints.real)
        if name in parts and "peaks" in terms and latent.free_shape == latent.shape:
            for peak in np.moveaxis(compute([terms["peaks"]], known)[0], -1, 0):
                peaks.append(np.zeros(outer.size))
                peaks[-1][places[name]] = peak
        if name not in wanted or "loc" not in terms or not (real or logged):
            continue
        fixed = "scale" in terms and not terms["scale"].unknowns
        loc, *scale = compute([terms[x] for x in ("loc", "scale")[: 1 + fixed]], known)
        if not fits([loc, *scale], latent.shape):
            continue
        loc, scale = (
            np.broadcast_to(np.nan_to_num(x, posinf=0, neginf=0), latent.shape)
            for x in (loc, scale[0] if fixed else 0.0)
        )
        value = loc + stray(scale)
        known[latent.node] = value if real else np.exp(value.clip(-300, 300))
        if name in parts:
            parts[name][0], parts[name][1] = value, scale
            parts[name][2] = bool(terms["loc"].unknowns)
    rows = np.reshape(peaks, (len(peaks), outer.size))
    return Frame(frame[0], frame[1], rows, frame[2] > 0)
