"""A log-likelihood that sees a whole series, and returns a term for each row. Those are the observations.

A block is some of those rows, and its terms are picked from those of the series that it touches. So a
resample reweights the terms, and never breaks the order.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.model import SolverHints
from misspec.core.sample import Sample
from misspec.core.terms import DenseTerms, Terms
from misspec.errors import InferenceError, SpecificationError
from misspec.models.differences import require_room
from misspec.models.hierarchical.groups import require_whole_groups, unit_keywords
from misspec.models.likelihood import kernels
from misspec.models.likelihood.compiled import require_indices
from misspec.models.likelihood.grouping import Grouping
from misspec.models.likelihood.model import UserModel
from misspec.models.likelihood.numpy_program import NumpyProgram
from misspec.models.likelihood.row import PRESENT
from misspec.models.likelihood.tracing import Program

SERIES, PLACE = "(series)", "(place)"
"""The block columns that say which series each row is in, and where."""
SERIES_NOTE = (
    "Each row's term is one observation, which is right if the model's own dynamics leave the terms' scores "
    "uncorrelated. If they may not, use cov=ms.HAC(), or cluster by the group."
)
"""What the errors rest on."""


@dataclass(frozen=True, eq=False, repr=False)
class SeriesModel(UserModel[Program | NumpyProgram]):
    series: Mapping[str, Array] = field(kw_only=True)
    """Each column, with a padded line for each series. It includes `PRESENT`."""

    simulates_rows_alone = False

    @property
    def block_rows(self) -> int:
        return self.n_rows

    @functools.cached_property
    def hints(self) -> SolverHints:
        return replace(super().hints, pilot_rows=self.n_rows)  # a part of a series costs as much as all of it

    def series_of(self, block: Block) -> Array:
        return block.columns[SERIES]

    def evaluate(self, theta: Array, block: Block, order: int = 2) -> Terms:
        touched, line = np.unique(block.columns[SERIES], return_inverse=True)
        picks, program = (line, block.columns[PLACE]), self.program
        if isinstance(program, Program):  # each number of series costs a compile
            touched = np.resize(touched, min(1 << (len(touched) - 1).bit_length(), len(self.series[PRESENT])))
        members = self._members(block, touched, picks)
        if isinstance(program, Program):
            return self._compiled(program, theta, members, picks, order)
        function = program.frozen.current()

        def terms(member: int, flat: Array) -> Array:
            lines = (_line(members[member], place) for place in range(len(touched)))
            return np.stack([program.terms(function, columns, flat) for columns in lines])[picks]

        return self.differenced(lambda member: functools.partial(terms, member), theta, block, order)

    def _members(self, block: Block, touched: Array, picks: tuple[Array, Array]) -> list[dict[str, Array]]:
        """The touched series of each simulated data set, or else of the data."""
        columns = {name: values[touched] for name, values in self.read(self.series).items()}
        own = [name for name in columns if name != PRESENT]
        if not all(np.array_equal(columns[name][picks], block.columns[name], equal_nan=True) for name in own):
            raise InferenceError(
                "The terms of a series cannot be tried at other values one by one, to see that they are "
                "probabilities. Say what they are probabilities of, as in response='y', discrete=False."
            )
        if not block.draws:
            return [columns]
        if len(block) < self.series[PRESENT][np.unique(touched)].sum():
            raise InferenceError("A part of a series cannot be simulated alone. Resample the rows instead.")
        members = []
        for member in range(len(next(iter(block.draws.values())))):
            drawn = {name: columns[name].copy() for name in block.draws}
            for name, values in drawn.items():
                values[picks] = block.draws[name][member]
            members.append(columns | drawn)
        return members

    def _compiled(
        self,
        program: Program,
        theta: Array,
        members: list[dict[str, Array]],
        picks: tuple[Array, Array],
        order: int,
    ) -> DenseTerms:
        size = max(len(theta), len(members))
        if not program.is_plain_at(order):
            order = 2 if size == 1 else int(np.clip(order, 1, 2))  # a fit then takes one compile
        batch = [(self.with_free(theta[i % len(theta)]), members[i % len(members)]) for i in range(size)]
        free = np.arange(len(self.values))[self.free]

        def run(*arguments: Any) -> list[Array]:
            for is_guarded in (False, True):
                compiled = program.compiled(kernels.series, order, order=order, is_guarded=is_guarded)
                found = [values[..., *picks] for values in compiled(*arguments)]
                is_finite = [np.isfinite(values).all() for values in found]
                if all(is_finite) or not is_finite[0]:
                    break
            return [values[np.ix_(*[free] * rank)] for rank, values in enumerate(found)]

        def third(weights: Array | None) -> Array:
            given = np.atleast_2d(np.ones(len(picks[0])) if weights is None else weights)
            spread = np.zeros((max(size, len(given)), *next(iter(members[0].values())).shape[:2]))
            np.add.at(spread, (slice(None), *picks), given)
            compiled = program.compiled(kernels.summed_third, order=3, is_guarded=True)
            each = [compiled(*batch[i % size], own)[0] for i, own in enumerate(spread)]
            return np.stack(each)[:, *np.ix_(free, free, free)]

        each = [run(*member) for member in batch]
        return DenseTerms(tuple(np.stack(values) for values in zip(*each, strict=True)), third)

    def simulate(self, theta: Array, block: Block, rng: np.random.Generator, size: int) -> dict[str, Array]:
        """The simulator too sees one series at a time."""
        touched, line = np.unique(block.columns[SERIES], return_inverse=True)
        each = [super().simulate(theta, self._as_block(place), rng, size) for place in touched]
        stacked = {name: np.stack([draws[name] for draws in each], axis=1) for name in each[0]}
        return {name: values[:, line, block.columns[PLACE]] for name, values in stacked.items()}

    def _as_block(self, place: int) -> Block:
        return Block(_line(self.series, place), np.arange(self.series[PRESENT].shape[1]))

    def trial_rows(self, sample: Sample) -> Block:
        return self._as_block(0)

    def check(self, sample: Sample) -> None:
        program, columns = self.program, self.read(self.series)
        require_room(
            self.n_rows, len(self.values), "Series", "Fit them in parts, or make each group one observation."
        )
        if isinstance(program, Program):
            block = sample.table
            first = np.unique(block.columns[SERIES], return_index=True)[1]
            require_indices(program, columns, block.rows[first], "the series that begins in ")
        else:
            first_series, start = _line(columns, 0), program.parameters.start
            program.frozen.hold_to(functools.partial(program.terms, columns=first_series, flat=start))


def as_series(sample: Sample, grouping: Grouping, reads_present: bool) -> tuple[Sample, dict[str, Array]]:
    """The sample with each row's series and place, and the series themselves."""
    block = sample.table
    if sample.has_counts:
        raise SpecificationError("A row of a series cannot be repeated. Remove freq_weights.")
    lines = grouping.padded(block)
    if not reads_present and not lines[PRESENT].all():
        raise SpecificationError(
            f"A series has {lines[PRESENT].sum(axis=1).min():,} usable rows in {grouping.length:,} places, "
            "since rows were left out or another series is longer. The rest is padding, which row.present "
            "marks. Skip it in any recursion or mean, and return jnp.where(row.present, terms, 0). Or let "
            "missing values through with missing='keep'."
        )
    places = {SERIES: grouping.group[block.rows], PLACE: grouping.place[block.rows]}
    return sample.map(lambda rows: replace(rows, columns={**rows.columns, **places})), lines


def whole_series(sample: Sample, lines: Mapping[str, Array], name: str) -> Sample:
    """From a sample of the series' rows to one whose observations are the series."""
    block = sample.table
    series, first, line = np.unique(block.columns[SERIES], return_index=True, return_inverse=True)
    require_whole_groups(block, first[line], name, unit_keywords(sample.sampling, name))
    groups = block.take(first)
    groups = replace(groups, columns={**groups.columns, **_line(lines, series)})
    return sample.subset(lambda _: groups.sorted_by_row().sorted_by_cluster())


def _line(columns: Mapping[str, Array], place: int | Array) -> dict[str, Array]:
    return {name: values[place] for name, values in columns.items()}
