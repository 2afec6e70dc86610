"""Keep several cores busy with programs that each use only one."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax

T = TypeVar("T")
R = TypeVar("R")

MAX_THREADS = 4  # More would wait for Python's lock.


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
    device, tasks = jax.default_device.value, list(tasks)

    def in_scope(task: T) -> R:
        with jax.enable_x64(True), jax.default_device(device):  # They hold by thread.
            return work(task)

    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS))
    try:
        return watched(pool.map(in_scope, tasks), len(tasks), show)
    finally:
        pool.shutdown(cancel_futures=True)
