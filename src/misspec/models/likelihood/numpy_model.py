"""The model of a NumPy log-likelihood whose observations each have a term of their own."""

import functools
from dataclasses import dataclass

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.frozen import PROBE_ROWS, is_same_output
from misspec.core.sample import Sample
from misspec.core.terms import Terms
from misspec.errors import SpecificationError
from misspec.models.likelihood.model import UserModel
from misspec.models.likelihood.numpy_program import NumpyProgram

BLOCK_CELLS = 2**22
"""How many entries the rows' Hessians of one block should have. Fewer would mean more calls."""


@dataclass(frozen=True, eq=False, repr=False)
class NumpyModel(UserModel[NumpyProgram]):
    @property
    def block_rows(self) -> int:
        return int(np.clip(BLOCK_CELLS // len(self.values) ** 2, 4, 2**15))

    def evaluate(self, theta: Array, block: Block, order: int = 2) -> Terms:
        function = self.program.frozen.current()

        def of_member(member: int) -> functools.partial[Array]:
            columns = (block.as_drawn(member) if block.draws else block).columns
            return functools.partial(self.program.terms, function, self.read(columns))

        return self.differenced(of_member, theta, block, order)

    def check(self, sample: Sample) -> None:
        """Blocks and resamples give the function other sets of rows, which must not change a row's term."""
        rows = sample.thinned(PROBE_ROWS).table
        program, start = self.program, self.program.parameters.start
        moved = np.clip(start + 0.1 * np.abs(start) + 0.1, start, (start + program.parameters.upper) / 2)
        halves = [np.arange(len(rows))[first::2][::-1] for first in range(min(len(rows), 2))]
        for flat in (start, moved):  # a coefficient of zero could hide a lag
            whole = program.terms(program.frozen.original, self.read(rows.columns), flat)
            apart = [
                program.terms(program.frozen.original, self.read(rows.take(h).columns), flat) for h in halves
            ]
            if not is_same_output(apart, [whole[half] for half in halves]):
                raise SpecificationError(
                    "A row's log-likelihood depends on other rows, or on random numbers. For a recursion or "
                    "a lag, pass series=True. Compute anything else, such as a centred column, beforehand."
                )
        program.frozen.hold_to(functools.partial(program.terms, columns=self.read(rows.columns), flat=moved))
