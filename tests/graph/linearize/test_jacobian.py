import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.scipy.linalg import solve_triangular
from jax.scipy.signal import convolve2d

from cvi.graph.linearize.jacobian import TooLarge, linearize
from cvi.graph.read.reader import read
from tests.tiers import tiered

pytestmark = pytest.mark.usefixtures("x64")

N, G, K = 7, 12, 3
SHAPES = {"u": (G, K), "s": (), "a": (G,), "b": (K,), "none": (0,)}
rng = np.random.default_rng(0)
DATA = {
    "i": rng.integers(G, size=N),
    "j": rng.integers(G, size=N),
    "wild": np.array([-1, 0, G, G + 5, -G - 3, 2, 2]),
    "x": rng.normal(size=(N, K)),
    "t": rng.normal(size=N),
    "L": np.tril(rng.normal(size=(K, K))) + 3 * np.eye(K),
    "M": rng.normal(size=(G, K, K)),
    "holes": np.array([1, np.nan, 2, np.inf, 3, 4, 5]),
    "at": np.array(4),
}
QUICK = {"xla_backend_optimization_level": 0}


class Names:
    def __init__(self, *dictionaries):
        for dictionary in dictionaries:
            vars(self).update(dictionary)


def unravel(x, shapes):
    pieces = jnp.split(x, np.cumsum([int(np.prod(s)) for s in shapes.values()])[:-1])
    return {n: p.reshape(s) for (n, s), p in zip(shapes.items(), pieces, strict=True)}


def to_dense(rows):
    index, value = np.asarray(rows.index), np.asarray(rows.value)
    assert index.shape == value.shape
    assert np.all((index >= -1) & (index < rows.size))
    assert np.all(value[index < 0] == 0)
    assert list(rows.columns) == sorted(set(rows.columns) - {-1})
    matrix = np.zeros((len(index), rows.size))
    matrix[:, list(rows.columns)] = rows.dense
    np.add.at(matrix, (np.arange(len(index))[:, None], index), value)
    return matrix


def check(function, shapes, data, traced=True):
    """Compare `function(latents, data)`, a list, with its value and jacfwd at zero."""

    def both(given):
        given = given if traced else data
        found = linearize(lambda z: function(z, given), shapes)

        def raveled(x):
            outputs = [jnp.ravel(y) * 1.0 for y in function(unravel(x, shapes), given)]
            return outputs, outputs

        zero = jnp.zeros(sum(int(np.prod(shape)) for shape in shapes.values()))
        return found, *jax.jacfwd(raveled, has_aux=True)(zero)

    results = jax.jit(both, compiler_options=QUICK)(data)
    for (offset, rows), matrix, value in zip(*results, strict=True):
        tolerance = 1e4 * np.finfo(value.dtype).eps
        np.testing.assert_allclose(offset, value, tolerance, tolerance, strict=True)
        np.testing.assert_allclose(to_dense(rows), matrix, tolerance, tolerance)
        assert rows.dense.dtype == rows.value.dtype == value.dtype
    return [rows for _, rows in results[0]]


@jax.custom_jvp
def double(x):
    return 2 * x


double.defjvp(lambda x, dx: (double(x[0]), 2 * dx[0]))


def autoregression(v):
    def step(carry, z):
        state, count = carry
        return (0.5 * state + z + 1, count + 1), (state, count)

    return lax.scan(step, (v.s, 0), v.a)[1]


def unrolled(v):
    states = [v.s]
    for t in range(G):
        states.append(0.9 * states[-1] + v.a[t])
    return jnp.stack(states)


