"""A fit outside its process: in files, in pickles and under other names."""

import copy
import os
import pickle
import stat
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from flax import linen
from numpyro.contrib.module import random_flax_module
from numpyro.infer import SVI, Predictive, Trace_ELBO

import cvi

KEY = jax.random.key(0)
X = np.linspace(-1, 2, 12)
Y = 1.5 * X + np.random.default_rng(0).normal(size=12)


@pytest.fixture(scope="module")
def model():
    """A closure, whose names are also those of ArviZ's dimensions."""

    def model(x, y=None):
        draw = numpyro.sample("draw", dist.Normal(0, 10))
        with numpyro.plate("chain", len(x)):
            numpyro.deterministic("a/b", 2 * draw * x)
            mean = numpyro.deterministic("a.b", draw * x)
            numpyro.sample("y", dist.Normal(mean), obs=y)

    return model


@pytest.fixture(scope="module")
def fit(model):
    return cvi.CVI(model, progress_bar=False).run(KEY, X, Y)


def assert_same_draws(a, b):
    jax.tree.map(np.testing.assert_array_equal, a, b)


def assert_holds(path, fit, model):
    assert_same_draws(
        cvi.load(path, model).sample(KEY)["draw"], fit.sample(KEY)["draw"]
    )


@pytest.mark.parametrize("mode", [0o600, 0o666])
def test_saving_keeps_a_files_mode(fit, model, tmp_path, mode):
    (path := tmp_path / ("long" * 62)).touch()
    path.chmod(mode)
    fit.save(path)
    assert stat.S_IMODE(path.stat().st_mode) == mode
    assert list(tmp_path.iterdir()) == [path]
    assert_holds(path, fit, model)


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_saving_writes_through_a_link(fit, model, tmp_path, link):
    (target := tmp_path / "fit.npz").touch()
    link(target, tmp_path / "latest.npz")
    fit.save(tmp_path / "latest.npz")
    assert target.samefile(tmp_path / "latest.npz")
    assert_holds(target, fit, model)


def test_saving_into_a_missing_folder_names_the_path(fit, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent/fit\.npz'$"):
        fit.save(tmp_path / "absent" / "fit.npz")


def test_no_site_is_lost_to_a_clash_of_names(fit):
    posterior = fit.to_arviz(KEY, 20, coords={"chain": list("abcdefghijkl")}).posterior
    draws = fit.sample(KEY, 20)
    for site, name in {"draw": "draw_", "a/b": "a.b", "a.b": "a.b_"}.items():
        np.testing.assert_array_equal(posterior[name][0], draws[site])
    assert posterior["a.b"].dims == ("chain", "draw", "chain_")
    assert posterior["chain_"][1] == "b"


@pytest.mark.parametrize(
    "clone", [lambda x: pickle.loads(pickle.dumps(x)), copy.deepcopy]
)
def test_a_fit_survives_pickle_whole(fit, model, clone, tmp_path):
    other = clone(fit)
    assert_same_draws(other.sample(KEY), fit.sample(KEY))
    assert_same_draws(other.predict(KEY, X[:2]), fit.predict(KEY, X[:2]))
    other.save(tmp_path / "fit.npz")
    clone(cvi.load(tmp_path / "fit.npz", model)).save(tmp_path / "again.npz")
    assert_holds(tmp_path / "again.npz", fit, model)


@pytest.mark.slow
def test_a_guide_survives_pickle_with_its_params(model):
    guide = cvi.AutoCVI(model)
    svi = SVI(model, guide, cvi.NaturalGradient(), Trace_ELBO())
    params = svi.run(KEY, 2, X.copy(), Y.copy(), progress_bar=False).params
    other, copied = pickle.loads(pickle.dumps((guide, params)))
    assert_same_draws(other.median(copied), guide.median(params))


class Offset(NamedTuple):
    value: float


def network(x, y=None):
    layer = linen.Dense(1)
    net = random_flax_module(
        "net", layer, {"kernel": dist.Normal()}, input_shape=(1, 1)
    )
    offset = numpyro.param("offset", Offset(0.0))
    numpyro.sample("y", dist.Normal(net(x[:, None])[:, 0] + offset.value), obs=y)


@pytest.mark.slow
def test_params_in_containers_of_their_own_are_saved(tmp_path):
    fit = cvi.CVI(network, progress_bar=False).run(KEY, X, Y)
    fit.save(tmp_path / "fit.npz")
    loaded = cvi.load(tmp_path / "fit.npz", network)
    assert_same_draws(loaded.params, fit.params)
    assert_same_draws(loaded.predict(KEY, X), fit.predict(KEY, X))
    assert_same_draws(pickle.loads(pickle.dumps(fit)).params, fit.params)


def trend(year, y=None):
    w = numpyro.sample("w", dist.Normal(0, 1e9).expand([3]))
    offset = numpyro.param("offset", Offset(0.0))
    numpyro.sample("y", dist.Normal(jnp.vander(year, 3) @ w, 0.1), obs=y)
    numpyro.sample("z", dist.Normal(offset.value), obs=3.0)


def test_a_saved_basis_and_saved_leaves_keep_their_meaning():
    """The fit was to y = (year − 2020)² in the years 2018 to 2022."""
    fit = cvi.load(Path(__file__).parent / "saved" / "trend.npz", trend)
    at_2020 = fit.sample(KEY, 4000)["w"] @ [2020**2, 2020, 1]
    assert at_2020.mean() == pytest.approx(0, abs=0.005)
    assert at_2020.std() == pytest.approx(0.1 * np.sqrt(17 / 35), 0.05)
    assert fit.params["offset"].value == pytest.approx(3, abs=0.01)


def test_a_loaded_fit_leaves_a_captured_index_in_its_owners_precision(tmp_path):
    group = np.arange(12) % 3

    def grouped(y=None):
        effect = numpyro.sample("effect", dist.Normal().expand([3]))
        numpyro.sample("y", dist.Normal(effect[group]), obs=y)

    fit = cvi.CVI(grouped, progress_bar=False).run(KEY, Y)
    fit.save(tmp_path / "fit.npz")
    loaded = cvi.load(tmp_path / "fit.npz", grouped)
    draws = Predictive(grouped, guide=loaded.guide, num_samples=400)(KEY)["y"]
    np.testing.assert_allclose(
        draws.mean(0), fit.marginal("effect").mean[group], 0, 0.2
    )


def test_a_fit_holds_one_copy_of_its_data_which_their_owner_cannot_change():
    def regression(x, y):
        w = numpyro.sample("w", dist.Normal(0, 1))
        numpyro.sample("y", dist.Normal(w * x, 1), obs=y)

    room = np.arange(48.0)
    x = room[-room.ctypes.data % 64 // 8 :][:20]  # Aligned, so JAX would share it.
    before = x.copy()
    source = cvi.CVI(regression, progress_bar=False).run(KEY, x, np.ones(20))._source
    x[:] = 0
    held = source.arguments[0][0]
    np.testing.assert_array_equal(held, before)
    assert any(np.shares_memory(held, other) for other in source.data)
