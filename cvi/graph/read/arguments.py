"""Separate a model's arguments into arrays and everything else."""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import BCOO
from scipy.sparse import issparse

from cvi.devices.arrays import AnyArray, afresh
from cvi.devices.sharded import Sharded, is_sharded

ModelFunction = Callable[..., object]  # A NumPyro model.
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Split = tuple[list[Any], Callable[[Sequence[Any]], Arguments]]
NUMERIC = "biuf"  # NumPy's kinds: booleans, integers, unsigned ones and floats.


class Column(np.ndarray):
    """An array that can be unwrapped as the pandas column that it came from."""

    def to_numpy(self, dtype: Any = None) -> np.ndarray:
        return np.asarray(self, dtype)

    values = property(to_numpy)


@jax.tree_util.register_pytree_node_class
class TracedFrame:
    """The columns of a data frame, which may be abstract."""

    def __init__(self, columns: dict[Any, Any]) -> None:
        self._columns = columns

    def __getitem__(self, name: Any) -> Any:
        if isinstance(name, list):
            return jnp.stack([self._columns[item] for item in name], axis=1)
        return self._columns[name]

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_columns", ()):
            raise AttributeError(f"The data frame has no column {name!r}.")
        return self._columns[name]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._columns)

    def items(self) -> Any:
        return self._columns.items()

    def __len__(self) -> int:
        return len(next(iter(self._columns.values()), ()))

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        raise TypeError("The model uses a data frame both by column and as a matrix.")

    def tree_flatten(self) -> tuple[Any, Any]:
        return tuple(self._columns.values()), tuple(self._columns)

    @classmethod
    def tree_unflatten(cls, names: Any, columns: Any) -> "TracedFrame":
        return cls(dict(zip(names, columns, strict=True)))


def is_frame(x: Any) -> bool:
    return hasattr(type(x), "iloc") and x.ndim == 2


def is_key(x: AnyArray | Sharded) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def is_float(x: AnyArray | Sharded) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def is_data(x: object) -> bool:
    """Whether an argument is, or converts to, one array."""
    if isinstance(x, list):
        return is_rectangular(x)
    if isinstance(x, jax.Array):
        return not is_key(x)
    return isinstance(x, float) or (
        hasattr(type(x), "__array__") and type(x) is not TracedFrame
    )


def is_rectangular(x: list) -> bool:
    """Whether a list holds numbers, or lists of one length that do."""
    while x and all(isinstance(row, list) and len(row) == len(x[0]) for row in x):
        x = [item for row in x for item in row]
    return bool(x) and all(
        isinstance(item, int | float | np.number | np.bool_) for item in x
    )


def as_array(x: Any) -> np.ndarray:
    """Convert data, with NaN for the entries that pandas or a masked array omits."""
    if is_frame(x):
        return np.stack([as_array(column) for _, column in x.items()], axis=1)
    if np.ma.is_masked(x) and x.dtype.kind in NUMERIC:
        return np.where(x.mask, np.nan, x.data)
    array = np.asarray(x)
    if array.dtype == object:
        if hasattr(x, "isna"):
            array = np.where(np.asarray(x.isna()), np.nan, array)
        if is_rectangular(items := array.tolist() if array.ndim else []):
            return np.array(items)
    return array


def clean(x: Any) -> Any:
    """View numeric data as a NumPy array of the working precision."""
    if isinstance(x, jax.core.Tracer) or not is_data(x):
        return x
    array = as_array(x)
    if array.dtype.kind not in NUMERIC:
        return x
    if array.ndim == 0 and array.dtype.kind != "f":
        return array.item()  # Sizes and flags must stay concrete.
    widest = {"b": bool, "f": float}.get(array.dtype.kind, int)
    array = array.astype(jax.dtypes.canonicalize_dtype(widest), copy=False)
    return array.view(Column) if hasattr(type(x), "iloc") else afresh(array)


def as_traced_frame(frame: Any) -> TracedFrame:
    return TracedFrame({name: clean(column) for name, column in frame.items()})


def as_frame(frame: Any) -> Any:
    """Keep a frame for the sake of its methods, with plain columns of full width."""
    frame = frame.copy(deep=False)
    for name, column in list(frame.items()):
        frame[name] = clean(column)
    return frame


def splits(arguments: Arguments) -> Iterator[Split]:
    """Yield ways to call a model, from the most abstract to the arguments as given.

    Each is the arrays to trace, and a function that puts them back in place. A data
    frame becomes a matrix last, since methods such as `mean` then change their meaning.
    """

    def convert(frames: Callable[[Any], Any]) -> Arguments:
        return jax.tree.map(
            lambda x: frames(x) if is_frame(x) else clean(x), arguments, is_leaf=is_data
        )

    yield from abstract_then_concrete(convert(as_traced_frame))
    if any(map(is_frame, jax.tree.leaves(arguments, is_leaf=is_data))):
        yield concrete(convert(as_frame))
        yield from abstract_then_concrete(convert(clean))
    yield concrete(arguments)
    if any(map(issparse, jax.tree.leaves(arguments))):  # Last, as its methods are lost.
        yield next(splits(jax.tree.map(as_bcoo, arguments, is_leaf=is_data)))


