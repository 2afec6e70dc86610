"""Choose a field's precision structure from the data: its pattern, then its basis."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from cvi import linalg
from cvi.blocks.conditional import Field
from cvi.devices.compile import jit
from cvi.devices.sharded import fetch
from cvi.graph.linearize.jacobian import TooLarge
from cvi.graph.model import Data, Factor
from cvi.linalg.dual import Dual
from cvi.linalg.interface import Term
from cvi.linalg.rebased import (
    Basis,
    Rebased,
    is_ill_conditioned,
    orthogonalise,
    projected,
)
from cvi.linalg.rows import SummedRows
from cvi.linalg.updated import Updated, is_wide

LOPSIDED = 1e7  # A condition number of the precision.
MAX_MIXED = 5_000_000  # The entries of a sparse design that may be made dense.


@dataclass(frozen=True, eq=False)
class StructureFinder:
    """Looks at the design where every unknown is one."""

    field: Field

    def __call__(self, data: Data) -> linalg.Structure | None:
        """None if every structure is too costly."""
        try:
            terms = jax.eval_shape(self.design, data)
        except TooLarge:
            return None
        columns = self.columns([term for term in terms if not is_wide(term[0])])
        indices, gram = fetch(self.survey(data, self.directions(columns)))
        patterns = [
            linalg.Pattern(rows.columns, index, not factor.observed, rows.bundled)
            for (rows, _), index, factor in zip(
                terms, indices, self.factors, strict=False
            )
        ]
        structure = linalg.choose_structure(patterns, self.field.packing.size)
        if structure is None or isinstance(structure, Dual):
            return structure
        if isinstance(structure, Updated):
            inner = self.rebase(data, structure.inner, columns, gram)
            return replace(structure, inner=inner)
        if columns != (columns := self.columns(terms)):
            gram = fetch(self.survey(data, self.directions(columns))[1])
        return self.rebase(data, structure, columns, gram)

    def rebase(
        self,
        data: Data,
        structure: linalg.Structure,
        columns: tuple[int, ...],
        gram: np.ndarray,
    ) -> linalg.Structure:
        """Orthogonalise these columns, if their `gram` shows that they need it."""
        if isinstance(structure, Dual) or not is_ill_conditioned(gram, len(columns)):
            return structure
        vectors = self.directions(columns)
        better = orthogonalise(lambda v: fetch(self.survey(data, v)[1]), vectors)
        if better is None:
            return structure
        return Rebased(Basis(better[:, -len(columns) :], columns), structure)

    def is_lopsided(self, data: Data) -> bool:
        """Whether columns are nearly collinear, or on scales thousands apart."""
        try:
            terms = jax.eval_shape(self.design, data)
        except TooLarge:
            return False
        columns = self.columns([term for term in terms if not is_wide(term[0])])
        gram = fetch(self.survey(data, self.directions(columns))[1])
        known = gram.size and np.isfinite(gram).all()
        return bool(known and np.linalg.cond(gram) > LOPSIDED)

    @property
    def factors(self) -> list[Factor]:
        return [*self.field.gaussian, *(x.factor for x in self.field.likelihoods)]

    @property
    def small(self) -> bool:
        return self.field.packing.size <= linalg.SMALL

    def columns(self, terms: Sequence[Term]) -> tuple[int, ...]:
        """Those that a new basis may mix: the dense ones, or all of a small design."""
        size, rows = self.field.packing.size, sum(len(a.index) for a, _ in terms)
        if self.small and size * rows <= MAX_MIXED:
            return tuple(range(size))
        return tuple(sorted({column for a, _ in terms for column in a.columns}))

    def directions(self, columns: tuple[int, ...]) -> np.ndarray:
        """Each latent's level, which can act as an intercept; then `columns`."""
        packing = self.field.packing
        places = [
            np.setdiff1d(x, columns)
            for x in packing.unpack(np.arange(packing.size)).values()
        ]
        places = [*filter(len, places), *columns] if columns else []
        vectors = np.zeros((packing.size, len(places)), jnp.result_type(float))
        for place, vector in zip(places, vectors.T, strict=True):
            vector[place] = 1
        return vectors

    @cached_property
    def design(self) -> Callable[[Data], list[Term]]:
        """Each factor's rows and their weights."""
        field, nodes = self.field, self.field.model.unknowns

        def design(data: Data) -> list[Term]:
            ones = jax.tree.map(lambda x: np.ones(x.shape, x.aval.dtype), nodes)
            weights = [field.precision_of(f, data, ones) for f in field.gaussian]
            weights += [x.weights(data, ones) for x in field.likelihoods]
            maps = field.affine_maps(data, ones)
            rows = (
                a.rows.short if isinstance(a.rows, SummedRows) else a.rows for a in maps
            )
            return list(zip(rows, weights, strict=True))

        return jax.jit(design)

    @cached_property
    def survey(self) -> Callable[[Data, np.ndarray], tuple[list[Any], Any]]:
        """The sparse indices, and the precision along some vectors."""

        def survey(data: Data, vectors: Array) -> tuple[list[Any], Any]:
            terms = self.design(data)
            pairs = zip(terms, self.factors, strict=True)
            steady = [
                term for term, factor in pairs if not self.is_kernel(term, factor)
            ]
            return [rows.index for rows, _ in terms], projected(steady, vectors)

        return jit(survey, 1)

    def is_kernel(self, term: Term, factor: Factor) -> bool:
        """Whether a dense prior changes with other unknowns: no basis suits it."""
        if factor.observed or not term[0].columns or not factor.event_shape:
            return False
        return not factor.log_prob.unknowns <= set(self.field.packing.names)
