"""The core suite: NumPyro versions of posteriordb's Stan models.

Each `*_data` turns a posteriordb data set into its model's keyword arguments.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array, lax
from jax.experimental.ode import odeint
from jax.nn import logsumexp
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints

Data = dict[str, Any]


def index(one_based: np.ndarray) -> np.ndarray:
    """Turn one-based labels into zero-based integer indices."""
    return one_based.astype(int) - 1


def flat(*shape: int) -> dist.Distribution:
    """Return a flat prior on real arrays of the given shape."""
    return dist.ImproperUniform(constraints.real, (), shape)


def flat_positive() -> dist.Distribution:
    """Return a flat prior on the positive half-line."""
    return dist.ImproperUniform(constraints.positive, (), ())


def squared_exponential(x: Array, amplitude: Array, length: Array) -> Array:
    """Return the squared-exponential covariance matrix of the points x."""
    return amplitude**2 * jnp.exp(-0.5 * ((x[:, None] - x) / length) ** 2)


def forward_log_likelihood(transition: Array, log_emission: Array) -> Array:
    """Sum out the states of a hidden Markov chain with a flat initial weight."""
    log_transition = jnp.log(transition)

    def step(log_alpha: Array, log_b: Array) -> tuple[Array, None]:
        return logsumexp(log_alpha[:, None] + log_transition, axis=0) + log_b, None

    log_alpha, _ = lax.scan(step, log_emission[0], log_emission[1:])
    return logsumexp(log_alpha)


def eight_schools(sigma: Array, y: Array) -> None:
    """Non-centred meta-analysis of coaching effects."""
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("school", len(y)):
        z = numpyro.sample("z", dist.Normal(0, 1))
        theta = numpyro.deterministic("theta", mu + tau * z)
        numpyro.sample("y", dist.Normal(theta, sigma), obs=y)


def eight_schools_centred(sigma: Array, y: Array) -> None:
    """The same meta-analysis with the funnel left in."""
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("school", len(y)):
        theta = numpyro.sample("theta", dist.Normal(mu, tau))
        numpyro.sample("y", dist.Normal(theta, sigma), obs=y)


def kidiq(mom_hs: Array, mom_iq: Array, kid_score: Array) -> None:
    """Children's test scores on mothers' schooling, IQ and their interaction."""
    beta = numpyro.sample("beta", flat(4))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
    mean = beta[0] + beta[1] * mom_hs + (beta[2] + beta[3] * mom_hs) * mom_iq
    with numpyro.plate("child", len(kid_score)):
        numpyro.sample("kid_score", dist.Normal(mean, sigma), obs=kid_score)


def earnings(height: Array, earn: Array) -> None:
    """Earnings in dollars on height in inches, neither rescaled."""
    beta = numpyro.sample("beta", flat(2))
    sigma = numpyro.sample("sigma", flat_positive())
    with numpyro.plate("person", len(earn)):
        numpyro.sample("earn", dist.Normal(beta[0] + beta[1] * height, sigma), obs=earn)


def diamonds(x: Array, y: Array) -> None:
    """Log price of diamonds on strongly collinear, centred predictors."""
    with numpyro.plate("predictor", x.shape[1]):
        b = numpyro.sample("b", dist.Normal(0, 1))
    intercept = numpyro.sample("intercept", dist.StudentT(3, 8, 10))
    sigma = numpyro.sample("sigma", dist.FoldedDistribution(dist.StudentT(3, 0, 10)))
    with numpyro.plate("diamond", len(y)):
        numpyro.sample("y", dist.Normal(intercept + jnp.dot(x, b), sigma), obs=y)


def diamonds_data(d: Data) -> Data:
    x = d["X"][:, 1:]
    return {"x": x - x.mean(axis=0), "y": d["Y"]}


def sblrc(x: Array, y: Array) -> None:
    """Linear regression on large, correlated predictors."""
    beta = numpyro.sample("beta", dist.Normal(0, 10).expand([x.shape[1]]).to_event(1))
    sigma = numpyro.sample("sigma", dist.HalfNormal(10))
    with numpyro.plate("row", len(y)):
        numpyro.sample("y", dist.Normal(jnp.dot(x, beta), sigma), obs=y)


def kilpisjarvi(x: Array, y: Array, prior_loc: Array, prior_scale: Array) -> None:
    """Linear trend of summer temperature in an uncentred year."""
    alpha = numpyro.sample("alpha", dist.Normal(prior_loc[0], prior_scale[0]))
    beta = numpyro.sample("beta", dist.Normal(prior_loc[1], prior_scale[1]))
    sigma = numpyro.sample("sigma", flat_positive())
    with numpyro.plate("year", len(y)):
        numpyro.sample("y", dist.Normal(alpha + beta * x, sigma), obs=y)


def kilpisjarvi_data(d: Data) -> Data:
    return {
        "x": d["x"],
        "y": d["y"],
        "prior_loc": np.array([d["pmualpha"], d["pmubeta"]]),
        "prior_scale": np.array([d["psalpha"], d["psbeta"]]),
    }


def ar_k(order: int, y: Array) -> None:
    """Autoregression, conditional on the first few values."""
    alpha = numpyro.sample("alpha", dist.Normal(0, 10))
    with numpyro.plate("lag", order):
        beta = numpyro.sample("beta", dist.Normal(0, 10))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
    lagged = jnp.stack([y[order - k : -k] for k in range(1, order + 1)], axis=1)
    with numpyro.plate("time", len(y) - order):
        numpyro.sample("y", dist.Normal(alpha + lagged @ beta, sigma), obs=y[order:])


def garch(sigma1: Array, y: Array) -> None:
    """GARCH(1, 1) volatility with a flat prior on the stationary region."""
    mu = numpyro.sample("mu", flat())
    alpha0 = numpyro.sample("alpha0", flat_positive())
    alpha1 = numpyro.sample("alpha1", dist.Uniform(0, 1))
    # Not ImproperUniform: NumPyro's MCMC output would freeze the moving upper bound.
    beta1 = numpyro.sample("beta1", dist.Uniform(0, 1 - alpha1).mask(False))

    def step(variance: Array, y_t: Array) -> tuple[Array, None]:
        numpyro.sample("y", dist.Normal(mu, jnp.sqrt(variance)), obs=y_t)
        return alpha0 + alpha1 * (y_t - mu) ** 2 + beta1 * variance, None

    scan(step, jnp.square(sigma1), y)


def gp_pois(x: Array, k: Array) -> None:
    """Poisson counts with a whitened Gaussian-process log rate; needs float64."""
    rho = numpyro.sample("rho", dist.Gamma(25, 4))
    alpha = numpyro.sample("alpha", dist.HalfNormal(2))
    z = numpyro.sample("z", dist.Normal(0, 1).expand([len(x)]).to_event(1))
    cov = squared_exponential(x, alpha, rho) + 1e-10 * jnp.eye(len(x))
    f = numpyro.deterministic("f", jnp.linalg.cholesky(cov) @ z)
    with numpyro.plate("point", len(x)):
        numpyro.sample("k", dist.Poisson(jnp.exp(f)), obs=k)


def gauss_mix(y: Array) -> None:
    """Mixture of two normals with ordered means."""
    mu = numpyro.sample(
        "mu", dist.ImproperUniform(constraints.ordered_vector, (), (2,))
    )
    numpyro.factor("mu_prior", dist.Normal(0, 2).log_prob(mu).sum())
    with numpyro.plate("component", 2):
        sigma = numpyro.sample("sigma", dist.HalfNormal(2))
    theta = numpyro.sample("theta", dist.Beta(5, 5))
    weights = dist.Categorical(jnp.stack([theta, 1 - theta]))
    mixture = dist.MixtureSameFamily(weights, dist.Normal(mu, sigma))
    with numpyro.plate("row", len(y)):
        numpyro.sample("y", mixture, obs=y)


def hmm(y: Array) -> None:
    """Two-state hidden Markov model with unit-variance normal emissions."""
    with numpyro.plate("state", 2):
        transition = numpyro.sample("transition", dist.Dirichlet(jnp.ones(2)))
    mu = numpyro.sample(
        "mu", dist.ImproperUniform(constraints.positive_ordered_vector, (), (2,))
    )
    prior = dist.Normal(jnp.array([3.0, 10.0]), 1)
    numpyro.factor("mu_prior", prior.log_prob(mu).sum())
    log_emission = dist.Normal(mu, 1).log_prob(y[:, None])
    numpyro.factor("y", forward_log_likelihood(transition, log_emission))


def wells(x: Array, switched: Array) -> None:
    """Logistic regression of well switching, with pairwise interactions."""
    alpha = numpyro.sample("alpha", flat())
    beta = numpyro.sample("beta", flat(x.shape[1]))
    logits = alpha + jnp.dot(x, beta)
    with numpyro.plate("household", len(switched)):
        numpyro.sample("switched", dist.Bernoulli(logits=logits), obs=switched)


def wells_data(d: Data) -> Data:
    main = np.stack([d["dist"] / 100, d["arsenic"], d["educ"] / 4], axis=1)
    main -= main.mean(axis=0)
    pairs = main[:, [0, 0, 1]] * main[:, [1, 2, 2]]
    return {"x": np.hstack([main, pairs]), "switched": d["switched"].astype(int)}


def radon(n_counties: int, county: Array, floor: Array, y: Array) -> None:
    """Log radon with centred county intercepts and floor slopes."""
    mu_alpha = numpyro.sample("mu_alpha", dist.Normal(0, 10))
    mu_beta = numpyro.sample("mu_beta", dist.Normal(0, 10))
    sigma_alpha = numpyro.sample("sigma_alpha", dist.HalfNormal(1))
    sigma_beta = numpyro.sample("sigma_beta", dist.HalfNormal(1))
    sigma_y = numpyro.sample("sigma_y", dist.HalfNormal(1))
    with numpyro.plate("county", n_counties):
        alpha = numpyro.sample("alpha", dist.Normal(mu_alpha, sigma_alpha))
        beta = numpyro.sample("beta", dist.Normal(mu_beta, sigma_beta))
    mean = alpha[county] + beta[county] * floor
    with numpyro.plate("house", len(y)):
        numpyro.sample("y", dist.Normal(mean, sigma_y), obs=y)


def radon_data(d: Data) -> Data:
    return {
        "n_counties": d["J"],
        "county": index(d["county_idx"]),
        "floor": d["floor_measure"],
        "y": d["log_radon"],
    }


def radon_nc(
    n_counties: int, county: Array, log_uranium: Array, floor: Array, y: Array
) -> None:
    """Log radon in Minnesota with non-centred county intercepts."""
    mu_alpha = numpyro.sample("mu_alpha", dist.Normal(0, 10))
    sigma_alpha = numpyro.sample("sigma_alpha", dist.HalfNormal(1))
    sigma_y = numpyro.sample("sigma_y", dist.HalfNormal(1))
    beta = numpyro.sample("beta", dist.Normal(0, 10).expand([2]).to_event(1))
    with numpyro.plate("county", n_counties):
        z = numpyro.sample("z", dist.Normal(0, 1))
        alpha = numpyro.deterministic("alpha", mu_alpha + sigma_alpha * z)
    mean = alpha[county] + beta[0] * log_uranium + beta[1] * floor
    with numpyro.plate("house", len(y)):
        numpyro.sample("y", dist.Normal(mean, sigma_y), obs=y)


def election88(x: Array, groups: Array, y: Array) -> None:
    """Vote intention with five crossed sets of centred random effects."""
    beta = numpyro.sample("beta", dist.Normal(0, 100).expand([x.shape[1]]).to_event(1))
    logits = jnp.dot(x, beta)
    for column, (name, size) in enumerate(ELECTION_LEVELS.items()):
        sigma = numpyro.sample(f"sigma_{name}", dist.Uniform(0, 100))
        with numpyro.plate(f"{name}_level", size):
            effect = numpyro.sample(name, dist.Normal(0, sigma))
        logits = logits + effect[groups[:, column]]
    with numpyro.plate("respondent", len(y)):
        numpyro.sample("y", dist.Bernoulli(logits=logits), obs=y)


ELECTION_LEVELS = {"age": 4, "edu": 4, "age_edu": 16, "state": 51, "region": 5}


def election88_data(d: Data) -> Data:
    black, female = d["black"], d["female"]
    x = [np.ones(d["N"]), black, female, d["v_prev_full"], black * female]
    groups = [d[key] for key in ("age", "edu", "age_edu", "state", "region_full")]
    return {
        "x": np.stack(x, axis=1),
        "groups": index(np.stack(groups, axis=1)),
        "y": d["y"].astype(int),
    }


def seeds(x1: Array, x2: Array, sown: Array, germinated: Array) -> None:
    """Germination in a two-by-two design with centred plate effects."""
    alpha = numpyro.sample("alpha", dist.Normal(0, 1000).expand([4]).to_event(1))
    tau = numpyro.sample("tau", dist.Gamma(1e-3, 1e-3))
    sigma = numpyro.deterministic("sigma", 1 / jnp.sqrt(tau))
    with numpyro.plate("plate", len(sown)):
        b = numpyro.sample("b", dist.Normal(0, sigma))
        logits = alpha[0] + alpha[1] * x1 + alpha[2] * x2 + alpha[3] * x1 * x2 + b
        numpyro.sample("germinated", dist.Binomial(sown, logits=logits), obs=germinated)


def seeds_data(d: Data) -> Data:
    counts = {"sown": d["N"].astype(int), "germinated": d["n"].astype(int)}
    return {"x1": d["x1"], "x2": d["x2"], **counts}


def glmm_poisson(year: Array, count: Array) -> None:
    """Yearly counts with a cubic trend and centred overdispersion."""
    alpha = numpyro.sample("alpha", dist.Uniform(-20, 20))
    with numpyro.plate("power", 3):
        beta = numpyro.sample("beta", dist.Uniform(-10, 10))
    sigma = numpyro.sample("sigma", dist.Uniform(0, 5))
    trend = alpha + beta[0] * year + beta[1] * year**2 + beta[2] * year**3
    with numpyro.plate("year", len(count)):
        eps = numpyro.sample("eps", dist.Normal(0, sigma))
        numpyro.sample("count", dist.Poisson(jnp.exp(trend + eps)), obs=count)


def irt(y: Array) -> None:
    """Two-parameter logistic item-response model; y is items by people."""
    items = numpyro.plate("item", y.shape[0], dim=-2)
    people = numpyro.plate("person", y.shape[1], dim=-1)
    sigma_theta = numpyro.sample("sigma_theta", dist.HalfCauchy(2))
    sigma_a = numpyro.sample("sigma_a", dist.HalfCauchy(2))
    mu_b = numpyro.sample("mu_b", dist.Normal(0, 5))
    sigma_b = numpyro.sample("sigma_b", dist.HalfCauchy(2))
    with people:
        theta = numpyro.sample("theta", dist.Normal(0, sigma_theta))
    with items:
        a = numpyro.sample("a", dist.LogNormal(0, sigma_a))
        b = numpyro.sample("b", dist.Normal(mu_b, sigma_b))
    with items, people:
        numpyro.sample("y", dist.Bernoulli(logits=a * (theta - b)), obs=y)


def rats(n_rats: int, rat: Array, age: Array, y: Array) -> None:
    """Linear growth curves with centred intercepts and slopes per rat."""
    mu_alpha = numpyro.sample("mu_alpha", dist.Normal(0, 100))
    mu_beta = numpyro.sample("mu_beta", dist.Normal(0, 100))
    sigma_alpha = numpyro.sample("sigma_alpha", flat_positive())
    sigma_beta = numpyro.sample("sigma_beta", flat_positive())
    sigma_y = numpyro.sample("sigma_y", flat_positive())
    with numpyro.plate("rat", n_rats):
        alpha = numpyro.sample("alpha", dist.Normal(mu_alpha, sigma_alpha))
        beta = numpyro.sample("beta", dist.Normal(mu_beta, sigma_beta))
    with numpyro.plate("weighing", len(y)):
        numpyro.sample("y", dist.Normal(alpha[rat] + beta[rat] * age, sigma_y), obs=y)


def rats_data(d: Data) -> Data:
    age = d["x"] - d["xbar"]
    return {"n_rats": d["N"], "rat": index(d["rat"]), "age": age, "y": d["y"]}


def _predator_prey(z: Array, t: Array, theta: Array) -> Array:
    growth, predation, death, conversion = theta
    return z * jnp.stack([growth - predation * z[1], conversion * z[0] - death])


def lotka_volterra(times: Array, y: Array) -> None:
    """Hare and lynx pelts around a predator-prey differential equation."""
    loc, scale = jnp.array([1, 0.05, 1, 0.05]), jnp.array([0.5, 0.05, 0.5, 0.05])
    theta = numpyro.sample("theta", dist.TruncatedNormal(loc, scale, low=0).to_event(1))
    with numpyro.plate("species", 2):
        z_init = numpyro.sample("z_init", dist.LogNormal(jnp.log(10), 1))
        sigma = numpyro.sample("sigma", dist.LogNormal(-1, 1))
    z = odeint(_predator_prey, z_init, times, theta, rtol=1e-6, atol=1e-6, mxstep=500)
    with numpyro.plate("year", len(times)):
        numpyro.sample("y", dist.LogNormal(jnp.log(z), sigma).to_event(1), obs=y)


def lotka_volterra_data(d: Data) -> Data:
    return {"times": np.append(0.0, d["ts"]), "y": np.vstack([d["y_init"], d["y"]])}
