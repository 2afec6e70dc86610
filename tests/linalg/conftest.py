"""Sparsity patterns of typical models, and random terms that fill them."""

import numpy as np
import pytest

from cvi.linalg import Pattern, Rows


def prior(*columns):
    return Pattern((), np.stack(np.broadcast_arrays(*columns), axis=1), True)


def likelihood(*columns, dense=()):
    return Pattern(tuple(dense), prior(*columns).index, False)


def regression(rows, size):
    return Pattern(tuple(range(size)), np.zeros((rows, 0), int), False)


def draw(rows, low, high):
    return np.random.default_rng(high).integers(low, high, rows)


def lagged(latents, lags):
    """A prior on each latent given the ones before it."""
    padded = np.concatenate([np.full(lags, -1), latents])
    return prior(*(padded[lag : lag + len(latents)] for lag in range(lags + 1)))


class Models:
    """Each method returns the patterns of a model's terms and its number of latents."""

    @staticmethod
    def logistic(rows, size):
        return [prior(np.arange(size)), regression(rows, size)], size

    @staticmethod
    def radon(groups):
        a, county = 2 + np.arange(groups), draw(10 * groups, 2, 2 + groups)
        means = [prior(np.arange(2)), prior(a, 0), prior(a + groups, 1)]
        return [*means, likelihood(county, county + groups)], 2 + 2 * groups

    @staticmethod
    def glmm(rows, groups, fixed):
        size = groups + fixed
        data = likelihood(draw(rows, 0, groups), dense=range(groups, size))
        return [prior(np.arange(size)), data], size

    @staticmethod
    def chain(steps):
        time = np.arange(steps)
        data = likelihood(time, dense=[steps])
        return [lagged(time, 1), prior([steps]), data], steps + 1

    @staticmethod
    def crossed(rows, *levels):
        edges = 1 + np.cumsum([0, *levels])
        groups = [draw(rows, edges[i], edges[i + 1]) for i in range(len(levels))]
        size = int(edges[-1])
        return [prior(np.arange(size)), likelihood(*groups, dense=[0])], size

    @staticmethod
    def nested(schools, classes):
        size = schools * (1 + classes)
        room = np.arange(schools, size)
        return [prior(np.arange(size)), likelihood(room, room % schools)], size

    @staticmethod
    def autoregressions(chains, steps, lags):
        size = chains * steps
        latents = np.random.default_rng(0).permutation(size).reshape(chains, steps)
        index = np.concatenate([lagged(chain, lags).index for chain in latents])
        return [Pattern((), index, True), likelihood(np.arange(size))], size

    @staticmethod
    def state_space(steps, dimension):
        """Each coordinate of the state is a site of its own."""
        state = np.arange(steps * dimension).reshape(dimension, steps)
        before = np.pad(state[:, :-1], ((0, 0), (1, 0)), constant_values=-1)
        rows = np.concatenate([prior(*before, *state[::-1]).index] * dimension)
        return [Pattern((), rows, True), likelihood(*state)], state.size

    @staticmethod
    def unequal(repeats, largest):
        widths = np.tile(np.arange(1, largest + 1), repeats)
        size, offset = int(widths.sum()), np.arange(largest)
        index = (np.cumsum(widths) - widths)[:, None] + offset
        index = np.where(offset < widths[:, None], index, -1)
        return [prior(np.arange(size)), likelihood(*index.T)], size

    @staticmethod
    def car(height, width):
        size = height * width
        grid = np.random.default_rng(0).permutation(size).reshape(height, width)
        down = prior(grid[1:].ravel(), grid[:-1].ravel())
        across = prior(grid[:, 1:].ravel(), grid[:, :-1].ravel())
        return [down, across, likelihood(np.arange(size), size)], size + 1

    @staticmethod
    def fill(patterns, size):
        """Random rows and positive weights: scalars for priors, else one per row."""
        rng, terms = np.random.default_rng(1), []
        for columns, index, is_prior, _ in patterns:
            value = rng.uniform(0.5, 1, index.shape) * rng.choice([-1, 1], index.shape)
            dense = rng.normal(size=(len(index), len(columns)))
            rows = Rows(dense, columns, index, value * (index >= 0), size)
            terms.append((rows, rng.uniform(1, 2, () if is_prior else len(index))))
        return terms

    @staticmethod
    def matrix(rows):
        """The dense matrix, by NumPy alone."""
        matrix = np.zeros((len(rows.index), rows.size))
        matrix[:, list(rows.columns)] = rows.dense
        np.add.at(matrix, (np.arange(len(matrix))[:, None], rows.index), rows.value)
        return matrix


@pytest.fixture(scope="session")
def models():
    return Models
