"""Both forms of LDA, with and without batches, beside scikit-learn's default runs.

Run `python -m benchmarks.topics [fit ...]`; `--help` lists the corpus's sizes. Each fit
runs cold, in a process of its own, with no option set.
"""

import argparse
import subprocess
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from scipy import sparse
from sklearn.decomposition import LatentDirichletAllocation

import cvi
from benchmarks.minibatch import timed
from models import batched, lda

SIZES = {"documents": 20_000, "length": 50, "topics": 10, "words": 1000}
HELD_OUT = 2000
BATCH = 128  # scikit-learn's default.


def perplexity(topics: np.ndarray, words: np.ndarray) -> float:
    """Of the second half of each document, with its mixture fitted to the first."""
    topics = topics / topics.sum(axis=1, keepdims=True)
    seen, unseen = (topics.T[half] for half in np.array_split(words, 2, axis=1))
    theta = np.ones((len(words), 1, len(topics)))
    for _ in range(100):
        shares = theta * seen
        shares /= shares.sum(axis=2, keepdims=True)
        theta = lda.TOPIC_PRIOR + shares.sum(axis=1, keepdims=True)
    theta /= theta.sum(axis=2, keepdims=True)
    return float(np.exp(-np.mean(np.log(np.sum(theta * unseen, axis=2)))))


def by_cvi(model: Callable, *args: Any) -> np.ndarray:
    with warnings.catch_warnings(action="ignore"):
        fit = cvi.CVI(model, progress_bar=False).run(jax.random.key(0), *args)
    print(f"{fit.num_steps} steps, {fit.diagnostics.verdict}", end="; ")
    topics: Any = fit.marginal("phi")
    return np.asarray(topics.concentration)


def by_peer(method: str, counts: sparse.csr_array, topics: int) -> np.ndarray:
    peer = LatentDirichletAllocation(
        topics,
        doc_topic_prior=lda.TOPIC_PRIOR,
        topic_word_prior=lda.WORD_PRIOR,
        learning_method=method,
        random_state=0,
    )
    return peer.fit(counts).components_


def race(name: str, documents: int, length: int, topics: int, words: int) -> None:
    tokens, truth = lda.simulate_documents(documents + HELD_OUT, length, topics, words)
    tokens, held_out = tokens[:documents], tokens[documents:]
    counts = lda.count_words(tokens, words)
    fit = {
        "truth": lambda: truth,
        "tokens": partial(by_cvi, lda.lda, tokens, topics, words),
        "counts": partial(by_cvi, lda.bag_of_words, counts, topics),
        "batched_tokens": partial(by_cvi, batched.lda, tokens, topics, words, BATCH),
        "batched_counts": partial(by_cvi, batched.bag_of_words, counts, topics, BATCH),
        "sklearn_batch": partial(by_peer, "batch", sparse.csr_array(counts), topics),
        "sklearn_online": partial(by_peer, "online", sparse.csr_array(counts), topics),
    }[name]
    with timed(name):
        found = fit()
    print(f"  held-out perplexity {perplexity(found, held_out):.1f}", flush=True)


FITS = ["truth", "tokens", "counts", "batched_tokens", "batched_counts"]
FITS += ["sklearn_batch", "sklearn_online"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fits", nargs="*", default=FITS, help=", ".join(FITS))
    for size, default in SIZES.items():
        parser.add_argument(f"--{size}", type=int, default=default)
    sizes = vars(parser.parse_args())
    fits, options = sizes.pop("fits"), [f"--{k}={v}" for k, v in sizes.items()]
    if len(fits) == 1:
        race(*fits, **sizes)
    else:
        for name in fits:
            command = [sys.executable, "-m", "benchmarks.topics", name, *options]
            subprocess.run(command, check=True)
