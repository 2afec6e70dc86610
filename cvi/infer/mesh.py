"""Read a model with its rows sharded over a mesh, of one process or of several."""

import inspect
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from cvi.devices.processes import digest, exchange, join_rows, owners, require_same
from cvi.devices.sharded import fetch, is_sharded, replicate, shard
from cvi.graph.model import Data, Model
from cvi.graph.read.arguments import Arguments, ModelFunction, is_key, splits
from cvi.graph.read.closures import may_be_rounded, with_new_views
from cvi.graph.read.reader import Reading, read, read_with
from cvi.infer.program import recall
from cvi.results.outline import outline_of
from cvi.results.rows import find_ties
from cvi.results.signature import sign
from cvi.results.source import Record, Source

MakeSource = Callable[[Model, Data], Source]


def read_on_mesh(
    function: ModelFunction,
    arguments: Arguments,
    mesh: Mesh,
    rows: Collection[str] | None,
    settings: list[object],
) -> tuple[Reading, MakeSource]:
    """Trace a model and shard its data; all processes must share the `settings`."""
    if any(
        isinstance(x, jax.Array) and not x.is_fully_addressable
        for x in jax.tree.leaves(arguments)
    ):
        raise ValueError(
            "An argument is an array that spans processes. Pass each process its own "
            "rows as NumPy arrays; CVI shards them."
        )
    if np.ptp(owners(mesh)):
        return read_parts(function, arguments, mesh, rows, settings)
    reading = recall(read(function, *arguments))
    length = count_rows(reading.build())
    data = [
        shard(x, mesh) if np.shape(x)[:1] == (length,) else place(x, mesh)
        for x in reading.data
    ]
    return (
        replace(reading, data=data),
        lambda model, _: Source(function, arguments, model, reading.data),
    )


def count_rows(model: Model) -> int:
    """The longest leading axis that data share with an observed site."""
    observed = (x.log_prob.shape for x in model.factors.values() if x.observed)
    axes = {length for shape in observed for length in shape}
    lengths = axes.intersection(x.shape[0] for x in model.data if x.shape) - {0}
    if not lengths:
        raise ValueError(
            "mesh= found no rows to shard: no array of data has a first axis as long "
            "as an axis of an observed site. Put the rows first, or leave out mesh=."
        )
    return max(lengths)


def place(x: Any, mesh: Mesh) -> Any:
    return x if is_key(x) else replicate(x, mesh)


def read_parts(
    function: ModelFunction,
    arguments: Arguments,
    mesh: Mesh,
    rows: Collection[str] | None,
    settings: list[object],
) -> tuple[Reading, MakeSource]:
    """Trace the model on all rows, of which each process holds some."""
    arrays, merge = next(splits(arguments))
    names = argument_names(function, merge, len(arrays))
    require_same(
        mesh,
        {
            OTHER_SETTINGS: digest(*settings, sorted(rows or ())),
            OTHER_ARGUMENTS: digest(*(label for _, label in names)),
        },
    )
    arrays = [np.asarray(x) for x in arrays]
    local, counts = find_rows(arrays, names, rows, mesh)
    blanks = [
        np.broadcast_to(np.zeros((), x.dtype), (counts.sum(), *x.shape[1:]))
        if is_local
        else x
        for x, is_local in zip(arrays, local, strict=True)
    ]
    reading = read_abstractly(function, blanks, merge, mesh)
    data = [
        join_rows(arrays[i], counts, mesh)
        if i < len(local) and local[i]
        else place(x, mesh)
        for i, x in enumerate(reading.data)
    ]

    def source(model: Model, data: Data) -> Source:
        outline = outline_of(function, merge(blanks))
        if find_ties(outline, model):  # Prediction must recognise the training rows.
            gathered = merge(fetch(data[: len(arrays)]))
            record = Source(function, gathered, model, []).record
        else:
            record = Record(outline, {}, {})
        pairs = zip(data, reading.data, strict=True)
        kept = [None if is_sharded(x) else original for x, original in pairs]
        signature = sign(function, merge(blanks))
        return Source(function, None, model, kept, record, signature)

    return replace(recall(reading), data=data), source


def argument_names(function: ModelFunction, merge: Callable, count: int) -> list[tuple]:
    """For each array, the argument that holds it and a label to show."""
    marks = [object() for _ in range(count)]
    args, kwargs = merge(marks)
    signature = inspect.signature(function)
    bound = {}
    for name, x in signature.bind(*args, **kwargs).arguments.items():
        many = signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
        bound |= x if many else {name: x}
    found = {
        id(leaf): (name, name + jax.tree_util.keystr(path))
        for name, x in bound.items()
        for path, leaf in jax.tree.leaves_with_path(x)
    }
    return [found[id(mark)] for mark in marks]


