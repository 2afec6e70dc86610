"""What BlackJAX's chains would add to compilation, beside the one gradient of ours."""

import time
from collections.abc import Callable
from typing import Any

import blackjax
import jax
import jax.numpy as jnp
import numpy as np

from cvi.correct.correction import CHAINS
from cvi.devices.compile import jit

SIZE, DRAWS, REPEATS = 20, 500, 3
X = np.random.default_rng(0).normal(size=(200, SIZE))


def log_density(w: Any) -> Any:
    return jnp.sum(jax.nn.log_sigmoid(X @ w)) - w @ w / 2


def transition(key: Any, w: Any) -> Any:
    kernel = blackjax.hmc(log_density, 0.1, jnp.ones(SIZE), 5)
    return kernel.step(key, kernel.init(w))


def diagnostics(draws: Any) -> Any:
    return blackjax.ess(draws), blackjax.rhat(draws)


def seconds_to_compile(function: Callable[..., Any], *args: Any) -> float:
    times = []
    for _ in range(REPEATS):
        jax.clear_caches()
        start = time.perf_counter()
        jit(function).lower(*args).compile()
        times.append(time.perf_counter() - start)
    return min(times)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    keys, w = jax.random.split(jax.random.key(0), CHAINS), np.zeros((CHAINS, SIZE))
    for name, call in {
        "our gradient": (jax.vmap(jax.value_and_grad(log_density)), w),
        "BlackJAX's transition": (jax.vmap(transition), keys, w),
        "BlackJAX's diagnostics": (diagnostics, np.zeros((CHAINS, DRAWS, SIZE))),
    }.items():
        print(f"{name}: {seconds_to_compile(*call):.2f} s")
