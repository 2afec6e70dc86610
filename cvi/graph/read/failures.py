"""Say why a model cannot be read, in the words of its sites and arguments."""

from typing import Any

import jax
import numpy as np
from scipy.sparse import issparse

from cvi.graph.expression import Node
from cvi.graph.read.arguments import Arguments, ModelFunction, unusable
from cvi.graph.read.running import placeholder, run
from cvi.graph.read.sites import Site

# What JAX raises when Python asks a tracer for its value.
NEEDS_A_VALUE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def explain_failure(
    model: ModelFunction, given: Arguments, concrete: Arguments, error: Exception
) -> None:
    """Raise a clearer error than `error`, if its cause can be found."""
    faults = unusable(model, given, error)
    if isinstance(error, NEEDS_A_VALUE) and not any(
        map(issparse, jax.tree.leaves(given))
    ):
        explain_control_flow(model, concrete, error)
    if faults:
        failure = f"The model failed with {type(error).__name__}: {error}"
        raise ValueError("\n".join([*faults, failure])) from error


def explain_control_flow(
    model: ModelFunction, arguments: Arguments, error: Exception
) -> None:
    """Find the latent whose value Python asked for, making one abstract at a time."""
    seen: list[str] = []

    def attempt(abstract: str | None, zero: Any) -> None:
        def value_of(site: Site) -> Any:
            if (value := placeholder(site)) is None:
                return None
            if site["name"] not in seen:
                seen.append(site["name"])
            value = site["fn"].support.feasible_like(value)
            return value + zero if site["name"] == abstract else value

        with jax.ensure_compile_time_eval():
            run(model, arguments, value_of)

    try:
        attempt(None, 0)
    except Exception:  # The model fails even when every latent is concrete.
        return
    for name in seen:
        try:
            jax.eval_shape(lambda zero, name=name: attempt(name, zero), 0)
        except NEEDS_A_VALUE:
            raise ValueError(
                f"The model uses the value of the latent {name!r} in Python control "
                "flow (an `if`, a loop or a NumPy call), which JAX cannot trace. "
                "Use jax.numpy.where, jax.lax.cond or jax.numpy functions instead."
            ) from error


def refuse_state(states: dict[str, tuple[Any, Any]]) -> None:
    """Refuse a `mutable` site that the model changes; each comes before and after."""
    for name, pair in states.items():
        (before, shape), (after, new_shape) = map(jax.tree.flatten, pair)
        if shape != new_shape or not all(map(is_copy, before, after)):
            raise ValueError(
                f"The model changes the mutable site {name!r} as it runs, so it has no "
                "one density to fit, and predictions would lose that state. Compute "
                "such statistics outside the model and pass them as data; for a "
                "network, use LayerNorm in place of batch_stats."
            )


def is_copy(original: Node, node: Node) -> bool:
    while node.equation and node.equation.name in ("copy", "stop_gradient"):
        node = node.equation.inputs[0]
    stated = node.constant is not None and original.constant is not None
    return (
        np.array_equal(node.constant, original.constant) if stated else node is original
    )
