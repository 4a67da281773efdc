"""From a formula with random effects, a family and a table to a model and its sample of groups."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.matrices import is_invertible
from misspec.errors import DataError, IdentificationError, SpecificationError, listing, spelt
from misspec.formula.random_terms import RandomTerm, split_random_terms
from misspec.io.columns.levels import ids_of
from misspec.io.data import as_table
from misspec.io.memory import check_ids
from misspec.io.rows import SamplingColumns
from misspec.io.table import Table
from misspec.models.families.family import Family
from misspec.models.hierarchical.groups import LEVELS, Packing, labelled
from misspec.models.hierarchical.integrated import MOST_INTEGRATED_EFFECTS
from misspec.models.hierarchical.model import Hierarchical
from misspec.models.hierarchical.structure import Rank, Structure, Term
from misspec.models.regression import FormulaModel
from misspec.models.regression.model import Regression
from misspec.models.specification import Bound


class HierarchicalFormula:
    """The arguments of `fit` that specify a regression with random effects."""

    def __init__(self, formula: str, family: str | Family | None = None, **options: Any) -> None:
        self.formula, (fixed, self.random) = formula, split_random_terms(formula)
        self.ids = tuple(dict.fromkeys(name for term in self.random for name in term.columns))
        self.fixed = FormulaModel(fixed, family, **options)

    def bind(self, data: Any, sampling: SamplingColumns) -> Bound:
        source = as_table(data)
        table = Table(source.names, source.fetch, source.index)  # groups are gathered in memory
        table.require(self.ids)
        bound = self.fixed.bind(
            table, self._sampling(sampling), [term.terms for term in self.random], self.ids
        )
        assert isinstance(bound.model, Regression)
        regression, rows = self._described(bound.model), bound.sample.table
        codes, labels, levels = _levels(table, self.random, rows.rows)
        rows = replace(rows, columns={**rows.columns, LEVELS: codes})
        structure = _structure(regression, self.random, levels)
        innermost = self.random[int(np.argmax(levels))].columns
        model = Hierarchical(
            regression,
            Packing.of(rows),
            innermost,
            len(rows) / len(labels[0]),
            structure=structure,
            labels=labels,
        )
        _require_possible(model, len(rows))
        for term in structure.terms:
            _require_identified(model, term, rows)
        groups = model.groups(rows)
        counts = listing(f"{len(level):,} groups of {level.name}" for level in labels)
        note = f"The {len(rows):,} rows are in {counts}, whose effects are taken to be normal."
        sample = bound.sample.subset(lambda _: groups).with_sampling(group_labels=labels[0])
        return Bound(model, sample, (note, *bound.notes), bound.groups)

    def _sampling(self, sampling: SamplingColumns) -> SamplingColumns:
        if sampling.freq_weights is not None:
            raise SpecificationError(
                f"With random effects, {spelt('freq_weights')} could repeat a row or a whole group. Write "
                "the repeats out, or for repeated trials use the binomial family."
            )
        if sampling.cluster is None and not (sampling.strata is None and sampling.fpc is None):
            return replace(sampling, cluster=self.ids[0])  # a group is one observation, and so one PSU
        return sampling

    def _described(self, regression: Regression) -> Regression:
        """With the formula's text as the user wrote it."""
        formula = regression.encoder.formula
        formula = replace(formula, text=self.formula + formula.text.removeprefix(self.fixed.formula))
        return replace(regression, encoder=replace(regression.encoder, formula=formula))


def _levels(
    table: Table, random: Sequence[RandomTerm], positions: Array
) -> tuple[Array, list[pd.Index], list[int]]:
    """Each row's codes and the groups' labels, from the outermost level inwards, and each term's level."""
    found = {
        columns: _groups(table, columns, positions) for columns in dict.fromkeys(t.columns for t in random)
    }
    order = sorted(found, key=lambda columns: len(found[columns][1]))
    for outer, inner in itertools.pairwise(order):
        (outer_codes, outer_labels), (codes, labels) = found[outer], found[inner]
        parents = np.empty(len(labels), dtype=int)
        parents[codes] = outer_codes
        first, second = outer_labels.name, labels.name
        if (parents[codes] != outer_codes).any():
            raise SpecificationError(
                f"The groups of {first} and {second} are crossed, so no part of the data is independent of "
                f"the rest, and robust errors have nothing to rest on. Leave the random effects out and "
                f"cluster both ways, with {spelt('cluster', [first, second])}, or keep one and make the "
                f"other a term, as C({first}). If ids are only reused within groups, write "
                f"(1 | {first}/{second})."
            )
        if len(labels) == len(outer_labels):
            raise IdentificationError(f"{first} and {second} make the same groups. Use only one of them.")
    codes = np.column_stack([found[columns][0] for columns in order])
    return codes, [found[columns][1] for columns in order], [order.index(term.columns) for term in random]


