"""Start the topics of a topic model from the singular vectors of its counts.

They span the topics, and the rotation that makes them sparsest finds each one (Rohe and
Zeng, 2023). Random starts nearly always merge some topics and split others.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from scipy import sparse

from cvi import families
from cvi.blocks.block import Block, Inputs, Q
from cvi.blocks.family import FamilyBlock
from cvi.devices.compile import jit
from cvi.graph import host
from cvi.graph.model import Data, Model, Values, per_model
from cvi.messages.beliefs import Belief
from cvi.messages.counts import Counts
from cvi.messages.covariances import Expectation

# For a randomised SVD (Halko, Martinsson and Tropp, 2011), and for varimax after it.
SPARE_VECTORS, POWER_STEPS, ROTATIONS = 10, 8, 50
COMMON = 0.02  # The share of all words in each topic's start, so none is locked out.


def start_topics(
    blocks: Sequence[Block], inputs: Inputs, rng: np.random.Generator
) -> Q:
    """The η of each block of topics, where there are documents enough to tell them."""
    q = {}
    for block in (x for x in blocks if isinstance(x, FamilyBlock)):
        if (term := counted_in(block)) and term.key in inputs.layout:
            counts = count_matrix(term, block.latent, inputs, rng)
            number = math.prod(block.form.batch_shape)
            if counts.shape[0] > number and counts.nnz:
                topics = find_topics(counts, number, rng)
                eta = counts.sum(0) * topics / np.maximum(topics.sum(0), 1e-300)
                q[block.name] = eta.reshape(block.form.eta_shape)
    return q


def counted_in(block: FamilyBlock) -> Counts | None:
    """The term, if any, over whose outcomes a block holds a few distributions."""
    form = block.form
    lengths = [length for length in form.batch_shape if length > 1]
    for term in (x for x in block.terms if isinstance(x, Counts)):
        factors = filter(None, (term.factor, term.label))
        fixed = all(x.log_prob.unknowns.isdisjoint(term.model.params) for x in factors)
        few = len(lengths) == 1 and lengths[0] < term.outcomes
        if fixed and few and form.family == families.Dirichlet(term.outcomes):
            return term
    return None


def count_matrix(
    term: Counts, topics: str, inputs: Inputs, rng: np.random.Generator
) -> sparse.csr_array:
    """Documents by outcomes."""
    factor, shape = term.factor, term.factor.log_prob.shape
    known = term.model.known(inputs.data, {})
    if factor.kind is dist.CategoricalProbs:
        index, counts = host.compute([factor.value], known)[0][..., None], 1.0
        documents = documents_of(term, topics, inputs.data, rng)
    else:
        index, counts, _ = jax.device_get(inputs.layout[term.key])
        index = np.arange(term.outcomes) if index is None else index
        documents = np.arange(math.prod(shape)).reshape(shape)
    if factor.weight is not None and not factor.weight.unknowns:
        counts = counts * host.compute([factor.weight], known)[0][..., None]
    rows, index, counts = np.broadcast_arrays(documents[..., None], index, counts)
    seen, size = counts > 0, (rows.max() + 1, term.outcomes)
    return sparse.csr_array((counts[seen], (rows[seen], index[seen].astype(int))), size)


def documents_of(
    term: Counts, topics: str, data: Data, rng: np.random.Generator
) -> np.ndarray:
    """Number the rows that read the same latents, however the model indexes them.

    With all topics alike, and the rest at random, only those give one probability.
    """
    moments = {
        name: rng.uniform(size=form.eta_shape) * (name != topics)
        for name, form in term.forms.items()
    }
    marks = np.asarray(first_outcome(term.model, term)(data, moments))[..., 0]
    return np.unique(marks.round(10), return_inverse=True)[1].reshape(marks.shape)


@per_model
def first_outcome(model: Model, term: Counts) -> jax.stages.Wrapped:
    def probability(data: Data, moments: Values) -> Array:
        beliefs = {n: Belief(term.forms[n], m, m) for n, m in moments.items()}
        e = Expectation(model.known(data, {}), beliefs)
        return term.probabilities(e, jnp.zeros(1, int))

    return jit(probability, 0)


def find_topics(
    counts: sparse.csr_array, number: int, rng: np.random.Generator
) -> np.ndarray:
    """Scaled by the roots of its margins, a matrix of counts has even noise."""
    lengths, totals = counts.sum(1), counts.sum(0)
    scaled = sparse.diags_array((lengths + lengths.mean()) ** -0.5) @ counts
    scaled = scaled @ sparse.diags_array(np.maximum(totals, 1) ** -0.5)
    vectors = varimax(right_vectors(scaled, number, rng), rng)
    topics = np.maximum(vectors.T, 0) * np.sqrt(totals)
    topics /= np.maximum(topics.sum(1, keepdims=True), 1e-300)
    return topics + COMMON * totals / totals.sum()


def right_vectors(
    matrix: sparse.csr_array, number: int, rng: np.random.Generator
) -> np.ndarray:
    """The leading right singular vectors, as columns."""
    basis = rng.normal(size=(matrix.shape[1], number + SPARE_VECTORS))
    for _ in range(POWER_STEPS):
        basis = np.linalg.qr(matrix.T @ (matrix @ basis))[0]
    image = matrix @ basis
    return basis @ np.linalg.eigh(image.T @ image)[1][:, -number:]


def varimax(vectors: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Rotate columns so that their squares vary most, and turn their tails upwards."""
    x = vectors @ np.linalg.qr(rng.normal(size=(vectors.shape[1],) * 2))[0]
    for _ in range(ROTATIONS):
        u, _, v = np.linalg.svd(x.T @ (x * (x * x - np.mean(x * x, 0))))
        x = x @ (u @ v)
    return x * np.where(np.sum(x * x * x, 0) < 0, -1, 1)
