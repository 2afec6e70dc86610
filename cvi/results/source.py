"""The model behind a fit, with as much of its data as is at hand."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cloudpickle
import jax
import numpy as np

from cvi.graph.check.screen import screen
from cvi.graph.expression import ancestry
from cvi.graph.model import Data, Model, Values
from cvi.graph.read.arguments import Arguments, is_data, named_arrays
from cvi.graph.read.reader import read
from cvi.results.draws import Draws, for_each
from cvi.results.outline import Outline, survey
from cvi.results.rows import Witness, find_ties
from cvi.results.signature import Signature, retrace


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

    def __reduce__(self) -> tuple:
        """A graph cannot be pickled, so the copy reads the model again."""
        call = cloudpickle.dumps((self.function, self.arguments))  # Closures too.
        return reread, (call, self._record, self.signature)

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

    def compute(
        self,
        nodes: Any,
        draws: Draws,
        params: Values,
        n: int,
        rng: np.random.Generator | None = None,
    ) -> Any:
        """Evaluate a pytree of the model's nodes at each of n draws of the latents.

        `rng` seeds any noise that a deterministic site draws for itself.
        """
        assert self.model
        model: Model = self.model
        needed = frozenset().union(*(x.unknowns for x in jax.tree.leaves(nodes)))

        def one(draw: tuple[Values, Any], fixed: tuple[Data, Values]) -> Any:
            cast = {
                name: x.astype(model.latents[name].node.aval.dtype)
                for name, x in draw[0].items()
            }
            seed = {} if draw[1] is None else {model.seed: draw[1]}
            return model.evaluate(nodes, fixed[0], {**fixed[1], **cast}, seed)

        draws = {name: x for name, x in draws.items() if name in needed}
        seeds = (
            rng.integers(2**32, size=n, dtype="u4") if rng and model.random else None
        )
        return for_each(one, (draws, seeds), (list(self.data), dict(params)), n)


def reread(
    call: bytes,
    record: Record | None,
    signature: Signature | None,
) -> Source:
    (function, arguments), model, data = cloudpickle.loads(call), None, []
    if arguments is not None:
        with jax.enable_x64(True), warnings.catch_warnings(action="ignore"):
            reading = screen(read(function, *arguments))
            model, data = reading.build(), reading.data
    elif signature:
        model, data = retrace(function, signature.arguments)
    return Source(function, arguments, model, data, record, signature)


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
