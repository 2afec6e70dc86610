"""Designs whose rows share a few long sums, as those of `u - u.mean()` do.

With A = S + C V, the precision Aᵀ W A is Sᵀ W S + G V + Vᵀ Gᵀ for a thin G. So any
structure holds the sparse S, and the rest is an update and a downdate of low rank.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from cvi.linalg.interface import PrecisionFactor, Structure, Term
from cvi.linalg.rows import SummedRows, inner, sum_of, weigh
from cvi.linalg.updated import UpdatedFactor


def factorise(structure: Structure, terms: Sequence[Term]) -> PrecisionFactor:
    """`structure.factor`, for terms that may have sums. All have the same ones."""
    summed = [(a, weight) for a, weight in terms if isinstance(a, SummedRows)]
    factor = structure.factor(
        [(a.short if isinstance(a, SummedRows) else a, weight) for a, weight in terms]
    )
    if not summed:
        return factor
    v, g = summed[0][0].sums, sum_of([_partner(*term) for term in summed])
    # 2 (g vᵀ + v gᵀ) is a difference of squares, which cancel least at equal lengths.
    of_v, of_g = (lax.stop_gradient(_lengths(factor, x)) for x in (v, g))
    balance = jnp.sqrt(of_g / of_v)[:, None]
    v, g = v * balance / 2**0.5, g / balance / 2**0.5
    return UpdatedFactor.of(UpdatedFactor.of(factor, v + g, 1), v - g, -1)


def _partner(rows: SummedRows, weight: Array) -> Array:
    """Gᵀ = Cᵀ W (S + C V / 2)."""
    loading = rows.loading
    weighted = weigh(weight, loading) if jnp.ndim(weight) else weight * loading
    square = jnp.tensordot(weighted, loading, 2 * [[*range(loading.ndim - 1)]])
    return jax.vmap(rows.short.rmatvec, -1)(weighted) + square @ rows.sums / 2


def _lengths(factor: PrecisionFactor, vectors: Array) -> Array:
    """Under the covariance; one for a vector of zeros."""
    squares = inner(jax.vmap(factor.solve)(vectors), vectors)
    return jnp.sqrt(jnp.where(squares > 0, squares, 1))