def find_rows(
    arrays: list[np.ndarray],
    names: list[tuple],
    rows: Collection[str] | None,
    mesh: Mesh,
) -> tuple[np.ndarray, np.ndarray]:
    """Which arrays hold a process's own rows, and how many rows each process has."""
    if unknown := set(rows or ()) - {name for name, _ in names}:
        raise ValueError(f"rows= names {min(unknown)!r}, which is no array argument.")
    if not arrays:
        raise ValueError(NO_ROWS)
    facts = [
        (len(x) if x.ndim else -1, digest(x.shape[1:], x.dtype), digest(x))
        for x in arrays
    ]
    table = exchange(np.ravel(facts).tolist(), mesh).reshape(-1, len(arrays), 3)
    lengths, kinds, contents = table.T
    differs = np.ptp(contents, axis=1) > 0
    local = differs if rows is None else np.array([name in rows for name, _ in names])
    if not local.any():
        raise ValueError(NO_ROWS)
    first = int(np.argmax(local & (lengths.min(axis=1) >= 0)))
    counts = lengths[first]
    for i, (_, label) in enumerate(names):
        along = np.array_equal(lengths[i], counts) and counts.min() >= 0
        if differs[i] and not (local[i] and along):
            raise ValueError(NOT_ROWS.format(label))
        if local[i] and (np.ptp(kinds[i]) or not along):
            raise ValueError(MISMATCH.format(label))
        if rows is None and along and not local[i]:
            raise ValueError(AMBIGUOUS.format(label))
    return local, counts


def read_abstractly(
    function: ModelFunction, blanks: list[np.ndarray], merge: Callable, mesh: Mesh
) -> Reading:
    """Trace without the rows' values, and check that all processes traced alike."""
    reading, failure = None, None
    try:
        reading = read_with(function, blanks, merge)
        if may_be_rounded(reading.data):
            reading = read_with(with_new_views(function), blanks, merge)
    except Exception as error:
        failure = error
    anyone_failed = exchange([reading is None], mesh).any()
    if reading is None or anyone_failed:
        message = UNTRACEABLE.format(failure or "in another process.")
        raise ValueError(message) from failure
    captured = reading.data[len(blanks) :]
    values = (jax.random.key_data(x) if is_key(x) else np.asarray(x) for x in captured)
    require_same(mesh, {OTHER_MODEL: digest(portable(reading.fingerprint), *values)})
    return reading


def portable(fingerprint: Any) -> list[list[str]]:
    """Drop addresses, and the order of outputs, which NumPyro takes from a set."""
    *layout, jaxprs = fingerprint
    return [
        sorted(re.sub(" at 0x[0-9a-f]+", "", repr(item)) for item in part)
        for part in (layout, *jaxprs)
    ]


OTHER_SETTINGS = (
    "The processes differ in their key, or in an option of CVI such as init=. They "
    "take the same decisions only from the same key and options."
)
OTHER_ARGUMENTS = "The processes must pass their arrays under the same arguments."
OTHER_MODEL = (
    "The processes traced different models: an argument that is not an array, or a "
    "value that the model reads from outside, differs between them. Pass each "
    "process's rows as arguments, and give every other value in full to all. If you "
    "have, set the same PYTHONHASHSEED in all."
)
NO_ROWS = (
    "No array argument differs between the processes. Pass each process only its own "
    "rows, as arguments of the model, and name them with rows= if they are equal."
)
NOT_ROWS = (
    "The argument `{}` differs between the processes, but is not one of the arrays of "
    "rows. Those have one length in each process, along their first axis, and are all "
    "named in rows= if that is given. Every other argument must be equal everywhere."
)
MISMATCH = (
    "The argument `{}` cannot be joined across the processes. It needs one entry for "
    "each row, and the same other axes and kind of number everywhere."
)
AMBIGUOUS = (
    "The argument `{}` is equal in all processes and as long as their rows, so it "
    "could be rows or shared. Name the arguments that hold rows, as in rows=('x', 'y')."
)
UNTRACEABLE = (
    "The model cannot be traced on the rows of all processes together. Each holds only "
    "its own, so the model must not read their values with NumPy, pandas or Python: "
    "use jax.numpy, take the number of rows from len(), and pass other sizes as "
    "integers. The error was: {}"
)
