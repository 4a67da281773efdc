"""From a formula with random effects, a family and a table to a model and its sample of groups."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.matrices import is_invertible
from misspec.core.sample import PROBE_ROWS, Sample
from misspec.core.stream import STRETCH
from misspec.core.tolerances import FURTHEST_ORIGIN
from misspec.errors import IdentificationError, LimitError, SpecificationError, listing, spelt
from misspec.formula.random_terms import RandomTerm, split_random_terms
from misspec.io.data import as_table
from misspec.io.rows import SamplingColumns
from misspec.models.families.family import Family
from misspec.models.hierarchical.gathering import gathered
from misspec.models.hierarchical.groups import LEVELS, Packing, unit_keywords, with_psus
from misspec.models.hierarchical.integrated import MOST_INTEGRATED_EFFECTS
from misspec.models.hierarchical.levels import Levels
from misspec.models.hierarchical.model import Hierarchical
from misspec.models.hierarchical.structure import Rank, Structure, Term
from misspec.models.regression import FormulaModel
from misspec.models.regression.encoder import Encoder
from misspec.models.regression.model import Regression
from misspec.models.regression.variables import Variables
from misspec.models.specification import Bound


class HierarchicalFormula:
    """The arguments of `fit` that specify a regression with random effects."""

    def __init__(self, formula: str, family: str | Family | None = None, **options: Any) -> None:
        self.formula, (fixed, self.random) = formula, split_random_terms(formula)
        self.ids = tuple(dict.fromkeys(name for term in self.random for name in term.columns))
        self.fixed = FormulaModel(fixed, family, **options)

    def bind(self, data: Any, sampling: SamplingColumns) -> Bound:
        table, ids = as_table(data), self.ids
        table.require(ids)
        bound = self.fixed.bind(table, self._sampling(sampling), [term.terms for term in self.random], ids)
        assert isinstance(bound.model, Regression)
        regression = self._described(bound.model)
        rows = bound.sample.with_sources(ids, lambda: table.read(ids, ids)[0])
        levels = Levels.learn(rows, ids, self.random)
        labels, n_rows = levels.labels, rows.n_rows
        rows = rows.map(functools.partial(levels.coded, Variables(regression).names))
        model = Hierarchical(
            regression,
            Packing.of(rows.probe),
            self.random[int(np.argmax(levels.of_terms))].columns,
            n_rows / len(labels[0]),
            structure=_structure(regression, self.random, levels.of_terms, rows),
            labels=labels,
        )
        _require_possible(model, n_rows)
        groups = functools.partial(model.groups, units=unit_keywords(rows.sampling, str(labels[0].name)))
        sample = gathered(rows, levels, groups).with_sampling(group_labels=labels[0])
        for term in model.structure.terms:
            _require_identified(model, term, sample)
        counts = listing(f"{len(level):,} groups of {level.name}" for level in labels)
        note = f"The {n_rows:,} rows are in {counts}, whose effects are taken to be normal."
        return Bound(model, model.summarised(sample), (note, *bound.notes), bound.groups)

    def _sampling(self, sampling: SamplingColumns) -> SamplingColumns:
        if sampling.freq_weights is not None:
            raise SpecificationError(
                f"With random effects, {spelt('freq_weights')} could repeat a row or a whole group. Write "
                "the repeats out, or for repeated trials use the binomial family."
            )
        return with_psus(sampling, [term.columns for term in self.random])

    def _described(self, regression: Regression) -> Regression:
        """With the formula's text as the user wrote it."""
        formula = regression.encoder.formula
        formula = replace(formula, text=self.formula + formula.text.removeprefix(self.fixed.formula))
        return replace(regression, encoder=replace(regression.encoder, formula=formula))


