"""Find the Gaussian field among a model's latents, and its precision structure."""

import itertools
from collections.abc import Sequence

from numpyro.distributions import ImproperUniform, constraints

from cvi.blocks.conditional import Field
from cvi.graph.analyse.affine import is_affine
from cvi.graph.analyse.predictor import find_predictor
from cvi.graph.analyse.summands import split_factor
from cvi.graph.model import Factor, Latent, Model
from cvi.graph.packing import Packing
from cvi.graph.supports import unwrapped
from cvi.messages.quadrature import Likelihood

# A likelihood that may not be log-concave makes pseudo-observations fragile, so it must
# bring at least this many latents into the field.
FOR_ANY_LIKELIHOOD = 6
# Latents whose prior is not Gaussian are better reweighted, up to about this many.
FOR_ANY_PRIOR = 60


def is_linear(model: Model, latent: Latent) -> bool:
    """Whether a latent lives in a linear space, and bounds no other."""
    real = type(unwrapped(latent.support)) in (
        type(constraints.real),
        constraints.zero_sum,
    )
    return real and not any(latent.name in x.bounds for x in model.latents.values())


def has_gaussian_prior(model: Model, name: str) -> bool:
    prior = model.factors[name]
    pieces = split_factor(prior, frozenset([name]))
    return prior.kind is ImproperUniform or all("residual" in x.terms for x in pieces)


def is_gaussian(factor: Factor, names: frozenset[str]) -> bool:
    """Whether a factor's log density is quadratic in the named latents."""
    if "residual" not in factor.terms:
        return False
    fixed = [factor.terms["precision"], *filter(None, [factor.weight])]
    free = all(node.unknowns.isdisjoint(names) for node in fixed)
    return free and is_affine(factor.terms["residual"], names)


def as_field(model: Model, names: Sequence[str], concave: bool) -> Field | None:
    """The field of these latents, if every factor on them allows it."""
    gaussian, likelihoods, members = [], [], frozenset(names)
    repeated = len(names) < len(model.latents)
    split = (split_factor(factor, members) for factor in model.factors_of(names))
    for factor in itertools.chain(*split):
        if not factor.log_prob.size:
            continue
        if is_gaussian(factor, members):
            gaussian.append(factor)
        elif (
            found := find_predictor(factor, members)
        ) and found.log_concave >= concave:
            likelihoods.append(Likelihood(model, factor, found, repeated))
        else:
            return None
    if not gaussian and not likelihoods:
        return None
    return Field(model, Packing.of(model, names), tuple(gaussian), tuple(likelihoods))


def grow(model: Model, candidates: Sequence[str], concave: bool) -> Field | None:
    """Add candidates, largest first, for as long as they make a field."""
    field, chosen = None, []
    for name in sorted(candidates, key=lambda name: -model.latents[name].node.size):
        members = [other for other in candidates if other in (*chosen, name)]
        if larger := as_field(model, members, concave):
            field, chosen = larger, members
    return field


def find_field(model: Model, names: Sequence[str]) -> Field | None:
    """Take the safest field, unless a bolder one is larger by enough."""
    linear = [name for name in names if is_linear(model, model.latents[name])]
    gaussian = [name for name in linear if has_gaussian_prior(model, name)]
    best = grow(model, gaussian, concave=True)
    for candidates, gain in ((gaussian, FOR_ANY_LIKELIHOOD), (linear, FOR_ANY_PRIOR)):
        field = grow(model, candidates, concave=False)
        if field and field.packing.size >= (best.packing.size if best else 0) + gain:
            best = field
    return best


def widest_field(model: Model, names: Sequence[str]) -> Field | None:
    """The largest field, if it has a likelihood that only its design could justify.

    From a start, Monte Carlo does not find the narrow ridge that a lopsided
    design gives a likelihood with heavy tails. Pseudo-observations do.
    """
    linear = [name for name in names if is_linear(model, model.latents[name])]
    field = grow(model, linear, concave=False)
    if not field or field.packing.size < 2:
        return None
    observed = (x for x in field.likelihoods if x.factor.observed)
    return None if all(x.predictor.log_concave for x in observed) else field
