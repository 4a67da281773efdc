"""From a formula, a family and a table to a regression and its sample."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.counts import is_whole
from misspec.core.sample import Sample
from misspec.errors import IdentificationError, LimitError, SpecificationError, listing, spelt
from misspec.formula.dates import labels_as_days, read_as_days, require_local_times
from misspec.formula.design import MOST_DESIGN_CELLS, Design
from misspec.formula.expression import Factor, Lookup
from misspec.formula.factors import evaluate_column, require_known_labels
from misspec.formula.first_pass import scan_rows
from misspec.formula.parser import Formula, parse_expression, parse_formula
from misspec.formula.subset import with_condition
from misspec.formula.transforms import depends_on_other_rows
from misspec.io.columns.levels import numbers_behind
from misspec.io.data import as_table
from misspec.io.rows import Rows, SamplingColumns
from misspec.io.table import Columns
from misspec.models.families.binary import for_shares
from misspec.models.families.family import Family, find_family
from misspec.models.regression.aliasing import without_redundant_columns
from misspec.models.regression.censoring import censoring_notes
from misspec.models.regression.encoder import Encoder
from misspec.models.regression.model import Regression, rows_per_block
from misspec.models.regression.options import check_rows, configured, with_auxiliary_formulas
from misspec.models.regression.outcomes import are_shares, level_names, read_outcomes, refuse_stray_shares
from misspec.models.regression.standardise import NullSpace, learn_standardiser
from misspec.models.specification import Bound

MOST_COLUMNS_OF_LONG_DESIGN = 2000
"""Each block of rows adds a k by k sum, so a wider design takes minutes."""


class FormulaModel:
    """The arguments of `fit` that specify a regression."""

    def __init__(self, formula: str, family: str | Family | None = None, **options: Any) -> None:
        self.formula, self.family = formula, find_family(family)
        self.given = {name: value for name, value in options.items() if value is not None}

    def bind(
        self, data: Any, sampling: SamplingColumns, further: Sequence[str] = (), ids: Sequence[str] = ()
    ) -> Bound:
        """The encoder also makes a design of each of the `further` terms. Rows need all the `ids`."""
        table, given = as_table(data), self.given
        sampling = with_condition(sampling, table.names)
        family = configured(self.family, given, table.names)
        expressions = {
            role: parse_expression(role, given[role], table.names)
            for role in ("offset", *family.columns)
            if role in given
        }
        others = [name for factor in expressions.values() for name in factor.variables]
        reserved = (*sampling.names(), *others, *ids)
        written = parse_formula(self.formula, table.names, reserved)
        formula = with_auxiliary_formulas(written, family, given, table.names, reserved)
        n_used = len(formula.parts)
        for terms in further:
            parsed = parse_formula(f"{self.formula.partition('~')[0]}~ {terms}", table.names, reserved)
            formula = replace(formula, parts=formula.parts + parsed.parts)

        has_labels = family.response != "numbers"
        as_labels = formula.categories | set(formula.response.variables if has_labels else ())
        expressions = {"y": formula.response, **expressions}
        factors = [*expressions.values(), *formula.factors[1:]]
        labelled = [formula.response] if family.response in ("nominal", "ordinal") else []
        only_ids = set(ids).difference(formula.variables, others)
        names = list(dict.fromkeys([*formula.variables, *others, *ids]))
        rows = scan_rows(table, names, sampling, as_labels | only_ids, factors, labelled, only_ids)
        dates = read_as_days(names, rows.notes)
        require_local_times(factors, rows.columns, rows.notes)
        for factor in factors:
            require_known_labels(factor, rows.columns, dates)
        _check_dates(formula, rows.columns)
        row_dependent = _row_dependent(factors, rows)

        outcomes, notes, is_share = None, list[str](), False
        if has_labels:
            response = evaluate_column(formula.response, rows.columns, rows.positions, rows.state)
            takes_shares = family.response == "binary" and not family.traits.uses_jax
            if takes_shares and "success" not in given and are_shares(response):
                family, is_share = for_shares(family), True
            else:
                outcomes, notes = read_outcomes(family.response, formula.response.expr, response, given)
        if outcomes and family.traits.build and family.levels:
            family = family.traits.build(levels=level_names(outcomes))
        n_written = len(written.parts)
        _check_parts(formula, n_written, family)
        family = family.on_parts(n_written).with_formulas(range(n_written, n_used))
        notes += filter(None, [family.traits.note])
        designs = tuple(
            Design.learn(part, rows.columns, rows.state, rows.sample.n_rows) for part in formula.parts
        )
        is_quasi = is_share or (family.discrete and not has_labels and _has_fractions(formula.response, rows))
        counts = [name for name, rule in family.rules.items() if rule.is_count]
        encoder = Encoder(
            formula,
            designs,
            expressions,
            outcomes,
            state=rows.state,
            dtypes={name: values.dtype for name, values in rows.columns.items()},
            dates=dates,
            row_dependent=row_dependent,
            counts=[*counts, "y"] if family.discrete and not is_quasi else counts,
        )
        encoder = _with_distinct_names(family, encoder)
        if not any(map(_may_have_empty_cells, designs)):
            _check_count(family, encoder, rows.sample.nobs)
        encoder, sample = _encoded(rows, family, encoder)
        _check_count(family, encoder, rows.sample.nobs)
        if is_share:
            refuse_stray_shares(formula.response.expr, sample)
        notes += (redundancy.note for redundancy in encoder.redundancies)
        notes += censoring_notes(family, formula.response.expr, sample)
        if is_quasi:
            kind = "a share" if is_share else "not whole"
            notes.append(
                f"The response is {kind}, so this is a quasi-likelihood: only its robust errors apply."
            )
        model = Regression(family, encoder, is_quasi)
        return Bound(
            model, sample, (*rows.notes, *notes, *_how_columns_were_read(family, encoder, rows)), rows.groups
        )


def _check_dates(formula: Formula, columns: Columns) -> None:
    """A date that one term wants as labels would silently be labels in the others too."""
    for factor in formula.factors[1:]:
        if isinstance(factor.node, Lookup) and factor.expr in formula.categories:
            values = columns[factor.expr]
            if isinstance(values, pd.Categorical) and labels_as_days(values) is not None:
                raise SpecificationError(
                    f"{factor.expr} holds dates, which another term takes as labels. For its trend in days, "
                    f"write I({factor.expr}). For a term for each date, write C({factor.expr})."
                )


def _row_dependent(factors: Sequence[Factor], rows: Rows) -> tuple[Factor, ...]:
    found = tuple(factor for factor in factors if depends_on_other_rows(factor, rows.columns, rows.state))
    if found:
        rows.sample.require_table(
            SpecificationError(
                f"{found[0].expr} cannot be used on streamed data, because its value in one row depends on "
                "other rows. Use center(), scale(), poly() or bs(), or write the constant as a number."
            )
        )
    return found


def _checked_arrays(family: Family, encoder: Encoder, columns: Columns, positions: Array) -> dict[str, Array]:
    arrays = encoder.encode(columns, positions)
    check_rows(family, {role: factor.expr for role, factor in encoder.expressions.items()}, arrays, positions)
    return arrays


def _has_fractions(response: Factor, rows: Rows) -> bool:
    """Amounts that are all near zero are in small units, and not zeros up to rounding."""
    y = numbers_behind(evaluate_column(response, rows.columns, rows.positions, rows.state))
    return y.dtype.kind == "f" and bool(not is_whole(y).all() or 0 < np.abs(y).max() < 0.5)


def _encoded(rows: Rows, family: Family, raw: Encoder) -> tuple[Encoder, Sample]:
    """The sample in a well-conditioned basis, and the encoder that puts any rows there."""
    n_rows, n_columns = rows.sample.n_rows, sum(len(design.names) for design in raw.designs)
    is_long = n_rows * n_columns > MOST_DESIGN_CELLS and rows.sample.fits_in_memory
    if is_long and n_columns > MOST_COLUMNS_OF_LONG_DESIGN:
        raise LimitError(
            f"The design has {n_rows:,} rows by {n_columns:,} columns. Past {MOST_DESIGN_CELLS * 8e-9:.0f} "
            f"GB of cells, the limit is {MOST_COLUMNS_OF_LONG_DESIGN:,} columns. Move a category of many "
            f"levels from the formula to {spelt('absorb')}, or merge its levels."
        )
    sample = rows.encoded(functools.partial(_checked_arrays, family, raw))
    block_rows = rows_per_block(raw, n_columns)
    designs, standardisers, redundancies = list(raw.designs), [], list(raw.redundancies)
    for part, design in enumerate(raw.designs):
        found = learn_standardiser(sample, part, design, block_rows)
        if found is None:
            designs[part] = replace(design, coded=())
        elif isinstance(found, NullSpace):
            designs[part], redundancy = without_redundant_columns(design, found, part)
            redundancies.append(redundancy)
        else:
            standardisers.append(found)
    if len(standardisers) < len(designs):
        del sample  # before another as large is made
        return _encoded(rows, family, replace(raw, designs=tuple(designs), redundancies=tuple(redundancies)))
    encoder = replace(raw, standardisers=tuple(standardisers))
    return encoder, sample.edit(lambda block: encoder.standardise(block.columns), block_rows)


def _check_parts(formula: Formula, n_written: int, family: Family) -> None:
    allowed = 1 + max(part for _, part in family.parts)
    if n_written > allowed:
        raise SpecificationError(
            f"The formula has {n_written} parts separated by |, but the {family.name} family takes "
            f"{allowed}. For fixed effects, set {spelt('absorb')}. For groups of dependent rows, set cluster."
        )
    if not all(formula.parts):
        raise SpecificationError(
            f"The formula {formula.text!r} has no terms. For a constant alone, write y ~ 1."
        )
    if family.cutpoint and all(formula.parts[0]):
        raise SpecificationError(
            f"In the {family.name} family the cutpoints already take the place of the intercept. "
            "Remove the 0 or -1 from the formula."
        )
    if any(factor.node == formula.response.node for factor in formula.factors[1:]):
        raise SpecificationError(
            f"{formula.response.expr} is on both sides of the formula. Remove it on the right."
        )


def _with_distinct_names(family: Family, encoder: Encoder) -> Encoder:
    """A column that is called Intercept, say, is shown in backticks."""
    names = Regression(family, encoder).names
    if not (repeated := {name for name, count in Counter(names).items() if count > 1}):
        return encoder
    unprefixed = {name.removeprefix(prefix) for name in repeated for prefix, _ in family.parts}
    renamed = replace(encoder, designs=tuple(design.quoting(unprefixed) for design in encoder.designs))
    if Regression(family, renamed).names == names:
        raise SpecificationError(
            f"Two parameters would be named {listing(sorted(repeated))}. Rename a level."
        )
    return _with_distinct_names(family, renamed)


def _may_have_empty_cells(design: Design) -> bool:
    return any(sum(coding.levels is not None for coding in recipe.codings) > 1 for recipe in design.recipes)


def _check_count(family: Family, encoder: Encoder, nobs: int) -> None:
    names = Regression(family, encoder).names
    if len(names) >= nobs:
        raise IdentificationError(
            f"The model has {len(names):,} parameters but only {nobs:,} rows. Standard errors need more rows "
            "than parameters, so remove terms or merge levels."
        )


def _how_columns_were_read(family: Family, encoder: Encoder, rows: Rows) -> Iterator[str]:
    for role, factor in encoder.expressions.items():
        if role != "y":
            verb = "is" if role == "offset" else family.rules[role].label
            yield f"The {role} {verb} {factor.expr}."
    codings = {coding.factor.expr: coding for design in encoder.designs for coding in design.codings}
    used = {*encoder.formula.variables, *(v for each in encoder.expressions.values() for v in each.variables)}
    columns = {name: values for name, values in rows.columns.items() if name in used}
    if numbers := [name for name, values in columns.items() if not isinstance(values, pd.Categorical)]:
        yield f"Read as numbers: {listing(numbers, most=30)}."
    for name, coding in codings.items():
        if coding.levels is not None and coding.contrasts is not None:
            uncoded = coding.levels[~coding.contrasts.any(axis=0)].tolist()
            reference = f", with {uncoded[0]!r} as the reference" if uncoded else ""
            yield f"{name} is a category of {len(coding.levels):,} levels{reference}."
