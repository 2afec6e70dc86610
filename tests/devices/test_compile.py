"""When a program is optimised, and that it is compiled once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from cvi.devices.compile import extent, jit, precompile
from cvi.devices.threads import on_threads

pytestmark = pytest.mark.usefixtures("x64")


def test_a_loop_counts_its_equations_once_and_its_elements_at_each_trip():
    def looped(x):
        return lax.scan(lambda x, _: (lax.sin(x), None), x, length=7)[0]

    assert extent(jax.make_jaxpr(looped)(np.ones(10)).jaxpr) == (2, 70)
    assert extent(jax.make_jaxpr(lax.dot)(np.eye(9), np.eye(9)).jaxpr) == (1, 0)


@pytest.mark.parametrize(
    ("size", "calls", "level"), [(10, 100, 0), (10**5, 100, 1), (10**5, 1, 0)]
)
def test_only_much_work_is_optimised(monkeypatch, size, calls, level):
    levels, plain = [], jax.jit

    def noted(function, **options):
        levels.append(options.get("compiler_options", {}))
        return plain(function, **options)

    monkeypatch.setattr(jax, "jit", noted)
    np.testing.assert_allclose(jit(lax.exp, calls)(np.zeros(size)), 1)
    assert levels[-1]["xla_backend_optimization_level"] == level


@pytest.mark.parametrize("ahead", [False, True])
def test_threads_share_one_trace(ahead):
    traces = []
    program = jit(lambda x: traces.append(x) or jnp.sum(x))
    if ahead:
        precompile([(program, (np.zeros(3),))])
    assert on_threads(program, [np.full(3, float(i)) for i in range(4)]) == [0, 3, 6, 9]
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("shape", "alone"), [((60, 20, 20), True), ((2, 20, 20), False), ((99, 99), False)]
)
def test_large_stacks_of_matrices_run_one_at_a_time(monkeypatch, shape, alone):
    """Two at once would take both of XLA's threads on two cores, and wait for ever."""
    monkeypatch.setattr("cvi.devices.batching.LAPACK_CAN_DEADLOCK", True)
    program, stack = jit(jnp.linalg.cholesky), 4 * np.eye(shape[-1]) + np.zeros(shape)
    assert program.variant(stack).alone == alone
    for root in on_threads(program, [stack] * 20):
        np.testing.assert_allclose(root, stack / 2)