# An affine map, the number of its dense columns and its sparse width.
MAPS = {
    "identity": (lambda v: v.u, 0, 1),
    "constant": (lambda v: v.t, 0, 0),
    "literal": (lambda v: 2.0, 0, 0),
    "empty": (lambda v: v.a[:0] + v.none, 0, 0),
    "regression": (lambda v: v.s + v.x @ v.b - v.t, K + 1, 0),
    "elements": (lambda v: v.b[2] * v.t + v.b[0] + v.u[3, 1] + v.a[-1], 4, 0),
    "element_forms": (lambda v: v.b[..., 1] * v.t + v.b[None, 0] + v.u[2][1], 3, 0),
    "repeated": (lambda v: v.x @ v.b + v.b[1] * v.t + v.b[1] + v.s - v.s / 3, K + 1, 0),
    "reversed": (lambda v: v.x @ v.b[::-1], K, 0),
    "contrast": (lambda v: v.a[v.i] - v.a[v.j], 0, 2),
    "reused": (lambda v: (lambda y: y + y * v.t)(v.a[v.i]), 0, 1),
    "walk": (lambda v: jnp.diff(v.a, prepend=0.0), 0, 2),
    "started_walk": (lambda v: jnp.append(v.a[:1], jnp.diff(v.a)) - v.s, 1, 2),
    "slopes": (lambda v: ((v.u[v.i] + v.b) * v.x).sum(-1), K, K),
    "slopes_first": (lambda v: jnp.einsum("nk,nk->n", (v.u + v.b)[v.i], v.x), K, K),
    "columns": (lambda v: v.u[v.i][:, 0] + v.u[v.i][:, 2] * v.t, 0, 2),
    "pairs": (lambda v: v.u[v.i, v.j % K] + v.u[v.j, 1], 0, 2),
    "non_centred": (lambda v: (v.s + v.t[0] * v.a)[v.i], 1, 1),
    "per_group": (lambda v: jnp.einsum("gij,gj->gi", v.M, v.u - 1), 0, K),
    "per_group_mean": (lambda v: jnp.einsum("gij,gj->gi", v.M, v.u - v.b), K, K),
    "correlated": (lambda v: (v.L @ v.u.T).T[v.i], 0, K),
    "correlated_slopes": (lambda v: ((v.L @ v.u.T).T[v.i] * v.x).sum(1), 0, K),
    "chained": (lambda v: v.x @ (v.L @ v.b + 1), K, 0),
    "matrices": (lambda v: v.x @ v.u.T, 0, K),
    "outer": (lambda v: jnp.einsum("n,g->gn", v.t, v.a), 0, 1),
    "double_sum": (lambda v: jnp.einsum("gij,gj->i", v.M, v.u), G * K, 0),
    "clip": (lambda v: v.a[v.wild], 0, 1),
    "fill": (lambda v: (v.a + v.s).at[v.wild].get(mode="fill", fill_value=2.0), 1, 1),
    "take": (lambda v: jnp.take(v.u * v.M[:, 0] + v.b, v.wild, axis=0), 0, 2),
    "along": (lambda v: jnp.take_along_axis(v.u[:N], v.j[:, None] % K, 1), 0, 1),
    "window": (lambda v: lax.dynamic_slice(v.u + v.b, (v.at, 1), (9, 2)), 0, 2),
    "fixed_window": (lambda v: lax.dynamic_slice(v.a, (20,), (1,)) * v.t, 1, 0),
    "traced_element": (lambda v: v.a[v.at] * v.t, 0, 1),
    "update": (lambda v: lax.dynamic_update_slice(v.a, 2 * v.a[:3], (v.at,)), 0, 1),
    "set": (lambda v: jnp.ones(G + 1).at[1:].set(v.a)[v.i], 0, 1),
    "pad": (lambda v: lax.pad(v.u, v.s + 1, [(1, -2, 1), (0, 1, 0)]), 1, 1),
    "stack": (lambda v: jnp.stack([v.a, -v.a[::-1], v.u[:, 0] + 1], 1), 0, 2),
    "stacked_designs": (lambda v: jnp.concatenate([v.x @ v.b, v.a, v.L @ v.b]), K, 1),
    "padding_alone": (lambda v: jnp.concatenate([v.t, v.a])[:N], 0, 0),
    "split": (lambda v: jnp.subtract(*jnp.split(v.a, 2)), 0, 2),
    "unstack": (lambda v: sum(jnp.unstack(v.u, axis=1)), 0, K),
    "tile": (lambda v: jnp.tile(v.a, 2) + jnp.repeat(v.a, 2), 0, 2),
    "roll": (lambda v: jnp.roll(v.a, v.at) + jnp.roll(v.a, 1), 0, 2),
    "fortran": (lambda v: lax.reshape(v.u + v.s, (6, 6), (1, 0))[::2], 1, 1),
    "where": (lambda v: jnp.where(v.t > 0, v.a[v.i], v.s + v.t), 1, 1),
    "three_way": (lambda v: lax.select_n(v.j % 3, v.t, v.a[v.i], v.x @ v.b), K, 1),
    "holes": (
        lambda v: jnp.where(jnp.isfinite(v.holes), (v.a[v.i] + v.s + 1) * v.holes, v.s),
        1,
        1,
    ),
    "calls": (
        lambda v: jax.jit(double)(jax.checkpoint(lambda a: a[v.i] + 1)(v.a)),
        0,
        1,
    ),
    "centred": (lambda v: v.a - v.a.mean(), G, 1),
    "as_wide_as_site": (lambda v: v.b[v.i % K] + v.b[v.j % K] + v.b[v.wild], K, 0),
    "total": (lambda v: v.u[v.i].sum(0) @ v.L, 0, N * K),
    "cumsum": (lambda v: jnp.cumsum(v.a + 1) + v.u[:, 0], G, 1),
    "scan": (lambda v: jnp.multiply(*autoregression(v)), G + 1, 0),
    "unrolled": (unrolled, G + 1, 0),
    "solve": (lambda v: solve_triangular(v.L, v.b + v.s, lower=True), K + 1, 0),
    "segments": (lambda v: jax.ops.segment_sum(v.a[v.i], v.j, G), G, 0),
    "convolve": (lambda v: jnp.convolve(v.a, v.t), 0, N),
    "filter": (lambda v: jnp.convolve(v.t, v.b, "valid"), K, 0),
    "convolve_2d": (lambda v: convolve2d(v.u, v.x[:3, :2], "same"), 0, 6),
    "pooled": (
        lambda v: lax.reduce_window(
            v.u, 0.0, lax.add, (3, 1), (2, 1), ((1, 2), (0, 0)), (2, 1), (3, 1)
        ),
        0,
        3,
    ),
    "fourier": (lambda v: jnp.fft.ifft(jnp.fft.fft(v.a) * 1j).imag, G, 0),
}


