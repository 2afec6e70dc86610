"""One measurement, or one reference run, in a process of its own."""

import importlib
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from benchmarks import store
from benchmarks.cases import Case, Data, renew, split
from benchmarks.limits import cap_memory, peak_gb
from benchmarks.methods import Method, Outcome, gradient_seconds, rerun_nuts, run_nuts
from benchmarks.options import catalogue, parser
from benchmarks.reference import long_run
from benchmarks.store import Record
from cvi.correct.error import chain_error
from models.grade import grade

REFERENCE = "reference"  # In place of a method's name.
COMPILATION = "/jax/core/compile/backend_compile_duration"
LONG = 2.0  # Seconds. A compiled run that takes longer is timed only once.

Run = Callable[[Array, Data], Outcome]


def timed(run: Run, key: Array, data: Data) -> tuple[float, Outcome]:
    start = time.perf_counter()
    outcome = jax.block_until_ready(run(key, data))
    return time.perf_counter() - start, outcome


def compiled_whole(run: Run, key: Array, data: Data) -> Run:
    """Compile a whole run as one program, with the arrays as its arguments."""
    arrays, constants = split(data)
    whole = jax.jit(lambda key, arrays: run(key, arrays | constants))
    program = whole.lower(key, arrays).compile()
    return lambda key, new: program(key, split(new)[0])


def worst_ess(chain: dict[str, Any]) -> float:
    """The least bulk or tail effective sample size, as a fit measures its own."""
    return chain_error({site: np.asarray(x) for site, x in chain.items()}, 1)[0].value


def accuracy(case: Case, reference: Record, draws: dict[str, Any]) -> Record:
    draws = {site: np.asarray(x) for site, x in draws.items()}
    if case.score:
        return {"score": case.score(draws)}
    if not reference:
        return {}
    result = grade(reference, draws)
    return {
        "grade": asdict(result),
        "reference_grade": result.reference_grade,
        "sound_reference": reference.get("sound", True),
    }


def measure(
    case: Case, method: Method, reference: Record, seed: int, repeats: int
) -> Iterator[Record]:
    """Yield the cold figures before the compiled ones, so that a cap spares them."""
    for module in method.imports:
        importlib.import_module(module)
    data, run, key = case.load(), partial(method.run, case), jax.random.key(seed)
    if method.run in (run_nuts, rerun_nuts) and case.nuts_gradients:
        seconds = case.nuts_gradients * gradient_seconds(case, key, data)
        yield {
            "cold": seconds,
            "compiled": seconds,
            "steps": case.nuts_gradients,
            "estimated": True,
        }
        return

    keys = [jax.random.key(seed + 1 + i) for i in range(repeats)]
    events = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: events.append(event == COMPILATION)
    )
    start = time.perf_counter()
    run = compiled_whole(run, key, data) if method.pure else run
    seconds, outcome = timed(run, key, data)
    cold = time.perf_counter() - start
    draws, chain = outcome.pop("draws", None), outcome.pop("chain", None)
    yield {"cold": cold, "peak_gb": peak_gb(), "compilations": sum(events)} | {
        k: np.asarray(v).item() for k, v in outcome.items()
    }
    if draws:
        yield accuracy(case, reference, draws)
    if chain:
        yield {"ess": worst_ess(chain)}
    if not (repeats and case.repeated):
        return
    if method.pure and seconds > LONG:  # It was compiled before that clock started.
        yield {"compiled": seconds, "recompilations": 0}
        return

    events.clear()
    rows = []
    for i, key in enumerate(keys):
        seconds, outcome = timed(run, key, renew(data, i))
        rows.append((seconds, outcome.get("fit_seconds", seconds), peak_gb()))
        if seconds > LONG:
            break
    whole, fit, peaks = np.transpose(rows)
    yield {
        "compiled": np.median(whole),
        "compiled_fit": np.median(fit),
        "recompilations": sum(events),
        "growth_gb": peaks[-1] - peaks[0],
    }


def main() -> None:
    case_name, method_name, *arguments = sys.argv[1:]
    options = parser().parse_args(arguments)
    cap_memory(options.memory)
    cases, methods = catalogue(options)
    case = cases[case_name]
    reference = store.reference_path(options, case_name, case)
    if method_name == REFERENCE:
        store.write(reference, long_run(case.model, case.load(), case.funnels))
        return
    path = store.record_path(options, case_name, method_name)
    for figures in measure(
        case, methods[method_name], store.read(reference), options.seed, options.repeats
    ):
        store.write(path, store.read(path) | figures)


if __name__ == "__main__":
    main()
