"""A block of independent members of one family, which tile one latent.

The message from a factor is the gradient in m of its expectation. Where that is written
in η instead, as for draws and quadrature nodes, the inverse Fisher matrix converts it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cvi.blocks.block import PARAMS, Block, Draw, Estimate, Inputs, Messages, Noise, Q
from cvi.blocks.starts import Starter
from cvi.devices.batching import batch_size, batched
from cvi.devices.compile import FEW, jit
from cvi.graph.analyse.cost import Cost, cost
from cvi.graph.analyse.rewrite import split
from cvi.graph.model import Values
from cvi.messages.beliefs import Belief, Form
from cvi.messages.draws import paired_draws
from cvi.messages.expected import Expected, Parameters, in_batches

BUDGET = 3e6  # The work to spend on the draws of one estimate: a few milliseconds.
FEWEST_DRAWS, MOST_DRAWS = 4, 64  # Averaging over steps does the rest.
IMPOSSIBLE = 100.0  # Nats, at which no draw ever takes a state.
MARGIN = 4 / 3  # A step this many times as long must still be in the domain.


class Integrand(NamedTuple):
    """Terms of the ELBO that only draws reach."""

    draw: Callable[[Array, int], Values]  # So many pairs of values, by latent.
    at: Callable[[Values], Array]  # Each term, at one of them.
    cost: Cost


@dataclass(frozen=True, eq=False)
class FamilyBlock(Block):
    name: str
    latent: str
    form: Form
    free: Mapping[
        str, tuple[int, ...]
    ]  # The sites that the latent holds unconstrained.
    terms: tuple[Expected, ...]  # Of the ELBO, that involve the latent.
    owned: tuple[Expected, ...]  # Those that no later block touches.
    blocks: Mapping[str, str]  # The name of each latent's block.
    starter: Starter
    noisy: bool  # Whether any block of the plan is stochastic.
    hidden: bool = field(default=False, kw_only=True)  # A label that no site holds.
    rough: bool = field(default=False, kw_only=True)  # See `tolerance`.

    creeps = True  # Whether it is in a mean field, which momentum speeds up.

    @property
    def sites(self) -> tuple[str, ...]:
        return () if self.hidden else tuple(self.free) or (self.latent,)

    @cached_property
    def conjugate(self) -> bool:
        return all(term.is_conjugate(self.latent) for term in self.terms)

    @cached_property
    def sampled(self) -> bool:
        return any(self.latent in term.sampled for term in self.terms)

    @property
    def bound(self) -> bool:
        """Whether its messages hold responsibilities, which move with it."""
        return any(term.bound for term in self.terms)

    @property
    def guarded(self) -> bool:
        # Draws of a discrete latent jump, so they cannot compare two steps.
        return not self.conjugate and not (self.sampled and self.form.discrete)

    @property
    def stochastic(self) -> bool:
        return any(term.sampled for term in self.terms)

    @property
    def tolerance(self) -> float:
        """A large topic model creeps on for long, inside its posterior's spread."""
        size = np.prod(self.form.eta_shape).item()
        return 0.01 + 0.002 * size if self.noisy or self.rough else 1e-6 + 1e-8 * size

    def start(
        self, inputs: Inputs, rng: np.random.Generator, attempt: int
    ) -> np.ndarray:
        return self.starter(inputs.data, rng, attempt)

    def noise(self, key: Array, averaging: Array) -> Array | None:
        return key if self.stochastic else None

    def parameters(self, q: Q, terms: Sequence[Expected]) -> Parameters:
        forms = {self.latent: self.form}
        for term in terms:
            forms |= term.forms
        etas = {name: q[self.blocks[name]] for name in forms}
        return {n: (eta, forms[n].family.expectation(eta)) for n, eta in etas.items()}

    def estimate(self, inputs: Inputs, q: Q, noise: Noise) -> Estimate:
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
        values, total = jnp.zeros(0), jnp.zeros_like(eta)
        if exact:
            values, target = message(lambda x: totals(exact, inputs, given, x))
            total += target
        control = 0.0
        if drawn:
            means, target = message(
                lambda x: self.average(drawn, inputs, q, x, noise, total - eta)
            )
            values, control = jnp.concatenate([values, means[:-1]]), means[-1]
            total += target
        entropy = family.entropy(eta).sum()
        objective = values.sum() + control + entropy
        mine = np.array([term in self.owned for term in exact + drawn], bool)
        whole = all(term in self.owned for term in drawn)
        share = values[np.flatnonzero(mine)].sum() + entropy + whole * control
        distance = self.distance(eta, m, total - eta)
        distance += 0 * objective if self.guarded else 0
        messages = Messages(total, reach=self.reach(eta, total - eta))
        return Estimate(objective, share, messages, distance)

    def integrand(
        self, terms: Sequence[Expected], inputs: Inputs, q: Q, parameters: Parameters
    ) -> Integrand:
        forms = {name: term.forms[name] for term in terms for name in term.sampled}
        work, width = cost([term.factor.log_prob for term in terms])
        work *= max(
            np.prod([term.forms[s.name].num_points for s in term.summed])
            for term in terms
        )

        def draw(key: Array, pairs: int) -> Values:
            keys = jax.random.split(key, len(forms))
            return {
                name: draw_pairs(form, keys[i], parameters[name][0], pairs)
                for i, (name, form) in enumerate(forms.items())
            }

        def at(drawn: Values) -> Array:
            return totals(terms, inputs, {**q.get(PARAMS, {}), **drawn}, parameters)

        return Integrand(draw, at, Cost(work, width))

    def average(
        self,
        terms: Sequence[Expected],
        inputs: Inputs,
        q: Q,
        parameters: Parameters,
        key: Array,
        residual: Array | None = None,
    ) -> Array:
        """The mean of each term over draws, and then that of a correction of mean zero.

        `residual` is the exact messages less η. With it, the correction cancels the
        part of the noise that is linear in the statistics: all of it, at an exact fit.
        """
        draw, at, (work, width) = self.integrand(terms, inputs, q, parameters)
        corrected = residual is not None and self.sampled
        if corrected and self.form.discrete:
            work *= np.prod(self.form.eta_shape)
        pairs = int(np.clip(BUDGET / work, FEWEST_DRAWS, MOST_DRAWS) / 2)

        def one(drawn: Values) -> Array:
            correction = jnp.zeros(())
            if residual is not None and corrected:
                correction = self.correction(at, drawn, parameters, residual, width)
            return jnp.append(at(drawn), correction)

        return in_batches(one, draw(key, pairs), width).mean(0)

    def correction(
        self,
        function: Callable[[Values], Array],
        drawn: Values,
        parameters: Parameters,
        residual: Array,
        width: int,
    ) -> Array:
        (eta, m), draw = parameters[self.latent], drawn[self.latent]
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
                function({**drawn, self.latent: value.reshape(draw.shape)}).sum()
            )

        table = batched(
            changed, jnp.arange(weights.size), batch_size(width * MOST_DRAWS)
        )
        # An impossible state is only far worse than any other, so that η stays finite.
        worst = jnp.min(table, where=jnp.isfinite(table), initial=jnp.inf)
        table = jnp.where(jnp.isfinite(table), table, worst - IMPOSSIBLE)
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

    def share(self, inputs: Inputs, q: Q, noise: Noise) -> Array:
        given, parameters = q.get(PARAMS, {}), self.parameters(q, self.owned)
        total = self.form.family.entropy(q[self.name]).sum()
        if exact := [term for term in self.owned if not term.sampled]:
            total += totals(exact, inputs, given, parameters).sum()
        if drawn := [term for term in self.owned if term.sampled]:
            total += self.average(drawn, inputs, q, parameters, noise).sum()
        return total

    def kl(self, held: Array, other: Array) -> Array:
        family = self.form.family
        return jnp.where(family.contains(held), family.kl(held, other), jnp.inf).sum()

    def sample(self, inputs: Inputs, q: Q, key: Array, earlier: Draw) -> Draw:
        x = self.form.typed(self.form.family.sample(key, q[self.name]))
        log_q = self.form.log_density(q[self.name], x).sum()
        return self.as_draw(x)._replace(log_q=log_q)

    def as_draw(self, x: Array) -> Draw:
        """A value of the latent as the model's sites."""
        return Draw(split(x, self.free)) if self.free else Draw({}, {self.latent: x})

    def separation(self, held: Array, other: Array) -> float:
        return float(self.largest_gap(held, other))

    @cached_property
    def largest_gap(self) -> Callable[[Array, Array], Array]:
        def gap(eta: Array, other: Array) -> Array:
            m = self.form.family.expectation(jnp.stack([eta, other]))
            return jnp.sqrt(jnp.abs(jnp.sum((eta - other) * (m[0] - m[1]), -1)).max())

        return jit(gap, FEW)


def draw_pairs(form: Form, key: Array, eta: Array, pairs: int) -> Array:
    """Antithetic values of a latent, along a new first axis."""
    return jax.vmap(form.typed)(paired_draws(form.family, key, eta, pairs))


def totals(
    terms: Sequence[Expected], inputs: Inputs, values: Values, parameters: Parameters
) -> Array:
    data, layout = inputs
    return jnp.stack([term(data, values, parameters, layout) for term in terms])
