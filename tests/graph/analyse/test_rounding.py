import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.scipy.special import gammaln

from cvi.graph.analyse.rounding import rounding_error
from cvi.graph.expression import Node, derive, evaluate

# As a density would compute it, and without the loss.
FORMS = {
    "absorbed": (lambda c: c * jnp.log(1 + 3 / c), lambda c: c * np.log1p(3 / c)),
    "cancelled": (lambda c: gammaln(c + 1) - gammaln(c), np.log),
}


@pytest.mark.parametrize("name", FORMS)
@settings(derandomize=True, deadline=None, max_examples=30)
@given(power=st.floats(1, 40))
def test_the_bound_covers_the_error_and_is_small_where_digits_are_left(name, power):
    (lossy, exact), c = FORMS[name], np.float64(10**power)
    with jax.enable_x64(True):
        node = Node(jax.typeof(c), frozenset("c"))
        result = derive(lossy, node)
        error = abs(float(evaluate(result, {node: c})) - exact(c))
        bound = float(rounding_error([result], {node: c}))
    assert error <= 10 * bound
    assert bound < 1e-3 or power > 10
