"""One multilevel fit by two processes, each of which loads only its own rows.

`python examples/two_processes.py` starts both on this machine. On a cluster, run `work`
once on each host, with the address of the first.
"""

import os
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.special import expit

import cvi

SHOPS = 60
ROWS = (3001, 2000)  # Of each process.


def model(shop: np.ndarray, price: np.ndarray, bought: np.ndarray) -> None:
    base = numpyro.sample("base", dist.Normal(0, 5))
    slope = numpyro.sample("slope", dist.Normal(0, 5))
    spread = numpyro.sample("spread", dist.HalfNormal(1))
    with numpyro.plate("shop", SHOPS):
        effect = numpyro.sample("effect", dist.Normal(0, spread))
    with numpyro.plate("visit", len(bought)):  # The rows of both processes.
        logits = base + slope * price + jnp.asarray(effect)[shop]
        numpyro.sample("bought", dist.Bernoulli(logits=logits), obs=bought)


def load(process: int) -> tuple[np.ndarray, ...]:
    """Stand in for reading this process's file. Shops have one numbering in all."""
    effect = 0.7 * np.random.default_rng(0).normal(size=SHOPS)
    rng, n = np.random.default_rng(1 + process), ROWS[process]
    shop, price = rng.integers(SHOPS, size=n), rng.normal(size=n)
    return shop, price, rng.binomial(1, expit(0.5 - 1.2 * price + effect[shop]))


def work(address: str, process: int) -> None:
    jax.distributed.initialize(
        address,
        num_processes=len(ROWS),
        process_id=process,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=30,
    )
    mesh = jax.make_mesh((jax.device_count(),), ("rows",))
    fitter = cvi.CVI(model, mesh=mesh, progress_bar=False)
    fit = fitter.run(jax.random.key(0), *load(process))  # The same key in both.
    if process == 0:
        draws = fit.sample(jax.random.key(1), return_sites=["base", "slope", "spread"])
        for name, x in draws.items():
            print(f"{name:>6} {x.mean():6.2f} ± {x.std():.2f}")
        print(fit)


def launch() -> None:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, __file__, "--work", address]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    workers = [
        subprocess.Popen(
            [*command, str(process)], stdout=subprocess.PIPE, text=True, env=env
        )
        for process in range(len(ROWS))
    ]
    print(*(worker.communicate()[0] for worker in workers), sep="", end="")
    if any(worker.returncode for worker in workers):
        sys.exit("A process failed.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--work"]:
        work(sys.argv[2], int(sys.argv[3]))
    else:
        launch()
