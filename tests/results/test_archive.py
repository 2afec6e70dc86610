import json
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.infer import Predictive

import cvi
from cvi.linalg import PrecisionFactor
from cvi.linalg.thinned import ThinnedFactor
from cvi.posterior.marginals import Members
from cvi.posterior.part import Part
from cvi.posterior.posterior import Posterior
from cvi.results import archive

KEY = jax.random.key(1)
SAVED = Path(__file__).parent / "saved"  # Written once, in format 1: never regenerate.


@pytest.fixture
def path(grouped, tmp_path):
    grouped.fit.save(tmp_path / "fit.npz")
    return tmp_path / "fit.npz"


def test_a_loaded_fit_is_the_same_fit(grouped, path):
    fit = replace(grouped.fit, _resume={"q": np.arange(3.0)})
    fit.save(path)
    cvi.load(path, grouped.model).save(path)
    loaded = cvi.load(path, grouped.model)
    for name in ("elbo", "converged", "diagnostics", "plan", "num_steps"):
        assert getattr(loaded, name) == getattr(fit, name)
    np.testing.assert_equal(loaded._resume, fit._resume)
    np.testing.assert_equal(loaded.elbo_trace, fit.elbo_trace)
    sites = ["slope", "tau", "variance", "effect"]
    np.testing.assert_equal(loaded.sample(KEY), fit.sample(KEY, return_sites=sites))
    arguments = np.ones(2), np.array([5, 6]), 7
    np.testing.assert_equal(
        loaded.predict(KEY, *arguments), fit.predict(KEY, *arguments)
    )
    predictive = Predictive(grouped.model, guide=loaded.guide, num_samples=3)
    assert predictive(KEY, *arguments)["y"].shape == (3, 2)
    assert list(loaded.to_arviz()["posterior"].data_vars) == sites
    loaded.to_nuts()
    with pytest.raises(ValueError, match="'mu' needs the training data"):
        loaded.sample(KEY, return_sites=["mu"])
    with pytest.raises(ValueError, match="no training data"):
        loaded.to_arviz(prior=True)


def test_the_file_holds_no_data(grouped, path):
    with np.load(path, allow_pickle=False) as entries:
        header = json.loads(entries["fit.json"])
        arrays = [entries[name] for name in entries if name != "fit.json"]
    assert header["version"] == 2
    assert not any(np.isin(x, [grouped.x, grouped.y]).any() for x in arrays)
    assert str(grouped.y[0]) not in str(header)


def test_a_damaged_file_is_refused(grouped, path):
    whole = path.read_bytes()
    middle = len(whole) // 2
    flipped = whole[:middle] + bytes([whole[middle] ^ 255]) + whole[middle + 1 :]
    for content in (b"", b"text", whole[:middle], whole[:-5], flipped):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="truncated or damaged"):
            cvi.load(path, grouped.model)
    np.savez(path, x=np.ones(2))
    with pytest.raises(ValueError, match="not a saved fit"):
        cvi.load(path, grouped.model)
    with pytest.raises(FileNotFoundError):
        cvi.load(path.with_name("absent"), grouped.model)


def test_a_newer_version_is_refused(grouped, path):
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("fit.json", '{"format": "numpyro-cvi fit", "version": 3}')
    with pytest.raises(ValueError, match=r"version 3.*Upgrade"):
        cvi.load(path, grouped.model)


def test_another_model_is_refused(grouped, path):
    def larger(*args):
        grouped.model(*args)
        numpyro.sample("extra", dist.Normal())

    def other_prior(*args):
        numpyro.sample("slope", dist.Laplace())

    def other_size(x, group, num_groups, y):
        grouped.model(x, group, num_groups + 1, y)

    for model, message in [
        (larger, "'extra' was absent"),
        (other_prior, "'slope' was latent Normal.*now latent Laplace"),
        (other_size, r"'effect'.*\(6,\).*\(7,\)"),
        (lambda: None, "TypeError"),
    ]:
        with pytest.raises(ValueError, match=f"not the model.*{message}"):
            cvi.load(path, model)


