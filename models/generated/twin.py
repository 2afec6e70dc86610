"""A model without subsampling, which tells the step that each of its scans is at."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from numpyro import handlers
from numpyro.contrib.control_flow import scan

from models.generated.generate import Case


class Step(NamedTuple):
    place: Array  # Among the scan's inputs.
    length: int
    reverse: bool

    @property
    def turn(self) -> Array:
        """The number of steps that ran before it."""
        return self.length - 1 - self.place if self.reverse else self.place


@dataclass(frozen=True)
class Twin:
    case: Case
    steps: list[Step] = field(default_factory=list)  # Outer first.

    def scan(self, f: Callable, init: Any, xs: Any, length: int, **options: Any) -> Any:
        def noting(carry: Any, row: tuple) -> Any:
            self.steps.append(Step(row[0], length, options.get("reverse", False)))
            result = f(carry, row[1])
            self.steps.pop()
            return result

        return scan(noting, init, (jnp.arange(length), xs), length, **options)

    def given(self, value_of: Callable[[dict[str, Any]], Any]) -> Callable[..., None]:
        """The model, whose sites take their values from a function."""
        model = self.case.model(batch=lambda size: None, scan=self.scan)
        return handlers.seed(handlers.substitute(model, substitute_fn=value_of), 0)
