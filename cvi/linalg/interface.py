"""What every precision structure offers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import jax

from cvi.linalg.rows import Rows

Term = tuple[Rows, jax.Array]
ScaledTerm = tuple[Rows, jax.Array, jax.Array | None]  # Last, a scale for each column.


class PrecisionFactor(ABC):
    """A factorised precision P: a registered dataclass of arrays.

    Results are NaN if P is not positive definite, is singular to rounding or has
    a nonzero entry outside its structure.
    """

    @property
    @abstractmethod
    def noise_size(self) -> int:
        """The length of the noise that `correlate` takes."""

    @abstractmethod
    def solve(self, b: jax.Array) -> jax.Array:
        """P⁻¹ b for a vector b."""

    @abstractmethod
    def log_det(self) -> jax.Array:
        """log det P."""

    @abstractmethod
    def variances(self, rows: Rows) -> jax.Array:
        """diag(A P⁻¹ Aᵀ), or its k × k blocks, for an A among the terms."""

    @abstractmethod
    def correlate(self, noise: jax.Array) -> jax.Array:
        """Map standard normal noise linearly to a draw from N(0, P⁻¹)."""


class Structure(ABC):
    """A sparsity pattern: a pytree of index arrays whose sizes are static."""

    refinements = 0  # The steps of iterative refinement that a solve needs.
    # If not, its factors are those of a nearby matrix, and q is never the posterior.
    lossless = True
    on_host = False  # Whether the host factorises it, outside compiled programs.

    @property
    @abstractmethod
    def description(self) -> str:
        """A few words for the plan table."""

    @property
    @abstractmethod
    def cost(self) -> float:
        """Rough flops of one factorisation and its variances."""

    @abstractmethod
    def factor(self, terms: Sequence[Term]) -> PrecisionFactor:
        """Factorise P = Σ Aᵀ diag(w) A; each w is a scalar or one per row."""

    def factor_scaled(self, terms: Sequence[ScaledTerm]) -> PrecisionFactor:
        """The same for A diag(s). Some structures apply s after summing the rows."""
        return self.factor([(a if s is None else a.scaled(s), w) for a, w, s in terms])

    @property
    def differentiable(self) -> bool:
        """Whether `correlate` is, in the precision as in the noise."""
        return not self.on_host

    @property
    def has_scalar_groups(self) -> bool:
        """Whether `groups` gives blocks of one latent each."""
        return False

    def groups(self, rows: Rows) -> tuple[jax.Array, jax.Array, int] | None:
        """Each row's core block, its sign there, and the number of groups.

        The sign is that of the row's largest coefficient in the block. The count
        includes a last group for rows that touch no block. The result is None
        unless the core is block-diagonal.
        """
        return None


class Wrapper(Structure):
    """A structure around another, whose qualities it has."""

    inner: Structure

    @property
    def lossless(self) -> bool:
        return self.inner.lossless

    @property
    def on_host(self) -> bool:
        return self.inner.on_host

    @property
    def has_scalar_groups(self) -> bool:
        return self.inner.has_scalar_groups
