"""Keep NaN in masked rows away from gradients, where 0 · NaN would spread it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from cvi.devices.arrays import AnyArray
from cvi.devices.sharded import Sharded, is_sharded
from cvi.graph import host
from cvi.graph.analyse.rewrite import rebuilt_factors
from cvi.graph.check.diagnose import CAUSES, at_points
from cvi.graph.expression import Node, ancestry, derive
from cvi.graph.model import Data, Model, per_model


def frontier(model: Model) -> list[Node]:
    """The real nodes at which the data alone meet the unknowns or a rule."""
    ends = jax.tree.leaves([factor.nodes for factor in model.factors.values()])
    met = [x for e in ancestry(ends) if e.outputs[0].unknowns for x in e.inputs]
    return [
        node
        for node in dict.fromkeys(met + ends)
        if not node.unknowns
        and node.constant is None
        and jnp.issubdtype(node.aval.dtype, jnp.floating)
    ]


def gaps(model: Model, data: Data) -> tuple[int, ...]:
    """The places in the frontier of the nodes that hold NaN."""
    if not any(map(has_nan, data)):
        return ()
    arrays = host.compute(frontier(model), model.known(data, {}))
    return tuple(place for place, array in enumerate(arrays) if has_nan(array))


def has_nan(x: AnyArray | Sharded) -> bool:
    if is_sharded(x):
        return bool(jnp.isnan(x.padded).any())
    return jnp.issubdtype(x.dtype, jnp.floating) and bool(np.isnan(np.asarray(x)).any())


@per_model
def fill_gaps(model: Model, places: tuple[int, ...]) -> Model:
    """Read NaN as one at some places in the frontier.

    Masks derived from the data, and deterministic sites, still see the NaN.
    """
    nodes = frontier(model)
    changes = {nodes[place]: derive(one_for_nan, nodes[place]) for place in places}
    return replace(model, factors=rebuilt_factors(model, changes))


def one_for_nan(x: jax.Array) -> jax.Array:
    return jnp.where(x != x, 1, x)


@per_model
def comparison(model: Model, filled: Model) -> Callable[[Data], Iterator[dict]]:
    """The rows of each factor that filling changes, before and after."""
    pairs = {
        name: (factor.log_prob, filled.factors[name].log_prob)
        for name, factor in model.factors.items()
        if factor.log_prob is not filled.factors[name].log_prob
    }
    return at_points(model, partial(model.evaluate, pairs))


def is_faithful(model: Model, filled: Model, data: Data) -> bool:
    """Whether filling leaves each row's density alone; refuse NaN that reaches one."""
    found, faithful = list(comparison(model, filled)(data)), True
    for name in filter(found[0].__contains__, model.factors):
        before, after = np.swapaxes([point[name] for point in found], 0, 1)
        reached = np.isnan(before).all(axis=0) & ~np.isnan(after).all(axis=0)
        if reached.any():
            place = np.argwhere(reached)[0].tolist()
            raise ValueError(
                f"Site {name!r} cannot be fitted{f' at row {place}' * bool(place)}: "
                f"{CAUSES['nan data']}."
            )
        same = np.isclose(before, after, rtol=1e-6, equal_nan=True)
        faithful &= bool(same.all() and np.isfinite(before).any(axis=0).all())
    return faithful
