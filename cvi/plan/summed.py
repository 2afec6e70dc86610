"""Decide whether a model's discrete latents are summed out, and explain it."""

from collections.abc import Collection

from cvi.graph.model import Data, Model
from cvi.labels.entries import Unsummable
from cvi.labels.marginal import Summed, sum_out
from cvi.labels.order import Sum
from cvi.plan.choose import (
    Choices,
    by_family,
    components,
    field_among,
    in_model_order,
    is_better_cut,
    is_topic_model,
    outer_size,
)
from cvi.plan.factorised import Factorised, has_no_free_form
from cvi.plan.forms import MAX_STATES
from cvi.plan.joint import MAX_OUTER
from cvi.plan.mixtures import MANY, TOO_SLOW, by_labels, size, step_work
from cvi.plan.table import CLOSED_FORM, FactorRow, LatentRow, Table

SMALL_FIELD = 30  # Latents, which a dense Gaussian holds at little cost.
MAX_WIDTH = 2e8  # The numbers in one table: 1.6 GB.


def plan_sums(model: Model, data: Data) -> Summed | None:
    """None if there is no need; raise `Unsummable` if there is, but no way."""
    latents = model.latents
    sets = [x for x in components(model, None) if any(latents[n].discrete for n in x)]
    if not any(is_loose(model, names) for names in sets):
        return beside_small_field(model, data) if sets else None
    if any(has_no_free_form(x) and not x.discrete for x in latents.values()):
        raise Unsummable("the model has a latent on a sphere")
    if any(is_topic_model(model, names, Choices()) for names in sets):
        raise Unsummable("too many continuous latents would remain")
    summed = sum_out(model, data)
    sums = summed.order.sums
    if sum(x.states * x.entries[..., 0].size for x in sums) > MAX_WIDTH:
        raise Unsummable("the sums would not fit in memory")
    # Mean field over the labels of a chain has neither closed forms nor good means.
    if not summed.has_chains and is_too_large(summed.model, model):
        raise Unsummable("too much would remain to be corrected")
    return summed


def is_too_large(rest: Model, by_blocks: Model) -> bool:
    """Whether θ is too long, or so slow that the closed forms of `by_blocks` win."""
    names = tuple(rest.latents)
    if outer_size(rest, names, Choices()) > MAX_OUTER:
        return True
    if step_work(rest) <= TOO_SLOW or field_among(rest, names, Choices()):
        return False
    blocks = families_of(by_blocks, by_blocks.latents)
    closed = blocks and not any(term.sampled for term in blocks.terms)
    return bool(closed or by_labels(by_blocks, Choices(), size(rest) > MANY))


def beside_small_field(model: Model, data: Data) -> Summed | None:
    """Few labels may have a field that is conditional on them, or else be summed.

    A global label, or one in a prior, makes a mode of each state, which that field has.
    """
    field = field_among(model, tuple(model.latents), Choices())
    if not field or field.packing.size > SMALL_FIELD:
        return None
    try:
        summed = sum_out(model, data)
    except Unsummable:
        return None
    local = all(x.entries[..., 0].size > 1 for x in summed.order.sums)
    priors = set(summed.absorbed).intersection(model.latents) - summed.entries.names
    return summed if local and not priors else None


def is_loose(model: Model, names: tuple[str, ...]) -> bool:
    """Whether q would otherwise cut the dependences of a connected set's labels."""
    if not is_better_cut(model, names, (), Choices()):
        return False  # They are few, and a field is conditional on them.
    blocks = families_of(model, names) if len(names) == 1 else None
    return not (blocks and blocks.exact)


def families_of(model: Model, names: Collection[str]) -> Factorised | None:
    """The blocks of coordinate ascent, unless a label's states suit no family."""
    latents = (model.latents[name] for name in names)
    if any(x.discrete and not 0 < (x.num_states or 0) <= MAX_STATES for x in latents):
        return None
    return by_family(model, in_model_order(model, names), Choices())


def describe_sums(summed: Summed, rest: Table) -> Table:
    """Add the labels to the table of the model that remains."""
    whole, entries = summed.whole, summed.entries
    ways = {
        entries.sites[site].name: way(own)
        for own in summed.order.sums
        for site in entries.site[own.entries[0, 0]]
    }
    latents = [
        LatentRow(name, "labels", "exact, given the rest", why)
        for name, why in ways.items()
    ]
    sums = [x for x in rest.factors if x.factor not in whole.factors]
    method = sums[0].method if sums else CLOSED_FORM
    how = "expected counts, from" if method == CLOSED_FORM and sums else "after"
    factors = [
        FactorRow(name, method, f"{how} a sum over {', '.join(read)}")
        for name in summed.absorbed
        for read in [[x for x in ways if x in whole.factors[name].log_prob.unknowns]]
    ]
    factors += [
        x for x in rest.factors if x not in sums and x.factor not in summed.absorbed
    ]
    cost = rest.cost
    if cost and cost.site and cost.site not in whole.factors:
        cause = f"{cost.cause}, summed over {', '.join(map(repr, ways))}"
        cost = cost._replace(site=summed.absorbed[-1], cause=cause)
    table = Table((*rest.latents, *latents), tuple(factors), rest.notes, cost=cost)
    return table.of(whole)


def way(own: Sum) -> str:
    if own.is_chain:
        return f"a chain of {len(own.entries):,} steps, by the forward algorithm"
    return f"summed over {own.states:,} states at a time"
