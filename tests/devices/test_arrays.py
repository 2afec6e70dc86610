import jax
import numpy as np

from cvi.devices.arrays import afresh


def test_an_array_that_a_float32_program_holds_is_read_afresh_in_float64():
    x = np.array([1 + 1e-12])
    program = jax.jit(lambda y: x - y)
    assert program(1.0)[0] == 0
    tree = afresh({"x": x, "name": "kept"})
    assert np.shares_memory(tree["x"], x)
    assert tree["name"] == "kept"
    with jax.enable_x64(True):
        assert jax.jit(lambda y: tree["x"] - y)(1.0)[0] == x[0] - 1
