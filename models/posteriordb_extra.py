"""Further NumPyro versions of posteriordb's Stan models, beyond the core suite."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array, lax
from numpyro.distributions import constraints

from models.posteriordb_suite import (
    Data,
    flat,
    flat_positive,
    forward_log_likelihood,
    index,
)


def arma(y: Array) -> None:
    """ARMA(1, 1), started at its mean with no error."""
    mu = numpyro.sample("mu", dist.Normal(0, 10))
    phi = numpyro.sample("phi", dist.Normal(0, 2))
    theta = numpyro.sample("theta", dist.Normal(0, 2))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))

    def step(carried: Array, y_t: Array) -> tuple[Array, Array]:
        mean = mu + carried
        return phi * y_t + theta * (y_t - mean), mean

    _, mean = lax.scan(step, phi * mu, y)
    with numpyro.plate("time", len(y)):
        numpyro.sample("y", dist.Normal(mean, sigma), obs=y)


def drive(alpha: Array, u: Array, v: Array) -> None:
    """Hidden Markov model of a basketball drive, with two exponential emissions."""
    with numpyro.plate("state", 2):
        transition = numpyro.sample("transition", dist.Dirichlet(alpha))
    ordered = dist.ImproperUniform(constraints.positive_ordered_vector, (), (2,))
    prior = dist.Normal(jnp.array([0.0, 3.0]), 1)
    log_emission = 0.0
    for name, values in (("phi", u), ("lambda", v)):
        rate = numpyro.sample(name, ordered)
        numpyro.factor(f"{name}_prior", prior.log_prob(rate).sum())
        log_emission += dist.Exponential(rate).log_prob(values[:, None])
    numpyro.factor("y", forward_log_likelihood(transition, log_emission))


def dogs(avoided: Array, shocked: Array, y: Array) -> None:
    """Whether a dog is shocked, given its counts of earlier outcomes."""
    beta = numpyro.sample("beta", dist.Normal(0, 100).expand([3]).to_event(1))
    logits = beta[0] + beta[1] * avoided + beta[2] * shocked
    with numpyro.plate("trial", y.shape[1]), numpyro.plate("dog", y.shape[0]):
        numpyro.sample("y", dist.Bernoulli(logits=logits), obs=y)


def dogs_data(d: Data) -> Data:
    shocked = d["y"].cumsum(axis=1) - d["y"]
    avoided = np.arange(d["n_trials"]) - shocked
    return {"avoided": avoided, "shocked": shocked, "y": d["y"].astype(int)}


def dugongs(age: Array, length: Array) -> None:
    """A growth curve that levels off."""
    alpha = numpyro.sample("alpha", dist.Normal(0, 1000))
    beta = numpyro.sample("beta", dist.Normal(0, 1000))
    decay = numpyro.sample("lambda", dist.Uniform(0.5, 1))
    tau = numpyro.sample("tau", dist.Gamma(1e-4, 1e-4))
    mean = alpha - beta * decay**age
    with numpyro.plate("dugong", len(age)):
        numpyro.sample("length", dist.Normal(mean, 1 / jnp.sqrt(tau)), obs=length)


def regression(x: Array, y: Array) -> None:
    """Linear regression with flat priors."""
    beta = numpyro.sample("beta", flat(x.shape[1]))
    sigma = numpyro.sample("sigma", flat_positive())
    with numpyro.plate("row", len(y)):
        numpyro.sample("y", dist.Normal(x @ beta, sigma), obs=y)


def mesquite_data(d: Data) -> Data:
    sizes = ("diam1", "diam2", "canopy_height", "total_height", "density")
    x = [np.ones(d["N"]), *(np.log(d[key]) for key in sizes), d["group"]]
    return {"x": np.stack(x, axis=1), "y": np.log(d["weight"])}


def nes_data(d: Data) -> Data:
    ages = [d["age_discrete"] == level for level in (2, 3, 4)]
    x = [np.ones(d["N"]), d["real_ideo"], d["race_adj"], *ages]
    x += [d["educ1"], d["gender"], d["income"]]
    return {"x": np.stack(x, axis=1), "y": d["partyid7"]}


def surgical(operations: Array, deaths: Array) -> None:
    """Mortality in twelve hospitals, with centred log odds."""
    mu = numpyro.sample("mu", dist.Normal(0, 1000))
    sigmasq = numpyro.sample("sigmasq", dist.InverseGamma(1e-3, 1e-3))
    with numpyro.plate("hospital", len(deaths)):
        b = numpyro.sample("b", dist.Normal(mu, jnp.sqrt(sigmasq)))
        numpyro.sample("deaths", dist.Binomial(operations, logits=b), obs=deaths)


def surgical_data(d: Data) -> Data:
    return {"operations": d["n"].astype(int), "deaths": d["r"].astype(int)}


def pilots(
    n_groups: int, n_scenarios: int, group: Array, scenario: Array, y: Array
) -> None:
    """Two crossed effects whose means only the prior tells apart."""
    mean = 0.0
    for name, size, level in (("a", n_groups, group), ("b", n_scenarios, scenario)):
        mu = numpyro.sample(f"mu_{name}", dist.Normal(0, 1))
        sigma = numpyro.sample(f"sigma_{name}", dist.Uniform(0, 100))
        with numpyro.plate(f"{name}_level", size):
            mean += numpyro.sample(name, dist.Normal(10 * mu, sigma))[level]
    sigma_y = numpyro.sample("sigma_y", dist.Uniform(0, 100))
    with numpyro.plate("flight", len(y)):
        numpyro.sample("y", dist.Normal(mean, sigma_y), obs=y)


def pilots_data(d: Data) -> Data:
    sizes = {"n_groups": d["n_groups"], "n_scenarios": d["n_scenarios"]}
    levels = {"group": index(d["group_id"]), "scenario": index(d["scenario_id"])}
    return {**sizes, **levels, "y": d["y"]}


def radon_county(n_counties: int, county: Array, y: Array) -> None:
    """Log radon with centred county means."""
    mu_a = numpyro.sample("mu_a", dist.Normal(0, 1))
    sigma_a = numpyro.sample("sigma_a", dist.Uniform(0, 100))
    sigma_y = numpyro.sample("sigma_y", dist.Uniform(0, 100))
    with numpyro.plate("county", n_counties):
        a = numpyro.sample("a", dist.Normal(mu_a, sigma_a))
    with numpyro.plate("house", len(y)):
        numpyro.sample("y", dist.Normal(a[county], sigma_y), obs=y)


def radon_county_data(d: Data) -> Data:
    return {"n_counties": d["J"], "county": index(d["county"]), "y": d["y"]}


def site_counts(n_sites: int, site: Array, count: Array) -> None:
    """Bird counts with a centred log rate for each site."""
    mu_alpha = numpyro.sample("mu_alpha", dist.Normal(0, 10))
    sd_alpha = numpyro.sample("sd_alpha", dist.Uniform(0, 5))
    with numpyro.plate("site", n_sites):
        alpha = numpyro.sample("alpha", dist.Normal(mu_alpha, sd_alpha))
    with numpyro.plate("visit", len(count)):
        numpyro.sample("count", dist.Poisson(jnp.exp(alpha[site])), obs=count)


def site_counts_data(d: Data) -> Data:
    return {
        "n_sites": d["nsite"],
        "site": index(d["obssite"]),
        "count": d["obs"].astype(int),
    }


def lsat(correct: Array) -> None:
    """Rasch model of a law-school test; `correct` is students by questions."""
    students = numpyro.plate("student", correct.shape[0], dim=-2)
    questions = numpyro.plate("question", correct.shape[1], dim=-1)
    beta = numpyro.sample("beta", dist.HalfNormal(100))
    with questions:
        alpha = numpyro.sample("alpha", dist.Normal(0, 100))
    with students:
        theta = numpyro.sample("theta", dist.Normal(0, 1))
    with students, questions:
        numpyro.sample(
            "correct", dist.Bernoulli(logits=beta * theta - alpha), obs=correct
        )


def lsat_data(d: Data) -> Data:
    repeats = np.diff(d["culm"], prepend=0).astype(int)
    return {"correct": np.repeat(d["response"], repeats, axis=0).astype(int)}
