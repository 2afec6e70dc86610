"""Read a model on one batch of a subsampled plate, its rows and weights as data."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from cvi.devices.arrays import AnyArray
from cvi.graph.expression import ancestry
from cvi.graph.model import Data, Factor, Model
from cvi.graph.read.arguments import ModelFunction
from cvi.graph.read.reader import Reading, read
from cvi.graph.read.running import whole_plates
from cvi.graph.read.sites import Site, trailing


class Plate(NamedTuple):
    name: str
    size: int
    batch: int

    @property
    def steps(self) -> int:
        """In one pass over the rows."""
        return -(-self.size // self.batch)

    def holds(self, factor: Factor) -> bool:
        return any(frame.name == self.name for frame in factor.plates)


class Subsampling(NamedTuple):
    plates: tuple[Plate, ...]  # Those with fewer rows in a batch than in all.
    whole: Reading | None  # None for a stream, whose arguments hold one batch.


class Resized(ValueError):
    def __init__(self, before: Plate, plate: Plate) -> None:
        super().__init__(
            f"Plate {plate.name!r} had {before.size:,} rows in SVI.init, and has "
            f"{plate.size:,} now. Give it the size of all the data each time."
        )
        self.plate = plate


class noting_plates(whole_plates):
    """Give every plate all of its rows, and note those that ask for fewer."""

    def __init__(self, found: dict[str, Plate]) -> None:
        super().__init__()
        self.found = found

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "plate" and msg["args"][1] not in (None, msg["args"][0]):
            self.found[msg["name"]] = Plate(msg["name"], *map(int, msg["args"]))
        super().process_message(msg)


class one_batch(whole_plates):
    """Give a plate these rows, and weigh its sites by row in place of its own scale."""

    def __init__(self, plate: Plate, rows: Array, weights: Array) -> None:
        super().__init__()
        self.plate, self.rows, self.weights = plate, rows, weights

    def process_message(self, msg: Site) -> None:
        name, size, batch = self.plate
        if msg["type"] == "plate" and msg["name"] == name:
            now = Plate(name, msg["args"][0], msg["args"][1] or msg["args"][0])
            if now != self.plate:
                raise Resized(self.plate, now)
            msg["value"] = jnp.asarray(self.rows)
        elif msg["type"] == "sample":
            for frame in msg["cond_indep_stack"]:
                if frame.name == name:
                    weights = trailing(self.weights, -1 - frame.dim)
                    scale = 1.0 if msg["scale"] is None else msg["scale"]
                    msg["scale"] = scale * (batch / size) * weights
        else:
            super().process_message(msg)


def read_batch(
    model: ModelFunction, args: Sequence[object], kwargs: dict, plate: Plate
) -> Reading:
    given = np.arange(plate.batch), np.ones(plate.batch)
    return read(model, args, kwargs, partial(one_batch, plate), given)


def on_rows(data: Data, rows: AnyArray, weights: AnyArray | float) -> Data:
    """Point the data of `read_batch` at other rows."""
    return [rows, weights, *data[2:]]


def read_subsampling(
    model: ModelFunction, args: Sequence[object], kwargs: dict
) -> Subsampling:
    """Read a model with all its rows, unless its arguments hold only a batch."""
    found: dict[str, Plate] = {}
    try:
        whole = read(model, args, kwargs, partial(noting_plates, found))
    except Exception:
        if len(found) == 1 and is_stream(model, args, kwargs, *found.values()):
            return Subsampling(tuple(found.values()), None)
        raise
    plates = tuple(found.values())
    refuse_escapes(model, args, kwargs, plates)
    # A batch of one row broadcasts over the whole plate without an error.
    single = len(plates) == 1 and plates[0].batch == 1
    streams = single and is_stream(model, args, kwargs, plates[0])
    return Subsampling(plates, None if streams else whole)


def is_stream(
    model: ModelFunction, args: Sequence[object], kwargs: dict, plate: Plate
) -> bool:
    """Whether a plate observes a batch that its indices do not pick."""
    if not (graph := batch_graph(model, args, kwargs, plate)):
        return False
    factors = [factor for factor in graph.factors.values() if plate.holds(factor)]
    indexed = any(reads_rows(graph, factor) for factor in factors)
    return not indexed and any(factor.observed for factor in factors)


def subsampled_plates(
    model: ModelFunction, args: Sequence[object], kwargs: dict
) -> tuple[Plate, ...]:
    """Those that the model reaches, which may be given only a part of its data."""
    found: dict[str, Plate] = {}
    with suppress(Exception):
        read(model, args, kwargs, partial(noting_plates, found))
    return tuple(found.values())


def refuse_escapes(
    model: ModelFunction,
    args: Sequence[object],
    kwargs: dict,
    plates: Iterable[Plate],
) -> None:
    """A site that is rescaled by hand would keep that scale when it gets all rows."""
    for plate in plates:
        if not (graph := batch_graph(model, args, kwargs, plate)):
            continue
        for factor in graph.factors.values():
            if not plate.holds(factor) and reads_rows(graph, factor):
                raise ValueError(
                    f"Site {factor.name!r} reads a batch of plate {plate.name!r} from "
                    "outside the plate, so its weight among all rows is unknown. Move "
                    "it inside and let the plate rescale it, or drop subsample_size "
                    "and any scale that makes up for it."
                )


def batch_graph(
    model: ModelFunction, args: Sequence[object], kwargs: dict, plate: Plate
) -> Model | None:
    """None if the model does not run on a batch."""
    with suppress(Exception):
        return read_batch(model, args, kwargs, plate).build()


def reads_rows(graph: Model, factor: Factor) -> bool:
    """Whether the indices of a batch reach a factor."""
    return any(graph.data[0] in e.inputs for e in ancestry([factor.log_prob]))
