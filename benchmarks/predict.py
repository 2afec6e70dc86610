"""Time the first use of a fit against the fit itself: python -m benchmarks.predict

Each ratio comes from a fresh process, on lme4's sleepstudy.
"""

import multiprocessing
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from tabulate import tabulate

import cvi
from models.hierarchical import sleepstudy, sleepstudy_data

SUBJECTS, ROWS = 18, 10


def uncorrelated(days: Any, subject: Any, subjects: int, reaction: Any) -> None:
    beta = numpyro.sample("beta", dist.Normal(jnp.array([250.0, 0]), 50).to_event(1))
    tau = numpyro.sample("tau", dist.HalfNormal(50).expand([2]).to_event(1))
    sigma = numpyro.sample("sigma", dist.HalfNormal(50))
    with numpyro.plate("subject", subjects):
        a = numpyro.sample("a", dist.Normal(beta[0], tau[0]))
        b = numpyro.sample("b", dist.Normal(beta[1], tau[1]))
    with numpyro.plate("row", len(days)):
        mean = a[subject] + b[subject] * days
        numpyro.sample("reaction", dist.Normal(mean, sigma), obs=reaction)


DAYS, OLD, NEW = np.arange(ROWS) + 0.5, np.zeros(ROWS, int), np.full(ROWS, SUBJECTS)
USES: dict[str, Callable[[cvi.Fit, jax.Array], Any]] = {
    "predict": lambda fit, key: fit.predict(key, DAYS, OLD, SUBJECTS, None),
    "predict, new subject": lambda fit, key: fit.predict(
        key, DAYS, NEW, SUBJECTS + 1, None
    ),
    "log_likelihood": lambda fit, key: fit.log_likelihood(
        key, DAYS, OLD, SUBJECTS, 250 + 10 * DAYS
    ),
    "to_arviz": lambda fit, key: fit.to_arviz(key),
    "summary": lambda fit, key: fit.summary(),
}


def measure(model: Callable[..., None], use: str) -> list:
    """The seconds of a cold fit and of one use, and their wall and CPU ratios."""
    key, arguments = jax.random.key(0), sleepstudy_data()
    clocks = [(time.perf_counter(), time.process_time())]
    fit = cvi.CVI(model, progress_bar=False).run(key, **arguments)
    clocks.append((time.perf_counter(), time.process_time()))
    USES[use](fit, key)
    clocks.append((time.perf_counter(), time.process_time()))
    fitting, using = np.diff(clocks, axis=0)
    return [model.__name__, use, fitting[0], using[0], *(using / fitting)]


def main() -> None:
    jobs = [(model, use) for model in (sleepstudy, uncorrelated) for use in USES]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = pool.starmap(measure, jobs, chunksize=1)
    headers = ["model", "use", "fit, s", "use, s", "ratio", "CPU ratio"]
    print(tabulate(rows, headers, "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
