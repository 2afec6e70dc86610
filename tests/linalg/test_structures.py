"""Every structure against NumPy's dense algebra and against its dense twin."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from cvi.linalg import Dense, Pattern, Rows, choose_structure
from cvi.linalg.rows import bundle
from tests.tiers import tiered

CASES = {
    "dense": ("crossed", (60, 5, 4), "dense"),
    "blocks": ("unequal", (10, 3), "block-diagonal"),
    "radon": ("radon", (30,), "arrow: block-diagonal"),
    "chain": ("chain", (60,), "arrow: banded"),
    "dual": ("logistic", (6, 60), "dual"),
    "ar2": ("autoregressions", (1, 61, 2), "banded"),
    "crossed": ("crossed", (300, 60, 4, 3), "arrow: block-diagonal"),
    "wide blocks": ("nested", (20, 5), "block-diagonal"),
    "car": ("car", (30, 6), "arrow: banded"),
    "state space": ("state_space", (30, 3), "banded"),
    "chains": ("autoregressions", (3, 30, 1), "banded"),
    "glmm": ("glmm", (200, 50, 3), "arrow: block-diagonal"),
}


def cases(*quick):
    """All cases; those not named are slow."""
    return pytest.mark.parametrize("case", tiered(CASES, quick=quick), indirect=True)


@pytest.fixture
def case(request, models):
    model, sizes, kind = CASES[request.param]
    patterns, size = getattr(models, model)(*sizes)
    structure = choose_structure(patterns, size)
    assert structure.description.startswith(kind)
    terms = models.fill(patterns, size)
    terms[-1][1][:2] = 0, -1e-3
    return structure, terms, np.random.default_rng(2).normal(size=size)


@jax.jit
def results(structure, terms, b):
    factor = structure.factor(terms)
    root = jax.vmap(factor.correlate)(jnp.eye(factor.noise_size))
    variances = [factor.variances(rows) for rows, _ in terms]
    return factor.log_det(), factor.solve(b), root.T @ root, *variances


def assert_matches_numpy(models, structure, terms, b, tolerance):
    matrices = [models.matrix(rows) for rows, _ in terms]
    precision = sum(a.T * w @ a for a, (_, w) in zip(matrices, terms, strict=True))
    inverse = np.linalg.inv(precision)
    variances = [np.diag(a @ inverse @ a.T) for a in matrices]
    truths = np.linalg.slogdet(precision)[1], inverse @ b, inverse, *variances
    for result, truth in zip(results(structure, terms, b), truths, strict=True):
        assert_allclose(result, truth, rtol=0, atol=tolerance * np.max(np.abs(truth)))


def assert_is_nan(structure, terms, b):
    log_det, solution, *_ = results(structure, terms, b)
    assert np.isnan(log_det)
    assert np.isnan(solution).all()


def floats(terms):
    return [(rows.dense, rows.value, weight) for rows, weight in terms]


def with_floats(terms, numbers):
    return [
        (replace(rows, dense=dense, value=value), weight)
        for (rows, _), (dense, value, weight) in zip(terms, numbers, strict=True)
    ]


@cases("dense", "blocks", "radon", "chain", "dual", "ar2", "crossed", "car")
def test_values_and_indefinite_precisions(x64, models, case):
    assert_matches_numpy(models, *case, 1e-10)
    structure, terms, b = case
    terms[-1][1][0] = -1e4
    assert_is_nan(structure, terms, b)


@cases("chain", "dual")
def test_float32(models, case):
    assert all(result.dtype == np.float32 for result in results(*case))
    assert_matches_numpy(models, *case, 1e-3)


@cases("blocks", "dual")
def test_gradients_match_the_dense_twin(x64, case):
    structure, terms, b = case

    def objective(numbers, b, structure):
        filled = with_floats(terms, numbers)
        factor = structure.factor(filled)
        variances = factor.variances(filled[-1][0])
        return (
            factor.log_det() + jnp.sum(jnp.sin(factor.solve(b))) + variances @ variances
        )

    gradient = jax.jit(jax.grad(objective, (0, 1)))
    ours, twins = (gradient(floats(terms), b, s) for s in (structure, Dense(len(b))))
    for (rows, _), our, twin in zip(terms, ours[0], twins[0], strict=True):
        real = rows.index >= 0
        assert_allclose(our[0], twin[0], rtol=1e-7, atol=1e-9)
        assert_allclose(our[1] * real, twin[1] * real, rtol=1e-7, atol=1e-9)
        assert_allclose(our[2], twin[2], rtol=1e-7, atol=1e-9)
    assert_allclose(ours[1], twins[1], rtol=1e-7, atol=1e-9)


@cases("dense")
def test_derivatives_match_finite_differences(x64, case):
    structure, terms, b = case

    def objective(t):
        (rows, weight), *others = terms
        factor = structure.factor([(rows, weight * t), *others])
        draw = factor.correlate(b)
        return factor.log_det() + factor.solve(b) @ b + jnp.sum(jnp.sin(draw))

    t, step = np.array([1 - 1e-5, 1, 1 + 1e-5]), 2e-5
    both = jax.jit(jax.vmap(jax.value_and_grad(objective)))
    values, slopes = both(t)
    assert_allclose(slopes[1], (values[2] - values[0]) / step, rtol=1e-6)
    curvature = jax.jit(jax.hessian(objective))(1.0)
    assert_allclose(curvature, (slopes[2] - slopes[0]) / step, rtol=1e-6)


@cases("chain")
def test_stacked_factors_are_self_contained(x64, case):
    structure, terms, b = case

    def factor(scale):
        return structure.factor([(rows, scale * weight) for rows, weight in terms])

    stacked = jax.jit(jax.vmap(factor))(np.array([1.0, 4.0]))
    solutions = jax.jit(jax.vmap(lambda f: f.solve(b)))(jax.device_get(stacked))
    solution = results(*case)[1]
    assert_allclose(solutions, [solution, solution / 4], rtol=1e-9)


@pytest.mark.parametrize("case", ["blocks", "radon", "chain", "ar2"], indirect=True)
def test_an_entry_outside_the_structure_gives_nan(x64, case):
    structure, terms, b = case
    layout = structure.layout
    rows = next(rows for rows, _ in terms if rows.index.shape[1] > 1)
    rows.index[0, :2] = layout.latent[[0, layout.core - layout.width]]
    rows.value[0, :2] = 1e-3
    assert_is_nan(structure, terms, b)


@pytest.mark.parametrize("case", ["glmm", "dual"], indirect=True)
def test_a_prior_with_no_data(x64, models, case):
    structure, (prior, (rows, weight)), b = case
    assert_matches_numpy(models, structure, [prior], b, 1e-10)
    empty = jax.tree.map(lambda x: x[:0], (rows, weight))
    expected = results(structure, [prior], b)[0]
    assert_allclose(results(structure, [prior, empty], b)[0], expected)


def test_many_dense_rows(x64, models):
    terms = models.fill(*models.logistic(50_000, 45))
    (rows, weight), a = terms[1], terms[1][0].dense

    def log_det(dense, weight):
        return Dense(45).factor([(replace(rows, dense=dense), weight)]).log_det()

    value, gradient = jax.jit(jax.value_and_grad(log_det, (0, 1)))(a, weight)
    precision = a.T * weight @ a
    solved = a @ np.linalg.inv(precision)
    assert_allclose(value, np.linalg.slogdet(precision)[1], rtol=1e-12)
    assert_allclose(gradient[0], 2 * weight[:, None] * solved, atol=1e-14)
    assert_allclose(gradient[1], np.sum(solved * a, axis=1), rtol=1e-10)


@pytest.mark.parametrize("steps", [20, 60])
def test_a_singular_precision_gives_nan(x64, models, steps):
    """With flat priors, a walk's start and its level cannot be told apart."""
    patterns, size = models.chain(steps)
    (walk, _), (level, _), (data, weight) = models.fill(patterns, size)
    differences = np.array([[0.0, 0]] + [[1, -1]] * (steps - 1))
    ones = np.ones((steps, 1))
    terms = [
        (replace(walk, value=differences), np.array(0.3)),
        (level, np.array(0.0)),
        (replace(data, dense=ones, value=ones), weight),
    ]
    assert_is_nan(choose_structure(patterns, size), terms, np.ones(size))


