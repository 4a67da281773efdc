"""The changes that a regression proposes: another family, or a curve, product or variable in a predictor.

They are written in the user's variables, and each keeps all of those in the model.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from misspec.core.arrays import Array
from misspec.core.blocks import Block
from misspec.core.counts import is_whole
from misspec.errors import listing
from misspec.formula import editing
from misspec.formula.design import Design
from misspec.formula.expression import Factor, Lookup
from misspec.formula.parser import parse_expression
from misspec.io.table import Columns
from misspec.models.call import Addition, Call, Change
from misspec.models.families import built_in
from misspec.models.families.family import Family, find_family
from misspec.models.regression.means import HasMean
from misspec.models.regression.variables import Variables

DISPERSION = -1
"""The number that stands for the dispersion's terms among the parts of a formula."""
MOST_ADDED_COLUMNS = 30
"""A wider term is not tried."""
MOST_PRODUCTS = 1000
"""Of pairs of variables, in the formula's order."""
FLEXIBLE_DFS = (5, 8, 12, 18, 27)
"""The sizes of spline that are tried, beside the one with two more columns than the variable has."""
ROWS_PER_FLEXIBLE_DF = 10
"""With fewer, BIC's penalty is too light for such a spline."""
CURVES = ("ns(", "bs(", "cr(", "poly(")
"""How the terms begin that a spline can take the place of."""
SMALL_QUANTILE = 0.1
"""Of the positive values of a variable that has zeros, the one that its log is shifted by."""
FEWEST_AT_CEILING = 5
"""The largest count can be a number of trials, or an extreme value a limit, if so many rows reach it."""
LEAST_LARGEST_SHARE = 0.1
"""A response that stays under this is below 1 by its units, and not by a bound."""


def regression_changes(model: HasMean, call: Call, rows: Block) -> Iterator[Change]:
    columns = Variables(model).columns(rows)
    parts = _parts(model, _with_dispersion_by_name(call), columns, rows.rows)
    y, repeats = rows.columns["y"], np.ones(len(rows)) if rows.counts is None else rows.counts
    yield from _other_families(model, parts[0], y, repeats)
    if model.family.name == "gaussian" and not model.family.traits.uses_jax:
        yield from _censored(parts[0].call, y, repeats)
    for part in parts:
        if part.place != DISPERSION:
            yield from part.products()
        for name in part.main_effects:
            yield from part.curves(name)
        yield from part.missing_variables(parts[0])


def _with_dispersion_by_name(call: Call) -> Call:
    """As `dispersion`, it means the same in any family."""
    for name in find_family(call.family).auxiliary[:1]:
        if name in call.keywords:
            return call.with_keywords(**{name: None, "dispersion": call.keywords[name]})
    return call


def _with_valid_covariance(call: Call) -> Call:
    """hc1 to hc3 need a single regression, which another family or a dispersion's terms may not be."""
    return call.with_keywords(cov=None) if call.keywords.get("cov") in ("hc1", "hc2", "hc3") else call


def _other_families(model: HasMean, mean: _Part, y: Array, repeats: Array) -> Iterator[Change]:
    call = _with_valid_covariance(mean.call)
    response, parts = editing.sides(call.formula)
    is_transformed = any(each.function != "I" for each in model.encoder.formula.response.calls)
    for name, cause in find_family(call.family).traits.neighbours.items():
        family, changed = built_in(name), replace(call, family=name)
        if family.discrete and not model.family.discrete and not (is_whole(y).all() and y.min() == 0):
            continue  # a density is near a probability only for whole numbers
        if is_transformed and model.family.valid is None and family.valid is not None:
            continue  # which would be a log of a log
        if "offset" in call.keywords and (model.family.valid is None) != (family.valid is None):
            continue  # an offset that adds to the mean would multiply it, or the reverse
        if name == "beta" and y.max() < LEAST_LARGEST_SHARE:
            continue
        remedy = f"the {name} family"
        if "trials" in family.columns and "trials" not in call.keywords:
            if repeats[y == y.max()].sum() < FEWEST_AT_CEILING:
                continue
            changed = changed.with_keywords(trials=int(y.max()))
            remedy += f" with {y.max():.0f} trials"
        if not _allows(family, y):
            continue
        yield Change(cause, remedy, changed)
        if len(family.parts) == 2 and len(parts) == 1 and parts != ["1"]:
            constant = replace(changed, formula=editing.joined(response, [*parts, "1"]))
            yield Change(cause, f"{remedy} with a constant zero part", constant)
        if name == "lognormal" and model.family.valid is None:
            yield from _power_law(mean, changed)


