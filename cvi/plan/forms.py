"""Choose each latent's family from its support, its prior and its children."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints
from numpyro.distributions.constraints import Constraint

from cvi import families
from cvi.families import Family
from cvi.families.verify import broken_law
from cvi.graph.model import Latent, Model
from cvi.graph.supports import same_support
from cvi.labels.opened import fitted_factors
from cvi.messages.algebra import Formula
from cvi.messages.beliefs import Belief, Form, Need, Statistic
from cvi.messages.chains import term_of
from cvi.messages.expected import Expected

# The longest axis to keep dense because a sum runs over it. Each member then has 5,150
# parameters, and a Cholesky factorisation in every step.
Families = Mapping[str, Family | type[Family]]  # The user's, by site.
MAX_VECTOR = 100
# The same for an event that only Monte Carlo reaches, with a few dozen draws a step.
MAX_SAMPLED_VECTOR = 16
MAX_STATES = 100_000  # Each is one evaluation of every factor of the latent.
GAMMA_PRIORS = (dist.Gamma, dist.Exponential, dist.Chi2)
CANDIDATES = (  # The families whose statistics are functions of single elements.
    families.Beta,
    families.Dirichlet,
    families.Gamma,
    families.InverseGamma,
    families.Normal,
    families.VonMises,
)
BY_SUPPORT = (
    families.Beta,
    families.Dirichlet,
    families.VonMises,
    families.VonMisesFisher,
    families.Wishart,
)


@dataclass(frozen=True)
class Undecided:
    """Stands in for a continuous latent's form, with what any family would supply."""

    shape: tuple[int, ...]
    support: Constraint
    decided = discrete = has_places = has_points = False
    eta_shape = ()

    @cached_property
    def candidates(self) -> list[Form]:
        kinds = (
            kind for kind in CANDIDATES if same_support(self.support, kind.support)
        )
        return [Form(kind.for_event(self.shape), self.shape) for kind in kinds]

    def supplies(self, statistic: Statistic) -> bool:
        if isinstance(statistic, Formula):
            return any(form.is_sufficient(statistic) for form in self.candidates)
        return True

    def joins(self, axis: int) -> bool:
        return False


class Anything(NamedTuple):
    form: Undecided

    def moment(self, statistic: Statistic) -> Array:
        return jnp.zeros(
            self.form.shape[:-2] if statistic == "logdet" else self.form.shape
        )


def survey(model: Model, names: Sequence[str]) -> list[Expected]:
    """Learn which moments each factor would need, whatever the families."""
    latents = [model.latents[name] for name in names]
    forms: dict[str, Any] = {  # An `Undecided` has what `expect` asks of a form.
        x.name: discrete_form(x) if x.discrete else Undecided(x.shape, x.support)
        for x in latents
    }

    def believe(form: Any, eta: Array, m: Array) -> Any:
        return Belief(form, eta, m) if form.discrete else Anything(form)

    return [
        term_of(model, factor, forms, believe)
        for factor in fitted_factors(model, names)
    ]


def discrete_form(latent: Latent) -> Form:
    if latent.num_states is None or latent.num_states > MAX_STATES:
        raise ValueError(
            f"The discrete latent {latent.name!r} cannot be summed over: its support "
            f"is unbounded, has bounds that are arrays or negative, or has more than "
            f"{MAX_STATES:,} states. Truncate it to a Categorical, give its bounds as "
            "Python integers from 0 up, or sum it out of the model."
        )
    binary = same_support(latent.support, constraints.boolean)
    family = families.Bernoulli() if binary else families.Categorical(latent.num_states)
    return Form(family, latent.shape)


def choose_form(model: Model, latent: Latent, terms: Sequence[Expected]) -> Form | None:
    """The family for a site's own value; None for an unconstrained Gaussian."""
    if latent.discrete:
        return discrete_form(latent)
    prior = model.factors[latent.name].kind
    children = [term for term in terms if term.factor.name != latent.name]
    needs = needs_of(latent.name, children)
    kind = None
    if same_support(latent.support, constraints.real):
        return gaussian_form(model, latent, terms)
    if same_support(latent.support, constraints.positive):
        drawn = any(latent.name in term.sampled for term in children)
        kind = positive_family(prior, needs, drawn)
    elif latent.shape[-2:] and (prior is dist.InverseWishart or "inverse" in needs):
        kind = families.InverseWishart
    for candidate in (kind,) if kind else BY_SUPPORT:
        if same_support(latent.support, candidate.support):
            return Form(candidate.for_event(latent.shape), latent.shape)
    return None


