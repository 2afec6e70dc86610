import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy.linalg import cho_solve, solve_triangular

from cvi.graph.analyse.affine import is_affine
from cvi.graph.expression import Node, derive

INDEX = np.array([2, 0, 0])
NAMES = frozenset("zw")


def graph(function):
    aval = jax.core.ShapedArray((3,), np.float32)
    return derive(function, *(Node(aval, frozenset(name)) for name in "zws"))


def matrix(s):
    return jnp.outer(s, s) + jnp.eye(3)


def loop(step, z, initial=0.0):
    return lax.scan(lambda c, x: (step(c, x), jax.tree.leaves(c)[0]), initial, z)[1]


@jax.custom_jvp
def double(x):
    return 2 * x


double.defjvps(lambda tangent, *_: 2 * tangent)

AFFINE = {
    "free of the names": lambda z, w, s: jnp.exp(s),
    "itself": lambda z, w, s: z,
    "sum": lambda z, w, s: z * jnp.exp(s) - w / s + 1,
    "first power": lambda z, w, s: lax.integer_pow(z, 1),
    "movement": lambda z, w, s: jnp.tile(jnp.stack([z, w]).T.ravel()[::-2], 2),
    "pad, roll, diff": lambda z, w, s: jnp.diff(jnp.roll(jnp.pad(z, 1), 1)),
    "split": lambda z, w, s: jnp.split(z, 3)[1] + jnp.unstack(w)[0],
    "gather": lambda z, w, s: z[INDEX] + w[jnp.argmax(s)],
    "scatter": lambda z, w, s: z.at[INDEX].add(w).at[0].set(w[1]).at[1].subtract(w[0]),
    "segment sum": lambda z, w, s: jax.ops.segment_sum(z, INDEX, 3),
    "reductions": lambda z, w, s: z.mean() + jnp.cumsum(w),
    "products": lambda z, w, s: matrix(s) @ z + w @ matrix(s),
    "where": lambda z, w, s: jnp.where(s > 0, z, w),
    "cond": lambda z, w, s: lax.cond(s[0] > 0, lambda: z, lambda: w * s),
    "triangular solve": lambda z, w, s: solve_triangular(matrix(s), z),
    "solve": lambda z, w, s: jnp.linalg.solve(matrix(s), z),
    "cholesky solve": lambda z, w, s: cho_solve((matrix(s), True), z),
    "convolution": lambda z, w, s: jnp.convolve(z, s),
    "fourier": lambda z, w, s: jnp.fft.irfft(jnp.fft.rfft(z) * s[:2]),
    "recurrence": lambda z, w, s: loop(lambda c, x: s[0] * c + x, z, w[0]),
    "custom derivative": lambda z, w, s: double(z),
    "checkpoint": lambda z, w, s: jax.checkpoint(jnp.multiply)(z, s),
    "beside a general carry": lambda z, w, s: loop(
        lambda c, x: (c[0] + x, jnp.exp(c[0])), z, (0.0, 0.0)
    ),
}
GENERAL = {
    "product": lambda z, w, s: z * w,
    "two elements": lambda z, w, s: z[0] * z[1],
    "quadratic form": lambda z, w, s: z @ w,
    "square": lambda z, w, s: z**2,
    "divisor": lambda z, w, s: s / z,
    "log of exp": lambda z, w, s: jnp.log(jnp.exp(z)),
    "stop gradient": lambda z, w, s: lax.stop_gradient(z),
    "integer": lambda z, w, s: z.astype(int).astype(float),
    "half precision": lambda z, w, s: z.astype(jnp.float16).astype(float),
    "condition": lambda z, w, s: jnp.where(z > 0, s, 0.0),
    "branch": lambda z, w, s: lax.cond(z[0] > 0, lambda: s, lambda: -s),
    "one branch": lambda z, w, s: lax.cond(s[0] > 0, lambda: z, lambda: z * z),
    "index": lambda z, w, s: s[jnp.argmax(z)],
    "maximum": lambda z, w, s: z.max(),
    "sort": lambda z, w, s: jnp.sort(z),
    "scatter product": lambda z, w, s: s.at[INDEX].multiply(z),
    "matrix": lambda z, w, s: jnp.linalg.solve(jnp.diag(z), s),
    "triangular matrix": lambda z, w, s: solve_triangular(jnp.diag(z), s),
    "kernel": lambda z, w, s: jnp.convolve(z, w),
    "relu": lambda z, w, s: jax.nn.relu(z),
    "running product": lambda z, w, s: loop(lambda c, x: c * x, z, 1.0),
    "late product": lambda z, w, s: loop(
        lambda c, x: (c[1] * x, c[2], x), z, (1.0, 1.0, 1.0)
    ),
    "while": lambda z, w, s: lax.while_loop(lambda c: c < 1, lambda c: c + 1, z[0]),
}


@pytest.mark.parametrize("case", AFFINE)
def test_affine(case):
    assert is_affine(graph(AFFINE[case]), NAMES)


@pytest.mark.parametrize("case", GENERAL)
def test_general(case):
    assert not is_affine(graph(GENERAL[case]), NAMES)


def test_a_product_is_affine_in_each_side_but_not_in_both():
    node = graph(lambda z, w, s: z * w)
    answers = [
        is_affine(node, frozenset(names)) for names in ("z", "zw", "w", "zw", "zs")
    ]
    assert answers == [True, False, True, False, True]


def test_a_long_chain_needs_no_recursion():
    def chain(z, w, s):
        for _ in range(2000):
            z = lax.add(z, z)
        return z

    assert is_affine(graph(chain), NAMES)


def test_the_memory_of_answers_keeps_no_graph_alive():
    node = graph(lambda z, w, s: z + w)
    assert is_affine(node, NAMES)
    reference = weakref.ref(node)
    del node
    gc.collect()
    assert reference() is None
