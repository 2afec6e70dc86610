import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from cvi.linalg import Rows
from cvi.linalg.rebased import is_ill_conditioned, orthogonalise, projected

RNG = np.random.default_rng(0)
UNIT, NOISE = RNG.uniform(-1, 1, 600), RNG.normal(size=600)


@settings(max_examples=30)
@given(st.floats(0, 3.2), st.integers(2, 4))
def test_a_new_basis_is_orthonormal_and_triangular(digits, columns):
    x = np.vander(10**digits + UNIT, columns)
    basis = orthogonalise(lambda v: (x @ v).T @ (x @ v), np.eye(columns))
    np.testing.assert_allclose((x @ basis).T @ (x @ basis), np.eye(columns), atol=1e-3)
    assert np.all(np.tril(basis, -1) == 0) and np.all(np.diag(basis) > 0)


def test_collinear_columns_get_no_basis_and_sound_ones_need_none():
    x = np.c_[UNIT, NOISE, UNIT / 3 + NOISE]
    assert orthogonalise(lambda v: (x @ v).T @ (x @ v), np.eye(3)) is None
    assert is_ill_conditioned(x.T @ x, 3)
    assert not is_ill_conditioned((x.T @ x)[:2, :2], 2)


def test_a_long_design_is_projected_by_chunks(x64):
    rng, shape = np.random.default_rng(0), (70_001, 30)
    x, weight, vectors = rng.normal(size=shape), rng.random(shape[0]), np.tri(30)
    none = np.zeros((len(x), 0))
    rows = Rows(x, tuple(range(30)), none.astype(np.int32), none, 30)
    traced = jax.jit(projected).trace([(rows, weight)], vectors)
    assert "f64[70001,30] =" not in str(traced.jaxpr)
    found = traced.lower().compile()([(rows, weight)], vectors)
    np.testing.assert_allclose(found, (x @ vectors).T * weight @ (x @ vectors))
