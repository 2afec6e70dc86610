"""Cluster the iris flowers with a Gaussian mixture.

The label `z` needs no enumeration markup. Needs scikit-learn, for the data.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from sklearn.datasets import load_iris

import cvi


def mixture(x: np.ndarray, num_components: int) -> None:
    size = x.shape[1]
    weights = numpyro.sample("weights", dist.Dirichlet(jnp.ones(num_components)))
    with numpyro.plate("components", num_components):
        mu = numpyro.sample("mu", dist.Normal(jnp.zeros(size), 10.0).to_event(1))
        precision = numpyro.sample(
            "precision", dist.Wishart(size + 2.0, 3 * jnp.eye(size))
        )
    with numpyro.plate("flowers", len(x)):
        z = numpyro.sample("z", dist.Categorical(weights))
        component = dist.MultivariateNormal(mu[z], precision_matrix=precision[z])
        numpyro.sample("x", component, obs=x)


iris = load_iris()
# Any permutation of the components fits equally well, and the fit keeps one.
fit = cvi.CVI(mixture).run(jax.random.key(0), iris.data, 3)
print(fit.plan, fit, sep="\n\n", end="\n\n")

labels = np.asarray(fit.marginal("z").logits).argmax(axis=1)
for species, name in enumerate(iris.target_names):
    counts = np.bincount(labels[iris.target == species], minlength=3)
    print(f"{name:>10} by component: {counts}")
