import tracemalloc

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import cvi
from tests.results.saved.cases import CASES, FOLDER

EFFECTS = [f"effect[{i}]" for i in range(6)]
Y = np.array([3.0, 4.0, 5.0, 4.5])


def shapes(y):
    m = numpyro.sample("m", dist.Normal(0, 1))
    numpyro.sample("y", dist.Normal(m, 1), obs=y)
    root = numpyro.deterministic("root", jnp.array([[1, 0], [jnp.sin(m), jnp.cos(m)]]))
    numpyro.deterministic("matrix", root @ root.T)
    numpyro.deterministic("pair", {"twice": 2 * m})
    with numpyro.plate("a", 20), numpyro.plate("b", 2):
        numpyro.sample("z", dist.Normal(0, 1))


@pytest.fixture(scope="module")
def exact(fitted):
    return fitted(shapes, Y)


def test_a_row_has_the_numbers_of_the_posterior(exact):
    truth = stats.norm(Y.sum() / 5, 0.2**0.5)
    row = exact.summary("m", prob=0.995).loc["m"]
    assert list(row.index) == ["mean", "std", "median", "0.25%", "99.75%", "ess"]
    expected = [truth.mean(), truth.std(), *truth.ppf([0.5, 0.0025, 0.9975])]
    np.testing.assert_allclose(row[:3], expected[:3], atol=0.012)
    np.testing.assert_allclose(row[3:5], expected[3:], atol=0.06)


def test_constant_mirrored_and_long_entries_wait_to_be_named(exact, capsys):
    found = exact.summary()
    rows = ["m", "root[1, 0]", "root[1, 1]", "matrix[1, 0]", "pair['twice']"]
    assert list(found.index) == rows and (found.ess == 20_000).all()
    exact.print_summary()
    assert "z (40). Ask" in capsys.readouterr().out
    assert len(exact.summary(["z", "matrix"])) == 44


def test_labels_are_those_of_arviz(exact):
    naming = {"coords": {"b": ["u", "v"], "i": [3, 4]}, "dims": {"root": ["i", "b"]}}
    names = ["root", "z"]
    exported = exact.to_arviz(return_sites=names, log_likelihood=False, **naming)
    expected = az.summary(exported, kind="stats").index
    assert list(exact.summary(names, **naming).index) == list(expected)


def test_displays_name_what_they_omit_and_carry_the_verdict(grouped, capsys):
    fit, coords = grouped.fit, {"groups": ["<a>", *"bcdef"]}
    assert list(fit.summary().index) == ["slope", "tau", "variance", *EFFECTS]
    fit.print_summary(coords=coords)
    text, page = capsys.readouterr().out, fit._repr_html_()
    slope = text.splitlines()[1].split()
    mean = fit.sample(jax.random.key(1))["slope"].mean()
    assert float(slope[1]) == pytest.approx(mean, abs=0.01)
    assert "effect[<a>]" in text and "<td>effect[5]" in page
    for shown in (text, page):
        assert "mu[0]" not in shown and "mu (60)" in shown and "var_names" in shown
    for shown in (text, repr(fit), page):
        assert f"Verdict: {fit.diagnostics.verdict}" in shown
    fit.print_summary(0.5, False)
    text = capsys.readouterr().out
    assert "mu[49]" in text and "mu (60)" in text and "25.0%" in text
    fit.print_summary(0.5, True)
    text = capsys.readouterr().out
    assert "effect[5]" in text and "variance" not in text and "mu" not in text


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"var_names": "slop"}, "no site 'slop'.*'slope'"),
        ({"prob": 90}, "between 0 and 1"),
        ({"coords": {"groups": "ab"}}, "'groups' 2 labels"),
        ({"dims": {"efect": ["a"]}}, "'efect'"),
    ],
)
def test_bad_requests_are_refused(grouped, options, complaint):
    with pytest.raises(ValueError, match=complaint):
        grouped.fit.summary(**options)


def test_a_loaded_fit_leaves_out_what_needs_its_data(grouped, tmp_path):
    grouped.fit.save(tmp_path / "fit.npz")
    loaded = cvi.load(tmp_path / "fit.npz", grouped.model)
    assert loaded.summary().equals(grouped.fit.summary())
    with pytest.raises(ValueError, match="'mu' needs the training data"):
        loaded.summary("mu")
    assert CASES["counts"].load(FOLDER / "1/counts.npz").summary().ess.isna().all()


@pytest.mark.slow
def test_a_large_model_is_cut_short_in_bounded_memory(fitted):
    def model(y):
        with numpyro.plate("rows", len(y)):
            numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal())), obs=y)

    fit = fitted(model, np.ones(500_000))
    tracemalloc.start()
    found = fit.summary()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert list(found.index) == [f"x[{i}]" for i in range(10)]
    assert (found.ess == 200).all() and peak < 200 * 500_000 * 8 / 2
    np.testing.assert_allclose(found["mean"], 0.5, atol=4 * (0.5 / 200) ** 0.5)


def test_dates_and_nested_groups_make_readable_labels(grouped):
    def first(labels):
        return grouped.fit.summary("effect", coords={"groups": labels}).index[0]

    nested = pd.MultiIndex.from_product([[1, 2], [3, 4, 5]])
    assert first(nested) == first(list(nested)) == "effect[(1, 3)]"
    assert first(pd.date_range("2020-01-01", periods=6)) == "effect[2020-01-01]"
    assert first(pd.Series(list("abcdef"), range(6, 0, -1))) == "effect[a]"
