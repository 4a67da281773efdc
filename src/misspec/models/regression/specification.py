"""From a formula, a family and a table to a regression and its sample."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from misspec.arrays import Array
from misspec.data.blocks import Block
from misspec.data.design import Design, factors_of
from misspec.data.factors import evaluate_column, require_known_labels
from misspec.data.formula import Formula, parse_expression, parse_formula, variables_of
from misspec.data.rows import Rows, Sampling, scan_rows
from misspec.data.sample import Sample
from misspec.data.table import Columns, as_table
from misspec.errors import IdentificationError, SpecificationError, listing
from misspec.models.base import Bound
from misspec.models.families import Family, find_family
from misspec.models.products import cross_product
from misspec.models.regression.encoder import Encoder
from misspec.models.regression.model import Regression, rows_per_block
from misspec.models.regression.options import check_rows, column_options, completed, given_options
from misspec.models.regression.outcomes import level_names, read_outcomes
from misspec.models.standardise import is_well_conditioned, learn_standardiser


@dataclass(frozen=True, eq=False)
class FormulaModel:
    """The arguments of `fit` that specify a regression."""

    formula: str
    family: str | Family | None = None
    offset: str | None = None
    success: Any = None
    trials: str | int | None = None
    event: str | None = None
    left: float | None = None
    right: float | None = None
    levels: Sequence[Any] | None = None

    def bind(self, data: Any, sampling: Sampling) -> Bound:
        choice, table = find_family(self.family), as_table(data)
        options = {name: value for name, value in vars(self).items() if name not in ("formula", "family")}
        given = given_options(choice, options, table.names)
        expressions = {
            role: parse_expression(role, text, table.names)
            for role, text in column_options(choice, given).items()
        }
        others = [name for factor in expressions.values() for name in variables_of(factor, table.names)]
        formula = parse_formula(self.formula, table.names, (*sampling.names(), *others))

        has_labels = choice.response != "numbers"
        as_labels = formula.categories | set(
            variables_of(formula.response, table.names) if has_labels else ()
        )
        expressions = {"y": formula.response, **expressions}
        factors = [*expressions.values(), *(f for part in formula.parts for f in factors_of(part))]
        labelled = [formula.response] * has_labels
        rows = scan_rows(table, [*formula.variables, *others], sampling, as_labels, factors, labelled)
        for factor in factors:
            require_known_labels(factor, rows.columns)

        outcomes, notes = None, list[str]()
        if has_labels:
            response = evaluate_column(formula.response, rows.columns, rows.positions, dict(rows.state))
            outcomes, notes = read_outcomes(choice.response, formula.response.expr, response, given)
        family = completed(choice, given, level_names(outcomes))
        _check_parts(formula, family)
        family = family.on_parts(len(formula.parts))
        notes += filter(None, [family.note])
        designs = tuple(
            Design.learn(part, rows.columns, rows.state, rows.sample.n_rows) for part in formula.parts
        )
        encoder = Encoder(formula, designs, expressions, outcomes, state=dict(rows.state))
        _check_names(Regression(family, encoder).names, rows.sample.nobs)

        encoder, sample = _encoded(rows, family, encoder)
        is_quasi = family.discrete and _has_fractions(encoder, rows)
        if is_quasi:
            notes.append(
                "The response is not whole, so this is a quasi-likelihood: only its robust errors apply."
            )
        model = Regression(family, encoder, is_quasi)
        return Bound(
            model, sample, (*rows.notes, *notes, *_how_columns_were_read(encoder, rows)), rows.groups
        )


def _checked_arrays(family: Family, encoder: Encoder, columns: Columns, positions: Array) -> dict[str, Array]:
    arrays = encoder.encode(columns, positions)
    check_rows(family, {role: factor.expr for role, factor in encoder.expressions.items()}, arrays, positions)
    return arrays


def _has_fractions(encoder: Encoder, rows: Rows) -> bool:
    if encoder.outcomes is not None:
        return False
    y = evaluate_column(encoder.formula.response, rows.columns, rows.positions, encoder.state)
    return bool(y.dtype.kind == "f" and (y != np.round(y)).any())


def _encoded(rows: Rows, family: Family, raw: Encoder) -> tuple[Encoder, Sample]:
    """The sample in a well-conditioned basis, and the encoder that puts any rows there."""
    sample = rows.encoded(functools.partial(_checked_arrays, family, raw))
    block_rows = rows_per_block(raw, sum(len(design.names) for design in raw.designs))
    standardisers = tuple(
        learn_standardiser(sample, f"x{part}", design, block_rows) for part, design in enumerate(raw.designs)
    )
    encoder = replace(raw, standardisers=standardisers)
    sample = sample.edit(lambda block: encoder.standardise(block.columns), block_rows)

    def products(block: Block) -> tuple[Array, ...]:
        designs = [encoder.stored(block.columns, part) for part in range(len(raw.designs))]
        return tuple(cross_product(x, x, np.ones((1, 1)))[0] for x in designs)

    if raw.has_codes and not all(map(is_well_conditioned, sample.total(products, block_rows))):
        # Dummies must be written out to be rotated, or to be named as collinear.
        return _encoded(rows, family, replace(raw, designs=tuple(replace(d, coded=()) for d in raw.designs)))
    return encoder, sample


def _check_parts(formula: Formula, family: Family) -> None:
    allowed = 1 + max(part for _, part in family.parts)
    if len(formula.parts) > allowed:
        raise SpecificationError(
            f"The formula has {len(formula.parts)} parts separated by |, but the {family.name} family takes "
            f"{allowed}. For groups of dependent rows, set cluster."
        )
    if not all(formula.parts):
        raise SpecificationError(
            f"The formula {formula.text!r} has no terms. For a constant alone, write y ~ 1."
        )
    if family.cutpoint and all(term.degree for term in formula.parts[0]):
        raise SpecificationError(
            f"In the {family.name} family the cutpoints already take the place of the intercept. "
            "Remove the 0 or -1 from the formula."
        )
    if any(formula.response in term.factors for part in formula.parts for term in part):
        raise SpecificationError(
            f"{formula.response.expr} is on both sides of the formula. Remove it on the right."
        )


def _check_names(names: tuple[str, ...], nobs: int) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise SpecificationError(f"Two parameters would be named {listing(repeated)}. Rename that column.")
    if len(names) >= nobs:
        raise IdentificationError(
            f"The model has {len(names):,} parameters but only {nobs:,} rows. Standard errors need more rows "
            "than parameters, so remove terms or merge levels."
        )


def _how_columns_were_read(encoder: Encoder, rows: Rows) -> Iterator[str]:
    for role, factor in encoder.expressions.items():
        if role != "y":
            verb = {"event": "column is", "trials": "are"}.get(role, "is")
            yield f"The {role} {verb} {factor.expr}."
    codings = {c.factor.expr: c for d in encoder.designs for product in d.products for c in product}
    if numbers := [name for name, values in rows.columns.items() if not isinstance(values, pd.Categorical)]:
        yield f"Read as numbers: {listing(numbers, most=30)}."
    for name, coding in codings.items():
        if coding.levels is not None and coding.contrasts is not None:
            uncoded = coding.levels[~coding.contrasts.any(axis=0)].tolist()
            reference = f", with {uncoded[0]!r} as the reference" if uncoded else ""
            yield f"{name} is a category of {len(coding.levels):,} levels{reference}."
