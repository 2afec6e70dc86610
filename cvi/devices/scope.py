"""The settings under which the library computes, each undone when it has finished."""

import threading
from collections.abc import Generator
from contextlib import ExitStack, contextmanager
from functools import cache

import jax
import scipy.linalg  # noqa: F401  It loads the BLAS that JAX calls.
from threadpoolctl import ThreadpoolController

controller = cache(ThreadpoolController)  # Finding the libraries takes a while.


class OneBlasThread:
    """Hold BLAS to one thread for as long as any caller is inside.

    Its idle threads spin, against XLA's and against those of any other fit.
    """

    def __init__(self) -> None:
        self.lock, self.callers, self.undo = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self.lock:
            if not self.callers:
                self.undo.enter_context(controller().limit(limits=1, user_api="blas"))
            self.callers += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.callers -= 1
            if not self.callers:
                self.undo.close()


one_blas_thread = OneBlasThread()


@contextmanager
def working() -> Generator[None]:
    """Compute in float64, with one BLAS thread."""
    with jax.enable_x64(True), one_blas_thread:
        yield
