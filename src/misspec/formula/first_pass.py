"""The first pass over streamed data: which rows are complete, and their levels, weights and clusters."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.blocks import Block, join
from misspec.core.cluster_sizes import IdCounts
from misspec.core.executors import Workers
from misspec.core.sample import Sample, add_up
from misspec.core.sampling import Sampling
from misspec.core.stream import Census, Encoding, Stream, Streamed, in_blocks_of, rank
from misspec.errors import InferenceError, SpecificationError
from misspec.formula.evaluation import State, evaluate
from misspec.formula.expression import Factor
from misspec.formula.factors import plain_columns
from misspec.formula.representatives import Subjects
from misspec.formula.transforms import is_stateful, learn_state
from misspec.io.columns.levels import places_in, recoded
from misspec.io.parts.joining import Levels, Places, changed
from misspec.io.parts.tables import DividedTable
from misspec.io.rows import (
    GROUP,
    Dropped,
    Encode,
    Rows,
    SamplingColumns,
    as_weights,
    complete,
    one_cluster,
    without_mask,
    without_unused_levels,
)

POOL_ROWS = 100_000
POOL_CELLS = 4_000_000
ENCODED_CELLS = 2**21


@dataclass(frozen=True, eq=False, kw_only=True)
class StreamedRows(Rows):
    """`columns` holds only witnesses and a thin sample. The sample's blocks hold the columns as read."""

    witness_positions: Array
    places: Places

    @property
    def positions(self) -> Array:
        return self.witness_positions

    def with_columns(self, columns: Mapping[str, Array]) -> NoReturn:
        raise InferenceError("Streamed rows are encoded a block at a time.")

    def encoded(self, encode: Encode) -> Sample:
        sample = self.sample
        assert isinstance(sample, Streamed)
        encode = functools.partial(self.places.run, encode)
        one_row = encode({name: values[:1] for name, values in self.columns.items()}, self.positions[:1])
        most_rows = max(ENCODED_CELLS // sum(values.size for values in one_row.values()), 256)
        encoding = Encoding(encode, list(self.columns), [GROUP] if self.groups else [])
        return replace(sample, stream=sample.stream.through(in_blocks_of(most_rows), encoding))


def survey(
    table: DividedTable,
    names: Sequence[str],
    sampling: SamplingColumns,
    as_labels: Collection[str],
    factors: Sequence[Factor],
    distinct: Collection[Factor],
) -> StreamedRows:
    roles = _named_roles(sampling)
    if "by" in roles and GROUP in names:
        raise SpecificationError(f"With by, streamed data cannot have a column named {GROUP}. Rename it.")
    wanted, as_labels = sampling.request(names, as_labels)
    joined = table.joined(wanted, as_labels)
    by = [Factor.of_column(roles["by"])] if "by" in roles else []
    plain = [Factor.of_column(name) for name in names]
    subjects = Subjects(
        [*dict.fromkeys([*plain, *by, *(f for f in factors if not is_stateful(f))])], {*distinct, *by}
    )
    pool_share = min(min(POOL_ROWS, POOL_CELLS // len(wanted)) / joined.stream.cuts[-1], 1.0)
    usable = functools.partial(joined.places.run, _usable, roles)

    def summarise(raw: Block) -> tuple[Dropped, _Findings]:
        block, dropped = usable(raw)
        return dropped, _Findings.of(block, roles, subjects, pool_share) if len(block) else _Findings()

    dropped, found = joined.stream.total(summarise, joined.workers) or (Dropped(), _Findings())
    notes = (*joined.notes, *dropped.notes())
    stream = (
        joined.stream.map(lambda raw: usable(raw)[0]) if dropped.n_kept < dropped.n_rows else joined.stream
    )
    if pool := [block for block in found.pool if len(block)]:
        stream = replace(stream, pool=join(pool), pool_share=pool_share)

    shown = _distinct_rows([*found.witnesses.blocks, *pool])
    levels = {
        name: without_unused_levels(shown.columns[name]).dtype for name in names if name in joined.levels
    }
    groups = pd.Index(list(pd.factorize(shown.columns[roles["by"]], sort=True)[1])) if by else None
    sample = _sample(roles, found, dropped.n_kept, groups, stream, joined.workers)
    if (dtype := joined.levels.get(roles.get("cluster", ""))) is not None:
        sample = sample.with_sampling(
            cluster_labels=np.asarray(dtype.categories)[sample.sampling.cluster_labels]
        )
    relevel = functools.partial(_with_levels, levels)
    sample = replace(sample, stream=sample.stream.map(relevel))
    shown, state = _learnt(relevel(shown), factors, distinct, sample.stream, joined.workers)
    columns: Any = {name: shown.columns[name] for name in names}
    by_levels = () if groups is None else tuple(groups)
    return StreamedRows(
        columns, sample, notes, by_levels, state, witness_positions=shown.rows, places=joined.places
    )


def _named_roles(sampling: SamplingColumns) -> dict[str, str]:
    for role, source in sampling.roles().items():
        if not isinstance(source, str):
            raise SpecificationError(f"With streamed data, {role} must be the name of a column. Add one.")
    return sampling.roles()


def _usable(roles: Mapping[str, str], raw: Block) -> tuple[Block, Dropped]:
    """The complete rows."""
    keep, dropped = complete(dict(raw.columns), roles, len(raw), raw.rows)
    block = raw if dropped.n_kept == len(raw) else raw.take(np.flatnonzero(keep))
    columns = {name: without_mask(values) for name, values in block.columns.items()}
    return replace(block, columns=columns), dropped


@dataclass(frozen=True, eq=False)
class _Findings:
    """Sums over complete rows. They are None until there has been one."""

    nobs: Any = None
    weight: Any = None
    clusters: Any = None
    witnesses: Any = None
    pool: Any = None

    @classmethod
    def of(cls, block: Block, roles: Mapping[str, str], subjects: Subjects, pool_share: float) -> "_Findings":
        ones = np.ones(len(block))
        counts, weights = (
            as_weights(block.columns[roles[r]]) if r in roles else ones for r in ("freq_weights", "weights")
        )
        ids = _cluster_ids(block, roles)
        return cls(
            counts.sum(),
            np.sum(weights * counts),
            IdCounts.of(ids) if ids else 0,
            subjects.witnesses(block),
            [block.take(np.flatnonzero(rank(block.rows) < pool_share))],
        )

    def __add__(self, later: "_Findings") -> "_Findings":
        if self.nobs is None or later.nobs is None:
            return later if self.nobs is None else self
        return _Findings(*add_up([tuple(vars(self).values()), tuple(vars(later).values())]))


def _cluster_ids(block: Block, roles: Mapping[str, str]) -> list[Array]:
    ids: list[Any] = [block.columns[name] for role, name in roles.items() if role.startswith("cluster")]
    return [values.codes.astype(np.int64) if isinstance(values, pd.Categorical) else values for values in ids]


def _distinct_rows(blocks: Sequence[Block]) -> Block:
    every = join(blocks)
    return every.take(np.unique(every.rows, return_index=True)[1])


def _with_levels(levels: Levels, block: Block) -> Block:
    columns: Any = block.columns
    return replace(
        block, columns={**columns, **{n: recoded(columns[n], dtype) for n, dtype in levels.items()}}
    )


def _learnt(
    shown: Block, factors: Sequence[Factor], distinct: Collection[Factor], stream: Stream, workers: Workers
) -> tuple[Block, State]:
    """The state of the transforms, and with it the witnesses of any labels that are made from them."""

    def total(function: Callable[[Any, Array | None], Any]) -> Any:
        return stream.total(lambda block: function(block.columns, block.counts), workers)

    state = learn_state(factors, total, dict(shown.columns), is_every_row=False)

    def gives_labels(factor: Factor) -> bool:
        values = plain_columns(evaluate(factor, dict(shown.columns), state))
        return factor in distinct or isinstance(values[0], pd.Categorical)

    later = [factor for factor in factors if is_stateful(factor) and gives_labels(factor)]
    more = stream.total(Subjects(later, distinct, state).witnesses, workers) if later else None
    return _distinct_rows([shown, *more.blocks]) if more else shown, state


def _sample(
    roles: Mapping[str, str],
    found: _Findings,
    n_rows: int,
    groups: pd.Index | None,
    stream: Stream,
    workers: Workers,
) -> Streamed:
    """Clusters are numbered as they first appear, as they are in memory."""
    census = Census(n_rows, round(found.nobs), "freq_weights" in roles)
    scale = float(found.weight / found.nobs)
    ways = tuple(name for role, name in roles.items() if role.startswith("cluster"))
    indexes: list[pd.Index] = []
    if ways:
        ids, rows = found.clusters.merged()
        codes, indexes = map(list, zip(*(pd.factorize(pd.Index(way)) for way in ids), strict=True))
        for name, index in zip(ways, indexes, strict=True):
            if len(index) < 2:
                raise one_cluster(name)
        if len(ways) == 2:
            indexes.append(pd.Index(codes[0] * len(indexes[1]) + codes[1]))
        sizes = np.bincount(codes[0], rows).astype(np.int64)
        census = replace(census, cluster_sizes=sizes, n_spanning=found.clusters.runs - len(sizes))
    attach = functools.partial(_with_units, roles, scale, indexes, groups)
    return Streamed(
        sampling=Sampling(ways, np.asarray(indexes[0]) if ways else None, roles.get("weights"), scale),
        workers=workers,
        stream=stream.map(attach),
        counted=[census],
    )


def _with_units(
    roles: Mapping[str, str], scale: float, indexes: Sequence[pd.Index], groups: pd.Index | None, block: Block
) -> Block:
    given = {role: block.columns[name] for role, name in roles.items()}
    codes = [places_in(index, ids) for index, ids in zip(indexes, _cluster_ids(block, roles), strict=False)]
    if len(codes) == 2:
        codes.append(places_in(indexes[2], codes[0] * len(indexes[1]) + codes[1]))
    if any((way < 0).any() for way in codes):
        raise changed("The table")
    return Block(
        block.columns if groups is None else {**block.columns, GROUP: places_in(groups, given["by"])},
        block.rows,
        as_weights(given["weights"]) / scale if "weights" in given else None,
        np.round(as_weights(given["freq_weights"])) if "freq_weights" in given else None,
        np.column_stack(codes) if codes else None,
    )
