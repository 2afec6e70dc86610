"""Restate a model with its discrete latents summed out."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions.constraints import Constraint

from cvi.devices.compile import jit
from cvi.graph.analyse.rewrite import extra_factor
from cvi.graph.analyse.summands import split_factor
from cvi.graph.check.diagnose import constrained
from cvi.graph.expression import Known, Node, Nodes, derive
from cvi.graph.host import compute
from cvi.graph.model import Data, Factor, Latent, Model, Values, per_model
from cvi.labels.entries import Entries, Unsummable, states_of
from cvi.labels.order import Order, find_order
from cvi.labels.priors import peaks_of
from cvi.labels.scaled import LEAST_CELLS
from cvi.labels.sums import draw_states, log_marginal, scalable
from cvi.labels.tables import Slots, find_slots, looked_up, possible, table_of


@dataclass(frozen=True)
class Reads:
    """Which labels each row reads. Equal for data that give the same answer."""

    digest: bytes
    entries: Entries = field(compare=False)
    slots: Sequence[tuple[Factor, Slots]] = field(compare=False)


@dataclass(frozen=True, eq=False)
class Summed:
    """A model as p(θ, y) p(z | θ, y), for continuous θ and labels z."""

    whole: Model
    entries: Entries
    slots: Sequence[tuple[Factor, Slots]]
    tables: Sequence[Node]
    order: Order

    @cached_property
    def given(self) -> frozenset[str]:
        """The unknowns that the labels are drawn given."""
        return frozenset().union(*(table.unknowns for table in self.tables))

    @property
    def has_chains(self) -> bool:
        return any(x.is_chain for x in self.order.sums)

    @cached_property
    def absorbed(self) -> tuple[str, ...]:
        """The factors that read labels."""
        return tuple(x.name for x in self.whole.factors_of(list(self.entries.names)))

    @cached_property
    def model(self) -> Model:
        """Of θ alone. A latent whose prior was absorbed keeps an empty one."""
        whole, names = self.whole, self.entries.names
        latents = {n: x for n, x in whole.latents.items() if n not in names}
        factors = {n: x for n, x in whole.factors.items() if n not in self.absorbed}
        for name in filter(latents.__contains__, self.absorbed):
            prior = whole.factors[name]
            empty = extra_factor(name, derive(lambda: jnp.zeros(())))
            terms = peaks_of(prior, latents[name], self.entries)
            factors[name] = replace(empty, parameters=prior.parameters, terms=terms)
        sums = derive(partial(log_marginal, self.order), self.tables)
        for place, rows in enumerate(sums):
            name = f"{self.absorbed[-1]} (summed{f', {place + 1}' * bool(place)})"
            factors[name] = extra_factor(name, rows)
        summed = tuple(x.name for x in self.entries.sites)
        return replace(
            whole, latents=latents, factors=factors, deterministic={}, summed=summed
        )

    @cached_property
    def with_terms(self) -> Model:
        """The same, with what closed forms need to know of each sum."""
        model, nodes = self.model, [factor.nodes for factor, _ in self.slots]
        sums = (
            x for name, x in model.factors.items() if name not in self.whole.factors
        )
        factors = {
            x.name: replace(x, terms={"sum": Absorbed(nodes, self, place)})
            for place, x in enumerate(sums)
        }
        return replace(model, factors={**model.factors, **factors})

    @cached_property
    def tabled(self) -> dict[str, Factor]:
        """The absorbed factors as their tables give them, for an audit."""

        def rows(tables: list[Array], labels: list[Array]) -> dict[str, Array]:
            pairs = zip(labels, self.entries.states, strict=True)
            states = jnp.concatenate(
                [x.ravel().astype(int) - s.start for x, s in pairs]
            )
            found = {name: [] for name in self.absorbed}
            for (factor, slots), table in zip(self.slots, tables, strict=True):
                found[factor.name].append(looked_up(slots.scope, table, states).ravel())
            return {name: possible(jnp.concatenate(x)) for name, x in found.items()}

        found = derive(rows, self.tables, [x.node for x in self.entries.sites])
        return {n: replace(self.whole.factors[n], log_prob=x) for n, x in found.items()}

    def draw(self, data: Data, values: Values, uniforms: Array) -> Array:
        """The state of every entry, given θ."""
        tables = self.whole.evaluate(self.tables, data, values)
        return draw_states(self.order, tables, uniforms)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Absorbed:
    """The factors within a sum, whose nodes follow any restatement of the model."""

    nodes: list[dict[str, Nodes]]
    summed: Summed = field(metadata={"static": True})
    place: int = field(metadata={"static": True})  # Among those of `log_marginal`.

    def factors(self) -> Iterator[tuple[Factor, Slots]]:
        for (factor, slots), nodes in zip(self.summed.slots, self.nodes, strict=True):
            yield replace(factor, **nodes), slots


def sum_out(model: Model, data: Data) -> Summed:
    """Raise `Unsummable` if that is impossible, or a sum has too many terms."""
    summed = summed_for(model, find_reads(model, model.known(data, {})))
    if any(x.entries[x.window :, :, 0].size >= LEAST_CELLS for x in summed.order.sums):
        found = scaling_check(model, summed)(data)
        return with_scaled(model, summed, frozenset(i for i in found if found[i]))
    return summed


@per_model
def scaling_check(model: Model, summed: Summed) -> Callable[[Data], dict[int, Array]]:
    """A move that the model rules out shows at any θ."""
    rest = [x for x in model.latents.values() if not x.discrete]
    free = {x.name: np.full(x.free_shape or (), 0.1) for x in rest}

    def check(data: Data) -> dict[int, Array]:
        values = constrained(model, data, free, {})
        return scalable(summed.order, model.evaluate(summed.tables, data, values))

    return jit(check, 0)


@per_model
def with_scaled(model: Model, summed: Summed, places: frozenset[int]) -> Summed:
    sums = (x._replace(scaled=i in places) for i, x in enumerate(summed.order.sums))
    return replace(summed, order=summed.order._replace(sums=tuple(sums)))


@per_model
def summed_for(model: Model, reads: Reads) -> Summed:
    order = find_order([x.scope for _, x in reads.slots], reads.entries)
    tables = [table_of(x, reads.entries.names) for _, x in reads.slots]
    return Summed(model, reads.entries, reads.slots, tables, order)


def find_reads(model: Model, known: Known) -> Reads:
    sites = tuple(x for x in model.latents.values() if x.discrete)
    entries = Entries(sites, tuple(states_of(x, known) for x in sites))
    for latent in model.latents.values():
        if not latent.bounds.isdisjoint(entries.names):
            raise Unsummable(f"they bound the support of {latent.name!r}")
    factors = [
        piece
        for factor in model.factors_of(list(entries.names))
        for piece in split_factor(factor, entries.names)
    ]
    factors += [in_support(model, x) for x in sites if is_ragged(x, known)]
    slots = [(x, find_slots(x.log_prob, entries, known)) for x in factors]
    digest = hashlib.sha256(repr(entries.states).encode())
    for _, x in slots:
        for array in (x.scope.codes, *x.places.values()):
            digest.update(repr(array.shape).encode() + array.tobytes())
    return Reads(digest.digest(), entries, slots)


def is_ragged(latent: Latent, known: Known) -> bool:
    """Whether its entries have different ranges of states."""
    return any(np.ptp(compute([x], known)[0]) for x in jax.tree.leaves(latent.support))


@per_model
def in_support(model: Model, latent: Latent) -> Factor:
    def log_indicator(support: Constraint, value: Array) -> Array:
        return jnp.where(support.check(value), 0.0, -jnp.inf)

    return extra_factor(latent.name, derive(log_indicator, latent.support, latent.node))