@pytest.mark.parametrize("name", MAPS)
def test_map_matches_jacfwd_at_its_width(name):
    function, dense, sparse = MAPS[name]
    [rows] = check(lambda z, d: [function(Names(z, d))], SHAPES, DATA)
    assert (len(rows.columns), rows.index.shape[1]) == (dense, sparse)


@pytest.mark.parametrize("double_precision", tiered([False, True], quick=[False]))
def test_all_maps_together_with_constant_data(double_precision):
    def function(z, data):
        return [f(Names(z, data)) for f, _, _ in MAPS.values()]

    # JAX remembers the precision at which it first saw a NumPy array.
    with jax.enable_x64(double_precision):
        check(function, SHAPES, jax.tree.map(np.copy, DATA), traced=False)


def test_custom_derivatives_do_not_change_the_map():
    def function(z):
        return [lax.stop_gradient(z["a"])]

    [(_, rows)] = jax.jit(lambda: linearize(function, {"a": (3,)}))()
    np.testing.assert_array_equal(to_dense(rows), np.eye(3))


def random_step(random, y, leaf):
    """Apply one random affine operation; `leaf` draws another affine array."""

    def constant(shape):
        values = random.normal(size=shape)
        return values if random.random() < 0.5 else lax.optimization_barrier(values)

    def other():
        z = leaf()
        return jnp.resize(z, tuple(partly())) if z.size > 1 else z.reshape(())

    def contract():
        letters = "abcdefgh"[: y.ndim]
        roles = random.choice(["sum", "batch", "free"], y.ndim)
        named = [
            (c, n)
            for c, n, r in zip(letters, y.shape, roles, strict=True)
            if r != "free"
        ]
        named += [("z", 2)] * random.integers(2)
        named = [named[k] for k in random.permutation(len(named))]
        right = "".join(c for c, _ in named)
        kept = [c for c, role in zip(letters, roles, strict=True) if role != "sum"]
        kept = "".join(kept) + "z" * ("z" in right)
        summed = [c for c in right if c not in kept]
        batch = [c for c in right if c in kept and c != "z"]
        numbers = [
            [[side.index(c) for c in group] for side in (letters, right)]
            for group in (summed, batch)
        ]
        weights = constant([n for _, n in named])
        if random.random() < 0.5:
            return lax.dot_general(y, weights, numbers)
        return lax.dot_general(weights, y, [pair[::-1] for pair in numbers])

    def partly():
        return [n if random.random() < 0.6 else 1 for n in y.shape]

    if not y.ndim:
        return y * constant(3)
    axis = int(random.integers(y.ndim))
    n = y.shape[axis]
    start = int(random.integers(n))
    wild = random.integers(
        -n - 1, n + 2, size=random.integers(1, 4, random.integers(3))
    )
    operations = [
        lambda: y + other(),
        lambda: other() - y,
        lambda: y * constant(partly()) + constant(partly()),
        lambda: y / (2 + abs(constant(partly()))),
        lambda: y + jnp.flip(y, axis),
        lambda: jnp.where(constant(partly()) > 0, y, other()),
        lambda: y.sum(axis, keepdims=bool(random.integers(2))),
        lambda: y.sum(),
        contract,
        contract,
        lambda: jnp.take(y, wild, axis, mode="fill", fill_value=1.5),
        lambda: jnp.take(y, wild, axis, mode="clip"),
        lambda: jnp.take_along_axis(y, random.integers(n, size=partly()), axis),
        lambda: lax.slice_in_dim(y, start, n, int(random.integers(1, 3)), axis),
        lambda: lax.dynamic_slice_in_dim(
            y, wild.sum() + jnp.zeros((), int), n - start, axis
        ),
        lambda: jnp.concatenate(
            [y, jnp.broadcast_to(other(), y.shape), constant(y.shape)], axis
        ),
        lambda: jnp.stack([jnp.broadcast_to(other(), y.shape), y], axis),
        lambda: jnp.split(y, [start], axis)[1],
        lambda: jnp.pad(y, random.integers(2, size=(y.ndim, 2)), constant_values=0.5),
        lambda: y.at[start % len(y)].set(leaf().sum()),
        lambda: y.transpose(random.permutation(y.ndim)),
        lambda: y.reshape(random.permutation([*y.shape, 1])),
        lambda: y.reshape(*y.shape[:axis], -1),
        lambda: jnp.repeat(jnp.expand_dims(y, axis), 2, axis),
        lambda: jnp.cumsum(y, axis),
    ]
    if y.ndim > 4 or y.size > 300:
        return y.sum(axis)
    return operations[random.integers(len(operations))]()


