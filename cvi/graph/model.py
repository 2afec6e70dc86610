"""A model as the rest of the library sees it: sites whose parts are graph nodes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, wraps
from typing import Concatenate, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from cachetools import LRUCache
from jax import Array
from numpyro.distributions import Distribution, biject_to
from numpyro.distributions.constraints import Constraint
from numpyro.primitives import CondIndepStackFrame

from cvi.devices.arrays import Tree
from cvi.devices.sharded import from_shards
from cvi.graph.expression import Known, Node, Nodes, NodeValue, evaluate
from cvi.graph.limits import Limit

# The arrays that a model reads, in the order of `Model.data`; some may be `Sharded`.
Data = Sequence[NodeValue]
# By name: an array for each latent, and a pytree of arrays for each param.
Values = Mapping[str, Tree]
P = ParamSpec("P")
T = TypeVar("T")
MEMO_SIZE = 128  # Far above what one fit derives, so only old predictions drop out.


@dataclass(frozen=True, eq=False)
class Factor:
    """The density of one sample site, with a row for each batch element.

    `to_event`, `expand` and masks are unwrapped, so rows are those of `kind`.
    """

    name: str
    kind: type[Distribution]  # The exact class of the distribution.
    observed: bool
    plates: tuple[CondIndepStackFrame, ...]  # Their dims exclude the event.
    event_dim: int  # Of the distribution as written, wrappers included.
    event_shape: tuple[int, ...]  # Of one row.
    log_prob: Node  # By row; weighted, and -inf for a value outside the support.
    weight: Node | None  # Mask times scale, broadcastable to the rows.
    value: Node  # Masked entries are replaced by feasible ones.
    parameters: tuple[Node, ...]  # Every leaf of the distribution.
    terms: Mapping[str, Node]  # See `cvi.graph.read.terms`.
    in_support: Node  # Boolean, broadcastable to the rows.
    limits: Sequence[tuple[Limit, Node]] = ()  # On its distributions' parameters.

    @property
    def nodes(self) -> dict[str, Nodes]:
        """The fields that make up the density, each a pytree of nodes."""
        fields = ("log_prob", "weight", "value", "parameters", "terms", "in_support")
        return {name: getattr(self, name) for name in fields}


@dataclass(frozen=True, eq=False)
class Latent:
    """An unobserved sample site.

    In a scan its entries are in the order of execution, as NumPyro substitutes them.
    A latent whose earlier entries bound later ones has its unconstrained value as the
    node `free`, and its support as a function of that in `unrolled`.
    """

    name: str
    node: Node
    support: Constraint  # Its bounds are nodes.
    free_shape: tuple[int, ...] | None  # Unconstrained shape; None if discrete.
    num_states: int | None  # Of a discrete latent, if finite.
    free: Node | None = None
    unrolled: Constraint | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.node.shape

    @property
    def discrete(self) -> bool:
        return self.free_shape is None

    @property
    def bounds(self) -> frozenset[str]:
        """The unknowns that the support depends on."""
        nodes = jax.tree.leaves((self.support, self.unrolled))
        return frozenset().union(*(node.unknowns for node in nodes))


@dataclass(frozen=True, eq=False)
class Param:
    """A `numpyro.param` site; its value may be a pytree."""

    name: str
    nodes: Nodes
    initial: Nodes  # They depend on the data alone.
    constraint: Constraint
    scanned: bool  # If so, NumPyro never substitutes it.


@dataclass(frozen=True, eq=False)
class Model:
    """A traced model.

    Dictionaries are in the order of execution, but a latent follows its bounds.
    """

    data: tuple[Node, ...]
    latents: Mapping[str, Latent]
    params: Mapping[str, Param]
    factors: Mapping[str, Factor]
    deterministic: Mapping[str, Node]
    subsamples: Mapping[str, int]  # Batch sizes by plate; the sites hold every row.
    seed: Node  # A constant, behind every random number that is no latent.
    random: tuple[str, ...]  # The sites that depend on it.
    summed: tuple[str, ...] = ()  # Discrete latents that are summed out of the factors.

    @cached_property
    def memo(self) -> LRUCache:
        """What has been derived from the model, such as plans and compiled programs."""
        return LRUCache(MEMO_SIZE)

    @property
    def unknowns(self) -> dict[str, Nodes]:
        """The nodes of each latent and param."""
        nodes = {name: latent.node for name, latent in self.latents.items()}
        return nodes | {name: param.nodes for name, param in self.params.items()}

    def evaluate(
        self, wanted: Nodes, data: Data, values: Values, replace: Known | None = None
    ) -> Tree:
        """Compute a pytree of nodes; `values` need hold only what they depend on."""
        return evaluate(wanted, {**self.known(data, values), **(replace or {})})

    def known(self, data: Data, values: Values) -> dict[Node, NodeValue]:
        """Pair the input nodes with their values."""
        known = dict(zip(self.data, map(from_shards, data), strict=True))
        return known | self.named(values)

    def named(self, values: Values) -> dict[Node, NodeValue]:
        """The same for some latents and params alone."""
        known: dict[Node, NodeValue] = {}
        for name, value in values.items():
            site = self.latents.get(name)
            nodes = site.node if site else self.params[name].nodes
            known.update(zip(*map(jax.tree.leaves, (nodes, value)), strict=True))
        return known

    def log_density(
        self,
        factors: Sequence[Factor],
        data: Data,
        values: Values,
        replace: Known | None = None,
    ) -> Array | float:
        """Sum the log densities of some factors."""
        rows = self.evaluate([x.log_prob for x in factors], data, values, replace)
        return sum(map(jnp.sum, rows), 0.0)

    def constrain(
        self, free: Values, data: Data, given: Values
    ) -> tuple[dict[str, Tree], Array | float]:
        """Add unconstrained latents to `given`; also return the log Jacobian."""
        values, log_jacobian = dict(given), 0.0
        for name in filter(free.__contains__, self.latents):
            values[name], change = self.transform(name, free, data, values)
            log_jacobian += change
        return values, log_jacobian

    def transform(
        self, name: str, free: Values, data: Data, values: Values
    ) -> tuple[Array, Array]:
        """Constrain one latent, given the values of those before it."""
        latent = self.latents[name]
        chains = {
            x.free: free[n] for n, x in self.latents.items() if x.free and n in free
        }
        support = self.evaluate(latent.unrolled or latent.support, data, values, chains)
        value, log_jacobian = constrain(support, free[name])
        return value, jnp.sum(log_jacobian)

    def factors_of(self, names: Sequence[str]) -> list[Factor]:
        """List the factors that depend on any of the named latents or params."""
        return [
            factor
            for factor in self.factors.values()
            if not factor.log_prob.unknowns.isdisjoint(names)
        ]


def per_model(
    function: Callable[Concatenate[Model, P], T],
) -> Callable[Concatenate[Model, P], T]:
    """Keep a function's results for as long as the model, its first argument, lives."""

    @wraps(function)
    def recall(model: Model, /, *args: P.args, **kwargs: P.kwargs) -> T:
        key = (function, args, *kwargs.items())
        if key not in model.memo:
            model.memo[key] = function(model, *args, **kwargs)
        return model.memo[key]

    return recall


def constrain(support: Constraint, free: Array) -> tuple[Array, Array]:
    """Map a value into a support, and give the log Jacobian."""
    transform = biject_to(support)
    value = transform(free)
    return value, jnp.asarray(transform.log_abs_det_jacobian(free, value))