def _censored(call: Call, y: Array, repeats: Array) -> Iterator[Change]:
    """An end of the response is taken for a limit if it has more rows than any value between the ends."""
    values, which = np.unique(y, return_inverse=True)
    counts = np.bincount(which, repeats)
    if len(values) < 3:
        return
    is_heap = (counts > counts[1:-1].max()) & (counts >= FEWEST_AT_CEILING)
    if limits := {side: float(values[end]) for side, end in (("left", 0), ("right", -1)) if is_heap[end]}:
        places = listing(f"{limit:g}" for limit in limits.values())
        changed = replace(_with_valid_covariance(call), family="tobit").with_keywords(**limits)
        yield Change(f"a heap of responses at {places}", f"the tobit family, censored at {places}", changed)


def _allows(family: Family, y: Array) -> bool:
    return family.valid is None or bool(family.columns) or bool(np.all(family.valid(y)))


def _power_law(mean: _Part, lognormal: Call) -> Iterator[Change]:
    """Logs on both sides can straighten what a log on either side would bend."""
    response, (terms,) = editing.sides(lognormal.formula)
    logs = {name: mean.logarithm(name) or "" for name in mean.main_effects}
    logged = [name for name, new in logs.items() if new.startswith("log(")]
    for name in logged:
        terms = editing.with_transformed(terms, name, logs[name])
    if logged:
        remedy = f"the lognormal family with the log{'s' * (len(logged) > 1)} of {listing(logged)}"
        yield Change("a power law", remedy, replace(lognormal, formula=editing.joined(response, [terms])))


def _parts(model: HasMean, call: Call, columns: Columns, positions: Array) -> list[_Part]:
    """That of the mean comes first."""
    family, declared = model.family, dict(find_family(call.family).parts)
    varying = [f"{name}:" for name in family.traits.varying]
    predictors: dict[int, list[int]] = defaultdict(list)
    for j, (prefix, _) in enumerate(family.parts):
        if prefix not in varying[1:]:
            predictors[DISPERSION if prefix in varying else declared.get(prefix, 0)].append(j)
    designs = {place: model.encoder.designs[family.parts[js[0]][1]] for place, js in predictors.items()}
    if not varying and "dispersion" in family.options:
        predictors[DISPERSION], designs[DISPERSION] = [len(family.parts)], Design((), {})
    return [
        _Part(call, place, tuple(js), designs[place], columns, positions) for place, js in predictors.items()
    ]


