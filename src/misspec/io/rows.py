"""Choose the rows of a fit, and attach their weights and clusters, in one pass over the parts of a table."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.blocks import Block, join, source_key
from misspec.core.cluster_sizes import IdCounts
from misspec.core.executors import Workers
from misspec.core.sample import Census, Encoding, Sample
from misspec.core.sampling import Sampling
from misspec.core.stream import Stream, ranked_below
from misspec.errors import DataError, SpecificationError
from misspec.io.columns.levels import ids_of, labels_of, places_in, recoded
from misspec.io.complete_rows import NUMBER_ROLES, as_weights, complete_rows
from misspec.io.memory import typed
from misspec.io.parts.joining import Joined, Places, changed
from misspec.io.parts.tables import is_streamed
from misspec.io.subset import Condition
from misspec.io.survey import Survey, count_design, count_psus, is_survey
from misspec.io.table import Column, Columns, Notes, Table

GROUP = "(group)"
"""The block column that holds the codes of `by`."""
POOL_ROWS, POOL_CELLS = 100_000, 4_000_000
"""At most about how many rows and values of a stream are held in memory, for start values."""
ENCODED_CELLS = 2**21
"""About how many values of a stream's design are made at a time."""

Encode = Callable[[Columns, Array], Mapping[str, Array]]
"""From any complete rows and their positions to new arrays that a model reads."""


def by_columns(by: Any) -> list[Any]:
    """A list of distinct texts names columns. Any other list has a label for each row."""
    is_names = isinstance(by, list | tuple) and all(isinstance(name, str) for name in by)
    return list(by) if is_names and 0 < len(by) == len(set(by)) else [by]


@dataclass(frozen=True, eq=False)
class SamplingColumns:
    """Where to find how the rows were sampled: each a column's name, or an array with a value per row."""

    cluster: Any = None
    weights: Any = None
    freq_weights: Any = None
    by: Any = None
    strata: Any = None
    fpc: Any = None
    subset: Any = None
    """It may also be a `Condition`."""
    may_lack: Collection[str] = ()
    """The model's columns in which a missing value does not drop the row."""

    def roles(self) -> dict[str, Any]:
        """The entries that were given, with two-way clusters as "cluster" and "cluster 2", and so for by."""
        roles = {"cluster": self.cluster, "weights": self.weights, "freq_weights": self.freq_weights}
        if isinstance(self.cluster, list | tuple) and len(self.cluster) <= 2:
            roles |= dict(zip(("cluster", "cluster 2"), self.cluster or [None], strict=False))
        roles |= {"by" if i == 0 else f"by {i + 1}": source for i, source in enumerate(by_columns(self.by))}
        roles |= {"strata": self.strata, "fpc": self.fpc}
        roles["subset"] = None if self.condition else self.subset
        return {role: source for role, source in roles.items() if source is not None}

    @property
    def condition(self) -> Condition | None:
        return self.subset if isinstance(self.subset, Condition) else None

    def names(self) -> list[str]:
        return [source for source in self.roles().values() if isinstance(source, str)]

    def request(self, names: Sequence[str], as_labels: Collection[str]) -> tuple[list[str], set[str]]:
        """All the columns to read beside a model's own, and which of them are labels or ids."""
        if not (wanted := list(dict.fromkeys([*names, *self.names()]))):
            raise DataError("The model uses no column of the data.")
        roles = self.roles()
        ids = [name for role, name in roles.items() if isinstance(name, str) and role not in NUMBER_ROLES]
        if self.condition:
            wanted = list(dict.fromkeys([*wanted, *self.condition.variables]))
            ids += self.condition.as_labels
        return wanted, {*as_labels, *(name for name in ids if name not in names)}


