"""The sparse structure and wide rows, against NumPy's dense algebra."""

import pickle
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse

from cvi.linalg import Dense, Pattern, choose_structure
from cvi.linalg.ordering import coupling_graph
from cvi.linalg.rows import bundle
from cvi.linalg.sparse import elimination as host
from cvi.linalg.sparse.elimination import Elimination, factorised
from cvi.linalg.sparse.structure import Sparse
from cvi.linalg.updated import Updated
from tests.linalg.test_structures import (
    assert_is_nan,
    assert_matches_numpy,
    floats,
    results,
    with_floats,
)


def sparse_for(patterns, size):
    columns = tuple(sorted({column for p in patterns for column in p.columns}))
    graph = coupling_graph([p.index for p in patterns], size)
    return Sparse(Elimination.of(graph, columns))


@pytest.fixture
def crossed(models):
    patterns, size = models.crossed(300, 60, 25, 3)
    b = np.random.default_rng(2).normal(size=size)
    return sparse_for(patterns, size), models.fill(patterns, size), b


@settings(max_examples=30)
@given(st.integers(0, 1000), st.integers(1, 200), st.floats(0, 6), st.integers(0, 2))
def test_the_host_factorises_any_graph(seed, size, degree, dense):
    rng = np.random.default_rng(seed)
    index = rng.integers(0, size, (int(degree * size / 2), 2))
    columns = tuple(np.unique(rng.integers(0, size, dense)).tolist())
    elimination = Elimination.of(coupling_graph([index], size), columns)
    tall = np.repeat(np.arange(size), len(columns)), np.tile(columns, size)
    first, second = np.hstack([elimination.pairs, tall]).astype(int)

    def matrix(entries):
        half = sparse.coo_array((entries / 2, (first, second)), (size, size)).toarray()
        return half + half.T

    entries, change, b = rng.normal(size=(3, len(first)))
    entries[elimination.starts[:-1]] += 1 - np.linalg.eigvalsh(matrix(entries))[0]
    found, inverse = factorised(elimination, entries), np.linalg.inv(matrix(entries))
    root, b = found.correlate(np.eye(size)), b[None, :size]
    slope = -inverse @ matrix(change) @ inverse
    for ours, truth in [
        (found.log_det(), -np.linalg.slogdet(inverse)[1]),
        (found.solve(b), b @ inverse),
        (root.T @ root, inverse),
        (found.correlate_transpose(np.eye(size)), root.T),
        (found.selected(), inverse[first, second]),
        (found.selected_change(change[None])[0], slope[first, second]),
    ]:
        assert_allclose(ours, truth, atol=1e-10)


def test_values_and_failures(x64, models, crossed):
    structure, terms, b = crossed
    assert_matches_numpy(models, *crossed, 1e-10)
    rows, weight = terms[1]
    assert_is_nan(structure, [terms[0], (rows, weight - 1e4)], b)
    assert_is_nan(structure, [terms[0], (rows, weight * np.nan)], b)
    rows.index[0, :2] = 1, 2  # Two levels of one grouping share no row.
    assert_is_nan(*crossed)


@pytest.mark.slow
def test_float32(models, crossed):
    assert all(result.dtype == np.float32 for result in results(*crossed))
    assert_matches_numpy(models, *crossed, 1e-3)


@pytest.mark.slow
def test_bundles(x64, crossed):
    structure, (prior, (rows, weight)), b = crossed
    none = {"index": rows.index[:, :0], "value": rows.value[:, :0]}
    pair = bundle([rows, replace(rows, **none)])
    terms = [prior, (pair, weight[:, None, None] * np.array([[2, 1], [1, 1.0]]))]
    ours, twins = (results(s, terms, b) for s in (structure, Dense(len(b))))
    for our, twin in zip(ours, twins, strict=True):
        assert_allclose(our, twin, atol=1e-11)


