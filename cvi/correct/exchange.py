"""Find the relabellings of a mixture's components, by trying them on its density."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints

from cvi.blocks.block import PARAMS, Inputs, Q
from cvi.blocks.joint import Joint
from cvi.correct.labelling import Move, Relabelling
from cvi.engine.search import CLEARLY_WORSE
from cvi.graph.expression import computes
from cvi.graph.model import Factor, Latent, Values
from cvi.graph.supports import bounds_of, is_real, same_support, unwrapped
from cvi.posterior.part import Draws

MOST_COMPONENTS = 100  # A longer axis is taken for one of rows or groups.
MOST_TRIALS = 256  # Densities for each number of components: all subsets of 8 moves.
AWAY = 1e70, 1e140  # Beyond any tail, and yet with finite squares.
ROUNDING = 1e-10  # Of a sum of log densities, relative to the size of its terms.


class Sums(NamedTuple):
    """Log densities. A mixture counts as likelihood, even if it is a latent's prior."""

    likelihood: float
    prior: float
    size: float  # Of their terms.
    room: float  # Which differs between labellings if the components' bounds do.

    @property
    def total(self) -> float:
        return self.likelihood + self.prior


Density = Callable[[Draws], Sums]  # Of the first draw.


def is_mixture(factor: Factor) -> bool:
    """By its class or, if it is written by hand, by a log of exponentials."""
    if issubclass(factor.kind, dist.MixtureSameFamily | dist.MixtureGeneral):
        return True
    if factor.kind is not dist.Unit and factor.kind.__module__.startswith("numpyro"):
        return False
    rows = [factor.log_prob]
    return computes(rows, "exp") and (computes(rows, "log") or computes(rows, "log1p"))


def mixed_latents(joint: Joint) -> list[Latent]:
    """The parameters of the mixtures, if any of them could run over components."""
    mixtures = filter(is_mixture, joint.model.factors_of(joint.sites))
    read = {name for x in mixtures for name in x.log_prob.unknowns - {x.name}}
    latents = [joint.model.latents[name] for name in joint.sites if name in read]
    return latents if lengths(latents) and not joint.labels else []


def lengths(latents: Sequence[Latent]) -> list[int]:
    return sorted({k for x in latents for k in x.shape if 1 < k <= MOST_COMPONENTS})


def sums(joint: Joint, inputs: Inputs, q: Q, values: Values) -> Array:
    """As in `Sums`."""
    model, factors = joint.model, joint.model.factors_of(joint.sites)
    known = {**q.get(PARAMS, {}), **values}
    rows = model.evaluate([x.log_prob for x in factors], inputs.data, known)
    prior = np.array([x.name in model.latents and not is_mixture(x) for x in factors])
    totals = jnp.stack([x.sum() for x in rows])
    size = sum(jnp.abs(x).sum() for x in rows)
    # A flat prior may not know its own support, such as one that orders the components.
    supports = model.evaluate(
        {x: model.latents[x].support for x in values}, inputs.data, known
    )
    inside = jnp.stack([jnp.all(supports[x].check(values[x])) for x in values]).all()
    total = totals[prior].sum() + jnp.log(1.0 * inside)
    space = sum(room(supports[x], values[x]) for x in values)
    return jnp.stack([totals[~prior].sum(), total, size, space])


def room(support: constraints.Constraint, value: Array) -> Array | float:
    """A measure of the distances to the bounds, which a flat prior does not show."""
    ends = (jnp.asarray(end) for end in bounds_of(support) or () if end is not None)
    gaps = (jnp.nan_to_num(jnp.abs(value - end), posinf=0) for end in ends)
    return sum((jnp.log1p(x).sum() for x in gaps), 0.0)


class Probe(NamedTuple):
    """One draw, at which relabellings are tried."""

    density: Density
    point: Draws
    base: Sums

    def change(self, moves: Sequence[Move], order: np.ndarray) -> np.ndarray:
        """Of the likelihood, and of the prior or its bounds; zero within rounding."""
        moved = {x.site: x.apply(self.point[x.site], order[None]) for x in moves}
        with np.errstate(invalid="ignore"):
            gaps = np.subtract(self.density(self.point | moved), self.base)
        gaps = np.nan_to_num(gaps, nan=-np.inf, posinf=-np.inf, neginf=-np.inf)
        gaps = Sums(*np.where(np.abs(gaps) < ROUNDING * (1 + self.base.size), 0, gaps))
        return np.array([gaps.likelihood, gaps.prior or gaps.room])


def find_relabellings(
    joint: Joint, density: Density, point: Draws
) -> tuple[Relabelling, ...]:
    """One for each mixture; they share no site."""
    probe, latents = Probe(density, point, density(point)), mixed_latents(joint)
    parents = [joint.model.latents[name] for name in joint.sites]
    parents, found = [x for x in parents if x not in latents], []
    for count in lengths(latents) if np.isfinite(probe.base.size) else ():
        while moves := find_moves(probe, latents, count):
            if not are_components(probe, moves, joint.model.latents):
                break
            moves = with_parents(probe, moves, parents, count)
            found.append(with_classes(probe, joint, moves, count))
            latents, parents = (
                [x for x in each if x.name not in found[-1].sites]
                for each in (latents, parents)
            )
    return tuple(found)


