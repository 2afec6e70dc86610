"""How a run's programs are compiled, which takes most of a small fit's time."""

import gc
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import jax
from jax.stages import Wrapped

from cvi.devices.arrays import Tree

CHEAP = 1e5  # The work in one density below which optimising its code does not pay.
UNOPTIMISED: dict[str, Any] = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):  # Its older emitters compile in half the time.
    UNOPTIMISED["xla_cpu_use_fusion_emitters"] = False

Ahead = Callable[[], list[tuple[Any, tuple]]]  # Lists calls for `precompile`.


def jit(function: Callable[..., Tree], work: float = CHEAP, **options: Any) -> Wrapped:
    """LLVM's level 1 runs as fast as the default and compiles in half the time."""
    settings = UNOPTIMISED if work < CHEAP else {"xla_backend_optimization_level": 1}
    return jax.jit(function, compiler_options=settings, **options)


def jit_for_few_calls(function: Callable[..., Tree], work: float) -> Wrapped:
    """For a program that runs a few times in a fit, rather than hundreds."""
    return jit(function, work / 100)


def jit_for_small_arrays(function: Callable[..., Tree], work: float) -> Wrapped:
    """There the older emitters run as fast at level 2, and compile twice as fast."""
    if work < CHEAP or "xla_cpu_use_fusion_emitters" not in UNOPTIMISED:
        return jit(function, work)
    settings = UNOPTIMISED | {"xla_backend_optimization_level": 2}
    settings["xla_llvm_disable_expensive_passes"] = True
    return jax.jit(function, compiler_options=settings)


def precompile(calls: Iterable[tuple[Any, tuple]]) -> None:
    """Compile jitted functions, each while the next is traced."""
    pool = ThreadPoolExecutor()
    try:
        with uncollected():
            jobs = [pool.submit(f.lower(*args).compile) for f, args in calls]
        for job in jobs:
            job.result()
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