def check_random_maps(seed):
    shapes = {"w": (4, 3, 2), "s": (), "a": (20,), "b": (3,)}

    def function(z, _):
        random = np.random.default_rng(seed)
        pool = [z[name] for name in shapes]

        def leaf():
            return pool[random.integers(len(pool))]

        for _ in range(3):
            y = leaf()
            for _ in range(random.integers(1, 6)):
                y = random_step(random, y, leaf)
            pool.append(y)
        return pool[len(shapes) :]

    check(function, shapes, {})


@pytest.mark.slow
@settings(max_examples=20)
@given(st.integers(0, 2**32))
def test_random_maps(seed):
    check_random_maps(seed)


@pytest.mark.accuracy
@settings(max_examples=400)
@given(st.integers(0, 2**32))
def test_many_random_maps(seed):
    check_random_maps(seed)


def scaled(theta, data):
    def function(z):
        v = Names(z, data)
        effect = jnp.where(v.t > theta, jnp.exp(theta) * v.a[v.i], v.a[v.j])
        return [v.x @ v.b + effect + theta, jnp.cumsum(theta * v.b)]

    return function


def test_vmap_batches_only_what_depends_on_the_hyperparameter():
    def pieces(theta):
        _, rows = linearize(scaled(theta, DATA), SHAPES)[0]
        return rows.dense, rows.index, rows.value

    *_, value = jax.eval_shape(jax.vmap(pieces, out_axes=(None, None, 0)), np.ones(5))
    assert value.shape == (5, N, 2)


