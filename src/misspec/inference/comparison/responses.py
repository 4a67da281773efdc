"""Check that two likelihoods are of the same observations, and put them on one scale."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import DERIVED, Block
from misspec.core.capabilities import Response
from misspec.core.sample import GROUP_CODE, Sample
from misspec.core.tolerances import RECOMPUTED_ROUNDING, RECOVERED_ROUNDING
from misspec.errors import InferenceError, listing, row_listing
from misspec.inference.comparison.alignment import ROWS_AT_ONCE, is_one_to_one
from misspec.inference.comparison.jacobian import parse_transform
from misspec.inference.comparison.normalisation import is_whole, total_probability
from misspec.inference.comparison.rivals import Rival, Rivals
from misspec.io.table import Notes

ORDINALS = ("first", "second")
"""What messages call the two models."""
DECLARE = "If it is right as it stands, say so with response= and discrete= in its Likelihood."
"""The remedy when a check of a user's likelihood may be mistaken."""


def on_one_scale(rivals: Rivals, sample: Sample, subsample: Block) -> tuple[Rivals, Notes]:
    """The rivals with any Jacobian they need. Raises if their likelihoods cannot be compared."""
    first, second = (rival.response(subsample) for rival in rivals)
    for ordinal, response in zip(ORDINALS, (first, second), strict=True):
        if response is not None and response.is_quasi:
            raise InferenceError(
                f"The {ordinal} fit is a quasi-likelihood: {response.name} is not whole, so its values have "
                "no probability to compare. Test terms with wald, or choose a family for amounts."
            )
    if first is None and second is None:
        return rivals, _check_unnamed(rivals, sample, subsample)
    if first is not None and second is not None:
        return _reconciled(rivals, sample, first, second)

    unnamed = int(second is None)
    stated = rivals[1 - unnamed].known_response(subsample)
    rival = _assuming(rivals[unnamed], stated, subsample)
    rivals = (rivals[0], rival) if unnamed else (rival, rivals[1])
    found, notes = _reconciled(rivals, sample, *(each.known_response(subsample) for each in rivals))
    own = rival.known_response(subsample)
    if own.values.ndim > 1 or stated.censoring is not None or stated.given:
        return found, (*notes, _on_trust(f"{rival.model.description} is a full likelihood of {own.name}"))
    _require_normalised(rival, subsample, own.column, stated.discrete)
    return found, notes


def _reconciled(rivals: Rivals, sample: Sample, first: Response, second: Response) -> tuple[Rivals, Notes]:
    if first.discrete != second.discrete:
        mass, density = ORDINALS if first.discrete else ORDINALS[::-1]
        raise InferenceError(
            f"The {mass} model gives a probability mass and the {density} a density, whose height depends on "
            "the units of the response. Compare two models of counts, or two of a continuous response."
        )
    if first.given != second.given:
        raise InferenceError(
            f"Only one of the models takes {first.name} with {first.given or second.given} as given, so "
            "their likelihoods are of different things. Let both model that, or neither."
        )

    def responses(block: Block) -> list[Response]:
        return [rival.known_response(block) for rival in rivals]

    if first.entry is not None and second.entry is not None:
        rows = _rows_where(sample, lambda b: _unequal(*(np.asarray(each.entry) for each in responses(b))))
        if len(rows):
            raise InferenceError(
                f"The models have different times of entry in {row_listing(rows)}, so their likelihoods are "
                "of different things. Give both the same entry."
            )
    is_censored = first.censoring is not None or second.censoring is not None
    if is_censored and not any(rival.assumed for rival in rivals):
        rows = _rows_where(sample, lambda b: _unequal(*(_censoring(each) for each in responses(b))))
        if len(rows):
            raise InferenceError(
                f"The models censor different rows, such as {row_listing(rows)}, so one gives a probability "
                "where the other gives a density. Compare models with the same censoring. A Family of your "
                "own marks its censored rows with censoring=, or with a column named event."
            )
    if not len(rows := _rows_where(sample, lambda b: _unequal(*(each.values for each in responses(b))))):
        return rivals, ()

    if first.variables == second.variables and first.discrete and first.values.shape == second.values.shape:
        seen = sample.total(lambda block: [_distinct_pairs(*responses(block))], ROWS_AT_ONCE)
        if is_one_to_one(*np.hstack(seen)):
            return rivals, ()
    if first.name == second.name:
        raise _different_data(first.name, rows)
    if first.variables == second.variables and len(first.variables) == 1 and not first.discrete:
        return _with_jacobians(rivals, sample, first, second)
    raise InferenceError(
        f"The models explain different responses, {first.name} and {second.name}, so their likelihoods do "
        "not compare. If one is a transform of the other, write it in the formula, as in log(y) ~ x."
    )


def _with_jacobians(
    rivals: Rivals, sample: Sample, first: Response, second: Response
) -> tuple[Rivals, Notes]:
    (variable,) = first.variables
    transforms = []
    for response in first, second:
        if (transform := parse_transform(response.name, variable)) is None:
            raise InferenceError(
                f"The models explain {first.name} and {second.name}, and the Jacobian of {response.name} is "
                "not known. Write it with logarithms, powers and constants, or as a Likelihood of "
                f"{variable}."
            )
        transforms.append(transform)
    own, other = (
        replace(s, transform=t if t.steps else None) for s, t in zip(rivals, transforms, strict=True)
    )

    def differ(block: Block) -> Array:
        originals = (
            t.undo(s.known_response(block).values)[0] for s, t in zip(rivals, transforms, strict=True)
        )
        return _unequal(*originals, tolerance=RECOVERED_ROUNDING)

    if len(rows := _rows_where(sample, differ)):
        raise InferenceError(
            f"{first.name} and {second.name} do not lead back to the same {variable} in {row_listing(rows)}. "
            "Fit both models to the same data, with a transform that is one to one."
        )
    if len(rows := _rows_where(sample, lambda b: ~np.isfinite(own.log_jacobian(b) - other.log_jacobian(b)))):
        raise InferenceError(
            f"Between {first.name} and {second.name} the Jacobian is zero or infinite in "
            f"{row_listing(rows)}, so one model gives {variable} no finite density there. Choose another "
            "transform."
        )
    changed = listing(r.name for r, rival in ((first, own), (second, other)) if rival.transform)
    return (own, other), (f"The Jacobian of {changed} is included, so that the densities are of {variable}.",)


