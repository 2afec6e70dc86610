"""Check that the methods of a user's family describe one and the same density."""

from contextlib import suppress

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from numpyro.distributions.constraints import Constraint

from cvi.families.family import Family
from cvi.families.host import draw_members

MEMBERS, DRAWS = 6, 4  # A slip in a formula shows at almost any member and draw.
TOLERANCE = 1e-4  # Loose, as some special functions keep few digits.
LAWS = {
    "log_partition": "η · statistics(x) − log_partition(η) must equal "
    "distribution(η).log_prob(x), with every constant",
    "expectation": "expectation(η) must be the gradient of log_partition",
    "entropy": "entropy(η) must be log_partition(η) − η · expectation(η)",
    "support": "distribution(η) must reach the bounds of `support`",
}


def broken_law(family: Family) -> str | None:
    """Describe the first law that fails at some members near the initial one."""
    rng = np.random.default_rng(0)
    with jax.core.eval_context(), jax.enable_x64(True):
        eta = members(family, rng)
        x = draw_members(family, eta, rng, DRAWS)
        sides = jax.device_get(jax.jit(both_sides, static_argnums=0)(family, eta, x))
    for name, law in LAWS.items():
        left, right = sides.get(name, (0.0, 0.0))
        if not np.allclose(left, right, TOLERANCE, TOLERANCE):
            gap = np.max(np.abs(left - right))
            return f"{law}, but the two differ by up to {gap:.3g}"
    return None


def members(family: Family, rng: np.random.Generator) -> np.ndarray:
    """Move from the initial η in random directions, as far as the domain allows."""
    initial = np.array(family.initial(), float)
    moves = rng.normal(size=(MEMBERS, 1, len(initial))) * (1 + np.abs(initial)) / 2
    trials = initial + moves * np.append(0.5 ** np.arange(8), 0)[:, None]
    inside = np.asarray(jax.jit(family.contains)(2 * trials - initial))
    return trials[np.arange(MEMBERS), inside.argmax(axis=1)]


def both_sides(family: Family, eta: jax.Array, x: jax.Array) -> dict[str, tuple]:
    sides = {
        "expectation": (family.expectation(eta), Family.expectation(family, eta)),
        "entropy": (family.entropy(eta), Family.entropy(family, eta)),
    }
    log_q = jnp.sum(eta * family.statistics(x), -1) - family.log_partition(eta)
    with suppress(NotImplementedError):  # The distribution may only be a sampler.
        sides["log_partition"] = log_q, family.distribution(eta).log_prob(x)
    # The other laws hold at the draws of a distribution that covers too little.
    narrowed = uncovered(family.distribution(eta).support, family.support)
    return sides | {"support": (narrowed, 0.0)}


def uncovered(part: Constraint | None, whole: Constraint) -> jax.Array | float:
    """How far the bounds that one support states lie inside those of another."""
    gap = 0.0
    for end, sign in (("lower_bound", 1), ("upper_bound", -1)):
        if (bound := getattr(elementwise(part), end, None)) is not None:
            limit = getattr(elementwise(whole), end, -sign * jnp.inf)
            gap += jnp.max(
                jnp.where(sign * bound > sign * limit, abs(bound - limit), 0)
            )
    return gap


def elementwise(support: Constraint | None) -> Constraint | None:
    return getattr(support, "base_constraint", support)
