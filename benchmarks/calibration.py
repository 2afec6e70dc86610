"""Simulation-based calibration (Talts et al., 2018) on the models of models/unseen.

Each data set is drawn from a model's prior. The latents behind it are then one draw
from its posterior, so their ranks among a right fit's draws are uniform.
"""

import argparse
import multiprocessing
import os
import time
import warnings
from collections.abc import Sequence
from functools import partial
from itertools import chain
from pathlib import Path

import jax
import numpy as np
from numpyro import handlers
from tabulate import tabulate

import cvi
from benchmarks import store
from benchmarks.accuracy.outcomes import TRUSTED
from models.unseen import MODELS

DRAWS, LEVELS = 4000, (0.5, 0.8, 0.95)


def simulate(name: str, key: jax.Array) -> dict:
    """Every sample site, from the prior."""
    trace = handlers.trace(handlers.seed(MODELS[name], key)).get_trace()
    return {n: site["value"] for n, site in trace.items() if site["type"] == "sample"}


def calibrate(name: str, out: Path, sets: int) -> None:
    """Keep each fit's verdict, and by site the ranks of the simulated values."""
    draw = jax.jit(partial(simulate, name))
    for seed in range(sets):
        if (path := out / f"{name}-{seed}.json").exists():
            continue
        keys = jax.random.split(jax.random.key([*MODELS].index(name) * 1000 + seed), 3)
        with jax.enable_x64(True):
            truth, start = jax.device_get(draw(keys[0])), time.perf_counter()
        with warnings.catch_warnings(action="ignore"):
            fit = cvi.CVI(MODELS[name], progress_bar=False).run(keys[1], truth.pop("y"))
        draws, ranks = fit.sample(keys[2], DRAWS), {}
        for site, value in truth.items():
            varying = np.ptp(draws[site], axis=0) > 1e-12
            ranks[site] = np.mean(draws[site] < value, axis=0)[varying].tolist()
        record = {"ranks": ranks, "seconds": time.perf_counter() - start}
        store.write(path, record | vars(fit.diagnostics))


def coverage(record: store.Record) -> np.ndarray:
    """Of the central intervals. Sites count alike, so a scale is not outnumbered."""
    ends = np.array(LEVELS)[:, None] / 2
    sites = [np.abs(np.array(x) - 0.5) < ends for x in record["ranks"].values()]
    return np.mean([inside.mean(axis=1) for inside in sites], axis=0)


def row(name: str, records: Sequence[store.Record]) -> list:
    trusted = np.array([coverage(x) for x in records if x["verdict"] in TRUSTED])
    cells = [f"{x.mean():.1%} ± {x.std() / len(x) ** 0.5:.1%}" for x in trusted.T]
    return [name, len(records), len(trusted), *cells]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.calibration", None, __doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--sets", type=int, default=10, help="data sets for each model")
    parser.add_argument("-j", "--jobs", type=int, default=2)
    parser.add_argument("--out", type=Path, default=Path("build/calibration"))
    options = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool(options.jobs) as pool:
        pool.map(
            partial(calibrate, out=options.out, sets=options.sets), options.names, 1
        )
    records = {
        name: [
            store.read(options.out / f"{name}-{i}.json") for i in range(options.sets)
        ]
        for name in options.names
    }
    rows = [row(*x) for x in (records | {"all": [*chain(*records.values())]}).items()]
    headers = ["model", "fits", "trusted", *(f"{x:.0%}" for x in LEVELS)]
    print(tabulate(rows, headers, "github"))


if __name__ == "__main__":
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    main()
