"""Where the entries of an arrow matrix are stored."""

from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np

from cvi.linalg.dense import dense_forms, dense_gram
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
        height, parts = self.core + self.border, []
        if rows.index.shape[1]:
            products, address = self._pairs(rows)
            products = products * weight[:, None, None] if per_row else products
            parts.append(scatter(products, address, self._length))
        if rows.columns:
            square = dense_gram(rows.dense, weight if per_row else None)
            tall = spread(square, tuple(self.core + c for c in rows.columns), height)
            if rows.index.shape[1]:
                value = rows.value * weight[:, None] if per_row else rows.value
                cross = value[:, :, None] * rows.dense[:, None, :]
                tall += 2 * scatter(cross, rows.index, height)
            tall = spread(tall, rows.columns, self.border, axis=1)
            parts.append(jnp.pad(tall.ravel(), (self._core_length, 0)))
        packed = sum_of(parts) if parts else jnp.zeros(self._length, rows.dense.dtype)
        return packed if per_row else weight * packed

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
        rows, parts = self.arrange(rows), []
        if rows.index.shape[1]:
            products, address = self._pairs(rows)
            packed = jnp.concatenate([part.ravel() for part in (*bands, tall)])
            parts.append(jnp.sum(products * gather(packed, address), (1, 2)))
        if rows.columns:
            parts.append(dense_forms(rows, tall, self.core))
        return sum_of(parts) if parts else jnp.zeros(len(rows.index), tall.dtype)

    @property
    def _core_length(self) -> int:
        return (1 + self.banded) * self.core * self.width

    @property
    def _length(self) -> int:
        return self._core_length + (self.core + self.border) * self.border

    def _pairs(self, rows: Rows) -> tuple[jax.Array, jax.Array]:
        """The products of each arranged row's sparse entries, and their addresses.

        A nonzero product that has no place becomes a NaN on the first diagonal entry.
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
        products = rows.value[:, :, None] * rows.value[:, None, :]
        spoiled = jnp.where(placed | (products == 0), products, jnp.nan)
        return spoiled, address * placed
