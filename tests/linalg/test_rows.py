import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from cvi.linalg import Dense, Rows

SIZE = 5


@jax.jit
def products(rows, x, v):
    identity = Rows(
        np.eye(SIZE),
        tuple(range(SIZE)),
        np.zeros((SIZE, 0), int),
        np.zeros((SIZE, 0)),
        SIZE,
    )
    factor = Dense(SIZE).factor([(rows, v), (identity, 2.0)])
    matrices = rows.to_dense(), rows.to_sparse().to_dense()
    return *matrices, rows.matvec(x), rows.rmatvec(v), factor.variances(rows)


@settings(max_examples=10)
@given(st.lists(st.integers(0, SIZE - 1), unique=True), st.integers(0, 3))
def test_rows_act_as_their_matrix(models, columns, entries):
    rng = np.random.default_rng(0)
    index = rng.integers(-1, SIZE, (30, entries))
    dense = rng.normal(size=(30, len(columns)))
    value = rng.normal(size=index.shape) * (index >= 0)
    rows = Rows(dense, tuple(columns), index, value, SIZE)
    x, v, a = rng.normal(size=SIZE), rng.random(30), models.matrix(rows)
    variances = np.diag(a @ np.linalg.solve(a.T * v @ a + 2 * np.eye(SIZE), a.T))
    with jax.enable_x64(True):
        results = products(rows, x, v)
    for result, truth in zip(results, (a, a, a @ x, v @ a, variances), strict=True):
        assert_allclose(result, truth, atol=1e-12)
