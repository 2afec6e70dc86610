"""The model behind a fit, with as much of its data as is at hand."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from cvi.graph.arguments import Arguments, is_data
from cvi.graph.expression import ancestry
from cvi.graph.model import Data, Model, Values
from cvi.results.draws import Draws, for_each
from cvi.results.outline import Outline, survey
from cvi.results.rows import Witness, find_ties, named_arrays
from cvi.results.signature import Signature


@dataclass(frozen=True)
class Record:
    """What a fit remembers of its training call when the data are gone."""

    outline: Outline
    ties: dict[str, str]
    witnesses: dict[str, Witness]  # Only if some latent is tied to the rows.


class Source:
    """What was fitted.

    After `load`, `arguments` is None and `data` has None for each training array;
    `model` is None too if it cannot be traced without them.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Arguments | None,
        model: Model | None,
        data: Data,
        record: Record | None = None,
        signature: Signature | None = None,
    ) -> None:
        self.function, self.model = function, model
        self.arguments, self.data = snapshot(arguments), [detach(x) for x in data]
        self.signature = signature
        self._record = record

    @property
    def record(self) -> Record:
        if self._record is None:
            assert self.arguments and self.model
            with jax.enable_x64(True):
                outline = survey(self.function, self.arguments)
            ties = find_ties(outline, self.model)
            arrays = named_arrays(self.function, self.arguments) if ties else {}
            witnesses = {name: Witness.of(x) for name, x in arrays.items()}
            self._record = Record(outline, ties, witnesses)
        return self._record

    def can_compute(self, nodes: Any) -> bool:
        """Whether some nodes of the model need no data that are gone."""
        assert self.model
        pairs = zip(self.model.data, self.data, strict=True)
        gone = {node for node, x in pairs if x is None}
        leaves = jax.tree.leaves(nodes)
        read = (node for equation in ancestry(leaves) for node in equation.inputs)
        return gone.isdisjoint(leaves) and gone.isdisjoint(read)

    def compute(self, nodes: Any, draws: Draws, params: Values, n: int) -> Any:
        """Evaluate a pytree of the model's nodes at each of n draws of the latents."""
        assert self.model
        model: Model = self.model
        needed = frozenset().union(*(x.unknowns for x in jax.tree.leaves(nodes)))

        def one(draw: Values, fixed: tuple[Data, Values]) -> Any:
            cast = {
                name: x.astype(model.latents[name].node.aval.dtype)
                for name, x in draw.items()
            }
            return model.evaluate(nodes, fixed[0], {**fixed[1], **cast})

        draws = {name: x for name, x in draws.items() if name in needed}
        return for_each(one, draws, (list(self.data), dict(params)), n)


def snapshot(x: Any) -> Any:
    """Copy arrays and frames, which their owner may go on to change in place."""

    def copy(leaf: Any) -> Any:
        mutable = type(leaf) is np.ndarray or hasattr(leaf, "iloc")
        return leaf.copy() if mutable else leaf

    return jax.tree.map(copy, x)


def detach(x: Any) -> Any:
    """Copy a device array, which may share its memory with the caller's NumPy array."""
    local = isinstance(x, jax.Array) and x.is_fully_addressable and is_data(x)
    return np.array(x) if local else snapshot(x)