def _groups(table: Table, names: Sequence[str], positions: Array) -> tuple[Array, pd.Index]:
    """Codes, in the order of their labels."""
    columns, codes = table.read(names, names)[0], np.zeros(len(positions), dtype=np.int64)
    for name in names:
        if columns[name].ndim != 1:
            raise DataError(f"The group {name!r} must have one value for each row.")
        check_ids(columns[name], name)
        own, distinct = pd.factorize(ids_of(columns[name][positions]), sort=True)
        codes = own if name == names[0] else pd.factorize(codes * len(distinct) + own, sort=True)[0]
    examples = np.empty(codes.max() + 1, dtype=int)
    examples[codes] = positions
    return codes, labelled([np.asarray(columns[name][examples]) for name in names]).rename(":".join(names))


def _structure(regression: Regression, random: Sequence[RandomTerm], levels: Sequence[int]) -> Structure:
    encoder, terms = regression.encoder, []
    for part, (term, level) in enumerate(
        zip(random, levels, strict=True), len(encoder.designs) - len(random)
    ):
        effects, basis = encoder.designs[part].names, encoder.standardisers[part].basis
        ranks = (Rank.FREE,) * len(effects)
        terms.append(Term(":".join(term.columns), level, part, effects, basis, term.is_correlated, ranks))
    structure = Structure(tuple(sorted(terms, key=lambda term: term.level)))
    if repeated := [name for name, count in Counter(structure.names).items() if count > 1]:
        raise SpecificationError(
            f"The formula has {listing(repeated)} twice. A bracket has an intercept unless it starts with 0, "
            "as in (1 | g) + (0 + x | g)."
        )
    return structure


def _require_identified(model: Hierarchical, term: Term, rows: Block) -> None:
    """Each parameter adds a matrix to the covariance of a group's rows. These must be independent."""
    if len(term.effects) == 1:
        return
    z = np.asarray(model.regression.encoder.stored(rows.columns, term.part))
    if not term.is_correlated:
        z = np.linalg.solve(term.basis.T, z)
    codes = rows.columns[LEVELS][:, term.level]
    products = np.array([[np.bincount(codes, left * right) for right in z] for left in z])
    a, b = np.array(term.entries).T
    gram = np.vecdot(products[a][:, a], products[b][:, b]) + np.vecdot(products[a][:, b], products[b][:, a])
    effects = f"The effects {listing(term.effects)} of {term.group} are not identified"
    if not is_invertible(gram):
        raise IdentificationError(
            f"{effects}, as when a variable is the same in all of a group's rows. Remove its random slope. "
            "To let the variance differ between kinds of group, write (0 + C(kind) || g)."
        )
    with_noise = 2 * products[a, b].sum(axis=1, keepdims=True)
    whole = np.block([[gram, with_noise], [with_noise.T, np.array([[2.0 * len(rows)]])]])
    if model.has_closed_form and not is_invertible(whole):
        raise IdentificationError(
            f"{effects}: a group has no more rows than effects, so they cannot be told from the rows' own "
            "noise. Remove a random slope. The robust errors allow for it."
        )


def _require_possible(model: Hierarchical, n_rows: int) -> None:
    family, outer, inner = model.regression.family, model.labels[0].name, model.labels[-1].name
    instead = f"Leave them out, and allow for the groups with {spelt('cluster', outer)}."
    if family.response == "nominal":
        raise SpecificationError(
            f"The {family.name} family has a predictor for each level, and random effects need one. {instead}"
        )
    if model.regression.is_quasi:
        raise SpecificationError(
            f"The response is not whole, so the {family.name} family gives it no distribution to which "
            f"random effects could be added. {instead}"
        )
    if len(model.labels[-1]) == n_rows and (model.has_closed_form or family.response != "numbers"):
        raise IdentificationError(
            f"Each group of {inner} has one row, so its effects cannot be told from the rows' own noise. "
            "Remove them."
        )
    if model.has_closed_form:
        return
    only = "need the gaussian family, with no formula for its dispersion"
    if len(model.labels) > 1:
        raise SpecificationError(
            f"Random effects at several levels {only}. Keep those of {inner}, and allow for the outer groups "
            f"with {spelt('cluster', outer)}."
        )
    if (count := len(model.structure.levels)) > MOST_INTEGRATED_EFFECTS:
        raise SpecificationError(
            f"Each group has {count} random effects, and more than {MOST_INTEGRATED_EFFECTS} {only}. Keep "
            "those that matter most. The robust errors allow for the rest."
        )
