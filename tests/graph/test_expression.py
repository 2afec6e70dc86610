import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.ode import odeint

from cvi.graph.expression import Node, ancestry, derive, evaluate, splice

VECTOR = jax.core.ShapedArray((3,), np.float32)
X = np.array([0.5, 1.0, 2.0], np.float32)


def unknown(name):
    return Node(VECTOR, frozenset([name]))


def names(*args):
    return [equation.name for equation in ancestry(*args)]


def test_nested_jit_is_inlined_so_each_result_has_its_own_unknowns():
    pair = jax.jit(lambda a, b: (jnp.sin(a), a * b))
    sine, product = derive(pair, unknown("a"), unknown("b"))
    assert (sine.unknowns, product.unknowns) == ({"a"}, {"a", "b"})
    assert names([sine]) == ["sin"]


def test_only_the_needed_inputs_are_read():
    a = unknown("a")
    found = derive(lambda a, b: {"a": a * X + 1, "b": b}, a, unknown("b"))
    np.testing.assert_allclose(evaluate(found["a"], {a: X}), X * X + 1)


def test_a_known_node_cuts_off_its_ancestors():
    middle = derive(jnp.exp, unknown("a"))
    end = derive(jnp.negative, middle)
    assert names([end], {middle}) == ["neg"]
    np.testing.assert_array_equal(evaluate(end, {middle: X}), -X)


def test_a_replaced_result_survives_the_evaluation_of_its_sibling():
    a = unknown("a")
    head, tail = derive(lambda a: jnp.split(a, [1]), a)
    values = evaluate([head, tail], {a: X, head: np.array([7.0])})
    np.testing.assert_array_equal(np.concatenate(values), [7, 1, 2])


def test_captured_arrays_can_become_inputs():
    a, captured = unknown("a"), Node(VECTOR)
    (result,) = splice(jax.make_jaxpr(lambda a: a * X)(X), [a], [captured])
    np.testing.assert_allclose(evaluate(result, {a: X, captured: -X}), -X * X)


def test_a_rewrite_reaches_inside_jit():
    def drop_sines(source, inputs):
        return inputs if source.primitive.name == "sin" else None

    closed = jax.make_jaxpr(jax.jit(lambda a: jnp.exp(jnp.sin(a))))(X)
    assert names(splice(closed, [unknown("a")], rewrite=drop_sines)) == ["exp"]


def test_a_custom_gradient_works_on_numpy_data():
    def decay(start, times):
        return odeint(lambda y, t: -y, start, times)[-1].sum()

    start, times = unknown("start"), Node(VECTOR)
    end = derive(decay, start, times)
    gradient = jax.jit(jax.grad(lambda y: evaluate(end, {start: y, times: X})))(X)
    np.testing.assert_allclose(gradient, np.exp(-1.5), rtol=1e-4)
