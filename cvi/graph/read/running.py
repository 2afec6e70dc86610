"""Run a NumPyro model under our handlers alone, inside its control flow too."""

import threading
from collections.abc import Callable, Generator
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state
from numpyro import handlers
from numpyro.distributions import Distribution, Unit
from numpyro.primitives import Messenger

from cvi.graph.read.arguments import Arguments, ModelFunction
from cvi.graph.read.sites import Site, is_discrete, unwrap

Trace = dict[str, Site]

# NumPyro has one stack of handlers for all threads, so they take turns.
_turn = threading.RLock()


def is_latent(site: Site) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def this_step(site: Site) -> jax.Array | slice:
    """Inside a scan, the index of the entry that a site takes from a stacked value."""
    return site["infer"].get("_scan_current_index", slice(None))


def placeholder(site: Site) -> jax.Array | None:
    """Stand in for a latent whose value does not matter."""
    if not is_latent(site) or site["value"] is not None:
        return None
    shape = site["fn"].shape(site["kwargs"]["sample_shape"])
    return jnp.zeros(shape, int if is_discrete(site) else float)


def is_scan(msg: Site) -> bool:
    return msg["fn"].__name__ == "scan_wrapper"


def enclose(msg: Site, handler: Callable[[Callable], Callable]) -> None:
    """Put a handler around the bodies of a `scan` or `cond`, which hide their sites."""
    bodies = (0,) if is_scan(msg) else (1, 2)
    msg["args"] = tuple(
        handler(x) if place in bodies else x for place, x in enumerate(msg["args"])
    )


class relay(Messenger):
    """Show a handler the plates of a body; its sample sites come out by themselves."""

    def __init__(self, handler: Messenger, fn: Callable) -> None:
        super().__init__(fn)
        self.handler = handler

    def process_message(self, msg: Site) -> None:
        if msg["type"] != "sample":
            self.handler.process_message(msg)


class whole_plates(Messenger):
    """Give every plate all of its rows, and note the batch sizes asked for."""

    def __init__(self, fn: Callable | None = None) -> None:
        super().__init__(fn)
        self.subsamples: dict[str, int] = {}

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "control_flow":
            enclose(msg, partial(relay, self))
        elif msg["type"] == "plate":
            size, batch = msg["args"]
            if batch is not None:
                self.subsamples[msg["name"]] = batch
            msg["args"], msg["value"] = (size, None), jnp.arange(size)


class noting_scans(Messenger):
    """Give each site `scans`: whether each scan around it is reversed, outer first.

    In a scan, `bounds` has the shapes of its support's arrays at one step.
    """

    def __init__(self, fn: Callable | None = None, scans: tuple = ()) -> None:
        super().__init__(fn)
        self.scans = scans

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "control_flow":
            scans = (bool(msg["args"][-1]),) if is_scan(msg) else ()
            enclose(msg, partial(noting_scans, scans=scans))
        elif msg["type"] == "sample" and self.scans:
            leaves = jax.tree.leaves(unwrap(msg["fn"])[0].support)
            msg.setdefault("bounds", tuple(map(jnp.shape, leaves)))
        msg["scans"] = self.scans + msg.get("scans", ())


class noting_extras(Messenger):
    """Keep what a trace loses: a `mutable` as it was, a `factor`'s distributions."""

    def __init__(self, made: list[tuple[Any, Distribution]]) -> None:
        super().__init__()
        self.made, self.first = made, {}

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "mutable":
            copy = jax.tree.map(lambda x: x, msg["value"])
            msg["initial"] = self.first.setdefault(msg["name"], copy)
        elif msg["type"] == "sample":
            if isinstance(msg["fn"], Unit):
                level = get_opaque_trace_state()
                msg["made"] = [fn for where, fn in self.made if where == level]
            self.made.clear()


@contextmanager
def isolated() -> Generator[None]:
    """Hide a model from the caller's handlers, and put off checking its parameters.

    That check would run and compile eagerly, so `check/values.py` does it. Turning
    validation off instead would change the model: a `log_prob` that it calls would no
    longer be -inf outside the support. Other threads go on checking.
    """
    made, reader = [], threading.get_ident()

    def note(self: Distribution, strict: bool = True) -> None:
        if threading.get_ident() != reader:
            return original(self, strict)
        made.append((get_opaque_trace_state(), self))

    with _turn:
        original = Distribution.validate_args
        try:
            Distribution.validate_args = note
            with handlers.block(), noting_extras(made), noting_scans():
                yield
        finally:
            Distribution.validate_args = original


def run(
    model: ModelFunction,
    arguments: Arguments,
    value_of: Callable[[Site], object],
    plates: Messenger | None = None,
    seed: int | jax.Array = 0,
) -> Trace:
    """Record one call of the model; `value_of` gives the value of a site, or None."""
    args, kwargs = arguments
    with (
        isolated(),
        handlers.trace() as trace,
        handlers.seed(rng_seed=seed),
        handlers.substitute(substitute_fn=value_of),
        plates or whole_plates(),
    ):
        model(*args, **kwargs)
    return trace