def test_gradient_in_a_hyperparameter():
    x = np.random.default_rng(1).normal(size=G * K + 1 + G + K)

    def through_rows(theta):
        found = linearize(scaled(theta, DATA), SHAPES)
        return sum(jnp.sum(jnp.sin(offset + rows.matvec(x))) for offset, rows in found)

    def direct(theta):
        return sum(jnp.sum(jnp.sin(y)) for y in scaled(theta, DATA)(unravel(x, SHAPES)))

    thetas = np.array([-0.3, 0.4])
    found, truth = (
        jax.jit(jax.vmap(jax.grad(f)))(thetas) for f in (through_rows, direct)
    )
    np.testing.assert_allclose(found, truth, rtol=1e-12)


def abstract(*shape, dtype=float):
    return jax.ShapeDtypeStruct(shape, dtype)


@pytest.mark.parametrize("count", [290_000, 10_000_000])
def test_design_matrix_is_the_data_itself(count):
    def dense(x):
        return linearize(lambda z: [x @ z["w"]], {"w": (55,)})[0][1].dense

    jaxpr = jax.make_jaxpr(dense)(abstract(count, 55)).jaxpr
    assert jaxpr.outvars == jaxpr.invars
    assert all(var.aval.size <= count for eqn in jaxpr.eqns for var in eqn.outvars)


def test_indexed_effects_stay_narrow_at_scale():
    def rows(x, g):
        def function(z):
            return [((z["u"] + z["b"])[g] * x).sum(1), jnp.diff(z["u"], axis=0)]

        return [rows for _, rows in linearize(function, {"u": (10**5, 3), "b": (3,)})]

    slopes, walk = jax.eval_shape(rows, abstract(10**6, 3), abstract(10**6, dtype=int))
    assert slopes.dense.shape == slopes.index.shape == (10**6, 3)
    assert walk.index.shape == (3 * 10**5 - 3, 2)


@pytest.mark.parametrize(
    "function",
    [jnp.cumsum, lambda a: a - a.mean(), lambda a: a.sum() * jnp.arange(10.0**5)],
)
def test_too_large(function):
    with pytest.raises(TooLarge):
        jax.eval_shape(
            lambda: linearize(lambda z: [function(z["a"])], {"a": (20_000,)})
        )


# For each model, its Gaussian field and the sparse width of its widest term.
FIELDS = {
    "eight_schools": ("mu z", 1),
    "kidiq": ("beta", 0),
    "earnings": ("beta", 0),
    "diamonds": ("b intercept", 1),
    "sblrc": ("beta", 1),
    "kilpisjarvi": ("alpha beta", 0),
    "arK": ("alpha beta", 1),
    "gp_pois": ("z", 1),
    "wells": ("alpha beta", 0),
    "radon": ("mu_alpha mu_beta alpha beta", 2),
    "radon_nc": ("mu_alpha beta z", 1),
    "election88": ("beta age edu age_edu state region", 5),
    "seeds": ("alpha b", 1),
    "glmm_poisson": ("alpha beta eps", 1),
    "irt": ("theta mu_b b", 2),
    "rats": ("mu_alpha mu_beta alpha beta", 2),
    "logistic": ("w", 1),
    "glmm": ("beta u", 1),
    "chain": ("walk level", 2),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FIELDS)
def test_predictors_and_residuals_of_real_models(name, shared):
    from cases import CASES
    from large import LARGE

    if name in CASES:
        reading = read(CASES[name].model, (), CASES[name].load())
    else:
        reading = read(LARGE[name][0], (), LARGE[name][1](scale=0.02)[0])
    model, field = reading.build(), FIELDS[name][0].split()
    outer = {n: np.full(site.shape, 0.7) for n, site in model.latents.items()}
    nodes = []
    for factor in model.factors_of(field):
        if "residual" in factor.terms:
            nodes.append(factor.terms["residual"])
        elif factor.observed:
            [node] = [p for p in factor.parameters if p.unknowns]
            nodes.append(
                node.equation.inputs[0] if node.equation.name == "exp" else node
            )

    shapes = {n: model.latents[n].shape for n in field}
    found = check(
        lambda z, d: model.evaluate(nodes, d, outer | z), shapes, reading.data
    )
    assert max(rows.index.shape[1] for rows in found) == FIELDS[name][1]
