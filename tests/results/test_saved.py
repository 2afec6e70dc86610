"""Fits that earlier code wrote open whole, draw the same and can be resumed."""

import json
import re
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
import pytest

import cvi
from cvi.results import archive
from tests.results.saved.cases import CASES, FOLDER, Pareto, draws
from tests.tiers import slow

FILES = sorted(p.relative_to(FOLDER).as_posix() for p in FOLDER.glob("*/*.npz"))
FITS = [name for name in FILES if not name.endswith(".draws.npz")]
SINCE_VERSION_2 = {
    "part.drawn_field",
    "part.interpolated",
    "part.labelled",
    "part.projected",
    "precision.rebased",
    "precision.basis",
    "precision.sparse",
    "precision.elimination",
    "precision.updated",
    "param.leaves",
    "plan.cost",
    "precision.mapped",
    "precision.rows",
}


def load(name):
    return CASES[Path(name).stem].load(FOLDER / name)


def content(path):
    """A file's JSON, with each array in place of its name."""
    with np.load(path, allow_pickle=False) as entries:

        def with_array(x):
            return entries[x["array"]] if "array" in x else x

        return json.loads(entries["fit.json"], object_hook=with_array)


def without_additions(new, old):
    """Leave out the keys and fields that the older file does not have."""
    if isinstance(old, dict):
        return {key: without_additions(new[key], x) for key, x in old.items()}
    return new


def tags(version):
    found = set()
    for name in FITS:
        if name.startswith(f"{version}/"):
            with np.load(FOLDER / name) as entries:
                text = entries["fit.json"].decode()
            assert json.loads(text)["version"] == version
            found |= set(re.findall(r'"type": "(.*?)"', text))
    return found


def test_every_tag_has_a_file_of_the_version_that_brought_it():
    assert tags(1) == {*archive.TYPES, "custom.Pareto"} - SINCE_VERSION_2
    assert tags(2) >= SINCE_VERSION_2


def test_the_manual_gives_every_tag_with_its_fields():
    page = (FOLDER.parents[2] / "docs" / "format.md").read_text()
    rows = dict(re.findall(r"^\| `([a-z_.]+)` \| (.*) \|$", page, re.MULTILINE))
    for tag, kind in archive.TYPES.items():
        names = getattr(kind, "_fields", None) or [x.name for x in fields(kind)]
        assert re.findall("`(.*?)`", rows[tag]) == list(names), tag


@pytest.mark.parametrize("name", FITS)
def test_a_saved_fit_opens_whole_with_the_same_draws(name, tmp_path):
    fit = load(name)
    with np.load((FOLDER / name).with_suffix(".draws.npz")) as expected:
        found = draws(fit)
        assert list(found) == list(expected)
        for site, x in found.items():
            np.testing.assert_allclose(x, expected[site], 1e-9, 1e-12, strict=True)
    fit.save(tmp_path / "again.npz")
    before, after = (content(p)["fit"] for p in (FOLDER / name, tmp_path / "again.npz"))
    np.testing.assert_equal(without_additions(after, before), before)


def test_params_return_to_their_containers():
    offset = load("1/params.npz").params["offset"]
    assert offset["a"][0] == pytest.approx([1, 2], abs=0.01)
    offset = load("2/trend.npz").params["offset"]
    assert (offset.second, offset.first) == pytest.approx((2, 1), abs=0.01)


def test_a_users_family_is_found_by_its_name_in_any_module():
    fit = load("1/own_family.npz")
    moved = dataclass(frozen=True)(type("Pareto", (Pareto,), {"__module__": "other"}))
    path, model = FOLDER / "1/own_family.npz", CASES["own_family"].model
    np.testing.assert_equal(draws(cvi.load(path, model, families=[moved])), draws(fit))
    with pytest.raises(ValueError, match="two families called Pareto"):
        cvi.load(path, model, families=[moved, Pareto])


# The keys are each block's name and the place of a leaf in its parameter.
RESUMED = {
    "counts": {
        "field/0": (6,),  # Each pseudo-observation's shift,
        "field/1": (6,),  # and its precision.
        "outer/0": (2,),  # The mean,
        "outer/1": (2, 2),  # a root of the covariance,
        "outer/2": (),  # and that root's log determinant.
    },
    # Each by sorted name: the params, the unconstrained params, and their last steps.
    "params": {f"params/{i}": shape for i, shape in enumerate([(2,), (), ()] * 3)},
    "bounded": {"q(centre, drop)/0": (5,), "q(scale)/0": (2,)},
    "own_family": {"q(limit)/0": (1,)},
    "conjugate": {
        "q(bernoulli)/0": (4, 1),
        "q(beta)/0": (2,),
        "q(categorical)/0": (2,),
        "q(dirichlet)/0": (3,),
        "q(gamma)/0": (2,),
        "q(inverse_gamma)/0": (2,),
    },
}


@pytest.mark.filterwarnings("ignore:Verdict")
@pytest.mark.parametrize(
    "name", ["counts", "params", "bounded", slow("own_family"), slow("conjugate")]
)
def test_a_run_goes_on_from_a_fit_of_version_1(name):
    """After one tiny step, q is still where the file left it."""
    old = load(f"1/{name}.npz")
    assert {key: x.shape for key, x in old._resume.items()} == RESUMED[name]
    options = {"step_size": 1e-4, "max_steps": 1, "num_starts": 1, "correct": False}
    new = CASES[name].fit(init=old, **options)
    assert {key: x.shape for key, x in new._resume.items()} == RESUMED[name]
    for key, x in old._resume.items():
        np.testing.assert_allclose(new._resume[key], x, 0.01, 0.01, err_msg=key)
    assert new.elbo == pytest.approx(old.elbo, abs=0.3)
