"""The term of a sum over labels, such as the forward algorithm's.

At its best q(z), the bound on E_q log Σ_z p is log Σ_z exp E_q log p. The gradient of
that in a block's m weighs each factor's closed form by forward-backward statistics.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from jax import Array

from cvi.graph.expression import Node
from cvi.graph.model import Data, Factor, Model, Values
from cvi.labels.marginal import Absorbed
from cvi.labels.sums import log_marginal
from cvi.labels.tables import tabulated
from cvi.messages.beliefs import Belief, Form, Need
from cvi.messages.covariances import Expectation
from cvi.messages.expected import Believe, Expected, expect, find_needs
from cvi.messages.moments import NoClosedForm


@dataclass(frozen=True, eq=False)
class OverLabels(Expected):
    bound = True

    def integrate(
        self,
        data: Data,
        values: Values,
        beliefs: Mapping[str, Belief],
        needs: set[tuple[str, Need]],
    ) -> Array:
        known, inside = self.model.known(data, values), self.factor.terms["sum"]
        assert isinstance(inside, Absorbed)

        def rows(factor: Factor, copies: dict[Node, Array]) -> Array:
            e = Expectation(known | copies, beliefs)
            found = Expected(self.model, factor, {}).rows(e)
            needs.update(e.needs)
            return found

        tables = [tabulated(x, partial(rows, own)) for own, x in inside.factors()]
        return log_marginal(inside.summed.order, tables)[inside.place].sum()


def term_of(
    model: Model, factor: Factor, forms: Mapping[str, Form], believe: Believe = Belief
) -> Expected:
    """A factor's term; that of a sum over labels is in closed form, or all by draws."""
    if "sum" not in factor.terms:
        return expect(model, factor, forms, believe)
    forms = {n: x for n, x in forms.items() if n in factor.log_prob.unknowns}
    try:
        term = OverLabels(model, factor, forms)
        return replace(term, needs=find_needs(term, believe))
    except NoClosedForm:
        return Expected(model, factor, forms, sampled=tuple(forms))
