"""How a run's programs are compiled, which takes most of a small fit's time."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

CHEAP = 1e5  # The work in one density below which optimising its code does not pay.
UNOPTIMISED: dict[str, Any] = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):  # Its older emitters compile in half the time.
    UNOPTIMISED["xla_cpu_use_fusion_emitters"] = False


def jit(function: Callable[..., Any], work: float = CHEAP, **options: Any) -> Any:
    """LLVM's level 1 runs as fast as the default and compiles in half the time."""
    settings = UNOPTIMISED if work < CHEAP else {"xla_backend_optimization_level": 1}
    return jax.jit(function, compiler_options=settings, **options)


def jit_for_few_calls(function: Callable[..., Any], work: float) -> Any:
    """For a program that runs a few times in a fit, rather than hundreds."""
    return jit(function, work / 100)


def precompile(*calls: tuple[Any, tuple]) -> None:
    """Compile jitted functions for their arguments, each while the next is traced."""
    pool = ThreadPoolExecutor()
    try:
        jobs = [pool.submit(function.lower(*args).compile) for function, args in calls]
        for job in jobs:
            job.result()
    finally:
        pool.shutdown(wait=False)  # An interrupt does not wait for the compiler.
