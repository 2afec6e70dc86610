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
