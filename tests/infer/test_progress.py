"""What a run shows while it goes, and what it records."""

import io
import re
import sys
import time
from functools import partial

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from tqdm import tqdm

import cvi
from tests.infer.test_cvi import KEY, cubic, scaled_regression


class Terminal(io.StringIO):
    def isatty(self):
        return True


def shown(monkeypatch, stream, **options):
    monkeypatch.setattr("cvi.infer.progress.tqdm", partial(tqdm, mininterval=0))
    monkeypatch.setattr(sys, "stderr", stream)
    fit = cvi.CVI(scaled_regression, **options).run(KEY, *cubic(50))
    return fit, re.findall(r"CVI \[[\d:]+\] (.*?) *[\r\n]", stream.getvalue())


def test_a_terminal_sees_each_phase_and_the_best_elbo(monkeypatch):
    fit, lines = shown(monkeypatch, Terminal())
    phases = list(dict.fromkeys(re.split(r"[,;:]", x)[0] for x in lines))
    starts = [f"start {i} of 6" for i in range(1, 7)]
    later = ["looking for a higher optimum", "correcting", "done"]
    assert phases == ["reading the model", "compiling", *starts, *later]
    assert any(x.startswith("correcting: weights, ") for x in lines)
    assert lines[-1] == f"done: good, ELBO {fit.elbo:.6g}"
    best = [float(x.split()[-1]) for x in lines if re.match("start [2-6]", x)]
    assert fit.history.query("start > 1").elbo.min() < fit.elbo - 50
    assert min(best) > fit.elbo - 1


@pytest.mark.parametrize(
    ("stream", "asked", "notebook", "seen"),
    [
        (io.StringIO, True, False, False),
        (Terminal, False, False, False),
        (io.StringIO, True, True, True),
    ],
)
def test_it_shows_only_where_someone_watches(
    monkeypatch, stream, asked, notebook, seen
):
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    if notebook:
        monkeypatch.setitem(sys.modules, "ipykernel", sys)
    shown(monkeypatch, output := stream(), progress_bar=asked)
    assert bool(output.getvalue()) == seen


def spreads(y):
    with numpyro.plate("set", y.shape[1]):
        scale = numpyro.sample("scale", dist.HalfNormal())
        with numpyro.plate("row", len(y)):
            numpyro.sample("y", dist.Laplace(0, scale), obs=y)


def unrelated(y):
    spreads(y[:, :1])
    numpyro.sample("z", dist.Laplace(numpyro.sample("m", dist.Cauchy()), 1), obs=y[0])


Y = np.random.default_rng(0).normal(size=(10, 8))


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (scaled_regression, cubic(50)),
        pytest.param(spreads, [Y], marks=pytest.mark.slow),
        pytest.param(unrelated, [Y], marks=pytest.mark.slow),
    ],
)
def test_the_history_counts_seconds_from_the_call(model, data):
    began = time.monotonic()
    seconds = cvi.CVI(model).run(KEY, *data).history.seconds
    assert seconds.is_monotonic_increasing
    assert 0 < seconds.min() <= seconds.max() < time.monotonic() - began


@pytest.mark.parametrize(
    "traced",
    [
        lambda y: cvi.CVI(spreads).run(KEY, y),
        lambda y: cvi.CVI(lambda: spreads(y)).run(KEY),
        lambda y: cvi.CVI(spreads).run(jax.random.key(y[0, 0].astype(int)), Y),
        lambda y: cvi.explain(spreads, y),
    ],
)
def test_vmap_is_pointed_to_a_plate(traced):
    with pytest.raises(ValueError, match=r"jax\.vmap.*numpyro\.plate"):
        jax.vmap(traced)(np.array([Y, Y]))
