"""How a fit behaves in a user's process: under Ctrl-C, and beside another fit."""

import argparse
import multiprocessing
import os
import signal
import threading
import time
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import jax
import numpy as np

import cvi
from benchmarks.cases import Case, large_cases, posteriordb_cases

COLD_EVERY = 5  # Of the interrupted fits, one in so many compiles anew.


def find(options: argparse.Namespace) -> Case:
    cases = large_cases([1])
    if options.posteriordb:
        cases |= posteriordb_cases(options.posteriordb)
    return cases[options.case]


def seconds_to_fit(options: argparse.Namespace) -> float:
    case = find(options)
    data, start = case.load(), time.perf_counter()
    cvi.CVI(case.model, progress_bar=False).run(jax.random.key(0), **data)
    return time.perf_counter() - start


def at_once(options: argparse.Namespace, count: int) -> float:
    """The time of the slowest of some cold fits, each in its own process."""
    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as pool:
        return max(pool.map(seconds_to_fit, [options] * count))


def interrupted(case: Case, seed: int, delay: float) -> tuple[str, float]:
    """What a fit comes to if Ctrl-C is sent after a delay, and how much later."""
    data, key = case.load(), jax.random.key(seed)
    timer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT))
    sent, fit = time.perf_counter() + delay, None
    try:
        timer.start()
        with suppress(KeyboardInterrupt):
            fit = cvi.CVI(case.model, progress_bar=False).run(key, **data)
    finally:
        wait = time.perf_counter() - sent
        timer.cancel()
    if fit is None:
        return "KeyboardInterrupt", wait
    if not all(np.isfinite(x).all() for x in fit.sample(key, 100).values()):
        raise AssertionError("The draws of an interrupted fit are not finite.")
    return ("a fit" if wait > 0 else "too late"), wait


def interrupts(options: argparse.Namespace) -> None:
    """Any exception but `KeyboardInterrupt` ends the command."""
    case, rng = find(options), np.random.default_rng(0)
    cold, compiled = seconds_to_fit(options), seconds_to_fit(options)
    outcomes, waits = Counter(), []
    while len(waits) < options.interrupts:
        if fresh := outcomes.total() % COLD_EVERY == 0:
            jax.clear_caches()
        delay = rng.uniform(0, cold if fresh else compiled)
        outcome, wait = interrupted(case, outcomes.total(), delay)
        outcomes[outcome] += 1
        waits += [wait] * (wait > 0)
        if fresh:
            seconds_to_fit(options)
    print(f"Interrupts: {dict(outcomes)}. A compiled fit takes {compiled:.2f} s.")
    print(f"The median wait is {np.median(waits):.2f} s; the longest {max(waits):.2f}.")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.process", None, __doc__)
    parser.add_argument("case", help="a large case, or one of posteriordb")
    parser.add_argument("--posteriordb", type=Path, help="a checkout")
    parser.add_argument("--interrupts", type=int, default=40)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    one, two = at_once(options, 1), at_once(options, 2)
    print(f"One fit takes {one:.1f} s; two at once {two:.1f} s, {two / one:.2f} times.")
    if options.interrupts:
        interrupts(options)


if __name__ == "__main__":
    main()