def needs_of(name: str, terms: Sequence[Expected]) -> set[Need]:
    return {need for term in terms for latent, need in term.needs if latent == name}


def positive_family(prior: type, needs: set[Need], drawn: bool) -> type[Family] | None:
    """A gamma variable's negative powers may have no mean; a log-normal's do."""
    powers = [need for need in needs if isinstance(need, float)]
    options = (
        (families.Gamma, 1.0, GAMMA_PRIORS),
        (families.InverseGamma, -1.0, (dist.InverseGamma,)),
    )
    fits = [
        not drawn and all(map(Form(kind(), ()).is_conjugate_to, needs))
        for kind, _, _ in options
    ]
    for (kind, sign, priors), fit in zip(options, fits, strict=True):
        conjugate = fit and not all(fits)  # E log x alone does not choose between them.
        if conjugate or (prior in priors and all(sign * p > 0 for p in powers)):
            return kind
    return None


def gaussian_form(model: Model, latent: Latent, terms: Sequence[Expected]) -> Form:
    """Keep dense the axis that the model sums over, or else a short event."""
    shape, prior = latent.shape, model.factors.get(latent.name)
    axes = [need[1] for need in needs_of(latent.name, terms) if isinstance(need, tuple)]
    axes = [axis for axis in sorted(axes) if shape[axis] <= MAX_VECTOR]
    drawn = any(latent.name in term.sampled for term in terms)
    if not axes and drawn and shape and prior and prior.event_dim:
        axes = [len(shape) - 1] * (1 < shape[-1] <= MAX_SAMPLED_VECTOR)
    return dense_form(shape, axes[-1]) if axes else Form(families.Normal(), shape)


def dense_form(shape: tuple[int, ...], axis: int = -1) -> Form:
    if math.prod(shape) == 1:
        return Form(families.Normal(), shape)
    last = axis in (-1, len(shape) - 1)
    return Form(families.MultivariateNormal(shape[axis]), shape, -1 if last else axis)


def given_form(latent: Latent, choice: Family | type[Family]) -> Form:
    """Check the user's choice of family for a latent."""
    kind = choice if isinstance(choice, type) else type(choice)
    if not issubclass(kind, Family):
        raise ValueError(
            f"families= gives {latent.name!r} {choice!r}, which is not a family. Pass "
            "a subclass of cvi.families.Family, such as Gamma, or an instance of one."
        )
    problem = f"families= cannot give {latent.name!r} the family {kind.__name__}"
    remedy = "Choose a family on the site's own support, or leave the site out."
    if latent.discrete:
        form = discrete_form(latent)
        if kind is not type(form.family):
            raise ValueError(
                f"{problem}: it takes {type(form.family).__name__}. {remedy}"
            )
        return form
    try:
        family = (
            choice if isinstance(choice, Family) else choice.for_event(latent.shape)
        )
    except ValueError as error:
        raise ValueError(f"{problem}. {error} {remedy}") from error
    if not same_support(latent.support, family.support):
        raise ValueError(
            f"{problem}: its support, {family.support}, is not the site's. {remedy}"
        )
    event = latent.shape[len(latent.shape) - family.event_dim :]
    size = getattr(family, "size", None)
    if len(event) < family.event_dim or (event and size not in (None, event[-1])):
        raise ValueError(
            f"{problem}: {family} does not fit the shape {latent.shape}. {remedy}"
        )
    own = not kind.__module__.startswith(families.__name__)
    if own and (law := broken_law(family)):
        raise ValueError(f"{problem}, whose methods disagree: {law}. Correct them.")
    return Form(family, latent.shape)


def given_forms(model: Model, names: Sequence[str], given: Families) -> dict[str, Form]:
    return {n: given_form(model.latents[n], given[n]) for n in names if n in given}
