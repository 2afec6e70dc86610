"""The model behind a fit, with as much of its data as is at hand."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cloudpickle
import jax
import numpy as np
from cachetools import LRUCache

from cvi.graph.check.screen import screen
from cvi.graph.expression import inputs_of
from cvi.graph.model import MEMO_SIZE, Data, Model
from cvi.graph.read.arguments import Arguments, is_data, named_arrays
from cvi.graph.read.reader import read
from cvi.results.outline import Outline, outline_of
from cvi.results.rows import Checksum, find_ties
from cvi.results.signature import Signature, retrace


@dataclass(frozen=True)
class Record:
    """What a fit remembers of its training call when the data are gone."""

    outline: Outline
    ties: dict[str, str]  # How each latent with an entry for each row is tied to them.
    witnesses: dict[str, Checksum]  # Of each array argument, if there are ties.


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
        self.data = [detach(x) for x in data]
        self.arguments = snapshot(arguments, self.data)
        self.signature = signature
        self._record = record
        self.memo = model.memo if model else LRUCache(MEMO_SIZE)  # Holds its programs.

    def __reduce__(self) -> tuple:
        """A graph cannot be pickled, so the copy reads the model again."""
        call = cloudpickle.dumps((self.function, self.arguments))  # Closures too.
        return reread, (call, self._record, self.signature)

    @property
    def record(self) -> Record:
        if self._record is None:
            assert self.arguments and self.model
            with jax.enable_x64(True):
                outline = outline_of(self.function, self.arguments)
            ties = find_ties(outline, self.model)
            arrays = named_arrays(self.function, self.arguments) if ties else {}
            checksums = {name: Checksum.of(x) for name, x in arrays.items()}
            self._record = Record(outline, ties, checksums)
        return self._record

    def can_compute(self, nodes: Any) -> bool:
        """Whether some nodes of the model need no data that are gone."""
        assert self.model
        pairs = zip(self.model.data, self.data, strict=True)
        gone = {node for node, x in pairs if x is None}
        return gone.isdisjoint(inputs_of(jax.tree.leaves(nodes)))


def reread(call: bytes, record: Record | None, signature: Signature | None) -> Source:
    (function, arguments), model, data = cloudpickle.loads(call), None, []
    if arguments is not None:
        with jax.enable_x64(True), warnings.catch_warnings(action="ignore"):
            reading = screen(read(function, *arguments))
            model, data = reading.build(), reading.data
    elif signature:
        model, data = retrace(function, signature.arguments)
    return Source(function, arguments, model, data, record, signature)


def snapshot(x: Any, copies: Data = ()) -> Any:
    """Copy arrays and frames, which their owner may go on to change in place.

    An array that equals one of the `copies` shares its memory.
    """

    def copy(leaf: Any) -> Any:
        if type(leaf) is not np.ndarray:
            return leaf.copy() if hasattr(leaf, "iloc") else leaf
        alike = (
            y for y in copies if isinstance(y, np.ndarray) and y.dtype == leaf.dtype
        )
        same = next((y for y in alike if np.array_equal(y, leaf)), None)
        return leaf.copy() if same is None else same.view()

    return jax.tree.map(copy, x)


def detach(x: Any) -> Any:
    """On the host. Off a mesh, `screen` has made a fit's arrays its own already."""
    if not (isinstance(x, jax.Array) and x.is_fully_addressable and is_data(x)):
        return snapshot(x)
    return np.asarray(x) if len(x.devices()) == 1 else np.array(x)