@dataclass(frozen=True, eq=False)
class _Part:
    """One list of terms that the user can edit: the mean's, the zeros' or the dispersion's."""

    call: Call
    place: int
    predictors: tuple[int, ...]
    design: Design
    columns: Columns
    positions: Array

    @property
    def where(self) -> str:
        return {0: "", DISPERSION: " in the dispersion"}.get(self.place, " in the zero part")

    @functools.cached_property
    def _sides(self) -> tuple[str, list[str]]:
        """A part that served for two is written twice."""
        response, parts = editing.sides(self.call.formula)
        count = 1 + max(part for _, part in find_family(self.call.family).parts)
        return response, parts + parts[-1:] * (count - len(parts))

    @property
    def text(self) -> str:
        if self.place == DISPERSION:
            return str(self.call.keywords.get("dispersion", "1")).strip().removeprefix("~").strip()
        return self._sides[1][self.place]

    def _change(self, cause: str, remedy: str, text: str, *factors: Design, **details: Any) -> Change:
        if self.place == DISPERSION:
            call = _with_valid_covariance(self.call).with_keywords(dispersion=text)
        else:
            response, parts = self._sides
            parts = [text if place == self.place else part for place, part in enumerate(parts)]
            call = replace(self.call, formula=editing.joined(response, parts))
        return Change(cause, remedy + self.where, call, Addition(self.predictors, factors, **details))

    @functools.cached_property
    def main_effects(self) -> dict[str, dict[Factor, Design]]:
        """For each variable, the factors that read it alone and are terms, with their columns."""
        places: dict[str, dict[Factor, list[int]]] = defaultdict(lambda: defaultdict(list))
        for place, recipe in enumerate(self.design.recipes):
            if len(recipe.term) == 1 and len(recipe.term[0].variables) == 1:
                places[recipe.term[0].variables[0]][recipe.term[0]].append(place)
        return {
            name: {factor: self.design.only(own) for factor, own in factors.items()}
            for name, factors in places.items()
        }

    def first(self, name: str) -> tuple[str, Design]:
        """The variable's first term."""
        factor, design = next(iter(self.main_effects[name].items()))
        return editing.written(factor), design

    def _distinct(self, name: str) -> Array:
        """The values of the variable's first term, or none unless that is a single number."""
        _, design = self.first(name)
        if len(design.recipes) > 1 or design.codings[0].levels is not None:
            return np.empty(0)
        return np.unique(design.matrix(self.columns, self.positions))

    def logarithm(self, name: str) -> str | None:
        """That of a variable that is used only as it is. With zeros, one of its small values is the unit."""
        readers = [coding.factor.node for coding in self.design.codings if name in coding.factor.variables]
        if readers != [Lookup(name)] or len(values := self._distinct(name)) < 3 or values[0] < 0:
            return None
        term, _ = self.first(name)
        if values[0] > 0:
            return f"log({term})"
        column = np.asarray(self.columns[name])
        unit = np.quantile(column[column > 0], SMALL_QUANTILE, method="lower")
        return f"log1p({term})" if unit == 1 else f"log1p({term} / {unit:.6g})"

    def _design_of(self, *texts: str) -> Design:
        terms = [(parse_expression("term", text, self.columns),) for text in texts]
        return Design.learn(terms, self.columns, self.design.state, len(self.positions))

    def curves(self, name: str) -> Iterator[Change]:
        cause = f"a missing curve in {name}{self.where}"
        term, design = self.first(name)
        if new := self.logarithm(name):
            text = editing.with_transformed(self.text, name, new)
            yield self._change(cause, f"{new} in place of {term}", text, self._design_of(new), n_replaced=1)
        if len(self._distinct(name)) > 2 and len(self.main_effects[name]) == 1:
            new = f"I({editing.as_code(term)}**2)"
            yield self._change(cause, f"adding {new}", editing.with_term(self.text, new), design, design)
        yield from self._splines(name, cause)

    def _splines(self, name: str, cause: str) -> Iterator[Change]:
        """Each has more columns than the variable's terms, which may be a spline or a polynomial already."""
        code = editing.as_code(self.first(name)[0])
        if code.startswith(CURVES):
            code = editing.first_argument(code)
        elif not len(self._distinct(name)):
            return
        values = self._design_of(f"I({code})").matrix(self.columns, self.positions)
        terms = [editing.written(factor) for factor in self.main_effects[name]]
        width = sum(len(design.recipes) for design in self.main_effects[name].values())
        flexible = [df for df in FLEXIBLE_DFS if width + 2 < df <= len(values) / ROWS_PER_FLEXIBLE_DF]
        n_distinct = len(np.unique(values))
        for df in [df for df in (width + 2, *flexible) if df < n_distinct]:
            new = f"ns({code}, df={df})"
            text, remedy = editing.with_replaced(self.text, terms, new), f"{new} in place of {listing(terms)}"
            # Straight pieces with the same knots are screened as well as the spline, and need no library.
            knots = np.quantile(values, np.arange(1, df) / df)
            pieces = self._design_of(*(f"np.maximum({code}, {knot})" for knot in np.unique(knots)))
            yield self._change(cause, remedy, text, pieces, n_replaced=width - 1, is_flexible=df in flexible)

    def products(self) -> Iterator[Change]:
        present = {
            frozenset(name for factor in recipe.term for name in factor.variables)
            for recipe in self.design.recipes
        }
        for pair in itertools.islice(itertools.combinations(self.main_effects, 2), MOST_PRODUCTS):
            (left, first), (right, second) = map(self.first, pair)
            if frozenset(pair) in present or len(first.recipes) * len(second.recipes) > MOST_ADDED_COLUMNS:
                continue
            cause, new = f"a missing interaction of {listing(pair)}{self.where}", f"{left}:{right}"
            yield self._change(cause, f"adding {new}", editing.with_term(self.text, new), first, second)

    def missing_variables(self, mean: _Part) -> Iterator[Change]:
        present = {name for coding in self.design.codings for name in coding.factor.variables}
        subject = "variance that changes" if self.place == DISPERSION else "zeros that change"
        for name in mean.main_effects:
            term, design = mean.first(name)
            if name not in present and len(design.recipes) <= MOST_ADDED_COLUMNS:
                text = editing.with_term(self.text, term)
                yield self._change(f"{subject} with {name}", f"a term {term}", text, design)