def test_dual_with_a_vague_prior_and_repeated_rows(x64, models):
    patterns, size = models.logistic(6, 60)
    (prior, _), (data, weight) = models.fill(patterns, size)
    data.dense[:, 0], weight[3] = 1, -0.5 * weight[4]
    data.dense[3], data.dense[5] = data.dense[4], 0
    terms = [(prior, np.array([1e-4] + [596] * (size - 1))), (data, weight)]
    structure = choose_structure(patterns, size)
    assert_matches_numpy(models, structure, terms, np.ones(size), 1e-8)


def test_dense_columns_that_were_planned_as_sparse(x64, models):
    patterns, size = models.radon(30)
    means = Pattern((1, 0, 5), np.zeros((3, 0), int), True)
    terms = models.fill([means, *patterns[1:]], size)
    structure = choose_structure(patterns, size)
    assert_matches_numpy(models, structure, terms, np.ones(size), 1e-10)


@pytest.mark.slow
@settings(max_examples=25)
@given(st.integers(0, 1000), st.integers(1, 4), st.integers(1, 12), st.integers(0, 3))
def test_random_patterns(models, seed, entries, reach, hubs):
    rng, size = np.random.default_rng(seed), 150
    index = rng.integers(0, size, (120, 1)) + rng.integers(0, reach, (120, entries))
    index = np.where(
        rng.random(index.shape) < 0.2, rng.integers(-1, hubs, index.shape), index
    )
    index = np.append(rng.permutation(size), -1)[np.minimum(index, size)]
    columns = tuple(rng.choice(size, seed % 3, replace=False).tolist())
    patterns = [
        Pattern((), np.arange(size)[:, None], True),
        Pattern(columns, index, False),
    ]
    structure, terms = choose_structure(patterns, size), models.fill(patterns, size)
    with jax.enable_x64(True):
        assert_matches_numpy(models, structure, terms, np.ones(size), 1e-10)


