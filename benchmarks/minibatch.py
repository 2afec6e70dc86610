"""Fits by batches, beside the fit of all rows and scikit-learn's online LDA.

Run `python -m benchmarks.minibatch [logistic] [lda]`. Times include compilation.
"""

import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from scipy import sparse
from sklearn.decomposition import LatentDirichletAllocation

import cvi
from models import batched, large
from models.lda import TOPIC_PRIOR, WORD_PRIOR, simulate_documents

DOCUMENTS, HELD_OUT, LENGTH, TOPICS, WORDS = 20_000, 2000, 50, 10, 1000
BATCH, DEFAULT_PASSES = 128, 10  # scikit-learn's defaults.
PASSES = 3


@contextmanager
def timed(name: str) -> Iterator[None]:
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"{name}: {wall:.1f} s, {cpu:.1f} s of CPU", flush=True)


def logistic() -> None:
    data, moments = large.logistic_data()[0], []
    for batch in (2000, None):
        with timed(f"logistic, batch={batch}"):
            engine = cvi.CVI(batched.logistic, progress_bar=False)
            fit = engine.run(jax.random.key(0), **data, batch=batch)
        print(f"  {len(fit.elbo_trace)} passes; {fit.diagnostics.verdict}")
        draws = fit.sample(jax.random.key(1), 20_000)["w"]
        moments.append((np.mean(draws, axis=0), np.std(draws, axis=0)))
    (mean, sd), (full_mean, full_sd) = moments
    print(f"worst mean: {np.max(np.abs(mean - full_mean) / full_sd):.3f} sd")
    print(f"worst sd: {np.max(np.abs(sd / full_sd - 1)):.1%}")


def perplexity(topics: np.ndarray, words: np.ndarray) -> float:
    """Of the second half of each document, with its mixture fitted to the first."""
    topics = topics / topics.sum(axis=1, keepdims=True)
    seen, unseen = (topics.T[half] for half in np.array_split(words, 2, axis=1))
    theta = np.ones((len(words), 1, len(topics)))
    for _ in range(100):
        shares = theta * seen
        shares /= shares.sum(axis=2, keepdims=True)
        theta = TOPIC_PRIOR + shares.sum(axis=1, keepdims=True)
    theta /= theta.sum(axis=2, keepdims=True)
    return float(np.exp(-np.mean(np.log(np.sum(theta * unseen, axis=2)))))


def lda() -> None:
    words, truth = simulate_documents(DOCUMENTS + HELD_OUT, LENGTH, TOPICS, WORDS)
    words, held_out = words[:DOCUMENTS], words[DOCUMENTS:]
    print(f"perplexity of the true topics: {perplexity(truth, held_out):.1f}")

    engine = cvi.CVI(batched.lda, num_starts=1, max_steps=PASSES, progress_bar=False)
    with timed("LDA, CVI"), warnings.catch_warnings(action="ignore"):
        fit = engine.run(jax.random.key(0), words, TOPICS, WORDS, BATCH)
    topics: Any = fit.marginal("phi")
    print(f"  perplexity {perplexity(np.asarray(topics.mean), held_out):.1f}")
    print(f"  {len(fit.elbo_trace)} passes; {fit.diagnostics}")

    places = np.repeat(np.arange(DOCUMENTS), LENGTH), words.ravel()
    counts = sparse.csr_array((np.ones(words.size), places), (DOCUMENTS, WORDS))
    for passes in (PASSES, DEFAULT_PASSES):
        online = online_lda(passes)
        with timed(f"LDA, scikit-learn, {passes} passes"):
            online.fit(counts)
        print(f"  perplexity {perplexity(online.components_, held_out):.1f}")


def online_lda(passes: int) -> LatentDirichletAllocation:
    return LatentDirichletAllocation(
        TOPICS,
        doc_topic_prior=TOPIC_PRIOR,
        topic_word_prior=WORD_PRIOR,
        learning_method="online",
        max_iter=passes,
        batch_size=BATCH,
        random_state=0,
    )


if __name__ == "__main__":
    for case in (logistic, lda):
        if case.__name__ in sys.argv[1:] or not sys.argv[1:]:
            case()
