"""A field without outer latents as one dense Gaussian, which keeps nothing by row.

Each batch's pseudo-observations are pooled at once into a gradient and a precision.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cvi.blocks.block import PARAMS, Block, Draw, Estimate, Inputs, Messages, Q
from cvi.blocks.conditional import FIELD, Conditional, Field
from cvi.linalg.dense import DenseFactor, gram, solve_lower
from cvi.messages.quadrature import Pseudo


class Pool(NamedTuple):
    mean: Any
    precision: Any

    def factor(self) -> DenseFactor:
        return DenseFactor(jnp.linalg.cholesky(self.precision))


@dataclass(frozen=True, eq=False)
class PooledBlock(Block):
    field: Field
    name = FIELD

    @property
    def sites(self) -> tuple[str, ...]:
        return self.field.packing.names

    @property
    def size(self) -> int:
        return self.field.packing.size

    def start(self, inputs: Inputs, rng: np.random.Generator, attempt: int) -> Pool:
        spread = 2.0 if attempt else 0.0
        return Pool(spread * rng.normal(size=self.size), 100 * np.eye(self.size))

    def sources(self, inputs: Inputs, q: Q) -> tuple[Array, Conditional, list[Pseudo]]:
        """E[log p], and pseudo-observations on each residual, then each predictor."""
        field, data, values = self.field, inputs.data, q.get(PARAMS, {})
        pool = q[self.name]
        gaussian = Conditional(
            pool.mean, pool.factor(), field.affine_maps(data, values)
        )
        total, sources = field.gaussian_density(data, values, pool.mean), []
        for index, factor in enumerate(field.gaussian):
            weight = field.precision_of(factor, data, values)
            total -= jnp.sum(weight * gaussian.marginals(index).variance) / 2
            sources.append(Pseudo(jnp.zeros(()), weight))
        for index, likelihood in enumerate(field.likelihoods, len(sources)):
            f = gaussian.marginals(index)
            value, target = likelihood.message(likelihood.bind(data, values), f)
            total += value
            sources.append(target)
        return jnp.asarray(total), gaussian, sources

    def by_row(self, inputs: Inputs, q: Q) -> list[Pseudo]:
        """One full step, in the form that `FieldBlock` holds."""
        pseudo = self.sources(inputs, q)[2][len(self.field.gaussian) :]
        gains = self.field.gains(inputs.data, q.get(PARAMS, {}))
        return [t.scaled(gain, -1) for t, gain in zip(pseudo, gains, strict=True)]

    def estimate(self, inputs: Inputs, q: Q, noise: None) -> Estimate:
        total, gaussian, sources = self.sources(inputs, q)
        pool = q[self.name]
        pairs = list(zip(gaussian.predictors, sources, strict=True))
        gradient = sum(a.rows.rmatvec(t.slope(a(pool.mean))) for a, t in pairs)
        target = sum(gram(a.rows, t.precision) for a, t in pairs)
        lower, change = pool.factor().cholesky, target - pool.precision
        whitened = solve_lower(lower, solve_lower(lower, change).T)
        distance = jnp.sum(solve_lower(lower, jnp.asarray(gradient)) ** 2) / 2
        elbo = total + self.size / 2 - gaussian.log_peak()
        distance += jnp.sum(whitened**2) / 4 + 0 * elbo
        return Estimate(elbo, elbo, Messages((gradient, target)), distance)

    def natural(self, held: Pool) -> tuple[Array, Array]:
        """With the origin at the mean, which keeps the digits of a small step."""
        return jnp.zeros_like(held.mean), held.precision

    def hold(self, held: Pool, frame: tuple[()], eta: tuple[Array, Array]) -> Pool:
        shift, precision = eta
        return Pool(held.mean + Pool(shift, precision).factor().solve(shift), precision)

    def kl(self, held: Pool, other: Pool) -> Array:
        own, theirs = held.factor(), other.factor()
        spread = jnp.sum(solve_lower(own.cholesky, theirs.cholesky) ** 2)
        offset = jnp.sum(((held.mean - other.mean) @ theirs.cholesky) ** 2)
        return (spread + offset - self.size + own.log_det() - theirs.log_det()) / 2

    def sample(self, inputs: Inputs, q: Q, key: Array, earlier: Draw) -> Draw:
        pool, noise = q[self.name], jax.random.normal(key, (self.size,))
        gaussian = Conditional(pool.mean, pool.factor(), ())
        x = pool.mean + gaussian.precision.correlate(noise)
        log_q = gaussian.log_peak() - noise @ noise / 2
        return Draw(self.field.packing.unpack(x), {}, log_q)
