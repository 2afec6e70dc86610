"""The term of outcomes whose probabilities are sums, as in a topic model.

Its label is never stored, whether the model sums over it, as in `theta @ beta`, or
samples it. Only the outcomes that were observed are computed.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import gammaln
from scipy import special

from cvi.graph import host
from cvi.graph.model import Data, Factor, Values
from cvi.messages import sums
from cvi.messages.beliefs import Belief, Need
from cvi.messages.covariances import Expectation
from cvi.messages.expected import Expected, Parameters, find_needs
from cvi.messages.moments import NoClosedForm

ROWS = "rows"  # The entry of the layout that lists the rows of a batch.
SPARSE = 4  # An entry that is looked up costs as much as several of a matrix product.


class Entries(NamedTuple):
    """The observed outcomes of each row, along a last axis; padded with zero counts."""

    index: Any  # None for every outcome, in order.
    counts: Any
    constant: Any  # What a row's density has besides, with a last axis of length one.


@dataclass(frozen=True, eq=False)
class Counts(Expected):
    """A lower bound on E_q of a categorical or multinomial log density."""

    label: Factor | None = None  # Of a sampled label that is summed out here.

    bound = True

    @property
    def key(self) -> str:
        """Of its `Entries` in the layout, if they were listed ahead."""
        return f"{self.factor.name} (entries)"

    @property
    def outcomes(self) -> int:
        return self.factor.terms["probs"].shape[-1]

    def __call__(
        self, data: Data, values: Values, parameters: Parameters, layout: Mapping = {}
    ) -> Array:
        params = {name: x for name, x in values.items() if name in self.model.params}
        listed = layout.get(self.key)
        if listed and ROWS in layout:
            listed = jax.tree.map(lambda x: self.of_batch(x, layout[ROWS]), listed)
        return self.total(data, params, {n: parameters[n] for n in self.forms}, listed)

    def of_batch(self, x: Array, rows: Array) -> Array:
        """The plate's axis is the one that is shorter in a batch."""
        for axis, length in enumerate(self.factor.log_prob.shape):
            if length != x.shape[axis]:
                return jnp.take(x, rows, axis, mode="clip")
        return x

    def integrate(
        self,
        data: Data,
        values: Values,
        beliefs: Mapping[str, Belief],
        needs: set[tuple[str, Need]],
        listed: Entries | None = None,
    ) -> Array:
        e, factor = Expectation(self.model.known(data, values), beliefs), self.factor
        index, counts, constant = listed or self.entries(e)
        logs = jnp.log(jnp.where(counts == 0, 1.0, self.probabilities(e, index)))
        rows = jnp.sum(counts * logs, -1) + constant[..., 0]
        if factor.weight is not None:
            weight = e.known(factor.weight)
            rows = weight * jnp.where(weight == 0, 0.0, rows)
        needs.update(e.needs)
        return jnp.broadcast_to(rows, factor.log_prob.shape).sum()

    def probabilities(self, e: Expectation, index: Array | None) -> Array:
        """The bound on each listed outcome's geometric mean."""
        probs = self.factor.terms["probs"]
        terms = self.over_label(e) if self.label else sums.geometric(e, probs)
        return sums.computed(terms if index is None else sums.at(terms, index))

    def over_label(self, e: Expectation) -> sums.Sum:
        """The sum over a sampled label, as if the model had written it."""
        assert self.label
        z, prior = self.model.latents[self.label.name].node, self.label.terms["probs"]

        def given(state: Array) -> Array:
            value = jnp.full((1,) * len(z.shape), state, z.aval.dtype)
            own = Expectation(e.values | {z: value}, e.beliefs)
            return own.log(self.factor.terms["probs"])

        table = jax.vmap(given, out_axes=-1)(jnp.arange(prior.shape[-1]))
        logs = e.log(prior)[..., None, :], table
        return [tuple(map(sums.exponential, logs))]

    def entries(self, e: Expectation) -> Entries:
        factor = self.factor
        constant = jnp.where(e.raw(factor.in_support), 0.0, -jnp.inf)[..., None]
        if factor.kind is dist.CategoricalProbs:
            return Entries(
                jnp.asarray(e.raw(factor.value), int)[..., None], 1, constant
            )
        counts = e.known(factor.value)
        counts = jnp.broadcast_to(counts, (*counts.shape[:-1], self.outcomes))
        orders = gammaln(e.known(factor.terms["total_count"]) + 1)
        orders -= gammaln(counts + 1).sum(-1)
        return Entries(None, counts, constant + orders[..., None])

    def list_entries(self, data: Data) -> Entries | None:
        """A multinomial's, on the host, so that no step has to read all its zeros."""
        factor, shape = self.factor, self.factor.log_prob.shape
        if factor.kind is not dist.MultinomialProbs:
            return None
        nodes = [factor.value, factor.terms["total_count"]]
        if any(node.unknowns for node in nodes):
            return None
        dense, total = host.compute(nodes, self.model.known(data, {}))
        dense = np.broadcast_to(dense, (*shape, self.outcomes))
        index, counts = nonzero_entries(dense)
        orders = special.gammaln(total + 1) - special.gammaln(counts + 1).sum(-1)
        if SPARSE * index.shape[-1] > self.outcomes:
            return Entries(None, dense.astype(float), orders[..., None])
        return Entries(index, counts, orders[..., None])


def nonzero_entries(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Their places along the last axis and their values, padded to the longest row."""
    rows, columns = np.divmod(np.flatnonzero(x != 0), x.shape[-1])
    places = np.arange(len(rows)) - np.searchsorted(rows, rows)
    shape = x.size // x.shape[-1], places.max(initial=0) + 1
    index, values = np.zeros(shape, np.int32), np.zeros(shape)
    index[rows, places] = columns
    values[rows, places] = x.reshape(-1, x.shape[-1])[rows, columns]
    return index.reshape(*x.shape[:-1], -1), values.reshape(*x.shape[:-1], -1)


def bounded(term: Expected) -> Expected:
    """Put the bound in place of draws, where q cuts a sum's latents apart anyway."""
    factor, forms = term.factor, term.forms
    counted = factor.kind in (dist.CategoricalProbs, dist.MultinomialProbs)
    coupled = len(forms) > 1 and not any(form.discrete for form in forms.values())
    if not (counted and coupled and term.sampled):
        return term
    counts = Counts(term.model, factor, forms)
    try:
        counts = replace(counts, needs=find_needs(counts, Belief))
    except NoClosedForm:
        return term
    return counts if all(map(counts.is_conjugate, forms)) else term
