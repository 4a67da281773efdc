"""How large a change in log-likelihood has to be to matter.

For a density that is near the truth, a change of 1 matters. A quasi-likelihood grows with the units of its
response, and any likelihood with its weights, so the search measures its thresholds in the units found here.
"""

import functools
from dataclasses import dataclass

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.model import Model
from misspec.core.sample import Sample
from misspec.core.tolerances import FINEST_LOGLIK_UNIT, LEAST_LOGLIK_UNIT

ORDINARY = 10.0
"""Rows whose log-likelihoods average within this factor of 1 in size have a unit of 1."""


@dataclass(frozen=True, eq=False)
class LoglikUnits:
    model: Model
    sample: Sample

    def typical(self, magnitude: Array, first_magnitude: Array) -> Array:
        """The unit of an average row, from the summed sizes of the log-likelihoods now and at the start.

        Separation takes every log-likelihood to 0, so a unit below 1 has to be there from the start.
        """
        now, first = magnitude / self.sample.n_rows, first_magnitude / self.sample.n_rows
        least: Array = np.minimum(first * ORDINARY + LEAST_LOGLIK_UNIT, 1.0)
        return np.maximum(now / ORDINARY, least)

    def finest(self, typical: Array) -> Array:
        """The unit of the rows that count for least, which may be all that some parameter rests on."""
        return np.clip(self._least, FINEST_LOGLIK_UNIT * typical, typical)

    @functools.cached_property
    def _least(self) -> float:
        """It takes a pass over the rows, so only a search that seems to have no maximum asks for it."""

        def least(block: Block) -> list[float]:
            units = self.model.hints.loglik_units(block) * block.row_weights
            return [float(np.min(units, where=units > 0, initial=np.inf))]

        return min(self.sample.total(least, self.model.hints.block_rows))
