"""A block of independent members of one family, which tile one latent.

The message from a factor is the gradient in m of its expectation. Where that is written
in η instead, as for draws and quadrature nodes, the inverse Fisher matrix converts it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cvi.blocks.block import PARAMS, Block, Draw, Estimate, Inputs, Q
from cvi.blocks.starts import Starter
from cvi.devices.batching import batch_size, batched
from cvi.graph.analyse.cost import cost
from cvi.graph.analyse.rewrite import split
from cvi.graph.model import Values
from cvi.messages.beliefs import Belief, Form
from cvi.messages.draws import paired_draws
from cvi.messages.expected import Expected, Parameters, in_batches

BUDGET = 3e6  # The work to spend on the draws of one estimate.
FEWEST_DRAWS, MOST_DRAWS = 4, 64
MARGIN = 4 / 3  # A step this many times as long must still be in the domain.


@dataclass(frozen=True, eq=False)
class FamilyBlock(Block):
    name: str
    latent: str
    form: Form
    sites: Mapping[str, tuple[int, ...]]  # Those that the latent holds unconstrained.
    terms: tuple[Expected, ...]  # Of the ELBO, that involve the latent.
    owned: tuple[Expected, ...]  # Those that no later block touches.
    blocks: Mapping[str, str]  # The name of each latent's block.
    starter: Starter
    noisy: bool  # Whether any block of the plan is stochastic.

    @cached_property
    def conjugate(self) -> bool:
        return all(term.is_conjugate(self.latent) for term in self.terms)

    @cached_property
    def sampled(self) -> bool:
        return any(self.latent in term.sampled for term in self.terms)

    @property
    def guarded(self) -> bool:
        # Draws of a discrete latent jump, so they cannot compare two steps.
        return not self.conjugate and not (self.sampled and self.form.discrete)

    @property
    def stochastic(self) -> bool:
        return any(term.sampled for term in self.terms)

    @property
    def tolerance(self) -> float:
        size = np.prod(self.form.eta_shape).item()
        return 0.01 + 0.002 * size if self.noisy else 1e-6 + 1e-8 * size

    def start(self, inputs: Inputs, rng: np.random.Generator, attempt: int) -> Any:
        return self.starter(inputs.data, rng, attempt)

    def draw(self, key: Array, averaging: Array) -> Array | None:
        return key if self.stochastic else None

    def parameters(self, q: Q, terms: Sequence[Expected]) -> Parameters:
        forms = {self.latent: self.form}
        for term in terms:
            forms |= term.forms
        etas = {name: q[self.blocks[name]] for name in forms}
        return {n: (eta, forms[n].family.expectation(eta)) for n, eta in etas.items()}

    def estimate(self, inputs: Inputs, q: Q, noise: Any) -> Estimate:
        family, given = self.form.family, q.get(PARAMS, {})
        parameters = self.parameters(q, self.terms)
        eta, m = parameters[self.latent]

        def message(function: Callable[[Parameters], Array]) -> tuple[Array, Array]:
            """The values of some terms, and the gradient in m of their sum."""
            values, pullback = jax.vjp(
                lambda own: function({**parameters, self.latent: own}), (eta, m)
            )
            ((in_eta, in_m),) = pullback(jnp.ones_like(values))
            if self.conjugate or self.form.discrete:  # Nothing goes through η.
                return values, in_m
            return values, in_m + family.inverse_fisher_vector_product(eta, in_eta)

        exact = [term for term in self.terms if not term.sampled]
        drawn = [term for term in self.terms if term.sampled]
        values, direction = jnp.zeros(0), -eta
        if exact:
            values, target = message(lambda x: totals(exact, inputs, given, x))
            direction += target
        control = 0.0
        if drawn:
            means, target = message(
                lambda x: self.average(drawn, inputs, given, x, noise, direction)
            )
            values, control = jnp.concatenate([values, means[:-1]]), means[-1]
            direction += target
        entropy = family.entropy(eta).sum()
        objective = values.sum() + control + entropy
        mine = np.array([term in self.owned for term in exact + drawn], bool)
        whole = all(term in self.owned for term in drawn)
        share = values[np.flatnonzero(mine)].sum() + entropy + whole * control
        distance = self.distance(eta, m, direction) + (
            0 * objective if self.guarded else 0
        )
        return Estimate(
            objective, share, (direction, self.reach(eta, direction)), distance
        )

    def average(
        self,
        terms: Sequence[Expected],
        inputs: Inputs,
        given: Values,
        parameters: Parameters,
        key: Array,
        residual: Array | None = None,
    ) -> Array:
        """The mean of each term over draws, and then that of a correction of mean zero.

        `residual` is the exact messages less η. With it, the correction cancels the
        part of the noise that is linear in the statistics: all of it, at an exact fit.
        """
        forms = {name: term.forms[name] for term in terms for name in term.sampled}
        work, width = cost([term.factor.log_prob for term in terms])
        work *= max(
            np.prod([term.forms[s.name].num_points for s in term.summed])
            for term in terms
        )
        corrected = residual is not None and self.latent in forms
        if corrected and self.form.discrete:
            work *= np.prod(self.form.eta_shape)
        pairs = int(np.clip(BUDGET / work, FEWEST_DRAWS, MOST_DRAWS) / 2)
        keys = jax.random.split(key, len(forms))
        draws = {
            name: jax.vmap(form.typed)(
                paired_draws(form.family, keys[i], parameters[name][0], pairs)
            )
            for i, (name, form) in enumerate(forms.items())
        }

        def at(draw: Values) -> Array:
            def function(own: Values) -> Array:
                return totals(terms, inputs, {**given, **draw, **own}, parameters)

            correction = jnp.zeros(())
            if corrected:
                correction = self.correction(
                    function, draw[self.latent], parameters, residual, width
                )
            return jnp.append(function({}), correction)

        return in_batches(at, draws, width).mean(0)

    def correction(
        self,
        function: Callable,
        draw: Array,
        parameters: Parameters,
        residual: Any,
        width: int,
    ) -> Array:
        eta, m = parameters[self.latent]
        if not self.form.discrete:
            return jnp.sum(
                residual * (self.form.family.statistics(self.form.unplace(draw)) - m)
            )
        # Local expectation: each element in turn takes every state, the rest as drawn.
        weights = Belief(self.form, eta, m).probabilities()
        states = weights.shape[-1]

        def changed(index: Array) -> Array:
            value = (
                draw.ravel()
                .at[index // states]
                .set((index % states).astype(draw.dtype))
            )
            return lax.stop_gradient(
                function({self.latent: value.reshape(draw.shape)}).sum()
            )

        table = batched(
            changed, jnp.arange(weights.size), batch_size(width * MOST_DRAWS)
        )
        return jnp.sum(
            (weights - lax.stop_gradient(weights)) * table.reshape(weights.shape)
        )

    def distance(self, eta: Array, m: Array, direction: Array) -> Array:
        family = self.form.family
        if (
            self.conjugate or self.form.discrete
        ):  # The Fisher norm, averaged on the way.
            return jnp.sum(direction * (family.expectation(eta + direction) - m)) / 2
        return jnp.sum(direction * family.fisher_vector_product(eta, direction)) / 2

    def reach(self, eta: Array, direction: Array) -> Array:
        """Each member's longest step, so one near its boundary holds no other back."""
        if self.conjugate or self.form.discrete:
            return jnp.ones((), eta.dtype)

        def shorten(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            rate = jnp.where(carry[1], carry[0] / 2, carry[0])
            inside = self.form.family.contains(
                eta + MARGIN * rate[..., None] * direction
            )
            return rate, ~inside & (rate > 1e-15)

        start = jnp.full(eta.shape[:-1], 2.0, eta.dtype), jnp.ones(eta.shape[:-1], bool)
        return lax.while_loop(lambda carry: carry[1].any(), shorten, start)[0][
            ..., None
        ]

    def share(self, inputs: Inputs, q: Q, noise: Any) -> Array:
        given, parameters = q.get(PARAMS, {}), self.parameters(q, self.owned)
        total = self.form.family.entropy(q[self.name]).sum()
        if exact := [term for term in self.owned if not term.sampled]:
            total += totals(exact, inputs, given, parameters).sum()
        if drawn := [term for term in self.owned if term.sampled]:
            total += self.average(drawn, inputs, given, parameters, noise).sum()
        return total

    def move(self, eta: Array, direction: tuple[Array, Array], rate: Array) -> Array:
        change, reach = direction
        return eta + jnp.minimum(rate, reach).astype(eta.dtype) * change

    def kl(self, eta: Array, other: Array) -> Array:
        family = self.form.family
        return jnp.where(family.contains(eta), family.kl(eta, other), jnp.inf).sum()

    def sample(self, inputs: Inputs, q: Q, key: Array, earlier: Draw) -> Draw:
        x = self.form.typed(self.form.family.sample(key, q[self.name]))
        log_q = self.form.log_density(q[self.name], x).sum()
        if self.sites:
            return Draw(split(x, self.sites), {}, log_q)
        return Draw({}, {self.latent: x}, log_q)

    def separation(self, eta: Any, other: Any) -> float:
        return float(self.largest_gap(eta, other))

    @cached_property
    def largest_gap(self) -> Callable[[Array, Array], Array]:
        def gap(eta: Array, other: Array) -> Array:
            m = self.form.family.expectation(jnp.stack([eta, other]))
            return jnp.sqrt(jnp.abs(jnp.sum((eta - other) * (m[0] - m[1]), -1)).max())

        return jax.jit(gap)


def totals(
    terms: Sequence[Expected], inputs: Inputs, values: Values, parameters: Parameters
) -> Array:
    return jnp.stack([term(inputs.data, values, parameters) for term in terms])
