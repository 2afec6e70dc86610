import jax
import jax.numpy as jnp
import numpy as np

from cvi.devices import batching


def test_large_lapack_calls_are_not_batched_where_that_can_hang(monkeypatch):
    monkeypatch.setattr(batching, "LAPACK_CAN_DEADLOCK", True)

    def roots(scales):
        return batching.batched(
            lambda s: jnp.linalg.cholesky(s * jnp.eye(60)), scales, 8
        )

    scales = np.arange(1.0, 9)
    assert "f32[60,60] = cholesky" in str(jax.make_jaxpr(roots)(scales))
    np.testing.assert_allclose(roots(scales)[:, 0, 0], np.sqrt(scales), rtol=1e-6)


def test_solves_with_one_matrix_stay_in_one_batch(monkeypatch):
    monkeypatch.setattr(batching, "LAPACK_CAN_DEADLOCK", True)

    def solved(matrix, sides):
        solve = jax.jit(jax.scipy.linalg.solve_triangular)
        return batching.batched(lambda b: solve(matrix, b), sides, 8)

    assert "scan" not in str(jax.make_jaxpr(solved)(np.eye(60), np.ones((8, 60))))


def test_a_fixed_stack_still_bounds_the_batch(monkeypatch):
    monkeypatch.setattr(batching, "LAPACK_CAN_DEADLOCK", True)

    def solved(stack, sides):
        solve = jax.scipy.linalg.solve_triangular
        return batching.batched(lambda b: solve(stack, b), sides, 8)

    stack, sides = np.tile(np.eye(30), (40, 1, 1)), np.ones((8, 40, 30, 1))
    assert "scan" in str(jax.make_jaxpr(solved)(stack, sides))