def _assuming(rival: Rival, stated: Response, subsample: Block) -> Rival:
    """The rival with the other's response, found among its own columns by name or else by value."""
    columns = rival.own(subsample).columns
    equal = [name for name, values in columns.items() if not _unequal(values, stated.values).any()]
    named = [name for name in stated.variables if name in columns and len(stated.variables) == 1]
    if not (found := equal or named):
        raise InferenceError(
            f"One model explains {stated.name}, but {rival.model.description} reads only {listing(columns)}. "
            "Compare models of the same response, and give it a column of its own."
        )
    column = min(found, key=lambda name: name not in named)
    assumed = Response(column, columns[column], stated.discrete, (column,), column, given=stated.given)
    return replace(rival, assumed=replace(assumed, values=assumed.values[:0]))


def _require_normalised(rival: Rival, subsample: Block, column: str, discrete: bool) -> None:
    if (total := total_probability(rival, subsample, column, discrete).objection) is not None:
        raise InferenceError(
            f"The other model gives a {'probability mass' if discrete else 'density'} for {column}, but "
            f"{rival.model.description} adds up to {total:.3g} over {column}, not 1. It may lack a constant "
            f"or a Jacobian, or be a {'density' if discrete else 'mass'}. {DECLARE}"
        )


def _check_unnamed(rivals: Rivals, sample: Sample, subsample: Block) -> Notes:
    """Neither model names its response. If one adds up to 1 over a column, then the other must as well."""
    own, other = (_data_columns(rival.own(subsample)) for rival in rivals)
    if not (shared := [name for name in own if name in other]):
        raise InferenceError(
            f"The likelihoods share no column: one reads {listing(own)} and the other {listing(other)}. "
            "Compare models of the same response."
        )

    def differ(name: str, block: Block) -> Array:
        return _unequal(*(rival.own(block).columns[name] for rival in rivals))

    for name in shared:
        if len(rows := _rows_where(sample, functools.partial(differ, name))):
            raise _different_data(name, rows)

    refusal = None
    for name in dict.fromkeys([*shared, *own, *other]):
        for rival, opponent in rivals, rivals[::-1]:
            if (discrete := _kind_over(rival, subsample, name)) is None:
                continue
            if name not in shared:
                refusal = refusal or InferenceError(
                    f"{rival.model.description} is a distribution of {name}, which "
                    f"{opponent.model.description} does not read. Compare models of the same response. "
                    f"{DECLARE}"
                )
                continue
            try:
                _require_normalised(opponent, subsample, name, discrete)
            except InferenceError as error:
                refusal = refusal or error
            else:
                return ()
    if refusal is not None:
        raise refusal
    return (_on_trust("both are likelihoods of the same response, with the same constants"),)


def _data_columns(block: Block) -> list[str]:
    return [name for name in block.columns if name != GROUP_CODE and not name.startswith(DERIVED)]


def _kind_over(rival: Rival, subsample: Block, column: str) -> bool | None:
    """Whether the likelihood is a mass (True) or a density (False) of the column, or None if neither."""
    values = rival.own(subsample).columns.get(column)
    if values is None or values.ndim > 1:
        return None
    for discrete, is_possible in (True, is_whole(values)), (False, values.dtype.kind == "f"):
        if is_possible and total_probability(rival, subsample, column, discrete).is_one:
            return discrete
    return None


def _rows_where(sample: Sample, condition: Callable[[Block], Array]) -> Array:
    """The first few rows that meet the condition."""
    found = sample.total(lambda block: [np.sort(block.rows[condition(block)])[:3]], ROWS_AT_ONCE)
    return np.sort(np.concatenate(found))[:3]


def _unequal(left: Array, right: Array, *, tolerance: float = RECOMPUTED_ROUNDING) -> Array:
    """For each row, whether the values differ by more than rounding."""
    if left.shape != right.shape:
        return np.ones(len(left), dtype=bool)
    differ = left != right
    if differ.any():
        sizes = np.abs(left[~np.isnan(left)].astype(float))
        floor = tolerance * float(np.median(sizes)) if len(sizes) else 0.0
        differ = ~np.isclose(left, right, tolerance, floor, equal_nan=True)
    return differ.reshape(len(left), -1).any(axis=1) if left.ndim > 1 else differ


def _censoring(response: Response) -> Array:
    return np.zeros(len(response.values)) if response.censoring is None else response.censoring


def _distinct_pairs(first: Response, second: Response) -> Array:
    """A missing value counts as one more, which NaN in a complex number would not."""
    own, other = (np.nan_to_num(each.values.ravel(), nan=np.finfo(float).min) for each in (first, second))
    pairs = np.unique(own + 1j * other)
    return np.stack([pairs.real, pairs.imag])


def _different_data(name: str, rows: Array) -> InferenceError:
    return InferenceError(
        f"The fits have different values of {name}, first in {row_listing(rows)}. Fit both models to the "
        "same rows of the same data, in the same order."
    )


def _on_trust(claim: str) -> str:
    return f"It could not be checked, and is taken on trust, that {claim}."
