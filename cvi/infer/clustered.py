"""Start a summed model where clusters of its observations put the components.

With three or more, random starts often agree on merging two and splitting another.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.stages import Wrapped

from cvi.blocks.block import Inputs, Q
from cvi.blocks.clusters import ascending, cluster, regrouped
from cvi.blocks.gaussian import Gaussian
from cvi.blocks.joint import OUTER, Joint
from cvi.blocks.starts import BELLS, is_measured
from cvi.devices.compile import jit
from cvi.devices.threads import on_threads
from cvi.engine.search import Search
from cvi.graph.expression import Known
from cvi.graph.host import compute
from cvi.graph.model import Data, Factor, Model, Values, per_model
from cvi.infer.approach import descend, downhill, laplace
from cvi.labels.entries import Entries, Unsummable, states_of
from cvi.labels.tables import find_slots


class Observed(NamedTuple):
    """What the entries of one label explain."""

    site: str
    states: range
    points: np.ndarray  # By entry: its rows, or their mean.
    bell: bool  # Whether a component is about Gaussian.


@dataclass(frozen=True)
class Clustered:
    whole: Model  # With its labels.
    joint: Joint
    observed: Observed

    def call(
        self, inputs: Inputs, q: Q, chosen: np.ndarray | int = 0
    ) -> tuple[Wrapped, tuple]:
        """The density given labels, and its arguments. Other labels are all zero."""
        sites = (x for x in self.whole.latents.values() if x.discrete)
        labels = {x.name: np.zeros(x.shape, x.node.aval.dtype) for x in sites}
        labels[self.observed.site].ravel()[:] = self.observed.states.start + chosen
        program = given_labels(self.joint.model, self.whole, self.joint)
        return program, (inputs, q, labels, q[OUTER].mean)

    def starts(self, search: Search) -> list[Gaussian]:
        """From k-means on the points as they are, and in units of their sds."""
        _, states, points, bell = self.observed
        calls, q, count = [], search.start(0), len(states)
        for x in (points, points / np.maximum(points.std(axis=0), 1e-300)):
            labels = cluster(x, count, search.rng)
            labels = regrouped(x, labels, count) if bell else labels
            calls.append(self.call(search.inputs, q, ascending(points, labels, count)))
        return [x for x in on_threads(peak_of, calls) if x is not None]


def peak_of(call: tuple[Wrapped, tuple]) -> Gaussian | None:
    program, (*fixed, theta) = call
    slope = downhill(partial(program, *fixed))
    peak = descend(slope, theta)
    return laplace(slope, peak.place) if np.isfinite(peak.height) else None


@per_model
def given_labels(model: Model, whole: Model, joint: Joint) -> Wrapped:
    def density(inputs: Inputs, q: Q, labels: Values, theta: Array) -> Array | float:
        placed = joint.locate(inputs, q, joint.point(theta, {}))
        factors, values = whole.factors_of(joint.sites), {**placed.values, **labels}
        return whole.log_density(factors, inputs.data, values) + placed.log_jacobian

    return jit(jax.value_and_grad(density, 3), 0)


def find_clustered(whole: Model, joint: Joint, data: Data) -> Clustered | None:
    """For the first label of over two states whose entries explain some numbers."""
    sites = [x for x in whole.latents.values() if x.discrete]
    if not sites or len(sites) + len(joint.sites) < len(whole.latents):
        return None
    known = whole.known(data, {})
    try:
        entries = Entries(tuple(sites), tuple(states_of(x, known) for x in sites))
    except Unsummable:
        return None
    for place, (site, states) in enumerate(zip(sites, entries.states, strict=True)):
        factors = (
            whole.factors_of([site.name]) if 2 < len(states) < site.node.size else ()
        )
        for factor in filter(is_measured, factors):
            if (points := by_entry(factor, entries, place, known)) is not None:
                return Clustered(
                    whole,
                    joint,
                    Observed(site.name, states, points, factor.kind in BELLS),
                )
    return None


def by_entry(
    factor: Factor, entries: Entries, place: int, known: Known
) -> np.ndarray | None:
    """A factor's values by the entry of one label that their row reads last."""
    codes = (
        find_slots(factor.log_prob, entries, known).scope.codes - entries.starts[place]
    )
    size = entries.sites[place].node.size
    entry = np.where(codes < size, codes, -1).max(axis=1)
    values = np.broadcast_to(
        compute([factor.value], known)[0], factor.log_prob.shape + factor.event_shape
    )
    values = np.nan_to_num(
        values.reshape(len(entry), -1)[entry >= 0].astype(float), posinf=0, neginf=0
    )
    counts = np.bincount(entry := entry[entry >= 0], minlength=size)
    if not counts.any():
        return None
    # As in a row of a table, each then has the same columns.
    if np.all(counts == counts[0]):
        return values[np.argsort(entry, kind="stable")].reshape(size, -1)
    sums = [np.bincount(entry, x, size) for x in values.T]
    return np.transpose(sums / np.maximum(counts, 1))
