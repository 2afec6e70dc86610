import jax
import numpy as np

from cvi.devices.callback import call_host


def test_the_host_gets_numpy_arrays_and_keeps_every_digit(x64):
    """To wait there for a JAX array would hang a machine whose cores are all in use."""
    seen = []

    def add(x, y):
        seen.append((type(x), x.shape, y.shape))
        return x + y

    def program(x, y):
        return call_host(add, (3,), x, y)

    x, y = np.full((3, 2), 1e-12), np.arange(3.0)
    found = jax.jit(jax.vmap(program, (1, None)))(x, y)
    np.testing.assert_array_equal(found, x.T + y)
    np.testing.assert_array_equal(program(x[:, 0], y), found[0])
    assert seen == [(np.ndarray, (2, 3), (1, 3)), (np.ndarray, (3,), (3,))]
