"""Find the Gaussian field among a model's latents, and its precision structure."""

import itertools
from collections.abc import Callable, Sequence

from numpyro.distributions import ImproperUniform, Unit

from cvi.blocks.conditional import Field
from cvi.graph.analyse.predictor import find_predictor
from cvi.graph.analyse.summands import split_factor
from cvi.graph.model import Factor, Model
from cvi.graph.packing import Packing
from cvi.messages.cubature import BundledLikelihood
from cvi.messages.quadrature import Likelihood
from cvi.plan.free import is_fenced, is_gaussian, is_linear, on_free_scale, stands_free

# A likelihood that may not be log-concave makes pseudo-observations fragile, so it must
# bring at least this many latents into the field.
FOR_ANY_LIKELIHOOD = 6
# Latents whose prior is not Gaussian are better reweighted, up to about this many.
FOR_ANY_PRIOR = 60
# Terms of several predictors cost more still, so they must bring in so many latents.
FOR_BUNDLES = 16
# A site with fewer entries is taken to be shared by all terms, as their scale is.
FEWEST_GROUPS = 8

# Whether to take a larger field, given the one before it and the latent that is new.
Rule = Callable[[Field, Field | None, str], bool]


def linear_among(model: Model, names: Sequence[str]) -> list[str]:
    latents = (model.latents[name] for name in names)
    return [x.name for x in latents if is_linear(x) and stands_free(model, x)]


def has_gaussian_prior(model: Model, name: str) -> bool:
    """On the unconstrained scale. A flat one counts, if that is the latent's own."""
    prior = model.factors[name]
    if prior.kind is ImproperUniform:
        return is_linear(model.latents[name])
    return all("residual" in x.terms for x in split_factor(prior, frozenset([name])))


def as_likelihood(
    model: Model, factor: Factor, names: frozenset[str]
) -> Likelihood | None:
    if not (predictor := find_predictor(factor, names)):
        return None
    precision = factor.terms["precision"] if "residual" in factor.terms else None
    if precision and (not precision.unknowns or precision.unknowns & names):
        precision = None
    kind = BundledLikelihood if predictor.members else Likelihood
    return kind(model, factor, predictor, len(names) < len(model.latents), precision)


def as_field(model: Model, names: Sequence[str]) -> Field | None:
    """The field of these latents, if every factor on them allows it."""
    curved = tuple(name for name in names if not is_linear(model.latents[name]))
    fenced = tuple(name for name in curved if is_fenced(model, name))
    model = on_free_scale(model, curved) if curved else model
    gaussian, likelihoods, members = [], [], frozenset(names)
    split = (split_factor(factor, members) for factor in model.factors_of(names))
    for factor in itertools.chain(*split):
        if not factor.log_prob.size:
            continue
        if is_gaussian(factor, members):
            gaussian.append(factor)
        elif found := as_likelihood(model, factor, members):
            likelihoods.append(found)
        else:
            return None
    if not gaussian and not likelihoods:
        return None
    packing = Packing.of(model, names)
    return Field(model, packing, tuple(gaussian), tuple(likelihoods), curved, fenced)


def grow(
    model: Model,
    candidates: Sequence[str],
    allows: Rule,
) -> Field | None:
    """Add candidates, largest first, if a rule allows the field that each makes."""
    field, chosen = None, []
    for name in sorted(candidates, key=lambda name: -model.latents[name].node.size):
        members = [other for other in candidates if other in (*chosen, name)]
        if (larger := as_field(model, members)) and allows(larger, field, name):
            field, chosen = larger, members
    return field


def is_plain(larger: Field, *_: object) -> bool:
    return larger.plain


def is_concave(larger: Field, *_: object) -> bool:
    return larger.plain and all(x.predictor.log_concave for x in larger.likelihoods)


def is_worth_bundles(larger: Field, field: Field | None, name: str) -> bool:
    """A site of groups may add predictors to a term, and a shared site may not."""
    if larger.model.latents[name].node.size >= FEWEST_GROUPS:
        return True
    return bool(field) and name not in larger.curved and width(larger) <= width(field)


def scales_of(model: Model, field: Field | None) -> set[str]:
    """The latents that set the spread of a field's own, in centred form or not.

    Pseudo-observations would not follow them into their funnels, as θ does. Those that
    are many and Gaussian themselves, as a volatility is, make none.
    """
    if not field:
        return set()
    priors = (f for f in field.gaussian if not f.observed or f.kind is Unit)
    nodes = [f.terms["precision"] for f in priors]
    nodes += [x for term in filter(None, field.unscaled) for x in term.scales.values()]
    names = {name for node in nodes for name in node.unknowns} & set(model.latents)
    many = [name for name in names if model.latents[name].node.size >= FOR_ANY_PRIOR]
    return names.difference(with_gaussian_priors(model, many))


def width(field: Field) -> int:
    return sum(len(x.nodes) for x in field.likelihoods)


def find_field(
    model: Model, names: Sequence[str], bundles: bool = True
) -> Field | None:
    """Take the safest field, unless a bolder one is larger by enough."""
    linear = linear_among(model, names)
    best = grow(model, with_gaussian_priors(model, linear), is_concave)

    def bolder(candidates: Sequence[str], allows: Rule, gain: int) -> Field | None:
        needed = (best.packing.size if best else 0) + gain
        enough = Packing.of(model, candidates).size >= needed
        field = grow(model, candidates, allows) if enough else None
        return field if field and field.packing.size >= needed else best

    best = bolder(with_gaussian_priors(model, linear), is_plain, FOR_ANY_LIKELIHOOD)
    best = bolder(linear, is_plain, FOR_ANY_PRIOR)
    if not bundles:
        return best
    scales = scales_of(model, best)
    free = [
        x for x in names if x not in scales and stands_free(model, model.latents[x])
    ]
    best = bolder(with_gaussian_priors(model, free), is_worth_bundles, FOR_BUNDLES)
    return bolder(free, is_worth_bundles, FOR_ANY_PRIOR)


def with_gaussian_priors(model: Model, names: Sequence[str]) -> list[str]:
    return [name for name in names if has_gaussian_prior(model, name)]


def widest_field(model: Model, names: Sequence[str]) -> Field | None:
    """The largest field, if it has a likelihood that only its design could justify.

    From a start, Monte Carlo does not find the narrow ridge that a lopsided
    design gives a likelihood with heavy tails. Pseudo-observations do.
    """
    field = grow(model, linear_among(model, names), is_plain)
    if not field or field.packing.size < 2:
        return None
    observed = (x for x in field.likelihoods if x.factor.observed)
    return None if all(x.predictor.log_concave for x in observed) else field
