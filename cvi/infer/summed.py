"""From the fit of a model whose labels were summed out, to one of the whole."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
from jax import Array
from jax.stages import Wrapped

from cvi.blocks.block import PARAMS, Inputs
from cvi.correct.correction import AIM, MAX_STORED
from cvi.correct.error import DISTINCT
from cvi.correct.examine import find_flaws
from cvi.correct.parts import any_members
from cvi.correct.spikes import of_spikes
from cvi.correct.verdict import Diagnostics, Finding, amended, of_reading
from cvi.devices.batching import batch_size, batched
from cvi.devices.compile import jit
from cvi.devices.threads import on_threads
from cvi.graph.analyse.cost import cost
from cvi.graph.check.audit import Audit
from cvi.graph.model import Data, Model, Values, per_model
from cvi.labels.marginal import Summed
from cvi.labels.masked import masked_states
from cvi.plan.summed import describe_sums, families_of
from cvi.posterior.labelled import Labelled, LazyRows
from cvi.posterior.marginals import Bounded, Members
from cvi.posterior.part import Draws, Part
from cvi.posterior.particles import Particles
from cvi.posterior.posterior import Posterior
from cvi.posterior.projected import LazyFamilies, Projected
from cvi.results.fit import Fit, Source

CALL_WORK, AT_ONCE = 1e7, (4, 256)  # Of one call that draws labels, and its draws.
# Equal draws for each effective one that is wanted. Their number falls to the lower
# figure as they pass the limit of storage, in which a label takes an eighth of a float.
RESAMPLED = 2, 8
MOST_STORED, FEWEST = 3 * MAX_STORED, 200  # A θ that passes even this gets fewer still.
EXACT = "The labels are drawn from their exact distribution, given the other latents."


def with_labels(
    fit: Fit,
    summed: Summed,
    audit: Audit,
    source: Source,
    wanted: int | None,
    rng: np.random.Generator,
) -> Fit:
    """Draw labels for each draw of the latents that they depend on, and audit them."""
    whole, params, parts = summed.whole, fit._posterior.params, fit._posterior.parts
    tied = [part for part in parts if summed.given.intersection(part.sites)]
    theta = as_particles(tied, summed.entries.size, max(wanted or 0, AIM), rng)
    drawer = Drawer(summed, source.data, params, theta, int(rng.integers(2**63)))
    part = Labelled(theta.weights, {**theta.values, **drawer.by_site()})
    members = partial(members_of, whole, part.sites, Inputs(source.data, {}), params)
    part = Projected(part, LazyFamilies(cache(members)))
    others = (x for x in parts if not summed.given.intersection(x.sites))
    posterior = Posterior((*others, part), params)
    flaws = find_flaws(audit, posterior, rng)[0]
    findings = [
        *of_reading(flaws, ()),
        *of_spikes(summed, source.data, params, theta, rng),
    ]
    count = len(theta.weights)
    ess = {n: np.minimum(fit._ess.get(n, np.nan), count) for n in theta.values}
    return replace(
        fit,
        _posterior=posterior,
        diagnostics=amended(drawn(fit.diagnostics, count), findings),
        plan=describe_sums(summed, fit.plan),
        log_evidence=fit.log_evidence - masked_states(whole, source.data),
        _source=source,
        _ess=fit._ess | ess,
    )


def members_of(
    model: Model, sites: Sequence[str], inputs: Inputs, params: Values
) -> tuple[Members | Bounded, ...]:
    """The families that coordinate ascent would give these sites."""
    blocks = families_of(model, sites)
    return any_members(model, blocks, inputs, {PARAMS: params}) if blocks else ()


def drawn(found: Diagnostics, count: int) -> Diagnostics:
    """Labels are held as so many draws, and so no fit with them is exact."""
    if found.verdict == "exact":
        found = replace(found, verdict="good", reason=EXACT)
    if count < min(DISTINCT, found.ess):
        reason = f"The fit has room for only {count:,} draws with their labels."
        found = amended(
            found, [Finding("doubtful", reason, "Sum the labels out by hand.")]
        )
    return replace(found, ess=min(found.ess, count))


@per_model
def tabled(model: Model, summed: Summed) -> Model:
    return replace(model, factors={**model.factors, **summed.tabled})


def as_particles(
    parts: Sequence[Part], labels: int, aim: int, rng: np.random.Generator
) -> Particles:
    """Draws are kept as they are, if that is all there is and there is room."""
    posterior = Posterior(tuple(parts), {})
    size = 1 + sum(x.size for x in posterior.sample(rng, 1).values())
    least = np.clip(MOST_STORED * aim / AIM / size, FEWEST, RESAMPLED[0] * aim)
    room = max(MAX_STORED / (size + labels / 8) * aim / AIM, least)
    match parts:
        case [Particles(layout=()) as only] if len(only.weights) <= room:
            return only
    count = int(min(room, RESAMPLED[1] * aim))
    return Particles(np.full(count, 1 / count), posterior.sample(rng, count))


@per_model
def draw_program(model: Model, summed: Summed) -> tuple[Wrapped, int]:
    """It draws the labels for a batch of θ, of the size that comes with it."""
    work, width = cost([x.log_prob for x in summed.model.factors.values()])

    count = int(np.clip(CALL_WORK / work, *AT_ONCE))

    def draw(data: Data, params: Values, theta: Draws, uniforms: Array) -> Array:
        def one(x: tuple[Draws, Array]) -> Array:
            return summed.draw(data, {**params, **x[0]}, x[1])

        return batched(one, (theta, uniforms), batch_size(width))

    return jit(draw, RESAMPLED[1] * AIM / count), count


def label_calls(summed: Summed, audit: Audit) -> list[tuple[Wrapped, tuple]]:
    """The programs that `with_labels` needs, with arguments of the right types."""
    (program, count), model = draw_program(summed.whole, summed), summed.whole
    data, _, zeros = arguments = audit.arguments()
    params = {name: zeros[name] for name in model.params}
    given = summed.given.intersection(model.latents)
    theta = {name: np.zeros((count, *zeros[name].shape)) for name in given}
    uniforms = np.zeros((count, summed.entries.size))
    return [(program, (data, params, theta, uniforms)), (audit.program, arguments)]


@dataclass(eq=False)
class Drawer:
    """The labels of each particle, which do not depend on the order of asking."""

    summed: Summed
    data: Data
    params: Values
    theta: Particles
    seed: int

    def __post_init__(self) -> None:
        entries, count = self.summed.entries, len(self.theta.weights)
        self.program, self.batch = draw_program(self.summed.whole, self.summed)
        self.known = np.zeros(count, bool)
        self.states = np.zeros(
            (count, entries.size), np.min_scalar_type(entries.count.max())
        )

    def by_site(self) -> dict[str, Any]:
        return {
            site.name: LazyRows(len(self.known), partial(self.values, place))
            for place, site in enumerate(self.summed.entries.sites)
        }

    def values(self, place: int, index: np.ndarray) -> np.ndarray:
        lacking, entries = np.unique(index[~self.known[index]]), self.summed.entries
        starts = range(0, len(lacking), self.batch)
        on_threads(self.fill, (lacking[i : i + self.batch] for i in starts))
        found = self.states[index, entries.starts[place] : entries.starts[place + 1]]
        states = entries.states[place]
        narrow = np.result_type(*map(np.min_scalar_type, (states[0], states[-1])))
        values = np.array(states, narrow)[found]
        return values.reshape(len(index), *entries.sites[place].shape)

    def fill(self, index: np.ndarray) -> None:
        padded, uniforms = (
            np.resize(index, self.batch),
            np.zeros((self.batch, self.states.shape[1])),
        )
        for i, row in zip(index, uniforms, strict=False):
            np.random.default_rng([self.seed, i]).random(out=row)
        theta = {
            n: x[padded] for n, x in self.theta.values.items() if n in self.summed.given
        }
        found = self.program(self.data, dict(self.params), theta, uniforms)
        self.states[index], self.known[index] = np.asarray(found)[: len(index)], True
