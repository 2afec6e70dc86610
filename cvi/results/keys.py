"""Keys for a model's sites that cost nothing to compile, unlike a chain of splits."""

from collections.abc import Callable, Iterator
from itertools import count

import jax
import numpy as np
from jax import Array
from numpyro.primitives import Messenger

from cvi.graph.read.sites import Site


class keyed(Messenger):
    """As `handlers.seed`, but with each site's key from a sequence."""

    def __init__(self, fn: Callable, keys: Iterator[Array]) -> None:
        super().__init__(fn)
        self.keys = keys

    def process_message(self, msg: Site) -> None:
        draws = msg["type"] in ("sample", "prng_key", "plate", "control_flow")
        if draws and msg["value"] is None and msg["kwargs"]["rng_key"] is None:
            msg["kwargs"]["rng_key"] = next(self.keys)


def consecutive(words: Array) -> Iterator[Array]:
    """From two random words. Threefry is a cipher, so distinct keys will do."""
    for i in count():
        data = words + np.array([0, i], np.uint32)
        yield jax.random.wrap_key_data(data, impl="threefry2x32")
