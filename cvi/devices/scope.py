"""The settings under which the library computes, each undone when it has finished."""

import threading
from collections.abc import Generator
from contextlib import ExitStack, contextmanager

import jax
import scipy.linalg  # noqa: F401  It loads the BLAS that JAX calls.
from threadpoolctl import ThreadpoolController

_libraries = ThreadpoolController()  # Found once, since that takes milliseconds.
_limiting = threading.Lock()  # The limit is global, so one thread looks after it.


@contextmanager
def working() -> Generator[None]:
    """Compute in float64, with one BLAS thread.

    BLAS's idle threads spin, against XLA's and against those of any other fit.
    """
    with ExitStack() as stack, jax.enable_x64(True):
        if _limiting.acquire(blocking=False):
            stack.callback(_limiting.release)
            stack.enter_context(_libraries.limit(limits=1, user_api="blas"))
        yield
