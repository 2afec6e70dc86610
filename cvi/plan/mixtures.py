"""Choose between the ways to fit a mixture, by the work of one Monte Carlo step.

Coordinate ascent reads the rows once in a step, but cuts dependences. The model with
its labels summed out keeps them, but reads the rows for each of 2 · size gradients.
"""

from cvi.blocks.relabel import mixture_labels
from cvi.graph.analyse.cost import cost
from cvi.graph.model import Model
from cvi.graph.packing import Packing
from cvi.labels.opened import mixtures
from cvi.plan.choose import Choices, by_family, components, field_among, is_better_cut
from cvi.plan.forms import MAX_STATES

# Below the first, θ needs no help. Below the second, all its starts take less time than
# compiling coordinate ascent. Above the third, even a few of its steps take minutes.
QUICK, SLOW, TOO_SLOW = 1e7, 5e7, 4e9
MANY = 40  # Entries of θ, whose step takes several times the draws of family blocks.


def size(summed: Model) -> int:
    return Packing.of(summed, tuple(summed.latents)).size


def step_work(summed: Model) -> float:
    work = cost([factor.log_prob for factor in summed.factors.values()]).work
    return 2 * size(summed) * work


def by_labels(model: Model, choices: Choices, drawn: bool = False) -> Choices | None:
    """The choices for coordinate ascent over labels, if it has closed forms.

    The continuous latents need none if they may be `drawn`.
    """
    names = tuple(model.latents)
    choices = choices._replace(opens=bool(mixtures(model, names)))
    states = [x.num_states or 0 for x in model.latents.values() if x.discrete]
    if not (choices.opens or states) or not all(0 < n <= MAX_STATES for n in states):
        return None
    blocks = by_family(model, names, choices)
    if not (blocks and mixture_labels(blocks.blocks)):
        return None
    sampled = [block.form for block in blocks.blocks if block.sampled]
    return choices if all(drawn and not x.discrete for x in sampled) else None


def with_closed_forms(model: Model, choices: Choices) -> Choices:
    """Open the mixtures of a model that gets family blocks all round in any case."""
    if not mixtures(model, tuple(model.latents)):
        return choices
    sets = components(model, choices.groups)
    cut = all(is_better_cut(model, names, (), choices) for names in sets)
    return (cut and by_labels(model, choices)) or choices


def ascent_for(model: Model, summed: Model) -> Choices | None:
    """Those choices, if coordinate ascent saves time. A field is quick as it is."""
    if step_work(summed) < SLOW or len(components(model, None)) > 1:
        return None
    choices = by_labels(model, Choices(), size(summed) > MANY)
    if not choices or field_among(summed, tuple(summed.latents), Choices()):
        return None
    return choices if is_better_cut(model, tuple(model.latents), (), choices) else None
