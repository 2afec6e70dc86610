"""Say which site makes a density or its gradient non-finite, and why."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

from cvi.devices.arrays import Tree
from cvi.devices.sharded import fetch
from cvi.graph.expression import ancestry
from cvi.graph.model import Data, Factor, Model, Values
from cvi.graph.supports import same_support

POINTS = 16  # Enough to tell a fault everywhere from one in a part of the space.
COMPARED_POINTS = 4  # Several, since two densities may agree or fail at one by chance.
# The faults of a site, each before those that it would bring about.
CAUSES = {
    "nan value": "its observations contain NaN or infinity. Drop those rows, or mask "
    "them with obs_mask= or numpyro.handlers.mask",
    "support": "an observation lies outside the support of {kind}. Correct the data, "
    "or choose a distribution that allows it",
    "nan data": "the data that its parameters are computed from contain NaN or "
    "infinity. Drop, impute or mask those rows",
    "density": "its log density is not finite, because {parameter} is out of range. "
    "Correct it, or constrain the latents that it is computed from",
    "gradient": "its log density is finite but its gradient is NaN or infinite. A "
    "common cause is sqrt, log or a division in the unused branch of jnp.where: make "
    "the argument safe too, as in jnp.sqrt(jnp.where(x > 0, x, 1.0))",
}
NO_STATE = (
    "in some row no state of {} gives a finite density. Correct the data, widen the "
    "range of those states, or constrain the latents that its parameters come from"
)


def diagnose(model: Model, data: Data, rng: np.random.Generator) -> tuple[str, float]:
    """Describe the commonest fault at random points, and the share that have any."""
    check = jax.jit(lambda data, *point: site_faults(model, data, *point))
    found: Counter[tuple[str, str, str]] = Counter()
    for _ in range(POINTS):
        flags = fetch(check(data, *random_point(model, rng)))
        found.update(islice(faults_in_order(model, flags), 1))
    if not found:
        return "", 0.0
    (name, cause, parameter), _ = found.most_common(1)[0]
    kind = model.factors[name].kind.__name__
    reason = CAUSES[cause].format(kind=kind, parameter=parameter)
    if model.summed and kind == "Unit" and cause == "density":
        reason = NO_STATE.format(list(model.summed))
    return f"Site {name!r} cannot be fitted: {reason}.", found.total() / POINTS


def faults_in_order(
    model: Model, flags: dict[str, Any]
) -> Iterator[tuple[str, str, str]]:
    """Yield the site, cause and parameter of each fault, in the order of execution."""
    for name, factor in model.factors.items():
        pairs = zip(factor.limits, flags[name]["invalid"], strict=True)
        invalid = (str(limit) for (limit, _), bad in pairs if bad)
        parameter = next(invalid, f"a parameter of its {factor.kind.__name__}")
        yield from ((name, cause, parameter) for cause in CAUSES if flags[name][cause])


def at_points(
    model: Model, function: Callable[[Data, Values], Tree]
) -> Callable[[Data], Iterator[Tree]]:
    """Compile `function(data, values)` for fixed, scattered values of the unknowns."""

    @jax.jit
    def at(data: Data, free: Values, states: Values) -> Tree:
        return function(data, constrained(model, data, free, states))

    def results(data: Data) -> Iterator[Tree]:
        rng = np.random.default_rng(0)
        for _ in range(COMPARED_POINTS):
            yield fetch(at(data, *random_point(model, rng)))

    return results


def constrained(model: Model, data: Data, free: Values, states: Values) -> Values:
    """The unknowns at a `random_point`, with the params at their initial values."""
    initial = {name: param.initial for name, param in model.params.items()}
    given = {**states, **model.evaluate(initial, data, {})}
    return model.constrain(free, data, given)[0]


def random_point(model: Model, rng: np.random.Generator) -> tuple[dict, dict]:
    free, states = {}, {}
    for name, latent in model.latents.items():
        if latent.discrete:
            states[name] = rng.integers(latent.num_states or 1, size=latent.shape)
        elif same_support(latent.support, constraints.sphere):
            x = rng.normal(size=latent.shape)
            states[name] = x / np.linalg.norm(x, axis=-1, keepdims=True)
        else:
            free[name] = rng.uniform(-2, 2, latent.free_shape)
    return free, states


def density_at(
    model: Model, factor: Factor, free: Values, states: Values, data: Data
) -> jax.Array:
    """One factor's log density at a `random_point`."""
    values = constrained(model, data, free, states)
    return jnp.asarray(model.log_density([factor], data, values), float)


def site_faults(
    model: Model, data: Data, free: Values, states: Values
) -> dict[str, Any]:
    """For each site, which of `CAUSES` hold at a point, and which limits are broken."""
    values = constrained(model, data, free, states)

    def flags(factor: Factor) -> dict[str, Any]:
        value, inside = model.evaluate((factor.value, factor.in_support), data, values)
        log_prob, gradient = jax.value_and_grad(partial(density_at, model, factor))(
            free, states, data
        )
        reads = {node for e in ancestry([factor.log_prob]) for node in e.inputs}
        arrays = [x for node, x in zip(model.data, data, strict=True) if node in reads]
        broken = ~wholly_finite((log_prob, gradient))
        invalid = [
            ~jnp.all(limit.constraint(model.evaluate(node, data, values)))
            for limit, node in factor.limits
        ]
        return {
            "invalid": invalid,
            "nan value": broken & factor.observed & ~wholly_finite(value),
            "support": broken & ~jnp.all(inside),
            "nan data": broken & ~wholly_finite(arrays),
            "density": ~wholly_finite(log_prob),
            "gradient": broken,
        }

    return {name: flags(factor) for name, factor in model.factors.items()}


def wholly_finite(tree: Tree) -> jax.Array:
    return jnp.all(
        jnp.array([True, *(jnp.isfinite(x).all() for x in jax.tree.leaves(tree))])
    )


def refuse_underivable(model: Model, data: Data, error: Exception) -> None:
    """Name the site whose density has no gradient, if that is the cause of `error`."""
    free, states = random_point(model, np.random.default_rng(0))
    for name, factor in model.factors.items():
        try:
            gradient = jax.grad(partial(density_at, model, factor))
            jax.eval_shape(gradient, free, states, data)
        except type(error) as cause:
            raise ValueError(
                f"Site {name!r} cannot be fitted: JAX cannot take the gradient of its "
                "log density in reverse mode. Replace a while_loop by a scan, or give "
                f"the function a rule with jax.custom_vjp. JAX says: {cause}"
            ) from error
