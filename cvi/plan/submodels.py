"""Divide a model into sub-models that share no latent, to be fitted one by one."""

from dataclasses import replace

from cvi.graph.model import Data, Model, per_model
from cvi.plan.apart import find_parts, is_closed
from cvi.plan.choose import components, constant_factors, in_model_order

# Each takes a second or two to compile. Where there are more, they stay together, but
# for those that are many parts in their turn.
MAX_SUBMODELS = 4


def find_submodels(model: Model, data: Data) -> list[Model]:
    """Empty if there is nothing to gain: closed forms never fail, nor hold back."""
    sets = [] if model.params else components(model, None)
    if len(sets) < 2:
        return []
    sets = [names for names in sets if not is_closed(model, names)]
    if not 1 < len(sets) <= MAX_SUBMODELS:
        sets = [x for x in sets if find_parts(submodel(model, x), data)][:MAX_SUBMODELS]
    rest = in_model_order(model, set(model.latents).difference(*sets))
    return [submodel(model, names) for names in (*sets, rest) if names] if sets else []


@per_model
def submodel(model: Model, names: tuple[str, ...]) -> Model:
    """The one with the first latent also has the factors that no latent touches."""
    own = model.factors_of(names)
    if next(iter(model.latents)) in names:
        own += [x for x in constant_factors(model) if x.name not in model.latents]
    factors = {n: x for n, x in model.factors.items() if x in own or n in names}
    latents = {name: model.latents[name] for name in names}
    return replace(model, latents=latents, factors=factors, deterministic={})
