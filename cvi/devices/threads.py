"""Keep several cores busy with programs that each use only one."""

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np

T = TypeVar("T")
R = TypeVar("R")

HALVED = 1e6  # The work of a call, about a millisecond, that two threads share.
MAX_THREADS = 4  # More would wait for Python's lock.


class _State(threading.local):
    busy = False  # Whether this thread is one of several.


_state = _State()


def in_turn(
    work: Callable[[T], R], tasks: Sequence[T], show: Callable[[float], object]
) -> list[R]:
    """As `on_threads`, for work that has a use for every core."""
    return watched(map(work, tasks), len(tasks), show)


def watched(
    results: Iterable[R], count: int, show: Callable[[float], object]
) -> list[R]:
    found = []
    for result in results:
        found.append(result)
        show(len(found) / count)
    return found


def on_threads(
    work: Callable[[T], R],
    tasks: Iterable[T],
    show: Callable[[float], object] = lambda share: None,
) -> list[R]:
    """Map, in order. The caller's own thread shows the share done after each task."""
    tasks = list(tasks)
    if len(tasks) < 2 or _state.busy:  # Then the cores are taken already.
        return in_turn(work, tasks, show)
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS))
    try:
        return watched(pool.map(in_scope(work), tasks), len(tasks), show)
    finally:
        pool.shutdown(cancel_futures=True)


def in_scope(work: Callable[..., R]) -> Callable[..., R]:
    """For another thread, with the settings of this one, since they hold by thread."""
    device, errors = jax.default_device.value, np.geterr()

    def scoped(*task: Any) -> R:
        _state.busy = True
        with jax.enable_x64(True), jax.default_device(device), np.errstate(**errors):
            return work(*task)

    return scoped