def find_moves(probe: Probe, latents: Sequence[Latent], count: int) -> list[Move]:
    """Those that leave the likelihood be; for a chain, those that come nearest."""
    swap, near = swapped(count, count - 2, count - 1), []
    movable = {x.name for x in latents if count in x.shape}
    for moves in itertools.islice(candidates(latents, count), MOST_TRIALS):
        if not (gap := abs(probe.change(moves, swap)[0])):
            return moves
        whole = movable == {x.site for x in moves if x.axes}
        if whole and is_chain(probe, moves, latents):
            near.append((gap, len(near), moves))
    return min(near)[2] if near else []


def are_components(
    probe: Probe, moves: Sequence[Move], latents: Mapping[str, Latent]
) -> bool:
    """A likelihood forgets a component that is sent away, but not a coordinate."""
    verdicts = []
    for site, axes, _ in moves:
        support = latents[site].support
        positive = same_support(support, constraints.positive)
        for sign in (1, -1)[: bool(axes) * (2 * is_real(support) + positive)]:
            heights, x = [], probe.point[site].copy()
            for distance in AWAY:
                np.moveaxis(x, axes[0] + 1, 0)[-1] = sign * distance
                heights.append(probe.density(probe.point | {site: x}).likelihood)
            verdicts.append(np.isfinite(heights[0]) and np.isclose(*heights))
    return any(verdicts) or not verdicts


def candidates(latents: Sequence[Latent], count: int) -> Iterator[list[Move]]:
    """Every choice of axes; for two components, with all weights or a few poles."""
    if not any(count in x.shape for x in latents):
        return
    by_axes = [[Move(x.name, axes) for axes in subsets(x, count)] for x in latents]
    poles = {x.name: pole_of(x) for x in latents if count == 2}
    poles = {name: pole for name, pole in poles.items() if pole is not None}
    weights = tuple(name for name, pole in poles.items() if pole)
    others = (x for n in range(3) for x in itertools.combinations(poles, n))
    for names in dict.fromkeys([weights, *others]):
        chosen = {name: poles[name] for name in names}
        for moves in itertools.product(*by_axes):
            if any(x.axes for x in moves):
                both = (x._replace(pole=chosen.get(x.site)) for x in moves)
                yield [x for x in both if x.axes or x.site in chosen]


def subsets(latent: Latent, count: int) -> list[tuple[int, ...]]:
    """Of the axes of that length: one, two, or none."""
    axes = [axis for axis, length in enumerate(latent.shape) if length == count]
    return [x for n in (1, 2, 0) for x in itertools.combinations(axes, n)]


def pole_of(latent: Latent) -> float | None:
    if same_support(latent.support, constraints.unit_interval):
        return 1.0
    return 0.0 if is_real(latent.support) else None


def is_chain(probe: Probe, moves: Sequence[Move], latents: Sequence[Latent]) -> bool:
    """Whether they permute a chain's transitions, and all that tells its states apart.

    With the states made alike, the transitions then have no effect, whatever the start.
    """
    simplex = type(constraints.simplex)
    rows = (x for x in latents if isinstance(unwrapped(x.support), simplex))
    last = {x.name: len(x.shape) - 1 for x in rows}
    odds = [x for x in moves if last.get(x.site) in x.axes]
    matrices = [x for x in odds if len(x.axes) == 2]
    if not matrices or any(x.pole is not None for x in moves):
        return False
    point = dict(probe.point)
    for site, axes, _ in (x for x in moves if x not in odds):
        mean = point[site].mean(tuple(axis + 1 for axis in axes), keepdims=True)
        point[site] = np.broadcast_to(mean, point[site].shape).copy()
    alike = Probe(probe.density, point, probe.density(point))
    count = point[matrices[0].site].shape[-1]
    return not alike.change(matrices, np.roll(np.arange(count), 1))[0]


def with_parents(
    probe: Probe, moves: list[Move], parents: Sequence[Latent], count: int
) -> list[Move]:
    """Add the components' own hyperparameters, if the prior then stays as it is."""
    swap = swapped(count, count - 2, count - 1)
    trials = itertools.chain([[]], candidates(parents, count))
    for more in itertools.islice(trials, MOST_TRIALS):
        if not probe.change(moves + more, swap)[1]:
            return moves + more
    return moves


def with_classes(
    probe: Probe, joint: Joint, moves: list[Move], count: int
) -> Relabelling:
    """Join the components whose swap the prior allows, and the data do not rule out."""
    slack = CLEARLY_WORSE * is_chain(probe, moves, list(joint.model.latents.values()))
    classes, exact = list(range(count)), True
    for first, k in itertools.combinations(range(count), 2):
        if classes[first] == first and classes[k] == k:
            likelihood, prior = probe.change(moves, swapped(count, first, k))
            if not prior and abs(likelihood) <= slack:
                classes[k], exact = first, exact and not likelihood
    return Relabelling(tuple(moves), tuple(classes), exact)


def swapped(count: int, i: int, j: int) -> np.ndarray:
    order = np.arange(count)
    order[[i, j]] = j, i
    return order


def log_labellings(
    relabelling: Relabelling, density: Density, draws: Draws, rng: np.random.Generator
) -> tuple[float, float]:
    """The log of all labellings' mass over that of the draws' own, and its error."""
    if relabelling.exact:
        return math.log(relabelling.count), 0.0
    n = len(draws[relabelling.sites[0]])
    others = relabelling.apply(draws, relabelling.shuffles(rng, n))
    ours, theirs = (
        [density({name: x[[i]] for name, x in each.items()}).total for i in range(n)]
        for each in (draws, others)
    )
    ratios = np.exp(np.subtract(theirs, ours))
    error = ratios.std() / ratios.mean() / n**0.5
    return math.log(relabelling.count * ratios.mean()), float(error)