@dataclass(frozen=True, eq=False)
class Rows:
    """The complete rows of the columns a model uses, in the user's order."""

    columns: Columns
    """Of a stream, only representatives and a thin sample: enough for levels and types, but not for sums."""
    positions: Array
    sample: Sample
    """All the rows, with their weights and clusters, and each column under its `source_key`."""
    notes: Notes
    groups: tuple[Any, ...]
    """The levels of `by`, which are tuples if it has several columns."""
    places: Places
    state: dict[Any, Any] = field(default_factory=dict)
    """What transforms have learnt from all the rows."""

    @property
    def has_every_observation(self) -> bool:
        """Whether a statistic of `columns` is sure to be that of the sample."""
        return not (self.sample.is_streamed or self.sample.has_counts)

    def encoded(self, encode: Encode) -> Sample:
        """The finished sample, with the arrays that the model reads in place of the user's columns."""
        encode, stream = functools.partial(self.places.run, encode), self.sample.stream
        if self.sample.is_streamed:
            row = encode({name: values[:1] for name, values in self.columns.items()}, self.positions[:1])
            width = sum(values.size for values in row.values())
            stream = stream.in_blocks_of(max(ENCODED_CELLS // width, 256))
        return replace(self.sample, stream=stream.through(Encoding(encode, list(self.columns))))

    def with_columns(self, columns: Mapping[str, Array]) -> Sample:
        """The same for rows in memory whose arrays are already made."""
        return self.encoded(lambda *_: columns)


@dataclass(frozen=True, eq=False)
class Representatives:
    """The rows that `choose` takes from each block, thinned by it again as they pile up."""

    choose: Callable[[Block], Block]
    blocks: list[Block]

    def __add__(self, later: Representatives) -> Representatives:
        blocks = self.blocks + later.blocks
        is_long = sum(map(len, blocks)) > 2 * len(blocks[0]) + 1000
        return Representatives(self.choose, [self.choose(join(blocks))] if is_long else blocks)


def select_rows(
    table: Table,
    names: Sequence[str],
    sampling: SamplingColumns,
    as_labels: Collection[str] = (),
    represent: Callable[[Block], Block] | None = None,
    ids: Collection[str] = (),
) -> Rows:
    """Read `names`, and drop every row that is outside the subset, lacks a value or has weight zero.

    A table in parts is streamed only if there is a way to `represent` a block by a few of its rows, which
    must show every level of `by` and of `names`, but for the `ids` among them.
    """
    wanted, as_labels = sampling.request(names, as_labels)
    if represent is not None and is_streamed(table, len(wanted)):
        roles = _named_roles(sampling)
        joined = table.joined(wanted, as_labels)
        if "by 2" in roles:
            represent = functools.partial(_with_every_group, roles, represent)
    else:
        roles, joined = _one_part(table, wanted, as_labels, sampling)
    if condition := sampling.condition:
        roles["subset"] = condition.text
        add = functools.partial(joined.places.run, condition.added, joined.notes, joined.stream.kept is None)
        joined = replace(joined, stream=joined.stream.map(add))
    has_design = is_survey(roles)
    complete = functools.partial(
        joined.places.run, functools.partial(complete_rows, may_lack=sampling.may_lack), roles
    )
    is_kept = joined.stream.kept is not None
    pool_share = min(min(POOL_ROWS, POOL_CELLS // len(wanted)) / joined.stream.cuts[-1], 1.0)

    def scan(raw: Block) -> tuple[Any, ...]:
        block, dropped = complete(raw)
        design = joined.places.run(count_design, roles, raw) if has_design else None
        if not len(block):
            return dropped, design, None, None, None
        if is_kept or represent is None:
            return dropped, design, _unit_totals(roles, block), None, [block]
        chosen = Representatives(represent, [represent(block)])
        return dropped, design, _unit_totals(roles, block), chosen, [ranked_below(pool_share, block)]

    dropped, design, totals, chosen, held = joined.stream.total(scan, joined.workers)
    notes = (*joined.notes, *dropped.notes(roles.get("subset")))
    if is_kept:
        shown, stream = held[0], Stream.of(held[0])
    else:
        shown, stream = distinct_rows([*chosen.blocks, *held]), joined.stream
        if dropped.n_kept < dropped.n_rows + dropped.n_outside:
            stream = stream.map(lambda raw: complete(raw)[0])
        stream = replace(stream, pool=join(held) or None, pool_share=pool_share)

    coding, described, census = _learn_coding(roles, names, shown, dropped.n_kept, *totals[:-1])
    if not is_kept:
        coding = replace(coding, levels={**coding.levels, **dict.fromkeys(ids)})
    if has_design:
        survey = Survey.learn(roles, shown, *design)
        coding = replace(coding, survey=survey)
        described = survey.described(described, shown, table.index)
        census = survey.counted(census, totals[-1])
    sample = Sample(stream.map(coding), described, table.index, joined.workers, [census])
    columns = (coding(shown) if sample.is_streamed else sample.table).sources(names)
    groups = () if coding.groups is None else _group_labels(roles, shown, coding.groups)
    return Rows(columns, shown.rows, sample, notes, groups, joined.places)


def distinct_rows(blocks: Sequence[Block]) -> Block:
    every = join(blocks)
    return every.take(np.unique(every.rows, return_index=True)[1])


def _named_roles(sampling: SamplingColumns) -> dict[str, str]:
    for role, source in sampling.roles().items():
        if not isinstance(source, str):
            raise SpecificationError(f"With streamed data, {role} must be the name of a column. Add one.")
    return sampling.roles()


def _one_part(
    table: Table, names: Sequence[str], as_labels: Collection[str], sampling: SamplingColumns
) -> tuple[dict[str, str], Joined]:
    """The column of each role, and the table read whole. Weights and ids given as arrays become columns."""
    columns, notes = table.read_masked(names, as_labels)
    n_rows, roles = len(columns[names[0]]), {}
    for role, source in sampling.roles().items():
        own_name = f"{role} (as given)" if role in columns else role
        roles[role] = source if isinstance(source, str) else own_name
        columns[roles[role]] = role_values(role, source, columns, n_rows, table.index)
    return roles, Joined(Stream.of(Block(columns, np.arange(n_rows))), notes, Workers(), Places([], []))


def role_values(role: str, source: Any, columns: Columns, n_rows: int, index: pd.Index | None) -> Column:
    if isinstance(source, pd.Series) and index is not None and not source.index.equals(index):
        if not (source.index.is_unique and index.isin(source.index).all()):
            raise SpecificationError(
                f"{role} is a Series whose index does not match the data's. Pass the name of a column, or "
                "its .to_numpy() if its rows are in the data's order."
            )
        source = source.reindex(index)
    values = columns[source] if isinstance(source, str) else typed(source, role, role not in NUMBER_ROLES)[0]
    if values.shape != (n_rows,):
        two_at_most = " Give one or two column names." if role == "cluster" else ""
        raise SpecificationError(
            f"{role} must name a column or have one value for each of the {n_rows:,} rows, "
            f"but it has shape {values.shape}.{two_at_most}"
        )
    return values


@dataclass(frozen=True, eq=False)
class _Coding:
    """The step that gives complete rows their levels, weights, clusters and groups."""

    roles: Mapping[str, str]
    levels: Mapping[str, pd.CategoricalDtype | None]
    """For each of the model's columns, the levels that occur. Numbers have none."""
    weight_scale: float
    clusters: Sequence[pd.Index]
    """The ids of each way in order of first appearance, and then the pairs of two ways."""
    groups: pd.Index | None
    survey: Survey | None = None
    """If there is one, it gives the clusters."""

    def __call__(self, block: Block) -> Block:
        given: Any = block.columns
        columns = {
            source_key(name): given[name] if levels is None else recoded(given[name], levels)
            for name, levels in self.levels.items()
        }
        if self.groups is not None:
            columns[GROUP] = places_in(self.groups, _group_ids(self.roles, block))
        codes = list(map(places_in, self.clusters[:2], _cluster_ids(self.roles, block), strict=True))
        if self.survey is not None:
            codes = [self.survey.codes(block)]
        elif len(codes) == 2:
            codes.append(places_in(self.clusters[2], codes[0] * len(self.clusters[1]) + codes[1]))
        if any((way < 0).any() for way in codes):
            raise changed("The table")
        weights, counts = _weights_and_counts(self.roles, block)
        weights = None if weights is None else weights / self.weight_scale
        return Block(columns, block.rows, weights, counts, np.column_stack(codes) if codes else None)


def _unit_totals(
    roles: Mapping[str, str], block: Block
) -> tuple[list[float], list[float], IdCounts | None, IdCounts | None]:
    """The number of observations, their mean weight, and the sizes of the clusters or of a survey's PSUs."""
    weights, counts = _weights_and_counts(roles, block)
    nobs = len(block) if counts is None else counts.sum()
    # The sum of the weights themselves could overflow.
    mean = 1.0 if weights is None else np.average(weights / weights.max(), weights=counts) * weights.max()
    ids = _cluster_ids(roles, block)
    return (
        [nobs],
        [mean],
        IdCounts.of(ids) if ids else None,
        count_psus(roles, block) if is_survey(roles) else None,
    )


def _learn_coding(
    roles: Mapping[str, str],
    names: Sequence[str],
    shown: Block,
    n_rows: int,
    nobs: list[float],
    mean_weights: list[float],
    id_counts: IdCounts | None,
) -> tuple[_Coding, Sampling, Census]:
    """From rows that show every level, and the `_unit_totals` of all the blocks."""
    if np.isinf(total := sum(map(float, nobs))):
        raise DataError(f"The counts in {roles['freq_weights']!r} add up to infinity. Correct them.")
    scale = float(np.dot(mean_weights, np.divide(nobs, total))) if "weights" in roles else 1.0
    ways = tuple(name for role, name in roles.items() if role.startswith("cluster"))
    census = Census(n_rows, round(total), "freq_weights" in roles)
    clusters, labels = list[pd.Index](), None
    if id_counts is not None:
        clusters, sizes = _numbered_clusters(ways, id_counts)
        labels = labels_of(shown.columns[ways[0]], clusters[0])
        census = replace(census, cluster_sizes=sizes, n_spanning=id_counts.runs - len(sizes))
    groups = _group_ids(roles, shown).unique().sort_values() if "by" in roles else None
    levels = {name: _used_levels(shown.columns[name]) for name in names}
    sampling = Sampling(ways, labels, roles.get("weights"), scale, subset=roles.get("subset"))
    return _Coding(roles, levels, scale, clusters, groups), sampling, census


def _numbered_clusters(ways: Sequence[str], id_counts: IdCounts) -> tuple[list[pd.Index], Array]:
    """The ids as `_Coding` holds them, and the number of rows with each id of the first way."""
    ids, rows = id_counts.merged()
    if len(ways) == 1:
        clusters, sizes = [pd.Index(ids[0])], rows
    else:
        (first, first_ids), (second, second_ids) = map(pd.factorize, ids)
        clusters = [pd.Index(first_ids), pd.Index(second_ids), pd.Index(first * len(second_ids) + second)]
        sizes = np.bincount(first, rows).astype(np.int64)
    for name, way in zip(ways, clusters, strict=False):
        if len(way) < 2:
            raise DataError(f"All rows are in one cluster of {name!r}. Clustering needs at least two.")
    return clusters, sizes


def _weights_and_counts(roles: Mapping[str, str], block: Block) -> tuple[Array | None, Array | None]:
    weights = as_weights(block.columns[roles["weights"]]) if "weights" in roles else None
    counts = np.round(as_weights(block.columns[roles["freq_weights"]])) if "freq_weights" in roles else None
    return weights, counts


def _cluster_ids(roles: Mapping[str, str], block: Block) -> list[Array]:
    if is_survey(roles):
        return []
    return [ids_of(block.columns[name]) for role, name in roles.items() if role.startswith("cluster")]


def _by_values(roles: Mapping[str, str], block: Block) -> list[Column]:
    return [block.columns[name] for role, name in roles.items() if role.startswith("by")]


def _group_ids(roles: Mapping[str, str], block: Block) -> pd.Index:
    ids = [ids_of(values) for values in _by_values(roles, block)]
    return pd.Index(ids[0]) if len(ids) == 1 else pd.MultiIndex.from_arrays(ids)


def _group_labels(roles: Mapping[str, str], block: Block, ids: pd.Index) -> tuple[Any, ...]:
    each = [labels_of(values, ids.get_level_values(i)) for i, values in enumerate(_by_values(roles, block))]
    return tuple(each[0] if len(each) == 1 else zip(*each, strict=True))


def _with_every_group(roles: Mapping[str, str], represent: Callable[[Block], Block], block: Block) -> Block:
    firsts = np.flatnonzero(~_group_ids(roles, block).duplicated())
    return distinct_rows([represent(block), block.take(firsts)])


def _used_levels(values: Column) -> pd.CategoricalDtype | None:
    if not isinstance(values, pd.Categorical):
        return None
    is_used = np.bincount(values.codes, minlength=len(values.categories)) > 0
    return values.dtype if is_used.all() else pd.CategoricalDtype(values.categories[is_used], values.ordered)
