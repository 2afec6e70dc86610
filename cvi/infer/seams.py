"""Find the angles whose posterior straddles the two ends of their support."""

import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints
from scipy.special import expit

from cvi.blocks.angles import Turn
from cvi.blocks.joint import Joint
from cvi.correct.joint.view import View
from cvi.correct.joint.whole import heights
from cvi.engine.search import CLEARLY_WORSE, Search
from cvi.graph.supports import bounds_of, literal, unwrapped

NEAR = 6.0  # Sds from a seam, beyond which it cuts off nothing.
CENTRAL = 0.1  # Of a period. An optimum so near the middle gains nothing by a turn.
END = 25.0  # The unconstrained value at an end of an interval, to eleven digits.
SEAMLESS = 1e-3  # Nats between the ends, as a period in float32 may leave.


def find_turns(search: Search, view: View) -> dict[str, Turn]:
    """For every site that may be an angle; empty if none needs a turn."""
    joint = view.maps.joint
    if not (intervals := find_intervals(joint)):
        return {}
    high = (x for x in search.climbs if x.elbo > search.best.elbo - CLEARLY_WORSE)
    optima = [View(view.maps, view.inputs, x.state.q).outer for x in high]
    means = np.array([x.mean for x in optima])
    sds = np.array([x.sd for x in optima])
    places, spreads = expit(means), (expit(means + sds) - expit(means - sds)) / 2
    offsets = np.abs(places - 0.5)
    cut = np.any((0.5 - offsets < NEAR * spreads) & (offsets > CENTRAL), axis=0)
    entries = joint.outer.unpack(np.arange(joint.outer.size))
    suspects = [i for site in intervals for i in entries[site].ravel() if cut[i]]
    shifts = np.zeros(joint.outer.size)
    for index in filter(lambda i: is_periodic(view, i), suspects):
        shifts[index] = emptiest(places[:, index])
    by_site = joint.outer.unpack(shifts)
    turns = {
        site: Turn(np.array(low), np.array(period), period * by_site[site])
        for site, (low, period) in intervals.items()
    }
    return turns if shifts.any() else {}


def find_intervals(joint: Joint) -> dict[str, tuple[float, float]]:
    """The lower end and length of each site that is circular, or has a flat prior."""
    found = {}
    for site in joint.dense.names:
        support = unwrapped(joint.model.latents[site].support)
        flat = joint.model.factors[site].kind in (dist.Uniform, dist.ImproperUniform)
        if flat or type(support) is type(constraints.circular):
            ends = bounds_of(support) or (None, None)
            low, high = (None if x is None else literal(x) for x in ends)
            if low is not None and high is not None:
                found[site] = low, high - low
    return found


def is_periodic(view: View, index: int) -> bool:
    """Whether the density is the same at both ends of one entry's interval."""
    theta = np.tile(view.outer.mean, (2, 1))
    theta[:, index] = -END, END
    return bool(abs(np.subtract(*heights(view, theta))) < SEAMLESS)


def emptiest(places: np.ndarray) -> float:
    """The middle of the widest gap between some points on a circle of length one."""
    places = np.sort(places)
    gaps = np.diff(places, append=places[0] + 1)
    return float((places + gaps / 2)[gaps.argmax()] % 1)
