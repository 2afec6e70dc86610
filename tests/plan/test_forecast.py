"""The cost in a plan: how it scales, and the site that it names. Nothing is timed."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample

import cvi
from models import batched, gp, large, mixture


def cost_of(model, *args):
    return cvi.explain(model, *args).cost


def regression(rows, columns=3):
    x = np.random.default_rng(0).normal(size=(rows, columns))
    return x, np.arange(rows) % 2


def robust(y, suffix=""):
    loc = sample(f"loc{suffix}", dist.Cauchy())
    scale = sample(f"scale{suffix}", dist.HalfCauchy())
    with plate(f"row{suffix}", len(y)):
        sample(f"y{suffix}", dist.Cauchy(loc, scale), obs=y)


def test_many_rows_are_named_with_their_plate():
    few, many = (cvi.explain(large.logistic, *regression(n)) for n in (50, 400_000))
    assert not few.cost.high and "main cost" not in str(few)
    assert many.cost.high and many.cost.site == "y"
    assert many.cost.bytes > few.cost.bytes + 400_000 * 3 * 8
    text = " ".join(str(many).split())
    assert "site 'y' (400,000 in plate 'row')" in text
    assert not many.cost.remedy  # A regression gains nothing from batches.


def test_a_topic_model_is_pointed_to_batches():
    cost = cost_of(batched.lda, np.arange(2000).reshape(100, 20) % 50, 4, 50)
    assert cost.site == "words" and "2,000 counts among 4 components" in cost.cause
    assert "subsample_size in plate 'documents'" in cost.remedy


def test_a_batch_takes_its_share_of_the_time_but_the_memory_of_all_rows():
    data = regression(100_000)
    whole, batch = (cost_of(batched.logistic, *data, n) for n in (None, 1000))
    assert batch.seconds < whole.seconds / 10 and batch.bytes == whole.bytes


def test_a_kernel_costs_the_cube_of_its_points():
    def process(y):
        kernel = gp.kernel(y[:, None], 1.0, sample("length", dist.LogNormal()))
        sample("y", dist.MultivariateNormal(0, kernel), obs=y)

    small, big = (cost_of(process, np.arange(float(n))) for n in (1000, 2000))
    assert 6 < big.seconds / small.seconds <= 8
    assert "matrix of side 2,000" in big.cause and "Gaussian process" in big.remedy


def test_a_scan_is_linear_in_its_length():
    def model(y):
        rate = sample("rate", dist.Beta(2, 2))
        step = lambda level, t: (jnp.tanh(rate * level + y[t]), level)  # noqa: E731
        levels = jax.lax.scan(step, 0.0, jnp.arange(len(y)))[1]
        sample("y", dist.Normal(levels, 1), obs=y)

    short, long = (cost_of(model, np.ones(n)) for n in (200_000, 400_000))
    assert long.seconds / short.seconds == pytest.approx(2, rel=0.1)


def test_sub_models_add_their_times_and_name_the_costlier():
    def both(y):
        robust(y[:100], "_a")
        robust(y, "_b")

    y = np.arange(500_000.0)
    a, b, total = cost_of(robust, y[:100]), cost_of(robust, y), cost_of(both, y)
    assert total.seconds == pytest.approx(a.seconds + b.seconds, rel=1e-3)
    assert total.site == "y_b"


@pytest.mark.slow
def test_independent_parts_cost_their_number():
    few, many = (
        cvi.explain(large.genes, **large.genes_data(0, x)[0]).cost for x in (1, 3)
    )
    assert many.seconds / few.seconds == pytest.approx(3, rel=0.01)
    assert many.site == "y" and "1,500 parts" in many.cause


def test_a_sum_over_labels_is_charged_to_the_observed_site():
    cost = cost_of(mixture.diagonal_mixture, regression(300, 2)[0], 3)
    assert cost.site == "x" and "summed over 'z'" in cost.cause


@pytest.mark.slow
def test_crossed_groupings_are_charged_for_their_factorisations():
    cost = cvi.explain(large.crossed, **large.crossed_data()[0]).cost
    assert cost.high and cost.site == "u" and "factorisations" in cost.cause


def test_a_fit_has_the_same_cost_and_saves_it(tmp_path):
    def model(y):
        sample("y", dist.Poisson(sample("rate", dist.Gamma(2, 1))), obs=y)

    y = np.arange(5)
    cvi.CVI(model, progress_bar=False).run(jax.random.key(0), y).save(tmp_path / "fit")
    plan = cvi.load(tmp_path / "fit", model).plan
    explained = cvi.explain(model, y)
    assert plan.cost and (plan, plan.cost) == (explained, explained.cost)