def test_a_failed_save_leaves_the_old_file(grouped, path, monkeypatch):
    def full(*args, **kwargs):
        raise OSError("No space left")

    before = path.read_bytes()
    monkeypatch.setattr(np, "save", full)
    with pytest.raises(OSError, match="No space"):
        grouped.fit.save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_a_model_that_reads_a_frame_by_value(fitted, tmp_path):
    def model(frame):
        labels = frame["group"].to_numpy()
        with numpyro.plate("groups", len(np.unique(labels))):
            effect = numpyro.sample("effect", dist.Normal())
        mu = numpyro.deterministic("mu", effect[labels])
        numpyro.sample("y", dist.Normal(mu, 1), obs=frame["y"].to_numpy())

    frame = pd.DataFrame({"group": [0, 1, 1], "y": [1.0, 2, 3], "note": list("abc")})
    fit = fitted(model, frame)
    fit.save(tmp_path / "fit")
    loaded = cvi.load(tmp_path / "fit", model)
    np.testing.assert_equal(loaded.sample(KEY), fit.sample(KEY, return_sites="effect"))
    np.testing.assert_allclose(loaded.marginal("effect").mean, [1 / 2, 5 / 3])


def test_arbitrary_arguments_leave_the_model_unchecked(fitted, tmp_path):
    def model(prior):
        numpyro.sample("m", prior())

    fitted(model, dist.Normal).save(tmp_path / "fit")
    with pytest.warns(UserWarning, match="nothing checks"):
        assert cvi.load(tmp_path / "fit", model).sample(KEY)["m"].shape == (1000,)


@dataclass(frozen=True)
class Mine(cvi.families.Normal):
    pass


def test_a_users_family_must_be_passed_in(grouped, path):
    part = Members(Mine().initial(), "slope", Mine(), -1)
    replace(grouped.fit, _posterior=Posterior((part,), {})).save(path)
    with pytest.raises(ValueError, match=r"families=\[Mine\]"):
        cvi.load(path, grouped.model)
    for families in ([Mine], {"slope": Mine()}):
        loaded = cvi.load(path, grouped.model, families=families)
        assert loaded._posterior.parts[0].family == Mine()


def test_every_part_precision_and_family_has_a_tag():
    exported = [getattr(cvi.families, name) for name in cvi.families.__all__]
    families = [x for x in exported if issubclass(x, cvi.families.Family)]
    families.remove(cvi.families.Family)
    # A field whose couplings were dropped is always held as draws.
    stored = {*PrecisionFactor.__subclasses__()} - {ThinnedFactor}
    assert {*Part.__subclasses__(), *stored, *families} <= {*archive.TAGS}


def saved_model(x, y=None, hits=None):
    slope = numpyro.sample("slope", dist.Normal(0, 1))
    numpyro.deterministic("double", 2 * slope)
    rate = numpyro.sample("rate", dist.Beta(1, 1))
    with numpyro.plate("rows", len(x)):
        noise = numpyro.sample("noise", dist.Normal(0, 1))
        numpyro.sample("y", dist.Normal(slope * x + noise, 1), obs=y)
        numpyro.sample("hits", dist.Bernoulli(rate), obs=hits)


def test_a_fit_in_format_1_opens():
    """It was fitted to x = [1, 2, 3], y = [2, 3, 7] and hits = [1, 1, 0]."""
    fit = cvi.load(SAVED / "fit.npz", saved_model)
    assert fit.diagnostics.verdict == "exact" and "slope" in repr(fit.plan)
    assert float(fit.marginal("slope").mean) == pytest.approx(29 / 16)
    assert (fit.log_evidence, fit.log_evidence_error) == (fit.elbo, 0)
    assert float(fit.marginal("rate").mean) == pytest.approx(3 / 5)
    assert fit.sample(KEY)["double"].mean() == pytest.approx(29 / 8, abs=0.1)
    noise = fit.predict(KEY, np.arange(1.0, 5))["noise"]
    np.testing.assert_array_equal(noise[:, :3], fit.sample(KEY)["noise"])