def as_bcoo(x: Any) -> Any:
    with jax.core.eval_context():
        return BCOO.from_scipy_sparse(x.astype(float)) if issparse(x) else x


def concrete(arguments: Arguments) -> Split:
    return [], lambda _: arguments


def abstract_then_concrete(arguments: Arguments) -> Iterator[Split]:
    leaves, tree = jax.tree.flatten(arguments)
    places = [
        place
        for place, leaf in enumerate(leaves)
        if isinstance(leaf, np.ndarray | jax.Array)
        and is_data(leaf)
        and is_numeric(leaf)
    ]

    def merge(arrays: Sequence[Any]) -> Arguments:
        replaced = dict(enumerate(leaves)) | dict(zip(places, arrays, strict=True))
        return tree.unflatten(replaced.values())

    arrays = [leaves[place] for place in places]
    yield [np.asarray(x) if isinstance(x, Column) else x for x in arrays], merge
    yield concrete(arguments)


def is_numeric(array: Any) -> bool:
    return array.dtype.kind in NUMERIC


def by_parameter(function: ModelFunction, arguments: Arguments) -> dict[str, Any]:
    """The arguments by the names of their parameters."""
    args, kwargs = arguments
    try:
        return dict(inspect.signature(function).bind(*args, **kwargs).arguments)
    except (TypeError, ValueError):
        return {"args": args, **kwargs}


def named_arrays(function: ModelFunction, arguments: Arguments) -> dict[str, AnyArray]:
    """The numeric arrays among the arguments, by parameter name, key and column."""
    found = {}

    def visit(name: str, x: Any) -> None:
        if isinstance(x, dict | TracedFrame) or is_frame(x):
            for key, item in x.items():
                visit(f"{name}.{key}", item)
        elif is_data(x) and not is_sharded(x):
            array = x if isinstance(x, jax.Array) else as_array(x)
            if array.ndim and is_numeric(array):
                found[name] = array
        elif isinstance(x, tuple | list):
            for place, item in enumerate(x):
                visit(f"{name}.{place}", item)
        elif not callable(x):  # An object that holds data, such as a dataclass.
            for key, item in getattr(x, "__dict__", {}).items():
                if is_data(item) and not key.startswith("_"):
                    visit(f"{name}.{key}", item)

    for name, x in by_parameter(function, arguments).items():
        visit(name, x)
    return found


def unusable(model: ModelFunction, arguments: Arguments, error: Exception) -> list[str]:
    """Describe each argument that looks like data, but may have caused an error."""
    indexing = bool(re.search(r"ind(ex|ices).*integer", str(error), re.I | re.S))
    return [
        fault
        for name, x in by_parameter(model, arguments).items()
        for fault in argument_faults(name, x, indexing)
    ]


def argument_faults(name: str, x: Any, indexing: bool) -> Iterator[str]:
    if issparse(x):
        yield (
            f"The argument `{name}` is a scipy.sparse matrix. Multiply by it with `@`, "
            f"pass {name}.toarray(), or keep it sparse as "
            f"jax.experimental.sparse.BCOO.from_scipy_sparse({name})."
        )
    elif isinstance(x, dict) or is_frame(x):
        for key, item in x.items():
            yield from argument_faults(f"{name}[{key!r}]", item, indexing)
    elif isinstance(x, tuple):
        for index, item in enumerate(x):
            yield from argument_faults(f"{name}[{index}]", item, indexing)
    elif (isinstance(x, list) or is_data(x)) and not isinstance(x, jax.core.Tracer):
        try:
            array = as_array(x)
        except ValueError:
            yield f"The argument `{name}` is ragged: pad and mask its rows."
            return
        if array.dtype.kind not in NUMERIC + "c":
            kinds = ", ".join(sorted({type(item).__name__ for item in array.flat}))
            yield (
                f"The argument `{name}` holds {kinds}, not numbers alone: encode "
                "labels as integers from 0, and missing values as NaN."
            )
        elif indexing and array.dtype.kind == "f" and is_whole(array):
            yield (
                f"The argument `{name}` holds whole numbers as floats, which cannot "
                "index an array. If they are labels, drop or mask any that are "
                "missing, and convert them with .astype(int)."
            )


def is_whole(array: np.ndarray) -> bool:
    return not np.any(np.abs(array - np.round(array)) > 0)
