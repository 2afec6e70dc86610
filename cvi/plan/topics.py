"""The blocks that a search sweeps in a topic model, whose labels it need not store."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from cvi.blocks.family import FamilyBlock
from cvi.graph import host
from cvi.graph.model import Data, Model
from cvi.graph.supports import same_support
from cvi.messages.counts import Counts
from cvi.messages.expected import Expected
from cvi.plan.factorised import Factorised

# The entries of a table of proportions. Two larger ones in a product take minutes to
# correct with their dependences kept, and seconds by blocks.
SMALL_TABLE = 30


def has_large_tables(model: Model, names: Iterable[str]) -> bool:
    """Whether two or more of these latents are large tables of proportions."""
    latents = (model.latents[name] for name in names)
    tables = (x for x in latents if same_support(x.support, constraints.simplex))
    return sum(math.prod(x.free_shape or ()) > SMALL_TABLE for x in tables) > 1


def is_rough(term: Expected) -> bool:
    """Whether a term is that of a topic model which is too large to correct."""
    return isinstance(term, Counts) and has_large_tables(term.model, term.forms)


def fold(plan: Factorised) -> tuple[FamilyBlock, ...]:
    """Sum out each label that only picks the topic in which one outcome is looked up.

    The optimum is the same, and a last update of such a block gives its labels.
    """
    terms, blocks = list(plan.terms), list(plan.blocks)
    for block in plan.blocks:
        if (counts := summed_out(block)) and is_rough(counts):
            terms = [term for term in terms if term not in block.terms] + [counts]
            blocks.remove(block)
    if not any(map(is_rough, terms)):
        return plan.blocks
    order = [block.latent for block in blocks]

    def refitted(block: FamilyBlock) -> FamilyBlock:
        mine = tuple(term for term in terms if block.latent in term.forms)
        owned = (t for t in mine if max(t.forms, key=order.index) == block.latent)
        rough = any(map(is_rough, mine))
        return replace(block, terms=mine, owned=tuple(owned), rough=rough)

    return tuple(map(refitted, blocks))


def summed_out(block: FamilyBlock) -> Counts | None:
    """The one term that can stand for a label's prior and its only child."""
    if not block.form.discrete or len(block.terms) != 2:
        return None
    prior, child = block.terms
    label, forms = prior.factor, {**prior.forms, **child.forms}
    del forms[block.latent]
    if label.name != block.latent or not child.factor.observed or not forms:
        return None
    if not all(is_lookup(term, block) for term in block.terms):
        return None
    fixed = [label.terms["probs"], child.factor.value]
    weights = [x for x in (label.weight, child.factor.weight) if x is not None]
    if any(block.latent in x.unknowns for x in fixed) or any(
        x.unknowns for x in weights
    ):
        return None
    needs = prior.needs | child.needs
    return Counts(prior.model, child.factor, forms, needs=needs, label=label)


def is_lookup(term: Expected, block: FamilyBlock) -> bool:
    """Whether a term is categorical and conjugate, with a row for each label."""
    node, shape = term.model.latents[block.latent].node, block.form.shape
    in_place = {a: a - len(shape) for a, length in enumerate(shape) if length > 1}
    return (
        term.factor.kind is dist.CategoricalProbs
        and term.factor.log_prob.shape == shape
        and [(s.node, s.axes) for s in term.summed] == [(node, in_place)]
        and all(map(term.is_conjugate, term.forms))
    )


def counts_of(blocks: Sequence[FamilyBlock]) -> list[Counts]:
    return [x for block in blocks for x in block.owned if isinstance(x, Counts)]


def is_tempered(term: Counts, data: Data) -> bool:
    """Whether weights other than a mask keep a label from being summed out."""
    if not term.label:
        return False
    known = term.model.known(data, {})
    label, outcome = (
        1.0 if x.weight is None else host.compute([x.weight], known)[0]
        for x in (term.label, term.factor)
    )
    return not np.all(np.where(outcome == 0, True, (outcome == 1) & (label == 1)))
