"""What the processes of a mesh tell each other. Each calls these at the same point."""

import hashlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from cvi.devices.sharded import Sharded, by_row, fetch


def owners(mesh: Mesh) -> np.ndarray:
    """The process of each device."""
    return np.array([device.process_index for device in mesh.devices.flat])


def exchange(numbers: Sequence[int], mesh: Mesh) -> np.ndarray:
    """Stack equally many integers from each process, in the order of the processes."""
    row = np.array([numbers], np.int64)
    shape = (mesh.size, row.size)
    table = fetch(jax.make_array_from_callback(shape, by_row(mesh), lambda _: row))
    return table[np.unique(owners(mesh), return_index=True)[1]]


def digest(*parts: object) -> int:
    """A number that is equal for equal arrays, and for values that print alike."""
    total = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray | Array):
            total.update(np.ascontiguousarray(part).data)
            part = part.shape, part.dtype
        total.update(repr(part).encode())
    return int.from_bytes(total.digest()[:7])


def require_same(mesh: Mesh, complaints: dict[str, int]) -> None:
    """Raise everywhere the first complaint whose number differs between processes."""
    table = exchange(list(complaints.values()), mesh)
    for complaint, column in zip(complaints, table.T, strict=True):
        if np.ptp(column):
            raise ValueError(complaint)


def join_rows(local: np.ndarray, counts: np.ndarray, mesh: Mesh) -> Sharded:
    """Concatenate the processes' rows into even shards, one shard's worth at a time."""
    owner, length = owners(mesh), int(counts.sum())
    height, firsts = -(-length // mesh.size), np.cumsum(counts) - counts
    rank = np.unique(owner, return_inverse=True)[1]
    # Device d offers the rows starts[d]:stops[d], an even share of its process's.
    place = np.array([np.sum(owner[:d] == owner[d]) for d in range(mesh.size)])
    shares = np.bincount(rank)[rank]
    starts, stops = (
        firsts[rank] + counts[rank] * (place + end) // shares for end in (0, 1)
    )

    def parcel(hop: int, index: Any) -> np.ndarray:
        """What a device holds of the shard `hop` places on, with zeros for the rest."""
        device = index[0].start // height
        base, first = (device + hop) % mesh.size * height, firsts[rank[device]]
        low, high = max(starts[device], base), min(stops[device], base + height)
        block = np.zeros((height, *local.shape[1:]), local.dtype)
        if low < high:
            block[low - base : high - base] = local[low - first : high - first]
        return block

    shape = (height * mesh.size, *local.shape[1:])
    hops = {
        (target - device) % mesh.size
        for device in range(mesh.size)
        for target in range(starts[device] // height, -(-stops[device] // height))
    }
    total = jax.make_array_from_callback(shape, by_row(mesh), partial(parcel, 0))
    for hop in sorted(hops - {0}):
        sent = jax.make_array_from_callback(shape, by_row(mesh), partial(parcel, hop))
        total = deliver(total, sent, hop, mesh).block_until_ready()
    return Sharded(total, length, mesh)


@partial(jax.jit, static_argnums=(2, 3))
def deliver(total: Array, sent: Array, hop: int, mesh: Mesh) -> Array:
    route = [(device, (device + hop) % mesh.size) for device in range(mesh.size)]
    spec = by_row(mesh).spec

    def add(mine: Array, parcel: Array) -> Array:
        return jnp.add(mine, jax.lax.ppermute(parcel, mesh.axis_names, route))

    return jax.shard_map(add, mesh=mesh, in_specs=spec, out_specs=spec)(total, sent)
