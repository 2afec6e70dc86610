"""Find the indices that JAX would clamp, drop or wrap in silence."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

import jax
import numpy as np

from cvi.devices.arrays import AnyArray
from cvi.graph import host
from cvi.graph.analyse.lookups import Lookup, lookups, variants
from cvi.graph.check.diagnose import at_points
from cvi.graph.expression import Equation, Known, Node, ancestry, computes
from cvi.graph.model import Data, Model, Values

INT32 = np.iinfo(np.int32)  # JAX casts indices to this type.
NEGATIVE = (
    "Site {!r} takes the index {} from {}, and JAX counts it from the end of the axis. "
    "If it marks a missing label, as -1 does in pandas, drop or mask those rows. If "
    "it is meant, count it from 0."
)


def check_indices(model: Model, data: Data, arguments: Mapping[str, AnyArray]) -> None:
    """Refuse an index that is out of range, unless it is clipped, filled or masked.

    Indices may depend on the data, and on discrete latents in their last state. Labels
    that give a negative one get a warning, by their name among the `arguments`.
    """
    last = {
        name: np.full(x.shape, x.num_states - 1, x.node.aval.dtype)
        for name, x in model.latents.items()
        if x.num_states
    }
    densities = {name: factor.log_prob for name, factor in model.factors.items()}
    found = [
        x
        for x in lookups(densities, model.deterministic)
        if x.indices.unknowns <= last.keys()
    ]
    known, labels = model.known(data, last), integers(model, data, found)
    large = any(x.max() > INT32.max or x.min() < INT32.min for x in labels.values())
    exact = unnarrowed(found, known) if large else {}
    for x, site, index in strays(model, data, last, found, exact):
        raise ValueError(out_of_range(site, x.indices, index, x.size))
    for node, array in labels.items():
        users = [x for x in found if node in sources(x)]
        shifted = computes([x.indices for x in users], "sub")
        if (array.min() < 0 or shifted) and (name := name_of(array, arguments, model)):
            wrapped = strays(model, data, last, users, unwound(users, known))
            for _, site, index in islice(wrapped, 1):
                warnings.warn(NEGATIVE.format(site, index, name), stacklevel=2)


def sources(x: Lookup) -> set[Node]:
    return {x.indices, *(node for e in ancestry([x.indices]) for node in e.inputs)}


def integers(model: Model, data: Data, found: list[Lookup]) -> dict[Node, np.ndarray]:
    """The arrays of integers that indices are computed from."""
    used = set().union(*map(sources, found))
    return {
        node: np.asarray(x)
        for node, x in zip(model.data, data, strict=True)
        if node in used
        and node.size
        and jax.dtypes.issubdtype(node.aval.dtype, np.integer)
    }


def unnarrowed(found: list[Lookup], known: Known) -> dict[Node, np.ndarray]:
    """Values for JAX's casts of indices to 32 bits that saturate, and do not wrap."""
    casts = [
        e
        for e in ancestry([x.indices for x in found])
        if e.name == "convert_element_type" and e.outputs[0].aval.dtype == np.int32
    ]
    wide = host.compute([e.inputs[0] for e in casts], known)
    return {
        e.outputs[0]: np.clip(x, INT32.min, INT32.max).astype(np.int32)
        for e, x in zip(casts, wide, strict=True)
    }


def unwound(found: list[Lookup], known: Known) -> dict[Node, np.ndarray]:
    """Values for indices that leave the negative ones as they came."""
    wraps = [e for e in ancestry([x.indices for x in found]) if is_wrap(e)]
    plain = host.compute([e.inputs[1] for e in wraps], known)
    return {e.outputs[0]: x for e, x in zip(wraps, plain, strict=True)}


def is_wrap(e: Equation) -> bool:
    """Whether an equation chooses between an array of indices i and i + n."""
    shifted = e.inputs[-1].equation if e.name == "select_n" else None
    is_sum = shifted and shifted.name == "add" and shifted.inputs[0] is e.inputs[1]
    return bool(is_sum and e.outputs[0].shape)


def name_of(
    array: np.ndarray, arguments: Mapping[str, AnyArray], model: Model
) -> str | None:
    """Find labels among the arguments; others count only if each row has one."""
    for name, x in arguments.items():
        if np.shape(x) == array.shape and np.array_equal(x, array):
            return f"`{name}`"
    rows = [f.log_prob.shape for f in model.factors.values() if f.observed]
    return "an array of labels" if array.size > 2 and array.shape in rows else None


def strays(
    model: Model,
    data: Data,
    states: Values,
    found: Sequence[Lookup],
    changes: dict[Node, np.ndarray],
) -> Iterator[tuple[Lookup, str, int]]:
    """Yield each lookup out of range that matters, with its site and such an index."""
    known = model.known(data, states) | changes
    for x, array in zip(
        found, host.compute([x.indices for x in found], known), strict=True
    ):
        index = array[..., x.column] if array.ndim else array
        outside = index[(index < 0) | (index > x.size - x.width)]
        if outside.size and (site := affected_site(model, data, states, x, changes)):
            yield x, site, int(outside[0])


def affected_site(
    model: Model, data: Data, states: Values, lookup: Lookup, changes: Known
) -> str | None:
    """The first site whose value changes with what indices out of range yield."""
    e, sites = lookup.equation, lookup.users()

    def both(data: Data, values: Values) -> list:
        values = {**values, **states}
        results = variants(e, model.evaluate(e.inputs, data, values, changes))
        return [model.evaluate(sites, data, values, {e.outputs[0]: x}) for x in results]

    for a, b in at_points(model, both)(data):
        for name in sites:
            pairs = zip(*map(jax.tree.leaves, (a[name], b[name])), strict=True)
            if not all(np.allclose(x, y, rtol=1e-12, atol=0) for x, y in pairs):
                return name
    return None


def out_of_range(site: str, node: Node, index: int, size: int) -> str:
    shown = f"the index {index}"
    remedy = (
        "Indices count from 0: subtract 1 from labels that count from 1. To leave such "
        "rows out, mask them, or clip their index and zero them with jnp.where."
    )
    if index in (INT32.min, INT32.max):
        shown = "an index beyond 32 bits"
        remedy = "Number the labels from 0, as np.unique(return_inverse=True) does."
    elif index < 0 and any(e.name == "select_n" for e in ancestry([node])):
        shown = f"the index {index - size}"  # JAX has already wrapped it once.
    if node.unknowns:
        latents = ", ".join(map(repr, sorted(node.unknowns)))
        remedy = f"The array needs an entry for every state of {latents}."
    return (
        f"Site {site!r} uses {shown}, which is out of range for an axis of size "
        f"{size}; JAX would clamp, drop or wrap it in silence. {remedy}"
    )
