"""How a run's programs are compiled."""

from functools import partial

import jax

# LLVM's first level takes about half as long as the default, and runs as fast.
jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 1})
