"""The two information matrices, and the indicators of their difference that `check` takes.

A is the sum of H_i, B the sum of g_i g_i' and D = B - A. Both are over rows, with weights entering once, so
that A = B is a statement about the model of one row, however the rows were sampled.
"""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block, join
from misspec.core.model import Model
from misspec.core.poisson_weights import hashes
from misspec.core.quadratic_forms import Matrices, Pairs, Symmetric
from misspec.core.sample import Sample
from misspec.core.stream import Stream
from misspec.core.terms import Terms
from misspec.estimation.estimate import Estimate
from misspec.estimation.sums import total_terms
from misspec.inference import calibration

TEST_BLOCK_CELLS = 2**17
"""The most values that a test holds for one block of rows."""
FEWEST_ROWS_TO_REUSE = 400_000
"""From this many rows, the fit's own A and B are used in place of another pass."""


class Information(NamedTuple):
    """Sums in the model's working basis, with a leading batch axis."""

    a: Array
    b: Array
    gradient: Array

    @classmethod
    def of(cls, terms: Terms, weights: Array | None) -> Information:
        return cls(terms.hessian(weights), terms.outer(weights), terms.gradient(weights))


def information(model: Model, sample: Sample, theta: Array) -> Information:
    def of_block(terms: Terms, block: Block) -> Information:
        return Information.of(terms, block.multiplier)

    return Information(*total_terms(model, sample, theta, of_block))


def fitted_information(estimate: Estimate) -> Information:
    """That of the fit itself, which saves a pass over a large sample if its units are unweighted rows."""
    sample = estimate.sample
    if sample.sampling.clusters or sample.sampling.weights or sample.n_rows < FEWEST_ROWS_TO_REUSE:
        return information(estimate.model, sample, estimate.theta[None])
    return Information(estimate.hessian[None], estimate.outer[None], np.zeros((1, len(estimate.theta))))


def rows_per_block(model: Model, batch: int, width: int) -> int:
    """How many rows to take at once when each has `width` values in each data set of a batch."""
    return min(model.hints.rows_for(batch), max(TEST_BLOCK_CELLS // (batch * width), 256))


def share_of(estimate: Estimate) -> Sample:
    """Enough of a large sample for what need only be roughly right, the same however it is stored."""
    sample = estimate.sample
    enough = calibration.SLOPE_ROWS + calibration.SLOPE_ROWS_PER_PARAMETER * len(estimate.theta)
    halvings = min(max(sample.n_rows // enough, 1).bit_length() - 1, 16)
    if not halvings or sample.has_counts or sample.sampling.weights:
        return sample

    def chosen(block: Block) -> Block:
        lots = hashes(np.zeros(1, np.uint64), block.rows)[0] % np.uint64(2**halvings)
        return replace(block, clusters=None).take(np.flatnonzero(lots == 0))

    blocks = sample.total(lambda block: [chosen(block)], 2**16)
    return Sample(Stream.of(join(blocks)))


@dataclass(frozen=True, eq=False)
class Indicators:
    """In order: tr(A^-1 D), entries of D in axes where A = I, and each parameter's variance ratio less 1.

    The axes are those of Gram and Schmidt, so each is a parameter freed of the ones before it. Shifting or
    rescaling a covariate leaves them alone.
    """

    estimate: Estimate

    @functools.cached_property
    def pairs(self) -> tuple[Array, Array]:
        """All pairs of axes or, if those are too many, each axis with the first and with itself."""
        k = len(self.estimate.theta)
        left, right = np.triu_indices(k)
        if (
            k <= calibration.ALL_PAIRS_PARAMETERS
            and len(left) * self.estimate.sample.nobs <= calibration.ALL_PAIRS_CELLS
        ):
            return left, right
        kept = (left == 0) | (left == right)
        return left[kept], right[kept]

    @property
    def entries(self) -> slice:
        return slice(1, 1 + len(self.pairs[0]))

    @property
    def parameters(self) -> slice:
        return slice(self.entries.stop, self.entries.stop + len(self.estimate.theta))

    @functools.cached_property
    def _parameter_axes(self) -> Array:
        """The user's parameters as unit vectors, in the axes where the fit's own A is I."""
        basis = self.estimate.model.basis
        axes = (basis / np.abs(basis).max(axis=1, keepdims=True) @ self.estimate.inverse_root).T
        return axes / np.linalg.norm(axes, axis=0)

    def whitened(self, sums: Information) -> tuple[Array, Array]:
        """D where each data set's own A is I, and the map to there from the fit's axes."""
        root = self.estimate.inverse_root
        turn = np.linalg.inv(np.linalg.cholesky(root.T @ sums.a @ root))
        both = turn @ root.T
        return both @ (sums.b - sums.a) @ both.swapaxes(1, 2), turn

    def values(self, sums: Information) -> Array:
        """Shape (R, number of indicators)."""
        return self.read(*self.whitened(sums))

    def read(self, difference: Array, turn: Array) -> Array:
        axes = turn @ self._parameter_axes
        ratios = np.sum(axes * (difference @ axes), axis=1) / np.sum(axes**2, axis=1)
        return np.column_stack([np.linalg.trace(difference), difference[:, *self.pairs], ratios])

    def matrices(self) -> list[Symmetric]:
        """The matrices L for which the indicators of the fit are tr(L D)."""
        root, each = self.estimate.inverse_root, np.arange(len(self.estimate.theta))
        columns = np.hstack([root, root @ self._parameter_axes])
        left, right = (np.concatenate([side, len(each) + each]) for side in self.pairs)
        return [Matrices((root @ root.T)[None, None]), Pairs(columns, left, right)]
