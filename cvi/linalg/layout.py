"""Where the entries of an arrow matrix are stored."""

from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np

from cvi.linalg.dense import dense_entries, dense_gram
from cvi.linalg.rows import Rows, gather, scatter, spread, sum_of


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Layout:
    """An order of the latents: `count` core blocks of `width` slots, then a border.

    `slot` maps latents to slots, and `latent` maps back, with -1 for unused slots.
    The border starts with the dense `columns`. A symmetric matrix is packed into
    one vector: the core's diagonal blocks, the blocks below them if it is `banded`,
    then the border's columns at full height. Of each mirrored pair of entries, one
    place is enough.
    """

    slot: jax.Array | np.ndarray
    latent: jax.Array | np.ndarray
    count: int = field(metadata={"static": True})
    width: int = field(metadata={"static": True})
    banded: bool = field(metadata={"static": True})
    columns: tuple[int, ...] = field(metadata={"static": True})

    @property
    def core(self) -> int:
        """The number of slots in the core."""
        return self.count * self.width

    @property
    def border(self) -> int:
        """The number of slots in the border."""
        return self.latent.shape[-1] - self.core

    def arrange(self, rows: Rows) -> Rows:
        """The rows with slots for sparse indices, and border places for columns."""
        place = {column: i for i, column in enumerate(self.columns)}
        if not all(column in place for column in rows.columns):
            rows = rows.to_sparse()
        return replace(
            rows,
            columns=tuple(place[column] for column in rows.columns),
            index=gather(self.slot, rows.index, -1)
            if rows.index.shape[1]
            else rows.index,
        )

    def gram(self, rows: Rows, weight: jax.Array) -> jax.Array:
        """Aᵀ diag(w) A, packed with each mirrored pair of entries summed."""
        rows, per_row = self.arrange(rows), jnp.ndim(weight) > 0
        height, each, parts = self.core + self.border, weight if per_row else None, []
        if rows.index.shape[1]:
            address, stray = self._addresses(rows)
            products = jnp.where(stray, jnp.nan, rows.pairs(each))
            parts.append(scatter(products, address, self._length))
        if rows.columns:
            square = dense_gram(rows.dense, each)
            tall = spread(square, tuple(self.core + c for c in rows.columns), height)
            if rows.index.shape[1]:
                tall += 2 * scatter(rows.cross(each), rows.index, height)
            tall = spread(tall, rows.columns, self.border, axis=1)
            parts.append(jnp.pad(tall.ravel(), (self._core_length, 0)))
        packed = sum_of(parts) if parts else jnp.zeros(self._length, rows.dense.dtype)
        return packed if per_row else weight * packed

    def outer(self, x: jax.Array) -> jax.Array:
        """x xᵀ, packed."""
        x = gather(x, self.latent)
        blocks = x[: self.core].reshape(self.count, self.width)
        rows = [blocks, jnp.roll(blocks, -1, axis=0)][: 1 + self.banded]
        parts = [row[:, :, None] * blocks[:, None] for row in rows]
        return jnp.concatenate(
            [*map(jnp.ravel, parts), jnp.outer(x, x[self.core :]).ravel()]
        )

    def unpack(self, packed: jax.Array) -> tuple[list[jax.Array], jax.Array, jax.Array]:
        """The core's bands, its coupling to the border, and the border's square.

        Unused slots get a unit diagonal.
        """
        half, blocks = packed / 2, (self.count, self.width)
        diagonal, *below = half[: self._core_length].reshape(-1, *blocks, self.width)
        diagonal = diagonal + diagonal.mT
        if self.latent.shape != self.slot.shape:
            unused = (self.latent[: self.core] < 0).reshape(*blocks, 1)
            diagonal += unused * jnp.eye(self.width, dtype=packed.dtype)[None]
        tall = half[self._core_length :].reshape(self.core + self.border, self.border)
        square = tall[self.core :]
        return [diagonal, *below], tall[: self.core], square + square.T

    def quadratic_forms(
        self, rows: Rows, bands: list[jax.Array], tall: jax.Array
    ) -> jax.Array:
        """diag(A M Aᵀ), from the core's bands and the border's columns of M."""
        rows, pairs = self.arrange(rows), None
        if rows.index.shape[1]:
            packed = jnp.concatenate([part.ravel() for part in (*bands, tall)])
            address, stray = self._addresses(rows)
            pairs = jnp.where(stray, jnp.nan, gather(packed, address))
        return rows.forms(pairs, *dense_entries(rows, tall, self.core))

    @property
    def _core_length(self) -> int:
        return (1 + self.banded) * self.core * self.width

    @property
    def _length(self) -> int:
        return self._core_length + (self.core + self.border) * self.border

    def _addresses(self, rows: Rows) -> tuple[jax.Array, jax.Array]:
        """Where each pair of an arranged row's sparse entries lies, and which stray.

        A pair that has no place goes to the first diagonal entry, and strays unless
        its product is zero.
        """
        first, second = rows.index[:, :, None], rows.index[:, None, :]
        low, high = jax.lax.min(first, second), jax.lax.max(first, second)
        width, core = np.int32(self.width), np.int32(self.core)
        block = jax.lax.div(low, width)
        band = jax.lax.div(high, width) - block
        row = band * core + block * width + jax.lax.rem(high, width)
        in_core = row * width + jax.lax.rem(low, width)
        in_border = low * self.border + high + (self._core_length - self.core)
        address = jax.lax.select(high < core, in_core, in_border)
        placed = (low >= 0) & ((high >= core) | (band <= int(self.banded)))
        used = jnp.any(rows.value != 0, range(1, len(rows.shape)))
        return address * placed, ~placed & used[:, :, None] & used[:, None, :]
