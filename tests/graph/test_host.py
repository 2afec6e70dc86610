import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from cvi.graph import host
from cvi.graph.expression import Node, ancestry, derive

REAL = np.array([[-2.5, 0.0, 1.0], [np.nan, 3.5, np.inf]], np.float32)
WHOLE = np.array([[-7, 2, 5], [1, -3, 4]], np.int32)


def simple(x, k):
    return [
        *(f(x) for f in (abs, jnp.exp, jnp.floor, jnp.isfinite, jnp.log, jnp.sqrt)),
        *(f(k, k[:1]) for f in (jnp.maximum, jnp.minimum, jnp.mod, jnp.subtract)),
        *(x == k, x != k, x < k, x <= k, x > k, x >= k, -x, x / k, x**-2, abs(x) ** x),
        (~(x > 0) & (k > 0) | (k < -3)).all(axis=0),
        lax.div(k, 2),
        jnp.copy(k / 2).astype(int),
        jnp.where(k > 0, x, 1.0),
        jnp.concatenate([k, k * lax.broadcasted_iota(k.dtype, (2, 3), 1)], axis=1).sum(
            1
        ),
        lax.reshape(k, (6,), (1, 0)),
        lax.slice(k, (1, 0), (2, 3), (1, 2)).squeeze(),
        k.T.reshape(2, 3),
    ]


@pytest.mark.parametrize("function", [simple, lambda x, k: [jnp.tanh(x) + k, k + 1]])
def test_the_host_agrees_with_jax(function):
    nodes = [Node(jax.typeof(x)) for x in (REAL, WHOLE)]
    wanted = derive(function, *nodes)
    if function is simple:
        assert {e.name for e in ancestry(wanted)} == host.HOST_RULES.keys()
    found = host.compute(wanted, dict(zip(nodes, (REAL, WHOLE), strict=True)))
    for ours, theirs in zip(found, jax.jit(function)(REAL, WHOLE), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        np.testing.assert_allclose(ours, theirs, rtol=1e-6)
