"""Arrays whose rows are spread over devices, however many rows there are."""

from dataclasses import dataclass, field
from typing import Any, TypeGuard

import jax
import jax.core
import numpy as np
from jax import Array, lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from numpy.typing import ArrayLike, DTypeLike

from cvi.devices.arrays import AnyArray, Tree
from cvi.devices.evenly import extend

AXIS = "rows"  # The name of the one axis of a mesh.


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Sharded:
    """The first `length` rows of `padded`.

    JAX stores only even shards, while its partitioner pads uneven ones at the end.
    So inside a program, to slice the padding off or to put it back moves nothing.
    """

    padded: Array
    length: int = field(metadata={"static": True})
    mesh: Mesh = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.length, *self.padded.shape[1:])

    @property
    def dtype(self) -> np.dtype:
        return self.padded.dtype

    def __array__(
        self, dtype: DTypeLike | None = None, copy: bool | None = None
    ) -> np.ndarray:
        """Gather the rows, which every process must ask for at once."""
        return np.asarray(fetch(self.padded)[: self.length], dtype)


def line(mesh: Mesh) -> Mesh:
    """The same devices along one axis, which the partitioner is free to use."""
    return Mesh(mesh.devices.ravel(), (AXIS,), axis_types=(AxisType.Auto,))


def by_row(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(AXIS))


def everywhere(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def is_sharded(x: object) -> TypeGuard[Sharded]:
    return isinstance(x, Sharded)


def shard(x: ArrayLike, mesh: Mesh) -> Sharded:
    """Spread an array that this process holds in full."""
    x = np.asarray(x)
    height = -(-len(x) // mesh.size)

    def block(index: Any) -> np.ndarray:
        rows = x[index]
        return np.pad(rows, [(0, height - len(rows))] + [(0, 0)] * (x.ndim - 1))

    shape = (height * mesh.size, *x.shape[1:])
    padded = jax.make_array_from_callback(shape, by_row(mesh), block)
    return Sharded(padded, len(x), mesh)


def replicate(x: ArrayLike, mesh: Mesh) -> Array:
    """Copy to every device an array that every process holds."""
    x = np.array(x)
    return jax.make_array_from_callback(x.shape, everywhere(mesh), lambda _: x)


def to_shards(x: Array, mesh: Mesh) -> Sharded:
    """Make an array fit to leave a program in shards."""
    padded = extend(lax.with_sharding_constraint(x, by_row(mesh)), -len(x) % mesh.size)
    return Sharded(lax.with_sharding_constraint(padded, by_row(mesh)), len(x), mesh)


def from_shards(x: AnyArray | Sharded) -> AnyArray | Sharded:
    """Inside a program, the array that `x` stands for."""
    if is_sharded(x) and isinstance(x.padded, jax.core.Tracer):
        return lax.with_sharding_constraint(x.padded[: x.length], by_row(x.mesh))
    return x


def fetch(tree: Tree) -> Tree:
    """`jax.device_get` that also gathers what other processes hold."""

    def reachable(x: object) -> object:
        if is_sharded(x):
            return np.asarray(x)
        if isinstance(x, Array) and not (
            x.is_fully_addressable or x.is_fully_replicated
        ):
            mesh: Any = x.sharding
            return jax.jit(identity, out_shardings=everywhere(mesh.mesh))(x)
        return x

    return jax.device_get(jax.tree.map(reachable, tree, is_leaf=is_sharded))


def identity(x: Array) -> Array:
    return x


def largest_entry(x: AnyArray | float) -> float:
    """The largest absolute entry, found without gathering shards."""
    if isinstance(x, Array) and not x.is_fully_replicated:
        return float(abs(x).max(initial=0))
    return float(np.abs(x).max(initial=0))
