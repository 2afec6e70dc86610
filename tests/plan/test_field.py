"""Which latents make up the field, and which structure holds their precision."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import cvi
from cvi.devices.scope import working
from cvi.graph.read.reader import read
from cvi.infer.program import prepare, recall
from cvi.plan.choose import Choices
from models import gp, hard, series
from models.effects import EFFECTS, GROUP, GROUPS, LIKELIHOODS, ROWS, X

OUTER = {"tau", "rho", "correlation"}
STRUCTURES = {
    "intercepts": "block-diagonal, 60 blocks of 1 × 1, border 1",
    "slopes": "block-diagonal, 60 blocks of 2 × 2, border 1",
    "correlated_slopes": "block-diagonal, 60 blocks of 2 × 2, border 1",
    "nested": "block-diagonal",
    "crossed": "block-diagonal, 60 blocks of 1 × 1, border 8",
    "walk": "banded, 180 blocks of 1 × 1, border 1",
    "autoregression_centred": "banded, 180 blocks of 1 × 1, border 1",
    "damped_trend_centred": "banded, 180 blocks of 2 × 2, border 1",
    "process": "dense",
}


def as_a_whole(model, *args):
    """The plan that stock SVI takes, where `CVI` would fit independent parts apart."""
    with working():
        program, inputs = prepare(recall(read(model, args, {})), Choices())
        return program.plan.table(inputs)


def field(plan):
    return {row.latent: row.family for row in plan.latents if row.block == "field"}


def outer(plan):
    return {row.latent for row in plan.latents if row.block != "field"}


def method(plan, factor):
    return next(row.method for row in plan.factors if row.factor == factor)


@pytest.mark.parametrize("name", EFFECTS)
def test_gaussian_effects_are_the_field(name):
    plan = cvi.explain(EFFECTS[name].model, y=np.zeros(ROWS))
    assert outer(plan) == OUTER.intersection(row.latent for row in plan.latents)
    assert method(plan, "y") == "closed form"
    for prefix, structure in STRUCTURES.items():
        if name.startswith(prefix):
            assert structure in field(plan)["intercept"]


@pytest.mark.parametrize("centred", [True, False])
@pytest.mark.parametrize("name", LIKELIHOODS)
def test_a_likelihood_may_have_an_outer_parameter(name, centred):
    likelihood = LIKELIHOODS[name]
    plan = cvi.explain(likelihood.model, likelihood.simulate(), centred)
    assert outer(plan) == {"tau", "shape"}
    assert "block-diagonal" in field(plan)["u"]
    assert method(plan, "y") == "quadrature"


def test_ordered_cutpoints_are_outer():
    def model(y):
        prior = dist.Normal(0, 2).expand([3]).to_event(1)
        ordered = dist.transforms.OrderedTransform()
        cuts = numpyro.sample("cuts", dist.TransformedDistribution(prior, ordered))
        slope = numpyro.sample("slope", dist.Normal())
        u = numpyro.sample("u", dist.Normal().expand([GROUPS]))
        numpyro.sample("y", dist.OrderedLogistic(slope * X + u[GROUP], cuts), obs=y)

    plan = cvi.explain(model, np.arange(ROWS) % 4)
    assert outer(plan) == {"cuts"}
    assert method(plan, "y") == "quadrature"


def test_a_learned_kernel_is_outer():
    plan = cvi.explain(gp.classification, X[:, None], 1 * (X > 0))
    assert outer(plan) == {"amplitude", "length"}
    assert method(plan, "y") == "quadrature"


def test_a_long_count_series_is_banded():
    plan = cvi.explain(series.poisson_walk, np.ones(20_000, int))
    assert outer(plan) == {"step"}
    assert "banded" in field(plan)["drift"]


def test_few_rows_take_the_dual_form():
    x = np.random.default_rng(0).normal(size=(10, 500))
    assert "dual" in field(cvi.explain(hard.wide_logistic, x, np.arange(10) % 2))["w"]


@pytest.mark.parametrize("size, method", [(10, "Monte Carlo"), (GROUPS, "quadrature")])
def test_a_student_prior_is_never_taken_for_a_gaussian(size, method):
    def model(y):
        u = numpyro.sample("u", dist.StudentT(3).expand([size]))
        numpyro.sample("y", dist.Normal(u[GROUP % size], 1), obs=y)

    assert as_a_whole(model, X).factors[0].method == method


def test_very_many_robust_groups_stay_one_field():
    def model(y):
        u = numpyro.sample("u", dist.Normal().expand(y.shape))
        numpyro.sample("y", dist.StudentT(3, u), obs=y)

    assert list(field(cvi.explain(model, np.zeros(10_000)))) == ["u"]


def test_one_side_of_a_product_is_outer():
    def model(y):
        loading = numpyro.sample("loading", dist.Normal())
        u = numpyro.sample("u", dist.Normal().expand([GROUPS]))
        numpyro.sample("y", dist.Normal(loading * u[GROUP], 1), obs=y)

    assert outer(cvi.explain(model, X)) == {"loading"}


@pytest.mark.parametrize(
    "prior, likelihood",
    [
        (dist.HalfNormal(), lambda u: dist.Normal(u[GROUP], 1)),
        (dist.TruncatedNormal(low=-1), lambda u: dist.Normal(u[GROUP], 1)),
        (dist.Normal(), lambda u: dist.Normal(u[GROUP], jnp.exp(u[::-1][GROUP]))),
        (dist.Normal(), lambda u: dist.Normal(u[GROUP] * u[::-1][GROUP], 1)),
    ],
    ids=["half", "truncated", "two predictors", "product"],
)
def test_near_misses_are_never_taken_for_gaussian(prior, likelihood):
    def model(y):
        u = numpyro.sample("u", prior.expand([GROUPS]))
        numpyro.sample("y", likelihood(u), obs=y)

    plan = as_a_whole(model, X)
    assert list(field(plan)) == ["u"] and method(plan, "y") == "quadrature"
