"""Latent Dirichlet allocation (Blei, Ng and Jordan, 2003)."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import plate, sample

TOPIC_PRIOR, WORD_PRIOR = 0.3, 0.1


def lda(words: np.ndarray, num_topics: int, num_words: int) -> None:
    """`words` has a row of word numbers for each document."""
    with plate("topics", num_topics):
        phi = jnp.asarray(
            sample("phi", dist.Dirichlet(jnp.full(num_words, WORD_PRIOR)))
        )
    with plate("documents", words.shape[0], dim=-2):
        theta = sample("theta", dist.Dirichlet(jnp.full(num_topics, TOPIC_PRIOR)))
        with plate("positions", words.shape[1], dim=-1):
            z = sample("z", dist.Categorical(theta))
            sample("words", dist.Categorical(phi[z]), obs=words)


def bag_of_words(counts: np.ndarray, num_topics: int) -> None:
    """The same model with its labels summed out; `counts` is documents by words."""
    with plate("topics", num_topics):
        phi = sample("phi", dist.Dirichlet(jnp.full(counts.shape[1], WORD_PRIOR)))
    with plate("documents", len(counts)):
        theta = sample("theta", dist.Dirichlet(jnp.full(num_topics, TOPIC_PRIOR)))
        probs = jnp.matmul(theta, phi)
        sample("counts", dist.Multinomial(counts.sum(1), probs), obs=counts)


def count_words(words: np.ndarray, num_words: int) -> np.ndarray:
    return np.stack([np.bincount(row, minlength=num_words) for row in words])


def simulate_documents(
    documents: int, length: int, num_topics: int, num_words: int, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Return the words and the topics that they were drawn from."""
    rng = np.random.default_rng(seed)
    phi = rng.dirichlet(np.full(num_words, WORD_PRIOR), num_topics)
    theta = rng.dirichlet(np.full(num_topics, TOPIC_PRIOR), documents)
    return np.stack([rng.choice(num_words, length, p=row @ phi) for row in theta]), phi
