"""Data as users hold them give the fit of clean float64 arrays."""

import gc
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal
from scipy import stats

import cvi
from cvi.graph import host
from cvi.graph.read.arguments import clean

KEY = jax.random.key(0)
X = np.array([[1.0, 0], [1, 200], [0, 3], [1, 100], [0, 250], [1, 7]])
Y = np.array([1.0, 0, 1, 1, 0, 1])
GROUP = np.array([0, 1, 2, 0, 1, 1])
KEPT = np.array([True, False, True, True, False, True])
INDEX = [9, 4, 7, 1, 0, 3]
FRAME = pd.DataFrame(
    {"u": X[:, 0], "v": X[:, 1], "y": Y, "label": list("abcabb")}, index=INDEX
).astype({"u": "boolean", "v": "uint8", "y": "Int8"})


def run(model, *args, **kwargs):
    return cvi.CVI(model, progress_bar=False).run(KEY, *args, **kwargs)


def evidence(x, y):
    """Of a regression whose priors and noise are standard normal."""
    return pytest.approx(
        stats.multivariate_normal(cov=x @ x.T + np.eye(len(y))).logpdf(y), abs=1e-9
    )


def coefficients(size=2):
    return numpyro.sample("b", dist.Normal().expand([size]))


def regression(x, y, mask=True):
    numpyro.sample("y", dist.Normal(x @ coefficients()).mask(mask), obs=y)


FORMS = {
    "float64": np.asarray,
    "float32": lambda a: a.astype(np.float32),
    "uint8": lambda a: a.astype(np.uint8),
    "object": lambda a: a.astype(object),
    "fortran": np.asfortranarray,
    "jax": jnp.asarray,
    "list": lambda a: a.tolist(),
    "masked": np.ma.masked_invalid,
    "pandas": lambda a: (pd.Series if a.ndim == 1 else pd.DataFrame)(a, index=INDEX),
    "nullable": lambda a: FORMS["pandas"](a).astype("Int16"),
    "categorical": lambda a: FORMS["pandas"](a).astype("category"),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_arrays(form):
    assert run(regression, FORMS[form](X), y=FORMS[form](Y)).elbo == evidence(X, Y)


USES = {
    "item": lambda d, b: b[0] * d["u"] + b[1] * d["v"],
    "attribute": lambda d, b: b[0] * d.u + b[1] * d.v,
    "values": lambda d, b: b[0] * d["u"].values - b[1] * -d.v.to_numpy(),
    "mixed": lambda d, b: b[0] * d.u.values + b[1] * d.v,
    "columns": lambda d, b: d[["u", "v"]] @ b,
    "methods": lambda d, b: d.drop(columns=["y", "label"]).to_numpy(float) @ b,
}


@pytest.mark.parametrize("use", USES)
def test_uses_of_a_frame(use):
    def model(d):
        mean = USES[use](d, coefficients())
        with numpyro.plate("rows", len(d)):
            numpyro.sample("y", dist.Normal(mean), obs=d["y"])

    assert run(model, FRAME).elbo == evidence(X, Y)


def test_a_frame_keeps_the_meaning_of_its_methods():
    def model(d, y):
        regression(jnp.asarray((d - d.mean()).values), y)

    assert run(model, pd.DataFrame(X), Y).elbo == evidence(X - X.mean(0), Y)


def test_dicts_and_scalars():
    def model(data, size, scale):
        mean = data["x"] @ coefficients(size)
        numpyro.sample("y", dist.Normal(mean, scale), obs=data["y"])

    data = {"x": X.tolist(), "y": pd.Series(Y > 0), "note": "text"}
    assert run(model, data, np.int8(2), np.float32(1)).elbo == evidence(X, Y)


@pytest.mark.parametrize(
    ("form", "count"),
    [
        (np.uint8, lambda g: len(np.unique(g))),
        (list, lambda g: int(g.max()) + 1),
        (pd.Categorical, lambda g: len(set(g))),
    ],
)
def test_models_that_need_concrete_data(form, count):
    def model(g, y):
        numpyro.sample("y", dist.Normal(coefficients(count(g))[g]), obs=y)

    assert run(model, form(GROUP), Y).elbo == evidence(np.eye(3)[GROUP], Y)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [bool, np.uint8])
def test_small_outcomes_as_arguments_and_in_closures(dtype):
    def model(y):
        p = numpyro.sample("p", dist.Normal())
        numpyro.sample("y", dist.Bernoulli(logits=p), obs=y)

    small, truth = Y.astype(dtype), run(model, Y).elbo
    assert run(model, small).elbo == pytest.approx(truth)
    assert run(lambda: model(small)).elbo == pytest.approx(truth)


def test_clean_arrays_are_not_copied(x64):
    assert np.shares_memory(clean(X), X)


def test_a_fit_neither_changes_its_data_nor_follows_them():
    y = Y.copy()
    fit = run(regression, X, y)
    np.testing.assert_array_equal(y, Y)
    assert not any(np.shares_memory(np.asarray(x), y) for x in fit._source.data)


