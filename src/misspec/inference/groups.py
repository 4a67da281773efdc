"""`fit` with `by`: one fit for each group of a table."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from misspec.core.arrays import Array, Seed
from misspec.core.capabilities import Batchable
from misspec.core.progress import progress
from misspec.errors import (
    DataError,
    EstimationError,
    InferenceError,
    MisspecError,
    SpecificationError,
    listing,
    spelt,
)
from misspec.estimation.estimate import Estimate, estimate_at
from misspec.estimation.many_samples import ascents, typical_start
from misspec.estimation.multistart import Starts, from_starts
from misspec.estimation.newton import Ascent
from misspec.formula.expression import quoted
from misspec.inference.fit import Fit
from misspec.inference.stack import Stack, group_name
from misspec.io.rows import GROUP, by_columns
from misspec.models.call import Call
from misspec.models.specification import Bound

type Finish = Callable[[Estimate, pd.DataFrame | None, Call | None], Fit]
"""From an estimate, its table of maxima and its call to the fit."""


def fit_groups(
    bound: Bound, call: Call | None, finish: Finish, starts: Starts | None, rng: Seed, skip_failed: bool
) -> Stack:
    """All groups share one design, so that levels and transforms mean the same in each."""
    by = [source if isinstance(source, str) else "group" for source in by_columns(bound.sample.sampling.by)]
    index = _index(bound.groups, by)
    samples = bound.sample.split_by(GROUP, len(index))
    if (sampling := bound.sample.sampling).is_two_way:
        raise InferenceError(
            f"Clusters of {listing(sampling.clusters)} may span the groups, and a stack's joint covariance "
            f"takes one kind. Fit one model with the terms interacted with C({by[0]})."
        )

    model, climbed = bound.model, dict[int, tuple[Ascent, Array]]()
    if isinstance(bound.model, Batchable):
        sizes = [sample.n_rows for sample in samples]
        typical = min(max(sizes), 2 * int(np.median(sizes)))
        model = bound.model.for_samples_of(typical)
        if starts is None and bound.sample.fits_in_memory:
            start = typical_start(model, bound.sample, typical)
            climbed = ascents(model, bound.model.column_names, [each.held() for each in samples], start)

    fits, failed = dict[str, Fit](), dict[str, MisspecError]()
    names = [group_name(key) for key in index]
    for place in progress(range(len(names)), len(names), "Groups"):
        own = call and _of_group(call, index[place])
        try:
            if place in climbed:
                fits[names[place]] = finish(
                    estimate_at(model, samples[place], start, *climbed[place]), None, own
                )
            else:
                fits[names[place]] = finish(*from_starts(model, samples[place], starts, rng), own)
        except (DataError, EstimationError, InferenceError) as error:
            failed[names[place]] = error
    if failed and (not skip_failed or len(fits) < 2):
        raise _failure(failed, len(fits), ":".join(by)) from next(iter(failed.values()))
    reasons = {name: str(error) for name, error in failed.items()}
    return Stack(fits, bound.notes, index[[name in fits for name in names]], reasons)


def _of_group(call: Call, key: Any) -> Call | None:
    """The call that fits one group, where a condition can choose its rows."""
    columns, subset = by_columns(call.keywords["by"]), call.keywords.get("subset", "")
    if not all(isinstance(each, str) for each in (*columns, subset)):
        return None
    values = [np.asarray(value).item() for value in (key if len(columns) > 1 else [key])]
    conditions = [f"{quoted(name)} == {value!r}" for name, value in zip(columns, values, strict=True)]
    chosen = " and ".join([f"({subset})", *conditions] if subset else conditions)
    return call.with_keywords(by=None, skip_failed=None, subset=chosen)


def _index(groups: tuple[Any, ...], by: list[str]) -> pd.Index:
    if len(groups) < 2:
        raise SpecificationError(
            f"All rows have the same {listing(by)}, so there are no groups to compare. Remove by."
        )
    if len(set(map(group_name, groups))) < len(groups):
        raise DataError(f"Two groups of {listing(by)} would have the same name. Relabel one of them.")
    return pd.Index(groups, name=by[0]) if len(by) == 1 else pd.MultiIndex.from_tuples(groups, names=by)


def _failure(failed: Mapping[str, MisspecError], n_fitted: int, by: str) -> MisspecError:
    name, error = next(iter(failed.items()))
    message = f"In the group {by} = {name}: {error}"
    if len(failed) > 1:
        every = listing(failed, most=len(failed))
        message = f"{len(failed):,} of the {len(failed) + n_fitted:,} groups have no fit: {every}. {message}"
    if n_fitted > 1:
        message += f" To go on with the other {n_fitted:,} groups, set {spelt('skip_failed', True)}."
    return type(error)(message)
