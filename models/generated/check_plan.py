"""Compare what the plan derives from a reading with the densities that were read."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cvi.blocks.conditional import Field
from cvi.graph.model import Data
from cvi.messages.expected import Expected
from cvi.plan.choose import Choices, make_plan
from cvi.plan.factorised import Factorised
from models.generated.beliefs import Points, draw, points_of, random_member
from models.generated.interpreter import run
from models.generated.subject import Subject, require_close
from models.generated.truth import Values
from models.generated.writer import THRESHOLD


def check_plan(s: Subject) -> None:
    """Some seeds ask for a block, which brings any model to the table of rules."""
    groups = [list(s.model.latents)[:1]] if s.case.seed % 5 < 2 else None
    plan = make_plan(s.model, Choices.of({}, groups)._replace(conditional=False))
    if plan.joint.field:
        check_field(s, plan.joint.field)
    if plan.factorised:
        check_blocks(s, plan.factorised)


def check_field(s: Subject, field: Field) -> None:
    """Between two values of the field, each factor changes as its affine map says."""
    model = s.model
    factors = [*field.gaussian, *(x.factor for x in field.likelihoods)]

    def densities(data: Data, values: Values, x: Any) -> Any:
        known, _ = model.constrain(field.packing.unpack(x), data, values)
        return [model.log_density([factor], data, known) for factor in factors]

    def evaluate(data: Data, values: Values, points: Any) -> Any:
        maps = field.affine_maps(data, values)
        weights = [field.precision_of(f, data, values) for f in field.gaussian]
        likelihoods = [x.bind(data, values) for x in field.likelihoods]

        def derived(x: Any) -> list:
            residuals, predictors = maps[: len(weights)], maps[len(weights) :]
            pairs = zip(weights, residuals, strict=True)
            quadratics = [-jnp.sum(weight * a(x) ** 2) / 2 for weight, a in pairs]
            rest = zip(likelihoods, predictors, strict=True)
            return quadratics + [jnp.sum(likelihood(a(x))) for likelihood, a in rest]

        return jax.vmap(lambda x: (derived(x), densities(data, values, x)))(points)

    points = np.random.default_rng(s.case.seed).uniform(-1, 1, (2, field.packing.size))
    outer = {k: x for k, x in s.values.items() if k not in field.packing.names}
    found = run(evaluate, s.data, outer, points)
    for factor, ours, truth in zip(factors, *found, strict=True):
        if np.isfinite(truth).all():
            what = f"the change of {factor.name!r} along the field"
            require_close(what, np.diff(ours), np.diff(truth))


def check_blocks(s: Subject, plan: Factorised) -> None:
    """Each expectation that is not left to Monte Carlo equals a brute-force average."""
    model, rng = plan.model, np.random.default_rng(s.case.seed)
    terms = [term for term in plan.terms if term.forms.keys() - set(term.sampled)]
    forms = {name: form for term in terms for name, form in term.forms.items()}
    etas = {name: random_member(form, rng) for name, form in forms.items()}
    fixed = {name: draw(forms[name], eta, rng, 1)[0] for name, eta in etas.items()}

    def points(term: Expected) -> Points:
        random = {k: form for k, form in term.forms.items() if k not in term.sampled}
        return points_of(random, etas, rng)

    def evaluate(data: Data, fixed: Values, etas: Values, points: list[Values]) -> Any:
        beliefs = {k: (x, forms[k].family.expectation(x)) for k, x in etas.items()}

        def both(term: Expected, values: Values) -> Any:
            at = jax.vmap(lambda x: model.log_density([term.factor], data, fixed | x))
            return term(data, fixed, beliefs), at(values)

        return list(map(both, terms, points))

    rules = [points(term) for term in terms]
    values = [rule.values for rule in rules]
    found = run(evaluate, s.data, fixed | s.truth.params, etas, values)
    for term, rule, (ours, densities) in zip(terms, rules, found, strict=True):
        jumps = term.quadrature and THRESHOLD in s.case.code  # No rule resolves them.
        if np.isfinite(densities).all() and not jumps:
            what = f"the expectation of {term.factor.name!r}"
            require_close(what, ours, rule.weights @ densities, rule.slack(densities))