def _structure(
    regression: Regression, random: Sequence[RandomTerm], levels: Sequence[int], rows: Sample
) -> Structure:
    encoder, terms = regression.encoder, []
    for part, (term, level) in enumerate(
        zip(random, levels, strict=True), len(encoder.designs) - len(random)
    ):
        effects, basis = encoder.designs[part].names, encoder.standardisers[part].basis
        ranks = (Rank.FREE,) * len(effects)
        moves = term.is_correlated and encoder.designs[part].has_intercept and len(effects) > 1
        centred = _centred_basis(encoder, part, rows) if moves else None
        group = ":".join(term.columns)
        terms.append(Term(group, level, part, effects, basis, term.is_correlated, ranks, centred))
    structure = Structure(tuple(sorted(terms, key=lambda term: term.level)))
    if repeated := [name for name, count in Counter(structure.names).items() if count > 1]:
        raise SpecificationError(
            f"The formula has {listing(repeated)} twice. A bracket has an intercept unless it starts with 0, "
            "as in (1 | g) + (0 + x | g)."
        )
    return structure


def _centred_basis(encoder: Encoder, part: int, rows: Sample) -> Array:
    def sums(block: Block) -> tuple[Array, Array]:
        z = np.asarray(encoder.stored(block.columns, part))
        return z.sum(axis=1), z @ z.T

    means, squares = (each / rows.n_rows for each in rows.total(sums, STRETCH))
    basis = encoder.standardisers[part].basis
    to_variables = np.linalg.inv(basis).T[1:]
    variances = np.vecdot(to_variables @ (squares - np.outer(means, means)), to_variables)
    if (is_far := (to_variables @ means) ** 2 > FURTHEST_ORIGIN**2 * variances).any():
        name = encoder.designs[part].names[1 + int(np.argmax(is_far))]
        raise LimitError(
            f"{name} is over {FURTHEST_ORIGIN:,.0f} standard deviations from zero, so the correlation of its "
            f"random slope with the intercept there cannot be told from ±1. Write center({name}) in its "
            "bracket, which is the same model."
        )
    return np.vstack([means, basis[1:]])


def _require_identified(model: Hierarchical, term: Term, sample: Sample) -> None:
    """Each parameter adds a matrix to the covariance of a group's rows. These must be independent."""
    if len(term.effects) == 1:
        return
    for groups in sample.thinned(PROBE_ROWS), sample:  # what a few groups show, all do
        gram = groups.total(functools.partial(_covariance_gram, model, term), model.hints.block_rows)
        of_effects = gram[:-1, :-1]
        if is_invertible(gram if model.has_closed_form else of_effects):
            return
    effects = f"The effects {listing(term.effects)} of {term.group} are not identified"
    if not is_invertible(of_effects):
        raise IdentificationError(
            f"{effects}, as when a variable is the same in all of a group's rows. Remove its random slope. "
            "To let the variance differ between kinds of group, write (0 + C(kind) || g)."
        )
    raise IdentificationError(
        f"{effects}: a group has no more rows than effects, so they cannot be told from the rows' own "
        "noise. Remove a random slope. The robust errors allow for it."
    )


def _covariance_gram(model: Hierarchical, term: Term, groups: Block) -> Array:
    """The inner products of those matrices, and last of the identity, which the rows' noise adds."""
    rows = model.rows(groups)
    z = np.asarray(model.regression.encoder.stored(rows.columns, term.part))
    if not term.is_correlated:
        z = np.linalg.solve(term.basis.T, z)
    codes = np.unique(rows.columns[LEVELS][:, term.level], return_inverse=True)[1]
    products = np.array([[np.bincount(codes, left * right) for right in z] for left in z])
    a, b = np.array(term.entries).T
    gram = np.vecdot(products[a][:, a], products[b][:, b]) + np.vecdot(products[a][:, b], products[b][:, a])
    with_noise = 2 * products[a, b].sum(axis=1, keepdims=True)
    return np.block([[gram, with_noise], [with_noise.T, np.array([[2.0 * len(rows)]])]])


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
