"""Models that subsample their rows; `batch=None` takes them all."""

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro import plate, sample

from models.lda import TOPIC_PRIOR, WORD_PRIOR


def logistic(x: Array, y: Array, batch: int | None = None) -> None:
    """`large.logistic`."""
    w = sample("w", dist.Normal(0, 5).expand([x.shape[1]]).to_event(1))
    with plate("row", len(y), batch) as rows:
        sample("y", dist.Bernoulli(logits=x[rows] @ w), obs=y[rows])


def lda(
    words: Array, num_topics: int, num_words: int, batch: int | None = None
) -> None:
    """`lda.lda`."""
    with plate("topics", num_topics):
        phi = jnp.asarray(
            sample("phi", dist.Dirichlet(jnp.full(num_words, WORD_PRIOR)))
        )
    with plate("documents", len(words), batch, dim=-2) as rows:
        theta = sample("theta", dist.Dirichlet(jnp.full(num_topics, TOPIC_PRIOR)))
        with plate("positions", words.shape[1], dim=-1):
            z = sample("z", dist.Categorical(theta))
            sample("words", dist.Categorical(phi[z]), obs=words[rows])


def bag_of_words(counts: Array, num_topics: int, batch: int | None = None) -> None:
    """`lda.bag_of_words`."""
    with plate("topics", num_topics):
        phi = sample("phi", dist.Dirichlet(jnp.full(counts.shape[1], WORD_PRIOR)))
    with plate("documents", len(counts), batch) as rows:
        theta = sample("theta", dist.Dirichlet(jnp.full(num_topics, TOPIC_PRIOR)))
        seen, probs = counts[rows], jnp.matmul(theta, phi)
        sample("counts", dist.Multinomial(seen.sum(1), probs), obs=seen)
