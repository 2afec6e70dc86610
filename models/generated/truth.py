"""What NumPyro itself makes of a model, at one random point."""

import zlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from numpyro import handlers
from numpyro.distributions import biject_to, constraints
from numpyro.infer.util import compute_log_probs

from models.generated.generate import Case
from models.generated.interpreter import run
from models.generated.twin import Twin

JACOBIAN, INSIDE = " (log Jacobian)", " (in its support)"
Values = dict[str, Any]


class Truth(NamedTuple):
    """Arrays by site. A scan's steps are in the order of its inputs, as in a trace."""

    free: Values  # Of the latents that have an unconstrained form.
    latents: Values
    params: Values
    log_jacobian: Any
    log_probs: Values
    deterministic: Values
    backwards: Values  # Whether a latent's scan is reversed.


@dataclass
class Chooser:
    """Gives each unknown a value inside the support that it has at its own step."""

    seed: int
    twin: Twin
    free: Values = field(default_factory=dict)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    backwards: dict[str, bool] = field(default_factory=dict)

    def noise(self, name: str, shape: tuple[int, ...]) -> tuple[np.ndarray, Array]:
        """Numbers in (−1, 1) for all steps, and those of this step."""
        rng = np.random.default_rng([self.seed, zlib.crc32(name.encode())])
        x = rng.uniform(-1, 1, (*(step.length for step in self.twin.steps), *shape))
        return x, jnp.asarray(x)[tuple(step.place for step in self.twin.steps)]

    def __call__(self, site: dict[str, Any]) -> Any:
        name = site["name"]
        if site["type"] == "param":
            transform = biject_to(site["kwargs"].get("constraint", constraints.real))
            shape = transform.inverse_shape(jnp.shape(site["args"][0]))
            return transform(self.noise(name, shape)[1])
        if site["type"] != "sample" or site["is_observed"]:
            return None
        self.backwards[name] = any(step.reverse for step in self.twin.steps)
        shape = site["fn"].shape(site["kwargs"]["sample_shape"])
        self.shapes[name] = (*(step.length for step in self.twin.steps), *shape)
        support = base = site["fn"].support
        while isinstance(base, constraints.independent):
            base = base.base_constraint
        if base.is_discrete or base is constraints.sphere:
            return member(base, self.noise(name, shape)[1])
        transform = biject_to(support)
        self.free[name], free = self.noise(name, transform.inverse_shape(shape))
        value = transform(free)
        change = jnp.sum(transform.log_abs_det_jacobian(free, value))
        numpyro.deterministic(name + JACOBIAN, change)
        return value


def member(support: Any, noise: Array) -> Array:
    """A member of a support that has no unconstrained form."""
    if support is constraints.sphere:
        return noise / jnp.linalg.norm(noise, axis=-1, keepdims=True)
    if support.event_dim:
        return jnp.asarray(support.feasible_like(noise), int)
    low = getattr(support, "lower_bound", 0)
    high = getattr(support, "upper_bound", low + 1)
    return (low + jnp.floor((high - low + 1) * (noise + 1) / 2)).astype(int)


def find_truth(case: Case) -> Truth:
    """The data stay concrete, as they do under `MCMC` and `SVI.run`."""
    chooser = Chooser(case.seed, twin := Twin(case))
    model, data = twin.given(chooser), jax.device_put(case.data)

    def evaluate() -> Truth:
        log_probs, trace = compute_log_probs(model, (), data, {})

        def values(kind: str) -> Values:
            return {k: x["value"] for k, x in trace.items() if x["type"] == kind}

        latents = {
            k: x for k, x in values("sample").items() if not trace[k]["is_observed"]
        }
        if {name: x.shape for name, x in latents.items()} != chooser.shapes:
            raise ValueError("NumPyro's trace does not hold the values it was given.")
        found = values("deterministic")
        changes = [found.pop(k).sum() for k in list(found) if k.endswith(JACOBIAN)]
        return Truth({}, latents, values("param"), sum(changes), log_probs, found, {})

    truth = run(evaluate)
    if not truth.latents:
        raise ValueError("The model has no latent.")
    if not all(np.isfinite(x).all() for x in jax.tree.leaves(truth)):
        raise ValueError(f"NumPyro gives {truth.log_probs}, which is not all finite.")
    return truth._replace(free=chooser.free, backwards=chooser.backwards)


def find_inside(case: Case, params: Values, draws: Values) -> Values:
    """Whether each draw of each latent lies in its support, step by step."""
    twin, data = Twin(case), jax.device_put(case.data)

    def inside(draw: Values) -> Values:
        def value_of(site: dict[str, Any]) -> Any:
            if site["type"] == "param":
                return jax.tree.map(jnp.asarray, params[site["name"]])
            if site["type"] != "sample" or site["is_observed"]:
                return None
            value = draw[site["name"]][tuple(step.turn for step in twin.steps)]
            holds = jnp.all(site["fn"].support(value))
            numpyro.deterministic(site["name"] + INSIDE, holds)
            return value

        trace = handlers.trace(twin.given(value_of)).get_trace(**data)
        return {k: x["value"] for k, x in trace.items() if k.endswith(INSIDE)}

    return run(jax.vmap(inside), draws)
