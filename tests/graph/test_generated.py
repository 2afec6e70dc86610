"""Our reading of random models, against NumPyro's own."""

import inspect
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.infer import reparam

from cvi.graph.analyse.selection import Selection
from cvi.graph.read import sites, terms
from models.generated import recipes
from models.generated.check_plan import check_plan
from models.generated.check_reading import check_reading
from models.generated.compare import AGREES, ILLEGAL, MISMATCH, REFUSED, compare
from models.generated.generate import FOCUSES, Case, generate
from models.generated.interpreter import compiled
from models.generated.sweep import account, report, sweep
from models.generated.truth import find_truth

EXCLUDED = {
    "collapse": "It needs funsor.",
    "NeuTraReparam": "It needs a fitted guide.",
    "UnitJacobianReparam": "Its subclasses stand for it.",
}
MIXTURE = Case(
    seed=2,
    code="""def model(y):
    mu = sample('mu', dist.Normal().expand([3]))
    with plate('row', 3), handlers.scale(scale=0.5):
        z = sample('z', dist.Bernoulli(0.3))
        sample('y', dist.Normal(z, 2.0), obs=y)
        sample('w', dist.Normal(mu, 2.0), obs=y)""",
    data={"y": np.array([0.1, 1.2, 2.0])},
    constants={},
)


@pytest.fixture(scope="module")
def code():
    """The source of two rounds of seeds."""
    return "\n".join(generate(seed).code for seed in range(2 * len(FOCUSES)))


def test_every_distribution_is_written(code):
    assert [name for name in recipes.distributions() if f".{name}(" not in code] == []


def test_every_constraint_has_a_recipe():
    known = recipes.CONSTRAINTS.keys() | recipes.EXCLUDED_CONSTRAINTS.keys()
    assert recipes.constraint_names() == known


def test_every_handler_is_written(code):
    kinds = inspect.getmembers(reparam, inspect.isclass)
    names = [*handlers.__all__, *(k for k, _ in kinds if k.endswith("Reparam"))]
    missing = {name for name in names if f".{name}(" not in code}
    assert missing == {"Reparam", *EXCLUDED}


def test_a_case_prints_as_a_script_that_defines_it():
    case, names = generate(1), {}
    exec(str(case), names)
    assert str(case) == str(generate(1))
    assert inspect.signature(names["model"]).parameters.keys() == case.data.keys()
    jax.tree.map(np.testing.assert_array_equal, names["data"], case.data)


def assert_sound(first, count):
    results = list(sweep(first, count))
    failed = [x for x in results if x[1].kind not in (AGREES, REFUSED, ILLEGAL)]
    assert not failed, "\n".join(account(*x) for x in failed)
    assert sum(outcome.kind == AGREES for _, outcome in results) > count / 2


def test_a_few_models_agree():
    assert_sound(first=5, count=6)


@pytest.mark.slow
def test_more_models_agree():
    assert_sound(first=12, count=40)


NAN_IN_NEWER_JAX = pytest.mark.xfail(
    jax.__version_info__ >= (0, 11), reason="Its quadrature gives NaN there."
)


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed", [pytest.param(867, marks=NAN_IN_NEWER_JAX), 1104, 1138, 1361, 1443, 2059]
)
def test_models_with_extreme_nodes_or_odd_supports_are_sound(seed):
    assert compare(generate(seed), [check_reading, check_plan]).kind in (
        AGREES,
        REFUSED,
    )


@pytest.mark.slow
def test_numpy_and_xla_agree(x64, monkeypatch):
    # `do` marks sites with its address, so two branches match only if that is reused.
    monkeypatch.setattr("numpyro.handlers.id", lambda _: 0, raising=False)
    close = partial(np.testing.assert_allclose, atol=1e-10)
    legal = [x for x in map(generate, range(8)) if compare(x, []).kind != ILLEGAL]
    assert legal
    for case in legal:
        found = find_truth(case)
        with compiled():
            jax.tree.map(close, found, find_truth(case))


def drop_the_scale(patch):
    density = sites.density
    patch.setattr(sites, "density", lambda site, x: density(site | {"scale": None}, x))


def misread_a_precision(patch):
    def wrong(d, value):
        return terms.of_normal(d, value) | {"precision": 1 / d.scale}

    patch.setitem(terms.TERMS, dist.Normal, wrong)


def misalign_a_selection(patch):
    by_row = Selection.by_row
    patch.setattr(Selection, "by_row", lambda self, x: by_row(self, x[::-1]))


@pytest.mark.parametrize(
    ("plant", "site"),
    [(drop_the_scale, "w"), (misread_a_precision, "w"), (misalign_a_selection, "y")],
)
def test_a_planted_fault_is_caught(plant, site, monkeypatch, capsys):
    assert compare(MIXTURE, [check_reading, check_plan]).kind == AGREES
    plant(monkeypatch)
    outcome = compare(MIXTURE, [check_reading, check_plan])
    assert outcome.kind == MISMATCH
    assert repr(site) in outcome.message
    assert report([(MIXTURE, outcome)]) == 1
    assert MIXTURE.code in capsys.readouterr().out


def test_a_model_that_numpyro_fails_on_does_not_count():
    broken = replace(MIXTURE, data={"y": np.zeros(2)})
    assert compare(broken).kind == ILLEGAL
