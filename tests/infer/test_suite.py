"""Reference grade on posteriordb, with defaults.

`python -m benchmarks.accuracy cases` takes every case on five seeds.
"""

import importlib
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from numpyro.infer.util import log_density

import cvi
from models.grade import grade, moments
from models.posteriordb import SUITE
from models.posteriordb_suite import eight_schools_centred
from tests.tiers import tiered

COSTLY = ("election88", "glmm_poisson", "irt", "lotka_volterra", "radon")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def reference(shared, name):
    return json.loads((shared / "suite" / "reference" / f"{name}.json").read_text())


def fit_and_grade(model, data, truth, seed):
    fit = cvi.CVI(model, progress_bar=False).run(jax.random.key(seed), **data)
    draws = fit.sample(jax.random.key(seed + 100), 4000)
    assert all(np.isfinite(x).all() for x in draws.values())
    return grade(truth, draws)


@pytest.mark.parametrize(
    "name",
    tiered([name for name in SUITE if name not in COSTLY], quick=["kidiq", "wells"]),
)
def test_reference_grade(shared, name):
    data = SUITE[name].load(shared / "posteriordb")
    result = fit_and_grade(SUITE[name].model, data, reference(shared, name), 0)
    assert result.reference_grade, result


@pytest.mark.parametrize("seed", tiered(range(5), slow=[0]))
def test_centred_eight_schools_has_the_non_centred_posterior(shared, seed):
    posterior, checkout = SUITE["eight_schools"], shared / "posteriordb"
    draws = posterior.reference_draws(checkout)
    # Stan's theta is mu + tau * z.
    theta = np.stack([draws[f"theta[{j}]"] for j in range(1, 9)], axis=1)
    sites = {"mu": draws["mu"], "tau": draws["tau"], "theta": theta}
    truth = {"sites": {k: moments(x) for k, x in sites.items()}, "noisy_sd": {}}
    result = fit_and_grade(eight_schools_centred, posterior.load(checkout), truth, seed)
    assert result.reference_grade, result


@pytest.mark.accuracy
@pytest.mark.xfail(raises=AssertionError, reason="Chains can miss this tail.")
def test_a_ratio_has_the_tail_that_its_reference_lacks(shared):
    """`middle` is an intercept over a rate near zero, and NUTS needs it written so."""
    case = importlib.import_module("applied").CASES["logistic_trend"]
    data = case.load()

    def potential(x):
        values = x | {"middle": x["middle"] / x["rate"], "noise": jnp.exp(x["noise"])}
        log_jacobian = x["noise"] - jnp.log(jnp.abs(x["rate"]))
        return -log_density(case.model, (), data, values)[0] - log_jacobian

    start = {"rate": 3.0, "middle": 1.5, "noise": -3.0}
    start |= {"change": jnp.zeros(10), "wave": jnp.zeros(2)}
    kernel = NUTS(potential_fn=potential, dense_mass=True, target_accept_prob=0.9)
    mcmc = MCMC(kernel, num_warmup=1000, num_samples=30_000, progress_bar=False)
    mcmc.run(jax.random.key(0), init_params=start)
    truth = mcmc.get_samples()
    truth["middle"] /= truth["rate"]
    levels = np.array([0.025, 0.16, 0.5, 0.84, 0.975])
    for seed in range(3):
        fit = cvi.CVI(case.model, progress_bar=False).run(jax.random.key(seed), **data)
        draws = fit.sample(jax.random.key(100 + seed), 4000)
        for site in ("middle", "rate"):
            below = np.mean(truth[site][:, None] < np.quantile(draws[site], levels), 0)
            error = np.sqrt(levels * (1 - levels) / 400)
            np.testing.assert_array_less(np.abs(below - levels), 3 * error)


@pytest.mark.slow
@pytest.mark.parametrize("bits", [32, 64])
@pytest.mark.parametrize("name", ["kidiq", "earnings", "wells"])
def test_reference_grade_through_stock_svi(shared, name, bits):
    model, data = SUITE[name].model, SUITE[name].load(shared / "posteriordb")
    with jax.enable_x64(bits == 64):
        guide = cvi.AutoCVI(model)
        svi = SVI(model, guide, cvi.NaturalGradient(), Trace_ELBO())
        params = svi.run(jax.random.key(0), 200, progress_bar=False, **data).params
        draws = guide.sample_posterior(jax.random.key(1), params, sample_shape=(4000,))
    assert draws["beta"].dtype == f"float{bits}"
    result = grade(reference(shared, name), draws)
    assert result.reference_grade, result
