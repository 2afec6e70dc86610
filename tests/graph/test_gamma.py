import jax
import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import special

from cvi.graph.gamma import log_gamma

both = jax.jit(jax.value_and_grad(log_gamma))


@given(st.floats(1e-300, 1e300) | st.floats(-40, 40).filter(lambda x: 1e-9 < x % 1 < 1))
@example(1.0)
@example(8.0)
@example(-0.5)
def test_log_gamma_and_its_derivative_are_scipys(x):
    with jax.enable_x64(True):
        found = both(x)
    truth = special.gammaln(x), special.digamma(x)
    np.testing.assert_allclose(found, truth, rtol=1e-13, atol=1e-13)


def test_the_poles_and_the_ends():
    x = np.array([0.0, -1.0, -7.0, -1e20, np.inf, np.nan])
    with jax.enable_x64(True):
        np.testing.assert_equal(np.asarray(jax.jit(log_gamma)(x)), special.gammaln(x))
