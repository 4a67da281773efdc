"""A model that needs quadrature, inside larger groups that have no effects. They are its observations."""

from dataclasses import dataclass

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.models.hierarchical.groups import LEVELS, SIZE, run_starts
from misspec.models.hierarchical.model import Hierarchical
from misspec.models.hierarchical.quadrature import Quadrature


@dataclass(frozen=True, eq=False, repr=False)
class InOuterGroups(Hierarchical):
    def integral(self, theta: Array, block: Block) -> Quadrature:
        rows, outer = self.rows(block), np.repeat(np.arange(len(block)), block.columns[SIZE])
        keys = outer * len(self.labels[-1]) + rows.columns[LEVELS][:, -1]
        order = np.argsort(keys, kind="stable")
        rows, starts = rows.take(order), run_starts(keys[order])
        own, factor = theta[:, : self.n_fixed], self.structure.factor(theta[:, self.n_fixed :])
        given = self.regression, rows, np.diff(starts, append=len(rows)), self.z(rows), own, factor
        return _Summed(*given, self.n_nodes, run_starts(outer[starts]))


@dataclass(frozen=True, eq=False)
class _Summed(Quadrature):
    firsts: Array
    """The place of the first inner group of each outer one."""

    def derivatives(self, order: int) -> tuple[Array, ...]:
        return tuple(np.add.reduceat(each, self.firsts, axis=-1) for each in super().derivatives(order))

    def effects(self) -> list[tuple[Array, Array, Array]]:
        ((_, means, covariances),) = super().effects()
        codes = self.rows.columns[LEVELS][np.cumsum(self.sizes) - 1]
        none = 0 * means[self.firsts], 0 * covariances[self.firsts]
        return [(codes[self.firsts, 0], *none), (codes[:, 1], means, covariances)]
