"""Our float64 programs, called from inside the caller's."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cvi.devices.aside import aside, call_aside, narrowed, own_device
from cvi.devices.raveled import Raveled

NESTED = """
import os

os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import jax, jax.numpy as jnp, numpyro
from cvi.devices.aside import call_aside

numpyro.set_host_device_count(2)
inner = jax.jit(lambda x: (jnp.outer(x, x) @ x + jnp.cos(jnp.outer(x, x)).sum(0)) * 0)
def step(x, _):
    own = jnp.outer(x, x)
    return x + 1 + sum(call_aside(inner, x, f(own).sum(0)) for f in (abs, jnp.sin)), 0
x = jax.device_put(jnp.zeros(400), jax.NamedSharding(
    jax.sharding.Mesh(jax.devices(), ["rows"]), jax.P("rows")))
print(jax.lax.scan(step, x, length=5)[0].mean())
"""


def test_it_computes_in_float64_on_a_client_of_its_own():
    with aside():
        x = jax.device_put(np.ones(1))
    assert x.dtype == np.float64 and x.device is own_device()
    assert own_device().client is not jax.devices()[0].client


def test_known_arguments_keep_their_digits_under_jit_vmap_and_grad():
    def gap(x, large):
        return {"gap": (large + x) - 1e9, "count": np.array(3)}

    like = {"gap": np.zeros(2), "count": np.array(0)}

    def call(x):
        return call_aside(gap, like, x, np.array([1e9 + 1, 1e9 + 2]))

    x = np.arange(6.0).reshape(3, 2, 1)
    found = jax.jit(jax.vmap(jax.vmap(call)))(x)
    np.testing.assert_array_equal(found["gap"], x + np.array([1, 2]))
    assert (found["gap"].dtype, found["count"].dtype) == (jnp.float32, jnp.int32)
    assert call(0.5)["gap"].tolist() == [1.5, 2.5]
    assert jax.grad(lambda x: x * call(x)["gap"][0])(2.0) == 3


def test_a_raveled_tree_comes_back():
    tree = {"a": np.eye(2), "b": [np.array(3.0), np.zeros(0), None]}
    np.testing.assert_equal(Raveled.of(tree).tree(), tree)
    again = jax.jit(lambda x: Raveled.of(x.tree()))(Raveled.of(tree))
    np.testing.assert_equal(again.tree(), tree)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_calls_from_a_sharded_program_on_one_core_return():
    command = [sys.executable, "-c", NESTED]
    found = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert found.stdout.strip() == "5.0", found.stderr


def test_rounding_keeps_off_round_numbers_that_it_was_not_on():
    x = np.array([1e-300, -1e-300, 1 - 1e-12, 1 + 1e-12, 1e300, 0.1])
    found, limits = narrowed(x, np.float32), np.finfo(np.float32)
    beside = [limits.tiny, -limits.tiny, 1 - limits.epsneg, 1 + limits.eps, np.inf]
    np.testing.assert_array_equal(found, np.array([*beside, 0.1], np.float32))
    exact = np.array([0, 1, 2**24, np.inf, -np.inf, np.nan])
    np.testing.assert_array_equal(narrowed(exact, np.float32), exact)
