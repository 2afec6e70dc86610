"""The distributions inside a mixture, in a form from which they can be made again."""

import inspect
from dataclasses import dataclass, field
from typing import Any

import jax
import numpyro.distributions as dist
from numpyro.distributions.discrete import ZeroInflatedLogits

from cvi.graph.limits import declared

MATRICES = ("precision_matrix", "covariance_matrix", "scale_tril")
OPTIONS = {"validate_args", "is_sparse"}  # The arguments that change no density.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Recipe:
    """A distribution as `kind(**parameters).to_event(events)`, less any `expand`."""

    parameters: dict[str, Any]
    kind: Any = field(metadata={"static": True})
    events: int = field(metadata={"static": True})

    def make(self) -> dist.Distribution:
        return self.kind(**self.parameters, validate_args=False).to_event(self.events)


def given_matrix(d: dist.Distribution) -> str:
    """The matrix that the model passed, which is the first that `d` stored."""
    return next(name for name in vars(d) if name in MATRICES)


def recipe(d: dist.Distribution) -> Recipe | None:
    """None unless the parameters that it declares are all that its class takes."""
    base: Any = d
    while type(base) in (dist.Independent, dist.ExpandedDistribution):
        base = base.base_dist
    names = set(inspect.signature(type(base).__init__).parameters) - {"self", *OPTIONS}
    if type(base) is dist.MultivariateNormal:
        names = {"loc", given_matrix(base)}
    held = declared(base)
    if not (names and names <= held.keys()):
        return None
    if not type(base).__module__.startswith(("numpyro.", "cvi.")):
        return None
    parameters = {name: held[name] for name in names}
    return Recipe(parameters, type(base), d.event_dim - base.event_dim)


def mixture_parts(d: Any) -> dict[str, Recipe]:
    """The distribution of the label that a mixture sums over, and its components'."""
    if type(d) is dist.MixtureSameFamily:
        label, component = recipe(d.mixing_distribution), d.component_distribution
    elif type(d) is ZeroInflatedLogits:
        label = Recipe({"logits": d.gate_logits}, dist.BernoulliLogits, 0)
        component = d.base_dist
    else:
        label, component = (
            Recipe({"probs": d.gate}, dist.BernoulliProbs, 0),
            d.base_dist,
        )
    component = recipe(component)
    return {"label": label, "component": component} if label and component else {}
