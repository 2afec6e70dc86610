"""Topic models' messages, against responsibilities written out in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpyro import handlers, plate, sample
from scipy import special

from cvi.graph.read.reader import read
from cvi.infer.program import prepare
from cvi.messages.counts import nonzero_entries
from cvi.plan.choose import Choices
from models import lda

D, L, K, V = 16, 4, 3, 20
WORDS = lda.simulate_documents(D, L, K, V)[0]
COUNTS, DOCUMENT = lda.count_words(WORDS, V), np.repeat(np.arange(D), L)
KEPT = np.arange(L) < np.arange(D)[:, None] % L + 1
RNG = np.random.default_rng(0)
THETA, PHI = RNG.gamma(1, size=(D, K)) + 0.1, RNG.gamma(1, size=(K, V)) + 0.1
FAMILIES = Choices(groups=(("theta",), ("phi",)), folds=True)
slow = pytest.mark.slow


def mean_logs(alpha):
    return special.digamma(alpha) - special.digamma(alpha.sum(-1, keepdims=True))


def latents():
    phi = sample("phi", dist.Dirichlet(jnp.ones((K, V))).to_event(1))
    return sample("theta", dist.Dirichlet(jnp.ones((D, K))).to_event(1)), phi


def counted(probs, counts=COUNTS):
    def model():
        p = probs(*latents())
        sample("y", dist.Multinomial(counts.sum(-1), p), obs=counts)

    return model


def tokens(probs, words=WORDS):
    return lambda: sample("y", dist.Categorical(probs(*latents())), obs=words)


def labelled(label=lambda x: x, word=lambda x: x):
    def model():
        theta, phi = latents()
        with plate("documents", D, dim=-2), plate("positions", L):
            z = label(lambda: sample("z", dist.Categorical(theta[:, None])))()
            word(lambda: sample("y", dist.Categorical(phi[z]), obs=WORDS))()

    return model


def masked(site):
    return handlers.mask(site, KEPT)


def planned(model):
    program, inputs = prepare(read(model, (), {}), FAMILIES)
    blocks = {block.latent: block for block in program.plan.family_blocks}
    return next(x for x in blocks["phi"].terms if x.factor.name == "y"), inputs


def value_and_messages(term, data, layout, logs=None):
    logs = logs or {"theta": mean_logs(THETA), "phi": mean_logs(PHI)}

    def expected(m):
        return term(data, {}, {name: (x, x) for name, x in m.items()}, layout)

    options = {"xla_backend_optimization_level": 0}
    return jax.jit(jax.value_and_grad(expected), compiler_options=options)(logs)


def assert_responsibilities(model, counts=COUNTS):
    """Also without the list of entries, as in stock SVI."""
    term, (data, layout) = planned(model)
    logs = mean_logs(THETA)[:, :, None] + mean_logs(PHI)
    shares = counts[:, None] * special.softmax(logs, 1)
    bound = np.sum(counts * special.logsumexp(logs, 1))
    if term.factor.kind is dist.MultinomialProbs:
        bound += special.gammaln(counts.sum(1) + 1).sum()
        bound -= special.gammaln(counts + 1).sum()
    for listed in (layout, {}) if layout[term.key] else (layout,):
        value, messages = value_and_messages(term, data, listed)
        np.testing.assert_allclose(value, bound)
        np.testing.assert_allclose(messages["theta"], shares.sum(2), atol=1e-12)
        np.testing.assert_allclose(messages["phi"], shares.sum(0), atol=1e-12)


def renormalised(theta, phi):
    p = theta @ phi
    return p / p.sum(-1, keepdims=True)


SPELLINGS = {
    "matmul": counted(jnp.matmul),
    "flat_tokens": tokens(lambda t, p: (t @ p)[DOCUMENT], WORDS.ravel()),
    "labels": labelled(),
}
MORE_SPELLINGS = {
    "einsum": counted(lambda t, p: jnp.einsum("kv,dk->dv", p, t)),
    "transposes": counted(lambda t, p: jnp.dot(p.T, t.T).T),
    "product": counted(lambda t, p: (t[..., None] * p).sum(-2)),
    "vmap": counted(lambda t, p: jax.vmap(lambda row: row @ p)(t)),
    "loop": counted(lambda t, p: sum(t[:, k, None] * p[k] for k in range(K))),
    "renormalised": counted(renormalised),
    "clipped": counted(lambda t, p: jnp.clip(t @ p, 1e-30)),
    "tokens": tokens(lambda t, p: (t @ p)[:, None]),
    "tokens_by_column": tokens(jnp.matmul, WORDS.T),
    "gathered_first": tokens(lambda t, p: t[DOCUMENT] @ p, WORDS.ravel()),
}


@pytest.mark.parametrize(
    "name", [*SPELLINGS, *(pytest.param(x, marks=slow) for x in MORE_SPELLINGS)]
)
def test_every_spelling_sends_the_responsibilities(x64, name):
    assert_responsibilities((SPELLINGS | MORE_SPELLINGS)[name])


@slow
def test_counts_with_few_zeros(x64):
    counts = np.random.default_rng(0).poisson(2, (D, V))
    assert_responsibilities(counted(jnp.matmul, counts), counts)


@slow
@pytest.mark.parametrize("label", [masked, lambda x: x], ids=["both", "word"])
def test_padding_counts_for_nothing(x64, label):
    counts = np.einsum("dl,dlv->dv", KEPT, np.eye(V)[WORDS])
    assert_responsibilities(labelled(label, masked), counts)


@slow
@pytest.mark.parametrize("site", ["label", "word"])
def test_tempered_labels_stay_in_the_sweep(x64, site):
    model = labelled(**{site: lambda x: handlers.scale(x, 0.5)})
    assert not planned(model)[0].bound


@slow
def test_a_background_is_one_more_topic(x64):
    term, inputs = planned(counted(lambda t, p: 0.9 * (t @ p) + 0.1 / V))
    parts = 0.9 * np.exp(mean_logs(THETA)[:, :, None] + mean_logs(PHI))
    shares = COUNTS[:, None] * parts / (parts.sum(1, keepdims=True) + 0.1 / V)
    messages = value_and_messages(term, *inputs)[1]
    np.testing.assert_allclose(messages["phi"], shares.sum(0), atol=1e-12)


@slow
@pytest.mark.parametrize(
    "probs",
    [
        lambda t, p: (1 - t @ p) / (V - 1),
        lambda t, p: (t @ p) ** 2 / ((t @ p) ** 2).sum(-1, keepdims=True),
        lambda t, p: (t @ p) / (t @ p).sum(0, keepdims=True),
    ],
    ids=["difference", "squares", "other_axis"],
)
def test_what_has_no_bound_goes_by_draws(x64, probs):
    assert planned(counted(probs))[0].sampled


def test_a_word_of_no_topic_does_not_underflow(x64):
    term, inputs = planned(SPELLINGS["matmul"])
    logs = {"theta": mean_logs(THETA), "phi": mean_logs(np.full((K, V), 1e-4))}
    value, messages = value_and_messages(term, *inputs, logs)
    assert np.isfinite(value)
    np.testing.assert_allclose(messages["phi"].sum(0), COUNTS.sum(0))


@given(arrays(int, array_shapes(max_dims=3), elements=st.integers(0, 2)))
def test_the_listed_entries_add_up_to_the_array(x):
    index, values = nonzero_entries(x)
    found = np.sum(values[..., None] * np.eye(x.shape[-1])[index], -2)
    np.testing.assert_array_equal(found, x)
