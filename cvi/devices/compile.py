"""How a run's programs are compiled, which takes most of a small fit's time."""

import gc
import os
from collections.abc import Callable, Generator, Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from threading import Lock, RLock
from typing import Any

import jax
from jax.extend.core import Jaxpr, jaxprs_in_params
from jax.stages import Lowered, Traced, Wrapped

from cvi.devices.arrays import Tree
from cvi.devices.batching import LAPACK, can_hang

QUICK: dict[str, Any] = {"xla_llvm_disable_expensive_passes": True}
if jax.__version_info__ < (0, 11):  # Its older emitters compile in half the time.
    QUICK["xla_cpu_use_fusion_emitters"] = False

# LLVM's level 1 runs as fast as its default. It takes a millisecond for each equation,
# which two cores share, and saves a nanosecond for each element that is computed.
REPAID = 4e5  # Elements for each equation.
FEW, MANY = 4, 150  # Calls in a fit: of a check, and of a step.
TRIPS = 4  # Of a `while` loop, most of which are short searches.
LIBRARIES = (*LAPACK, "dot_general")  # Their code is the same at any level.
_stacks = Lock()  # Held by a program with large stacks of matrices, while it runs.

Ahead = Callable[[], list[tuple[Any, tuple]]]  # Lists calls for `precompile`.


def at_level(function: Callable[..., Tree], optimised: bool, **options: Any) -> Wrapped:
    level = {"xla_backend_optimization_level": int(optimised)}
    return jax.jit(function, compiler_options=QUICK | level, **options)


@dataclass(eq=False)
class Variant:
    """A function as it is compiled for one structure of arguments."""

    program: Wrapped
    alone: bool  # Whether it could hang beside another of its kind.
    job: Future | None = None  # In which it is compiled.

    def __call__(self, *args: Tree) -> Tree:
        if not self.alone:
            return self.program(*args)
        with _stacks:
            return jax.block_until_ready(self.program(*args))


@dataclass(eq=False)
class Jitted:
    """`jax.jit`, optimised if so many calls would repay that."""

    function: Callable[..., Tree]
    calls: float
    options: dict[str, Any]
    variants: dict[Hashable, Variant] = field(default_factory=dict)
    ready: dict[Hashable, Variant] = field(default_factory=dict)  # Called before.
    lock: RLock = field(default_factory=RLock)  # So that two threads compile it once.

    def variant(self, *args: Tree) -> Variant:
        with self.lock:
            if (key := jax.tree.structure(args)) not in self.variants:
                jaxpr = jax.jit(self.function, **self.options).trace(*args).jaxpr.jaxpr
                equations, elements = extent(jaxpr)
                repaid = self.calls * max(elements, 1) > REPAID * equations
                program = at_level(self.function, repaid, **self.options)
                self.variants[key] = Variant(program, can_hang(jaxpr))
            return self.variants[key]

    def __call__(self, *args: Tree) -> Tree:
        if variant := self.ready.get(key := jax.tree.structure(args)):
            return variant(*args)
        with self.lock:
            if (variant := self.variant(*args)).job:
                wait([variant.job])  # Any error shows again in the call.
            result, self.ready[key] = variant(*args), variant
        return result

    def trace(self, *args: Tree) -> Traced:
        return self.variant(*args).program.trace(*args)

    def lower(self, *args: Tree) -> Lowered:
        return self.trace(*args).lower()


def jit(function: Callable[..., Tree], calls: float = MANY, **options: Any) -> Jitted:
    return Jitted(function, calls, options)


def extent(jaxpr: Jaxpr) -> tuple[int, float]:
    """Its equations at any depth, and the elements that their own code computes."""
    equations, elements = len(jaxpr.eqns), 0.0
    for eqn in jaxpr.eqns:
        name, bodies = eqn.primitive.name, list(jaxprs_in_params(eqn.params))
        trips = eqn.params.get("length", TRIPS if name == "while" else 1)
        for count, computed in map(extent, bodies):
            equations, elements = equations + count, elements + trips * computed
        if not bodies and name not in LIBRARIES:
            elements += sum(getattr(x.aval, "size", 0) for x in eqn.outvars)
    return equations, elements


def precompile(calls: Iterable[tuple[Any, tuple]]) -> None:
    """Compile jitted functions, each while the next is traced and the first are run."""
    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        with uncollected():
            for function, args in calls:
                job = pool.submit(function.lower(*args).compile)
                function.variant(*args).job = job
    finally:
        pool.shutdown(wait=False)


@contextmanager
def uncollected() -> Generator[None]:
    """Pause the garbage collector, which tracing sets off often and to no purpose."""
    enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if enabled:
            gc.enable()
