"""Topic models in both forms, with and without batches, and with no option set."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import plate, sample
from numpyro.infer import SVI, Trace_ELBO
from scipy import sparse, special

import cvi
from cvi.blocks.topics import find_topics
from models import batched, lda

KEY, TOPICS, VOCABULARY = jax.random.key(0), 6, 200
WORDS, TRUTH = lda.simulate_documents(1000, 40, TOPICS, VOCABULARY)
COUNTS = lda.count_words(WORDS, VOCABULARY)


def worst_topic(found):
    """In total variation. Two of the true topics are 0.8 apart."""
    found = np.asarray(found / found.sum(1, keepdims=True))
    return np.abs(found[:, None] - TRUTH).sum(2).min(0).max() / 2


def run(model, *args):
    with pytest.warns(UserWarning, match="too large to correct.*sds.*too narrow"):
        fit = cvi.CVI(model, progress_bar=False).run(KEY, *args)
    assert fit.converged and fit.diagnostics.verdict == "doubtful"
    assert fit.num_steps < 30 and worst_topic(fit.marginal("phi").mean) < 0.1
    return fit


@pytest.mark.parametrize("seed", range(3))
def test_singular_vectors_find_every_topic(seed):
    rng = np.random.default_rng(seed)
    assert worst_topic(find_topics(sparse.csr_array(COUNTS), TOPICS, rng)) < 0.2


@pytest.mark.slow
def test_few_small_topics_get_closed_forms_too():
    words = lda.simulate_documents(60, 10, 3, 20)[0]
    tokens = cvi.explain(lda.lda, words, 3, 20)
    counts = cvi.explain(lda.bag_of_words, lda.count_words(words, 20), 3)
    assert {row.method for row in (tokens + counts).factors} == {"closed form"}


@pytest.mark.slow
def test_labels_come_back_at_their_optimum():
    fit = run(lda.lda, WORDS, TOPICS, VOCABULARY)
    theta, phi = (
        special.digamma(x) - special.digamma(x.sum(-1, keepdims=True))
        for x in (np.asarray(fit.marginal(n).concentration) for n in ("theta", "phi"))
    )
    found = special.softmax(np.asarray(fit.marginal("z").logits), -1)
    expected = special.softmax(theta + phi.T[WORDS], -1)
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.slow
def test_a_bag_of_words_stops_by_itself_on_batches():
    fit = run(batched.bag_of_words, COUNTS, TOPICS, 128)
    assert "Each step reads 128" in str(fit.plan)
    assert {row.method for row in fit.plan.factors} == {"closed form"}


@pytest.mark.slow
def test_documents_are_found_in_a_long_table():
    def model(document, word):
        with plate("topics", TOPICS):
            phi = sample("phi", dist.Dirichlet(jnp.full(VOCABULARY, lda.WORD_PRIOR)))
        with plate("documents", len(WORDS)):
            theta = sample("theta", dist.Dirichlet(jnp.full(TOPICS, lda.TOPIC_PRIOR)))
        with plate("tokens", len(word)):
            z = sample("z", dist.Categorical(theta[document]))
            sample("word", dist.Categorical(phi[z]), obs=word)

    order = np.random.default_rng(0).permutation(WORDS.size)
    run(model, order // WORDS.shape[1], WORDS.ravel()[order])


@pytest.mark.slow
def test_a_bag_of_words_fits_in_stock_svi():
    words, truth = lda.simulate_documents(1000, 30, 3, 40)
    guide = cvi.AutoCVI(batched.bag_of_words)
    svi = SVI(batched.bag_of_words, guide, cvi.NaturalGradient(), Trace_ELBO())
    args = jnp.asarray(lda.count_words(words, 40)), 3, 100
    params = svi.run(KEY, 300, *args, progress_bar=False).params
    found = np.asarray(guide.sample_posterior(KEY, params)["phi"])
    assert np.abs(found[:, None] - truth).sum(2).min(0).max() < 0.2
