"""The model of a JAX log-likelihood of one observation, compiled for blocks of a few sizes."""

import functools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.model import SolverHints
from misspec.core.optional_jax import float64, load_jax
from misspec.core.sample import Sample
from misspec.core.terms import Terms
from misspec.errors import DataError, row_listing
from misspec.models.autodiff.compiling import padded, padded_length
from misspec.models.likelihood import kernels
from misspec.models.likelihood.model import UserModel
from misspec.models.likelihood.terms import UserTerms
from misspec.models.likelihood.tracing import Program

USUAL_HESSIAN_CELLS = 2**19
"""How many entries the rows' Hessians of one block should have."""
MOST_HESSIAN_CELLS = 2**22
"""How many they may have, where that keeps a block from having very few rows."""
CHEAP_HESSIAN_CELLS = 2e6
"""Up to this many entries in all the rows' Hessians, adding them up saves a compile for their sum."""
NEGLIGIBLE_HESSIAN_CELLS = 3e4
"""Up to this many, the scores too come from that compiled code."""
MOST_UNBATCHED_FITS = 3
"""Up to this many parameter vectors are evaluated one by one, which saves compiling for a batch."""


@dataclass(frozen=True, eq=False, repr=False)
class CompiledModel(UserModel[Program]):
    @functools.cached_property
    def hints(self) -> SolverHints:
        cells = self.n_rows * len(self.values) ** 2
        return replace(
            super().hints,
            has_cheap_gradient=cells > CHEAP_HESSIAN_CELLS,
            has_costly_hessian=cells > NEGLIGIBLE_HESSIAN_CELLS,
        )

    @functools.cached_property
    def block_rows(self) -> int:
        k, width = len(self.values), sum(math.prod(kind.shape) for kind in self.program.columns.values())
        cells = k * max(k, width)
        fitting = max(USUAL_HESSIAN_CELLS / cells, min(MOST_HESSIAN_CELLS / cells, 256))
        return 1 << int(np.clip(np.log2(fitting), 2, 13))

    @property
    def column_names(self) -> list[str]:
        return list(self.program.columns)

    def for_samples_of(self, n_rows: int) -> CompiledModel:
        return replace(self, n_rows=n_rows)

    def evaluate(self, theta: Array, block: Block, order: int = 2) -> Terms:
        parameters = np.tile(self.values, (len(theta), 1))
        parameters[:, self.free] = theta
        is_batch = len(theta) > MOST_UNBATCHED_FITS or bool(block.draws)
        is_spared = self.hints.has_cheap_gradient or (order < 2 and self.hints.has_costly_hessian)
        is_whole = not (is_batch or is_spared)
        columns, length = self.read(block.columns), self._length(block)
        terms = UserTerms(
            self.program, parameters, self.free, columns, block.draws, len(block), length, is_whole, is_batch
        )
        return terms.without_derivatives() if self.program.is_plain_at(order) else terms

    def _length(self, block: Block) -> int:
        usual = padded_length(math.ceil(self.n_rows / math.ceil(self.n_rows / self.block_rows)))
        return min(max(padded_length(len(block)), usual), max(self.block_rows, len(block)))

    def check(self, sample: Sample) -> None:
        def check(block: Block) -> int:
            columns = {
                name: padded(values, self._length(block)) for name, values in self.read(block.columns).items()
            }
            require_indices(self.program, columns, block.rows)
            return 0

        if self.program.recording.has_lookups:
            sample.total(check, self.block_rows)


def require_indices(program: Program, columns: Mapping[str, Array], rows: Array, where: str = "") -> None:
    """JAX would silently read the last entry of an array for any index past its end."""
    if not program.recording.has_lookups:
        return
    errors = program.compiled(kernels.index_errors, order=0)(program.parameters.start, dict(columns))
    if not any(leaf.any() for leaf in load_jax().tree.leaves(errors) if leaf.dtype == bool):
        return  # JAX would look at the rows one by one
    with float64():
        found = re.search(r"at mapped index (\d+): (.*)", errors.get())
    assert found
    row = row_listing([rows[int(found[1])]])
    raise DataError(
        f"The log-likelihood indexes past the end of an array in {where}{row}: "
        f"{found[2].strip()} Indices count from 0, so subtract 1 from codes that count from 1."
    )