def assert_gradients_match_the_dense_twin(structure, terms, b):
    def objective(numbers, b, structure):
        filled = with_floats(terms, numbers)
        factor = structure.factor(filled)
        variances = factor.variances(filled[-1][0])
        return factor.log_det() + jnp.sin(factor.solve(b)).sum() + variances @ variances

    gradient = jax.jit(jax.grad(objective, (0, 1)))
    ours, twins = (gradient(floats(terms), b, s) for s in (structure, Dense(len(b))))
    for our, twin in zip(*map(jax.tree.leaves, (ours, twins)), strict=True):
        assert_allclose(our, twin, rtol=1e-7, atol=1e-9)


def test_gradients(x64, crossed):
    assert_gradients_match_the_dense_twin(*crossed)


def test_draws_share_one_factorisation_and_have_slopes(x64, crossed, monkeypatch):
    structure, terms, b = crossed
    calls, factorise = [], host.factorise
    monkeypatch.setattr(host, "factorise", lambda *x: calls.append(x) or factorise(*x))

    @jax.jit
    def slopes(scales):
        def at(scale):
            factor = structure.factor([(a, scale * weight) for a, weight in terms])
            draw = jax.value_and_grad(lambda u: factor.correlate(u) @ b)
            return *jax.vmap(draw)(jnp.eye(len(b))), b @ factor.solve(b)

        return jax.vmap(at)(scales)

    draws, gradients, square = slopes(np.array([1.25, 5.0]))
    assert len(calls) == 2
    assert_allclose(gradients[:, 3], draws)
    assert_allclose(np.sum(draws**2, axis=1), square)
    assert_allclose(draws[0], 2 * draws[1])


def test_a_stack_of_factors_holds_its_pattern_once(x64, crossed):
    structure, terms, _ = crossed
    factor = jax.jit(structure.factor)(terms)
    assert len(jax.tree.leaves(factor)) == 1
    copy = pickle.loads(pickle.dumps(factor))
    assert jax.tree.structure(copy) == jax.tree.structure(factor)


def intrinsic(models, structure_for):
    """A map and an intercept, both flat, which only a soft sum to zero tells apart."""
    (down, across, data), size = models.car(40, 4)
    centring = Pattern(tuple(range(size - 1)), np.zeros((1, 0), int), True)
    patterns = [down, across, centring, data]
    terms = models.fill(patterns, size)
    for rows, _ in terms[:2]:
        rows.value[:] = 1, -1
    terms[2][0].dense[:], terms[3][0].value[:] = 10, 1
    inner = structure_for([down, across, data], size)
    pins = choose_structure(patterns, size).pins
    return Updated(inner, pins, size), terms, np.sin(np.arange(size))


@pytest.mark.parametrize(
    "inner", [choose_structure, pytest.param(sparse_for, marks=pytest.mark.slow)]
)
def test_a_wide_row_may_be_all_that_makes_the_precision_proper(x64, models, inner):
    structure, terms, b = intrinsic(models, inner)
    assert_matches_numpy(models, structure, terms, b, 1e-6)
    terms[2] = terms[2][0], np.array(0.0)
    assert_is_nan(structure, terms, b)


@pytest.mark.slow
def test_wide_rows_of_either_sign(x64, models):
    patterns, size = models.chain(300)
    index = np.random.default_rng(0).permutation(300).reshape(3, 100)
    patterns.append(Pattern((300,), index, False))
    structure, terms = choose_structure(patterns, size), models.fill(patterns, size)
    assert structure.description.endswith("1 × 1, border 1, 3 wide rows")
    terms[-1][1][0], b = -1e-3, np.sin(np.arange(size))
    terms[0][0].index[0, 0] = 1  # Padding has a gradient that no fit reads.
    assert_matches_numpy(models, structure, terms, b, 1e-10)
    assert_gradients_match_the_dense_twin(structure, terms, b)
    terms[-1][1][0] = -1e4
    assert_is_nan(structure, terms, b)
