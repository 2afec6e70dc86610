"""Share the posterior out among its modes, so that each can be corrected apart.

Mode k gets the density p · r_k, where r_k = w_k t_k / Σ w_j t_j for a Student t on each
mode. The shares sum to one at every point, so modes that overlap are not counted twice,
and whatever lies between or beyond them belongs to some mode.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints

from cvi.correct.labelling import Relabelling
from cvi.graph.model import Model, Values
from cvi.graph.supports import same_support
from cvi.posterior.part import Draws

CELL = "(cell)"  # Its place beside the blocks of q, in the programs' arguments.
FREEDOM = 10  # With lighter tails, a wide mode would claim a narrow one's own tail.
MOST_ENTRIES = 32  # A few hundred draws give the covariance of so many.
RIDGE = 0.01  # On their correlations, since a simplex or a circle has a flat direction.
VAST = 1e100  # Its square is finite.


class Chart(NamedTuple):
    """The latents as one vector, which is the same in every labelling."""

    sites: tuple[str, ...]
    logged: tuple[str, ...]
    relabellings: tuple[Relabelling, ...]

    @classmethod
    def of(
        cls, model: Model, sites: Sequence[str], relabellings: Sequence[Relabelling]
    ) -> "Chart":
        kinds = constraints.positive, constraints.simplex
        supports = {site: model.latents[site].support for site in sites}
        logged = (x for x in sites if any(same_support(supports[x], y) for y in kinds))
        return cls(tuple(sites), tuple(logged), tuple(relabellings))

    def __call__(self, values: Mapping[str, Any]) -> Any:
        """By draw; on the host or in a trace."""
        xp, n = values[self.sites[0]].__array_namespace__(), len(values[self.sites[0]])
        values = {**values} | {x: xp.log(values[x] + 1e-300) for x in self.logged}
        moved = {site for x in self.relabellings for site in x.sites}
        parts = [values[site] for site in self.sites if site not in moved]
        for relabelling in self.relabellings:
            rows = relabelling.components(values)
            classes = np.array(relabelling.classes)
            for alike in (rows[:, classes == x] for x in np.unique(classes)):
                parts += [xp.sort(alike, axis=1), pairings(alike.clip(-VAST, VAST))]
        columns = [x.reshape(n, x.size // n) for x in parts]
        return xp.concat(columns, axis=1).clip(-VAST, VAST)


def pairings(components: Any) -> Any:
    """Entries' covariances over the components. Sorting forgets which go together."""
    count, size = components.shape[1:]
    i, j = np.triu_indices(size * (count > 1), 1)
    near = j - i <= MOST_ENTRIES
    centred = components - components.mean(axis=1, keepdims=True)
    return (centred[..., i[near]] * centred[..., j[near]]).mean(axis=1)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Cell:
    """One mode's share."""

    own: np.ndarray  # Its index.
    entries: np.ndarray  # Of the chart: those that best tell the modes apart.
    centres: np.ndarray  # By mode, like the next two.
    whitening: np.ndarray
    log_peaks: np.ndarray
    chart: Chart = field(metadata={"static": True})

    def log_share(self, values: Values) -> Array:
        x = self.chart({site: values[site][None] for site in self.chart.sites})
        white = jnp.einsum(
            "kij,kj->ki", self.whitening, x[:, self.entries] - self.centres
        )
        power = (FREEDOM + len(self.entries)) / 2
        logs = self.log_peaks - power * jnp.log1p(jnp.sum(white**2, axis=1) / FREEDOM)
        share = jax.nn.log_softmax(logs)[self.own]
        return jnp.where(jnp.isnan(share), 0, share)


def divide(chart: Chart, modes: Sequence[Draws], log_masses: np.ndarray) -> list[Cell]:
    """A cell for each mode, from some of its draws and a guess at its mass."""
    x = np.nan_to_num([chart(draws) for draws in modes])
    means, sds = x.mean(axis=1), x.std(axis=1)
    (varying,) = np.nonzero(np.all(sds > 0, axis=0))
    entries = varying[telling(means[:, varying], sds[:, varying])]
    white = (x - means[:, None])[..., entries] / sds[:, None, entries]
    roots = np.linalg.cholesky(
        white.mT @ white / x.shape[1] + RIDGE * np.eye(len(entries))
    )
    whitening = np.linalg.inv(roots) / sds[:, None, entries]
    log_peaks = log_masses + np.linalg.slogdet(whitening)[1]
    shared = entries, means[:, entries], whitening, log_peaks, chart
    return [Cell(np.array(own), *shared) for own in range(len(modes))]


def telling(means: np.ndarray, sds: np.ndarray) -> np.ndarray:
    """The entries that rank highest in keeping some pair of modes apart."""
    i, j = np.triu_indices(len(means), 1)
    gaps = np.hypot(means[i] - means[j], sds[i] - sds[j]) / np.minimum(sds[i], sds[j])
    ranks = np.argsort(np.argsort(-gaps, axis=1), axis=1).min(axis=0)
    return np.argsort(ranks, kind="stable")[:MOST_ENTRIES]
