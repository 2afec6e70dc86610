"""Split a `cond`, so that each of its results depends only on what it reads.

NumPyro's `cond` returns every site of its branches, so a bound, a constant and an
observation would otherwise all seem to depend on every latent in it.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.core
from jax import lax
from jax.extend.core import JaxprEqn
from jax.interpreters.partial_eval import dce_jaxpr

from cvi.graph.expression import Node, derive


def split_cond(source: JaxprEqn, inputs: Sequence[Node]) -> list[Node] | None:
    """Make one `cond` for each set of operands; None for an equation that stays."""
    if source.primitive.name != "cond" or source.effects:
        return None
    branches, places = source.params["branches"], range(len(source.outvars))
    groups: dict[tuple[bool, ...], list[int]] = {}
    for place in places:
        reads = [dce_jaxpr(x.jaxpr, [i == place for i in places])[1] for x in branches]
        groups.setdefault(tuple(map(any, zip(*reads, strict=True))), []).append(place)
    if all(map(all, groups)):
        return None
    results = {}
    for used, wanted in groups.items():
        kept = [i in wanted for i in places]
        cases = [
            partial(jax.core.eval_jaxpr, dce_jaxpr(x.jaxpr, kept, used)[0], x.consts)
            for x in branches
        ]
        operands = [node for node, read in zip(inputs[1:], used, strict=True) if read]
        found = derive(partial(switch, cases), inputs[0], *operands)
        results.update(zip(wanted, found, strict=True))
    return [results[place] for place in places]


def switch(cases: list[Any], index: Any, *operands: Any) -> Any:
    return lax.switch(index, cases, *operands)
