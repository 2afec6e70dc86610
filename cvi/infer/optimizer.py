"""The optimizer that pairs with `AutoCVI` inside stock SVI."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.optim import Adam

from cvi.devices.either import select
from cvi.devices.raveled import Raveled
from cvi.engine.control import State


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Natural:
    """The guide's one parameter. The loss's gradient in it is minus the next step."""

    raveled: Raveled  # The engine's state.
    clock: Array  # Counts steps from a random origin, and seeds each one.
    witness: Array  # A checksum of the data that the last step saw.
    # Set only while `NaturalGradient` evaluates the loss.
    step_size: float | None = field(default=None, metadata={"static": True})
    shape = ()  # NumPyro's `scan` asks each of the guide's sites for one.

    @property
    def state(self) -> State:
        return self.raveled.tree()


class NaturalGradient(Adam):
    """Take `AutoCVI`'s natural-gradient steps, and Adam's for any other parameter.

    Each step is held inside a KL trust region and the family's domain.

    Args:
        step_size: The largest natural-gradient step, in (0, 1].
        adam_step_size: The learning rate, or schedule, for `param` sites.
    """

    def __init__(self, step_size: float = 1.0, *, adam_step_size: Any = 0.05) -> None:
        if not 0 < step_size <= 1:
            raise ValueError(f"step_size must be in (0, 1], not {step_size}.")
        super().__init__(adam_step_size)
        self._step_size = float(step_size)

    def init(self, params: Any) -> Any:
        natural, others = partition(params)
        if not natural:
            raise ValueError(
                "NaturalGradient found no natural parameters. Use it with the guide "
                "cvi.AutoCVI(model), or use another optimizer with this guide."
            )
        count, adam = super().init(others)
        return count, (natural, adam)

    def get_params(self, state: Any) -> Any:
        count, (natural, adam) = state
        return {**natural, **super().get_params((count, adam))}

    def update(self, g: Any, state: Any, value: Any = None) -> Any:
        count, (natural, adam) = state
        steps, gradients = partition(g)
        count, adam = super().update(gradients, (count, adam), value)
        return count, (
            {name: apply_step(x, steps[name]) for name, x in natural.items()},
            adam,
        )

    def eval_and_update(
        self, fn: Callable, state: Any, *args: Any, **kwargs: Any
    ) -> Any:
        return super().eval_and_update(self._stepping(fn), state, *args, **kwargs)

    def eval_and_stable_update(
        self, fn: Callable, state: Any, *args: Any, **kwargs: Any
    ) -> Any:
        return super().eval_and_stable_update(
            self._stepping(fn), state, *args, **kwargs
        )

    def _stepping(self, loss: Callable) -> Callable:
        def stepping(params: Any) -> Any:
            natural, others = partition(params)
            marked = {
                n: replace(x, step_size=self._step_size) for n, x in natural.items()
            }
            return loss(marked | others)

        return stepping


def partition(params: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    natural = {name: x for name, x in params.items() if isinstance(x, Natural)}
    return natural, {name: x for name, x in params.items() if name not in natural}


def apply_step(natural: Natural, gradient: Natural) -> Natural:
    """Apply a step. The clock moves by one, which undoes any scaling of the loss."""
    moved = jax.tree.map(lambda x, g: x - g / -gradient.clock, natural, gradient)
    size = sum(
        x.size for x in jax.tree.leaves(natural.raveled.blank().q)
    )  # q is first.
    finite = jnp.isfinite(moved.raveled.vector[:size]).all()
    return replace(moved, raveled=select(finite, moved.raveled, natural.raveled))