@pytest.mark.slow
@pytest.mark.parametrize("closure", [True, False])
@pytest.mark.parametrize("svi_first", [True, False])
def test_arrays_shared_with_float32_svi(closure, svi_first):
    x, y = X / 30 + 0.1, Y + 0.1
    model, args = (lambda: regression(x, y), ()) if closure else (regression, (x, y))
    svi = SVI(model, AutoNormal(model), numpyro.optim.Adam(0.1), Trace_ELBO())

    def stock():
        losses = svi.run(KEY, 2, *args, progress_bar=False).losses
        assert losses.dtype == np.float32 and np.isfinite(losses).all()

    if svi_first:
        stock()
    fit = run(model, *args)
    stock()
    assert fit.elbo == evidence(x, y)


@pytest.mark.slow
def test_a_closure_shared_with_float32_mcmc():
    x, y = X / 30 + 0.2, Y + 0.2

    def model():
        regression(x, y)

    mcmc = MCMC(NUTS(model), num_warmup=2, num_samples=2, progress_bar=False)
    mcmc.run(KEY)
    assert run(model).elbo == evidence(x, y)


SHARED = {"x": X / 30 + 0.3}


def global_regression(y):
    regression(SHARED["x"], y)


def test_captured_arrays_that_a_float32_program_still_holds():
    y = Y + 0.3
    program = jax.jit(lambda b: SHARED["x"] @ b + y)
    program(np.ones(2))
    for model in (lambda: global_regression(y), partial(global_regression, y)):
        assert run(model).elbo == evidence(SHARED["x"], y)


def with_gaps(a):
    return np.where(KEPT.reshape(-1, *[1] * (a.ndim - 1)), a, np.nan)


@pytest.mark.parametrize("x", [X, with_gaps(X)], ids=["complete", "gaps"])
@pytest.mark.parametrize(
    "y",
    [
        with_gaps(Y),
        np.ma.array(Y, mask=~KEPT),
        pd.Series(with_gaps(Y)).astype("boolean"),
    ],
    ids=["nan", "masked", "nullable"],
)
def test_nan_under_a_mask(x, y):
    assert run(regression, x, y, KEPT).elbo == evidence(X[KEPT], Y[KEPT])


def test_a_mask_derived_from_the_covariate_itself():
    def model(x, y):
        mean = numpyro.deterministic("mean", x @ coefficients())
        with numpyro.handlers.mask(mask=~jnp.isnan(x).any(axis=1)):
            numpyro.sample("y", dist.Normal(mean), obs=y)

    fit = run(model, with_gaps(X), Y)
    assert fit.elbo == evidence(X[KEPT], Y[KEPT])
    np.testing.assert_array_equal(np.isfinite(fit.sample(KEY, 2)["mean"][0]), KEPT)


@pytest.mark.slow
def test_masked_covariates_of_a_nonconjugate_model():
    def model(x, y, mask):
        rate = jnp.exp(numpyro.sample("b", dist.Normal()) * x)
        numpyro.sample("y", dist.Poisson(rate).mask(mask), obs=y)

    x = X[:, 1] / 100
    truth = run(model, x[KEPT], Y[KEPT], True).elbo
    assert run(model, with_gaps(x), Y, KEPT).elbo == pytest.approx(truth, abs=0.01)


@pytest.mark.parametrize("x", [X, with_gaps(X)], ids=["complete", "gaps"])
def test_nan_under_a_mask_is_refused_once_the_mask_is_lifted(x):
    with pytest.raises(ValueError, match=r"'y'.*NaN"):
        run(regression, x, with_gaps(Y) if x is X else Y, np.ones(6, bool))


def test_masked_covariates_after_an_earlier_fit_is_collected():
    for _ in range(2):
        assert run(regression, with_gaps(X), Y, KEPT).elbo == evidence(X[KEPT], Y[KEPT])
        gc.collect()


def test_nan_under_obs_mask():
    def model(x, y):
        mean = x @ coefficients()
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", dist.Normal(mean), obs=y, obs_mask=~jnp.isnan(y))

    assert run(model, X, with_gaps(Y)).elbo == evidence(X[KEPT], Y[KEPT])


def test_checks_of_a_plain_model_compile_nothing(monkeypatch):
    def model(g, exposure, y, mask):
        scale = numpyro.sample("scale", dist.HalfNormal(2.0))
        a = numpyro.sample("a", dist.Normal(0, scale).expand([3, 2]))
        mean = a[g - 1, 0] + a[g - 1, y]
        numpyro.sample("count", dist.Poisson(jnp.exp(mean)).mask(mask), obs=y)
        numpyro.factor("penalty", -scale)
        numpyro.sample("flag", dist.Bernoulli(logits=mean), obs=y)
        numpyro.sample("class", dist.Categorical(logits=a[g - 1]), obs=y)
        numpyro.sample("size", dist.Normal(mean, 1 / jnp.sqrt(exposure)), obs=exposure)

    monkeypatch.setattr(host, "compile_nodes", None)
    cvi.explain(model, GROUP + 1, Y + 1, Y.astype(int), KEPT)
