"""Designs whose rows share a few long sums, as those of `u - u.mean()` do.

With A = S + C V, the precision Aᵀ W A is Sᵀ W S + G V + Vᵀ Gᵀ for a thin G. So any
structure holds the sparse S, and the rest is an update and a downdate of low rank.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from cvi.linalg.interface import PrecisionFactor, ScaledTerm, Structure
from cvi.linalg.rows import SummedRows, sum_of, weigh
from cvi.linalg.updated import UpdatedFactor


def factorise(structure: Structure, scaled: Sequence[ScaledTerm]) -> PrecisionFactor:
    """`factor_scaled`, for terms that may have sums. All have the same ones."""
    if not any(isinstance(a, SummedRows) for a, _, _ in scaled):
        return structure.factor_scaled(scaled)
    # Beside sums, a term's columns all have the same scale.
    terms = [(a, w if s is None else w * s[0] ** 2) for a, w, s in scaled]
    summed = [(a, weight) for a, weight in terms if isinstance(a, SummedRows)]
    factor = structure.factor(
        [(a.short if isinstance(a, SummedRows) else a, weight) for a, weight in terms]
    )
    pair = jnp.stack([summed[0][0].sums, sum_of([_partner(*term) for term in summed])])
    solved = jax.vmap(jax.vmap(factor.solve))(pair)
    # 2 (g vᵀ + v gᵀ) is a difference of squares, which cancel least at equal lengths.
    squares = lax.stop_gradient(jnp.sum(pair * solved, -1, keepdims=True))
    squares = jnp.where(squares > 0, squares, 1)
    balance = (squares[::-1] / squares) ** 0.25 / 2**0.5
    (v, g), (of_v, of_g) = balance * pair, balance * solved
    added = UpdatedFactor.of(factor, v + g, of_v + of_g, 1)
    rest = of_v - of_g - ((v - g) @ added.left.T) @ added.left
    return UpdatedFactor.of(added, v - g, rest, -1)


def _partner(rows: SummedRows, weight: Array) -> Array:
    """Gᵀ = Cᵀ W (S + C V / 2)."""
    loading = rows.loading
    weighted = weigh(weight, loading) if jnp.ndim(weight) else weight * loading
    square = jnp.tensordot(weighted, loading, 2 * [[*range(loading.ndim - 1)]])
    return jax.vmap(rows.short.rmatvec, -1)(weighted) + square @ rows.sums / 2
