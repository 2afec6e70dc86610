"""Say which site makes a density or its gradient non-finite, and why."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cvi.graph.expression import ancestry
from cvi.graph.model import Data, Factor, Model, Values

POINTS = 16
CAUSES = {
    "nan value": "its observations contain NaN or infinity. Drop those rows, or mask "
    "them with obs_mask= or numpyro.handlers.mask",
    "support": "an observation lies outside the support of {kind}. Correct the data, "
    "or choose a distribution that allows it",
    "nan data": "the data that its parameters are computed from contain NaN or "
    "infinity. Drop, impute or mask those rows",
    "density": "its log density is not finite, so a parameter of {kind} is out of "
    "range. Constrain the latents that it is computed from",
    "gradient": "its log density is finite but its gradient is NaN or infinite. A "
    "common cause is sqrt, log or a division in the unused branch of jnp.where: make "
    "the argument safe too, as in jnp.sqrt(jnp.where(x > 0, x, 1.0))",
}


def diagnose(model: Model, data: Data, rng: np.random.Generator) -> tuple[str, float]:
    """Describe the commonest fault at random points, and the share that have any."""
    check = jax.jit(lambda data, *point: faults(model, data, *point))
    found: Counter[tuple[str, str]] = Counter()
    for _ in range(POINTS):
        flags = jax.device_get(check(data, *random_point(model, rng)))
        pairs = [(name, cause) for name in model.factors for cause in CAUSES]
        found.update([(n, cause) for n, cause in pairs if flags[n][cause]][:1])
    if not found:
        return "", 0.0
    (name, cause), _ = found.most_common(1)[0]
    reason = CAUSES[cause].format(kind=model.factors[name].kind.__name__)
    return f"Site {name!r} cannot be fitted: {reason}.", found.total() / POINTS


def points(
    model: Model, data: Data, function: Callable[[Data, dict], Any], count: int = 4
) -> Iterator[Any]:
    """Yield `function(data, values)` at fixed, scattered values of the unknowns."""

    @jax.jit
    def at(data: Data, free: Values, states: Values) -> Any:
        values, _ = model.constrain(free, data, with_params(model, data, states))
        return function(data, values)

    rng = np.random.default_rng(0)
    for _ in range(count):
        yield jax.device_get(at(data, *random_point(model, rng)))


def with_params(model: Model, data: Data, values: Values) -> dict[str, Any]:
    initial = {name: param.initial for name, param in model.params.items()}
    return {**values, **model.evaluate(initial, data, {})}


def random_point(model: Model, rng: np.random.Generator) -> tuple[dict, dict]:
    free, states = {}, {}
    for name, latent in model.latents.items():
        if latent.discrete:
            states[name] = rng.integers(latent.num_states or 1, size=latent.shape)
        else:
            free[name] = rng.uniform(-2, 2, latent.free_shape)
    return free, states


def faults(model: Model, data: Data, free: Values, states: Values) -> dict[str, Any]:
    given = with_params(model, data, states)

    def flags(factor: Factor) -> dict[str, Any]:
        def density(free: Values) -> Any:
            values, _ = model.constrain(free, data, given)
            return jnp.asarray(model.log_density([factor], data, values), float)

        values, _ = model.constrain(free, data, given)
        value, inside = model.evaluate((factor.value, factor.in_support), data, values)
        log_prob, gradient = jax.value_and_grad(density)(free)
        reads = {node for e in ancestry([factor.log_prob]) for node in e.inputs}
        arrays = [x for node, x in zip(model.data, data, strict=True) if node in reads]
        broken = ~all_finite((log_prob, gradient))
        return {
            "nan value": broken & factor.observed & ~all_finite(value),
            "support": broken & ~jnp.all(inside),
            "nan data": broken & ~all_finite(arrays),
            "density": ~all_finite(log_prob),
            "gradient": broken,
        }

    return {name: flags(factor) for name, factor in model.factors.items()}


def all_finite(tree: Any) -> Any:
    return jnp.all(
        jnp.array([True, *(jnp.isfinite(x).all() for x in jax.tree.leaves(tree))])
    )
