"""Predictions of single rows: the fitted ones, or others whose levels were seen."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.sample import Sample
from misspec.core.tolerances import IDENTIFIED_EFFECT
from misspec.errors import DataError, InferenceError, listing, row_listing
from misspec.estimation.estimate import Estimate
from misspec.inference.absorbed.means import effect_columns
from misspec.inference.absorbed.noise import Noise, Spread, added_up, extended, random_effects
from misspec.inference.absorbed.requirements import absorbed_model
from misspec.inference.effects.averages import errors_and_dfs
from misspec.inference.effects.population import Population, broadcast
from misspec.inference.estimates import Fitted
from misspec.io.columns.levels import numbers_behind
from misspec.io.data import as_table
from misspec.models.absorbed.factors import columns_of
from misspec.models.absorbed.groupings import Grouping
from misspec.models.absorbed.projection import Projection


def placed(estimate: Estimate, population: Population, data: Any) -> Population:
    """Other rows with their effects. Those of a level that the fit dropped, or of none, are left out."""
    model, fitted, block = absorbed_model(estimate), estimate.sample.table, population.sample.table
    own = [model.grouping(fitted, j) for j in range(len(model.factors))]
    columns = _level_columns(estimate, data, block.rows)
    block = replace(block, columns={**block.columns, **columns})
    is_kept = np.all([np.isfinite(values) for values in columns.values()], axis=0)
    for j, grouping in enumerate(own):
        is_kept &= np.append(grouping.tally(), 0)[columns[f"levels{j}"]] > 0
    if not is_kept.any():
        raise DataError("None of the rows has a level that the fit kept. Its notes say why it dropped some.")
    block, n = block.take(np.flatnonzero(is_kept)), len(fitted)

    both = [extended(grouping, model.grouping(block, j)) for j, grouping in enumerate(own)]
    weights = np.append(np.ones(n), np.zeros(len(block)))
    projection = Projection([both[j] for j in model.solved], weights)

    def carried(lines: Array) -> Array:
        """Sums of effects, from the fitted rows to the others."""
        return projection.fitted(list(np.pad(lines, ((0, 0), (0, len(block))))))[:, n:]

    rng = np.random.default_rng(0)
    trial = np.sum([random_effects(grouping, rng) for grouping in both], axis=0)
    if (is_free := np.abs(carried(trial[None, :n])[0] - trial[n:]) > IDENTIFIED_EFFECT).any():
        raise InferenceError(
            f"The fitted rows do not show what the absorbed effects add up to in "
            f"{row_listing(block.rows[is_free])}: no chain of them links those levels, or a level's slope is "
            "not known. Leave those rows out."
        )
    known = effect_columns(estimate)
    added = {"effects": carried(known["effects"][None])[0], "following": carried(known["following"].T).T}
    sample = population.sample.subset(lambda _: replace(block, columns={**block.columns, **added}))
    return replace(population, sample=sample)


def _level_columns(estimate: Estimate, data: Any, positions: Array) -> dict[str, Array]:
    """As `with_levels` names them. A missing level has the code -1."""
    model, table = absorbed_model(estimate), as_table(broadcast(data))
    is_id = columns_of(model.factors)
    if absent := [name for name in is_id if name not in table.names]:
        raise DataError(f"Each row needs its absorbed effects, so add {listing(absent)} to the data.")
    read = table.read(list(is_id), [name for name in is_id if is_id[name]])[0]
    columns = {}
    for j, (factor, labels) in enumerate(zip(model.factors, model.labels, strict=True)):
        ids = [np.asarray(read[name][positions]) for name in factor.ids]
        given = pd.Index(ids[0]) if len(ids) == 1 else pd.MultiIndex.from_arrays(ids)
        codes = labels.get_indexer(given)
        if (is_new := (codes < 0) & ~np.any([pd.isna(each) for each in ids], axis=0)).any():
            raise DataError(
                f"The fit has no effect for {listing(map(repr, given[is_new].unique().tolist()))} of "
                f"{factor.name}, in {row_listing(positions[is_new])}. Leave those rows out. For new levels, "
                "fit a random effect, as in y ~ x + (1 | g)."
            )
        columns[f"levels{j}"] = codes
        for m, name in enumerate(factor.slopes):
            if isinstance(numbers := numbers_behind(read[name][positions]), pd.Categorical):
                raise DataError(f"A slope by level needs numbers, but {name} holds labels. Convert it.")
            columns[f"levels{j} slope{m}"] = numbers.astype(float)
    return columns


def with_spread(fit: Fitted, sample: Sample, is_fitted: bool) -> Sample:
    """The rows with the `Spread` of their effects."""
    model, block = absorbed_model(fit.estimate), sample.table
    groupings: list[Grouping] = [model.grouping(block, j) for j in range(len(model.factors))]

    def spread(noise: Noise) -> Spread:
        places: slice | Array = slice(len(noise.block), None)
        if is_fitted:  # each way of clustering has its own order
            places = noise.block.places_of(block.rows)
        dfs = [noise.level_dfs(place)[groupings[j].codes] for place, j in enumerate(model.solved)]
        return noise.spread(lambda each: noise.projection.spread(each)[places], np.min(dfs, axis=0))

    found = added_up([spread(noise) for noise in Noise.each(fit, () if is_fitted else groupings)])
    added = {"variances": found.variances, "covariances": found.covariances, "dfs": found.dfs}
    return sample.map(lambda block: replace(block, columns={**block.columns, **added}))


def errors_of_rows(fit: Fitted, block: Block, gradients: Array) -> tuple[Array, Array]:
    """Of rows `with_spread`, in units of the linear predictor. The gradients hold the effects still."""
    gradients = gradients + block.columns["following"]
    spread = Spread(*(block.columns[name] for name in ("variances", "covariances", "dfs")))
    return spread.errors_and_dfs(gradients, *errors_and_dfs(fit, gradients))
