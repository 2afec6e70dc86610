"""The cost that `explain` predicts, beside the measured one.

Each case runs in a fresh process, and its fit is stopped after a few steps.

- A step is the median time of the compiled steps after the first. Independent parts are
  timed one call at a time, and their step is that of one part, times their number.
- Memory is the rise in the process's peak resident memory, over what the imports and a
  tiny fit take. It includes the data and the compiler's memory, but no correction.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable, Generator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from threading import Lock
from typing import Any, NamedTuple
from unittest.mock import patch

import jax
import numpy as np
from tabulate import tabulate

import cvi
from benchmarks.cases import Case, Data, large_cases
from cvi.engine.abreast import Abreast
from cvi.engine.search import Search
from cvi.infer.apart import Run
from models import batched, factorisation, gp, hierarchical, large, lda, mixture

STEPS, SECONDS = 12, 5.0  # A fit is stopped after so many steps, or three and so long.


def points(rows: int, size: int = 2) -> np.ndarray:
    return np.random.default_rng(0).normal(size=(rows, size))


def labelled(rows: int, size: int = 2) -> Data:
    x = points(rows, size)
    return {"x": x, "y": 1 * (x[:, 0] > x[::-1, 1])}


def curve(rows: int) -> Data:
    x = points(rows)
    return {"x": x, "amplitude": 1.0, "length": 0.3, "sigma": 0.5, "y": np.sin(x[:, 0])}


def clusters(rows: int, size: int, count: int) -> Data:
    x = mixture.simulate_gaussian_mixture(rows, size, count)[0]
    return {"x": x, "num_components": count}


def documents(batch: int | None = None) -> Data:
    words = lda.simulate_documents(2000, 100, 10, 1000)[0]
    return {"words": words, "num_topics": 10, "num_words": 1000, "batch": batch}


def word_counts() -> Data:
    return {"counts": lda.count_words(documents()["words"], 1000), "num_topics": 10}


def ratings() -> Data:
    columns = factorisation.simulate_ratings(50_000, (1000, 500), 5)[0]
    data = dict(zip(("user", "item", "rating"), columns, strict=True))
    return data | {"shape": (1000, 500), "rank": 5}


def counts() -> Data:
    return {"counts": factorisation.simulate_counts((300, 200), 5)[0], "rank": 5}


OTHERS = {
    "sleepstudy": Case(hierarchical.sleepstudy, hierarchical.sleepstudy_data),
    "verbal": Case(hierarchical.verbal_aggression, hierarchical.verbal_aggression_data),
    "gp_known": Case(gp.regression, partial(curve, 1000)),
    "gp_200": Case(gp.classification, partial(labelled, 200)),
    "gp_1000": Case(gp.classification, partial(labelled, 1000)),
    "wide": Case(large.logistic, partial(labelled, 300, 5000)),
    "square": Case(large.logistic, partial(labelled, 5000, 1000)),
    "batches": Case(batched.logistic, lambda: labelled(100_000, 50) | {"batch": 2000}),
    "mixture": Case(mixture.diagonal_mixture, partial(clusters, 2000, 2, 3)),
    "ascent": Case(mixture.gaussian_mixture, partial(clusters, 100_000, 8, 8)),
    "topics": Case(batched.lda, documents),
    "topic_batches": Case(batched.lda, partial(documents, 128)),
    "word_counts": Case(batched.bag_of_words, word_counts),
    "ratings": Case(factorisation.matrix_factorisation, ratings),
    "counts": Case(factorisation.poisson_factorisation, counts),
}


class Enough(BaseException):
    """Stops a fit."""


@dataclass
class Watch:
    """The wall and CPU seconds of each step."""

    times: list[np.ndarray] = field(default_factory=list)
    spent: float = 0.0
    lock: Lock = field(default_factory=Lock)

    def timed(self, method: Callable, steps: Callable[[Any, Any], float]) -> Callable:
        """`steps` counts those of a call, from the method's object and its result."""

        def timed(owner: Any, *args: Any) -> Any:
            with self.lock:
                if len(self.times) > (STEPS if self.spent < SECONDS else 3):
                    raise Enough
                start, result = clocks(), jax.block_until_ready(method(owner, *args))
                taken = clocks() - start
                self.spent += taken[0] * bool(self.times)
                self.times.append(taken / steps(owner, result))
            return result

        return timed

    @contextmanager
    def watching(self, parts: Callable[[], int]) -> Generator[None]:
        def batches(search: Search, _: Any) -> float:
            return search.engine.plate.steps if search.engine.plate else 1

        def share(_: Abreast, result: tuple) -> float:
            return result[1][..., 0].sum() / parts()

        with (
            patch.object(Search, "advance", self.timed(Search.advance, batches)),
            patch.object(Abreast, "advance", self.timed(Abreast.advance, share)),
            suppress(Enough),
        ):
            yield


class Result(NamedTuple):
    predicted_seconds: float
    seconds: float
    cpu_seconds: float
    predicted_bytes: float
    bytes: float


def clocks() -> np.ndarray:
    return np.array([time.perf_counter(), time.process_time()])


def peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def fit(model: Callable, data: Data) -> None:
    cvi.CVI(model, correct=False, progress_bar=False).run(jax.random.key(0), **data)


def find(name: str) -> Case:
    return (OTHERS | large_cases([float(name.partition("@")[2] or 1)]))[name]


def measure(name: str) -> Result:
    fit(large.logistic, labelled(20))
    case, watch, before = find(name), Watch(), peak_bytes()
    data = case.load()
    with (
        patch.object(Run, "search", autospec=True, side_effect=Run.search) as search,
        watch.watching(lambda: search.call_args.args[0].parts.count),
    ):
        fit(case.model, data)
    risen, cost = peak_bytes() - before, cvi.explain(case.model, **data).cost
    assert cost
    wall, cpu = np.median(watch.times[1:] or watch.times, axis=0)
    return Result(cost.seconds, wall, cpu, cost.bytes, risen)


def row(name: str) -> dict[str, Any]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        x = pool.submit(measure, name).result()
    print(name, x, file=sys.stderr)
    return {
        "case": name,
        "predicted s": x.predicted_seconds,
        "measured s": x.seconds,
        "CPU s": x.cpu_seconds,
        "time ratio": x.predicted_seconds / x.seconds,
        "predicted MB": round(x.predicted_bytes / 1e6),
        "measured MB": round(x.bytes / 1e6),
        "memory ratio": x.predicted_bytes / max(x.bytes, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.costs", None, __doc__)
    choices = f"large workloads, such as glmm or glmm@0.1, or any of {list(OTHERS)}"
    parser.add_argument("cases", nargs="*", default=list(large.LARGE), help=choices)
    parser.add_argument("--others", action="store_true", help="add all of the last")
    options = parser.parse_args()
    names = [*options.cases, *(OTHERS if options.others else ())]
    print(tabulate(map(row, names), "keys", floatfmt=".2g"))


if __name__ == "__main__":
    main()