def test_groups(models):
    structure = choose_structure(*models.radon(30))
    index = np.array([[2, 32, 0], [32, 1, -1], [3, 3, 33], [0, 1, -1]])
    value = np.array([[1.0, -2, 9], [1, -9, 0], [-2, -2, 3], [-1, -1, 0]])
    rows = Rows(np.zeros((4, 0)), (), index, value, 62)
    group, sign, count = jax.device_get(jax.jit(structure.groups)(rows))
    assert count == 31
    assert group[0] == group[1] != group[2] < group[3] == 30
    assert_array_equal(sign, [-1, 1, -1, 1])
    assert choose_structure(*models.chain(60)).groups(rows) is None
    assert Dense(62).groups(rows) is None


@pytest.mark.parametrize("case", ["dense", "radon", "chain"], indirect=True)
def test_bundled_rows_match_their_members(x64, models, case):
    structure, terms, b = case
    (rows, _), rng = terms[-1], np.random.default_rng(3)
    count, first = len(rows.index), np.arange(rows.index.shape[1]) == 0
    members = [
        replace(rows, index=rows.index[:, :1], value=rows.value[:, :1]),
        replace(rows, dense=rows.dense**2, value=rows.value * ~first),
    ]
    roots = rng.normal(size=(count, 2, 2))
    weight, a = roots @ roots.mT, np.stack(list(map(models.matrix, members)), 1)
    precision = np.einsum("nki,nkl,nlj->ij", a, weight, a)
    for other, w in terms[:-1]:
        precision += models.matrix(other).T * w @ models.matrix(other)
    inverse = np.linalg.inv(precision)
    joined = bundle(members)
    log_det, solution, *_, blocks = results(
        structure, [*terms[:-1], (joined, weight)], b
    )
    assert_allclose(log_det, np.linalg.slogdet(precision)[1])
    assert_allclose(solution, inverse @ b, atol=1e-10)
    assert_allclose(blocks, a @ inverse @ a.mT, atol=1e-10)
    assert_allclose(joined.to_dense(), a)
    assert_allclose(joined.matvec(b), a @ b, atol=1e-12)
    assert_allclose(joined.rmatvec(a @ b), np.einsum("nk,nki->i", a @ b, a))
