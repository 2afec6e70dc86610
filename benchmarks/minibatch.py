"""A fit by batches, beside the fit of all rows.

Run `python -m benchmarks.minibatch`. Times include compilation.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import jax
import numpy as np

import cvi
from models import batched, large


@contextmanager
def timed(name: str) -> Iterator[None]:
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"{name}: {wall:.1f} s, {cpu:.1f} s of CPU", flush=True)


def logistic() -> None:
    data, moments = large.logistic_data()[0], []
    for batch in (2000, None):
        with timed(f"logistic, batch={batch}"):
            engine = cvi.CVI(batched.logistic, progress_bar=False)
            fit = engine.run(jax.random.key(0), **data, batch=batch)
        print(f"  {len(fit.elbo_trace)} passes; {fit.diagnostics.verdict}")
        draws = fit.sample(jax.random.key(1), 20_000)["w"]
        moments.append((np.mean(draws, axis=0), np.std(draws, axis=0)))
    (mean, sd), (full_mean, full_sd) = moments
    print(f"worst mean: {np.max(np.abs(mean - full_mean) / full_sd):.3f} sd")
    print(f"worst sd: {np.max(np.abs(sd / full_sd - 1)):.1%}")


if __name__ == "__main__":
    logistic()
