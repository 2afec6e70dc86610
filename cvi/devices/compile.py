"""How a run's programs are compiled, which takes most of a small fit's time."""

import gc
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import jax
from jax.stages import Wrapped

from cvi.devices.arrays import Tree

CHEAP = 2e4  # The work in one density below which optimising its code does not pay.
# These two passes simplify loops again and again, for a third of the compile time.
QUICK: dict[str, Any] = {
    "xla_disable_hlo_passes": "while-loop-invariant-code-motion,simplify-while-loops",
    "xla_llvm_disable_expensive_passes": True,
}
if jax.__version_info__ < (0, 11):  # Its older emitters compile in half the time.
    QUICK["xla_cpu_use_fusion_emitters"] = False

Ahead = Callable[[], list[tuple[Any, tuple]]]  # Lists calls for `precompile`.


def jit(function: Callable[..., Tree], work: float = CHEAP, **options: Any) -> Wrapped:
    """LLVM's level 1 runs as fast as the default and compiles in half the time."""
    settings = QUICK | {"xla_backend_optimization_level": int(work >= CHEAP)}
    return jax.jit(function, compiler_options=settings, **options)


def jit_for_few_calls(function: Callable[..., Tree], work: float) -> Wrapped:
    """For a program that runs a few times in a fit, rather than hundreds."""
    return jit(function, work / 100)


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
