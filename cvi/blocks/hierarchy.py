"""Straighten the funnel of a hierarchy that lies among the outer latents.

An effect with prior location a and scale s, and a Gaussian likelihood of shift h and
precision w, has the conditional posterior N(v (a / s² + h), v), 1 / v = 1 / s² + w.
q is fitted to the effect standardised by those moments: w = 0 is the non-centred form
and a large w the centred one. Any h and w give a valid change of variables.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpyro.distributions as dist

from cvi.graph.model import Model
from cvi.messages.quadrature import Pseudo

RoughMoments = tuple[tuple[str, str], Callable[[Any, Any], tuple[Any, Any]]]


def log(x: Any) -> Any:
    """On the host or in a trace."""
    return x.__array_namespace__().log(x)


# Two parameters of each prior, and from them a rough location and variance of its
# unconstrained value.
LOCATION_SCALE: RoughMoments = (("loc", "scale"), lambda loc, scale: (loc, scale**2))
ROUGH_MOMENTS: dict[type, RoughMoments] = {
    dist.Cauchy: LOCATION_SCALE,
    dist.Gumbel: LOCATION_SCALE,
    dist.Laplace: LOCATION_SCALE,
    dist.Logistic: LOCATION_SCALE,
    dist.LogNormal: LOCATION_SCALE,
    dist.Normal: LOCATION_SCALE,
    dist.SoftLaplace: LOCATION_SCALE,
    dist.StudentT: LOCATION_SCALE,
    dist.Gamma: (("concentration", "rate"), lambda a, b: (log(a / b), 1 / a)),
    dist.Beta: (
        ("concentration1", "concentration0"),
        lambda a, b: (log(a / b), 1 / a + 1 / b),
    ),
}


def moments(loc: Any, variance: Any, t: Pseudo) -> tuple[Any, Any]:
    """The conditional mean and variance of an effect."""
    shrinkage = 1 / (1 + t.precision * variance)
    return shrinkage * (loc + t.shift * variance), shrinkage * variance


def find_effects(model: Model, outer: Sequence[str]) -> tuple[str, ...]:
    """The outer latents whose prior's spread is set by earlier ones."""
    found = []
    for index, name in enumerate(outer):
        factor = model.factors[name]
        keys = ROUGH_MOMENTS[factor.kind][0] if factor.kind in ROUGH_MOMENTS else ()
        if not keys or not all(key in factor.terms for key in keys):
            continue
        first, second = (
            factor.terms[key].unknowns & set(model.latents) for key in keys
        )
        spread = {dist.Gamma: first, dist.Beta: first | second}.get(factor.kind, second)
        aligned = factor.log_prob.shape == model.latents[name].free_shape
        if spread and aligned and first | second <= set(outer[:index]):
            found.append(name)
    return tuple(found)


def prior_moments(
    model: Model, name: str, data: Any, values: Mapping
) -> tuple[Any, Any]:
    factor = model.factors[name]
    keys, form = ROUGH_MOMENTS[factor.kind]
    return form(*model.evaluate([factor.terms[key] for key in keys], data, values))
