"""A prior that reads labels is a mixture, with a component for each of their states."""

import jax
import jax.numpy as jnp
from jax import Array

from cvi.graph.expression import Node, ancestry_until, derive, evaluate
from cvi.graph.model import Factor, Latent
from cvi.graph.supports import fits
from cvi.labels.entries import Entries


def by_state(node: Node, prior: Factor, latent: Latent, entries: Entries) -> Node:
    """A term of a prior with all labels in one state, along a new last axis."""

    def is_given(node: Node) -> bool:
        return node.unknowns.isdisjoint(entries.names)

    read = [node, *(x for e in ancestry_until([node], is_given) for x in e.inputs)]
    given = list(dict.fromkeys(filter(is_given, read)))
    labels = list(zip(entries.sites, entries.states, strict=True))
    count = max(len(s) for x, s in labels if x.name in prior.log_prob.unknowns)

    def one(values: list[Array], state: Array) -> Array:
        known = dict(zip(given, values, strict=True)) | {
            x.node: jnp.full(x.shape, s.start + state % len(s), x.node.aval.dtype)
            for x, s in labels
        }
        return jnp.broadcast_to(evaluate(node, known), latent.shape)

    each = jax.vmap(one, (None, 0), -1)
    return derive(lambda values: each(values, jnp.arange(count)), given)


def peaks_of(prior: Factor, latent: Latent, entries: Entries) -> dict[str, Node]:
    """The components' centres, as the terms of a mixture distribution give them."""
    loc = prior.terms.get("loc")
    if not loc or not fits([loc], latent.shape):
        return {}
    return {"peaks": by_state(loc, prior, latent, entries)}


def components(prior: Factor, latent: Latent, entries: Entries) -> list[Node]:
    """The latent's offset from each centre, and each scale, if the prior has them."""
    terms = [prior.terms.get(name) for name in ("loc", "scale")]
    if not all(terms) or not fits(list(filter(None, terms)), latent.shape):
        return []
    offset = prior.terms.get("residual") or derive(jnp.subtract, latent.node, terms[0])
    return [by_state(x, prior, latent, entries) for x in (offset, prior.terms["scale"])]
