"""How a run's programs are compiled, which takes most of a small fit's time."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

CHEAP = 1e5  # The work in one density below which optimising its code does not pay.


def jit(function: Callable[..., Any], work: float = CHEAP, **options: Any) -> Any:
    """LLVM's level 1 runs as fast as the default and compiles in half the time."""
    level = {"xla_backend_optimization_level": 0 if work < CHEAP else 1}
    return jax.jit(function, compiler_options=level, **options)


def precompile(calls: Iterable[tuple[Any, tuple]]) -> None:
    """Compile jitted functions for their arguments, each while the next is traced."""
    pool = ThreadPoolExecutor()
    try:
        jobs = [pool.submit(function.lower(*args).compile) for function, args in calls]
        for job in jobs:
            job.result()
    finally:
        pool.shutdown(wait=False)  # An interrupt does not wait for the compiler.
