"""Split a fit's independent units, so that errors from one share owe nothing to a search on the other."""

import numbers

import numpy as np

from misspec.core.arrays import Array, Seed
from misspec.core.capabilities import HasGroups
from misspec.core.resampling import seed_sequence
from misspec.errors import InferenceError, SpecificationError, spelt
from misspec.formula import editing
from misspec.formula.parser import parse_formula
from misspec.inference.fit import Fit
from misspec.io.data import as_table
from misspec.models.call import Call

TIME_STEPS = 1000
"""How finely a series can be cut."""


def split(fit: Fit, call: Call, holdout: float, rng: Seed) -> tuple[Array, Array]:
    """Masks of the table's rows: those to search on, and those held out. A series holds out its end."""
    _require_splittable(fit, call, holdout)
    rows, timeline = fit.sample.table, fit.sampling.timeline
    if timeline is not None:
        is_held = timeline.codes(rows, TIME_STEPS) >= TIME_STEPS * (1 - holdout)
    else:
        _, units = np.unique(rows.rows if rows.clusters is None else rows.clusters[:, 0], return_inverse=True)
        order = np.random.default_rng(seed_sequence(rng)).permutation(units.max() + 1)
        is_held = order[units] < round(holdout * len(order))
    positions = rows.rows
    if isinstance(model := fit.estimate.model, HasGroups):
        positions = model.rows(rows).rows
        is_held = np.repeat(is_held, model.sum_by_group(np.ones(len(positions), dtype=int), rows))
    searched, held = np.zeros((2, _table_length(fit, call)), dtype=bool)
    searched[positions[~is_held]] = held[positions[is_held]] = True
    return searched, held


def _require_splittable(fit: Fit, call: Call, holdout: float) -> None:
    name = spelt("holdout")
    if not (isinstance(holdout, numbers.Real) and 0 < holdout < 1):
        raise SpecificationError(f"{name} is a share between 0 and 1, such as 0.5, not {holdout!r}.")
    fit.sample.require_table(
        InferenceError(f"{name} needs the rows in memory. Search on some files, and fit the others.")
    )
    if fit.sample.has_counts:
        raise InferenceError(f"{name} cannot divide a row that has a frequency weight. Repeat the rows.")
    if fit.sampling.is_two_way:
        raise InferenceError(f"Two-way clusters leave no independent share. Remove {name}, or one way.")
    if "fpc" in call.keywords:
        raise InferenceError(f"{spelt('fpc')} is for the whole sample. Remove it, or {name}.")


def _table_length(fit: Fit, call: Call) -> int:
    table = as_table(fit.data)
    name = parse_formula(f"{editing.sides(call.formula)[0]} ~ 1", table.names).response.variables[0]
    return len(table.read([name], [name])[0][name])
