"""A regression's original variables, and what changing one does to the designs and the offset."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from formulaic.parser.types import Factor

from misspec.arrays import Array
from misspec.data.design import Design
from misspec.data.factors import evaluate_column
from misspec.data.formula import variables_of
from misspec.data.table import Column, Columns
from misspec.errors import InferenceError, MisspecError, SpecificationError
from misspec.models.regression.encoder import Encoder
from misspec.models.regression.means import Change
from misspec.models.regression.model import Regression

STEP = 1e-5
ROUGH = 0.01
"""A slope that changes by this share when the step is doubled is not a slope."""

_JUMPS = re.compile(r"[<>%]|[=!]=|//|\b(C|floor|ceil|round|rint|trunc|sign|astype|isin|between|digitize)\(")
# Any method, the built-in functions of a whole column, and what reads its length or its other rows.
_CALLS = re.compile(r"\.\s*([A-Za-z_]\w*)\s*\(|\b(min|max|sum|len|sorted)\s*\(|\.(size|shape|index|i?loc)\b")
_ROW_BY_ROW = (
    "where clip round astype isin between abs map replace digitize interp select startswith endswith lower "
    "upper contains treatment sum_coding poly helmert diff_coding"
)


@dataclass(frozen=True, eq=False)
class Variables:
    model: Regression

    @functools.cached_property
    def encoder(self) -> Encoder:
        """Reads all that the mean needs, and not the response."""
        whole = self.model.encoder
        needed = {role: factor for role, factor in whole.expressions.items() if role not in ("y", "event")}
        return replace(whole, expressions=needed)

    @functools.cached_property
    def factors(self) -> list[Factor]:
        designs = [coding.factor for design in self.encoder.designs for coding in design.codings]
        return [*designs, *self.encoder.expressions.values()]

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        """Every column that a prediction reads."""
        return tuple(dict.fromkeys(name for factor in self.factors for name in self.read_by(factor)))

    @property
    def in_terms(self) -> tuple[str, ...]:
        """Those in the formula's own terms, in the order in which it names them."""
        used = {part for _, part in self.model.family.parts}
        factors = [coding.factor for part in used for coding in self.encoder.designs[part].codings]
        read = {name for factor in factors for name in self.read_by(factor)}
        return tuple(name for name in self.encoder.formula.variables if name in read)

    def read_by(self, factor: Factor) -> list[str]:
        return variables_of(factor, self.encoder.formula.variables)

    def require_row_by_row(self) -> None:
        """An expression such as x - x.mean() would mean something else on other rows."""
        for factor in self.factors:
            if factor.eval_method is Factor.EvalMethod.PYTHON:
                code = re.sub(r"`[^`]*`|'[^']*'|\"[^\"]*\"|\bcontr\.\w+", "_", factor.expr)
                for method in map("".join, _CALLS.findall(code)):
                    if method not in _ROW_BY_ROW.split() and not isinstance(getattr(np, method, 0), np.ufunc):
                        call = method + "()" * (f"{method}(" in code)
                        raise InferenceError(
                            f"In {factor.expr}, {call} may depend on other rows, so it cannot be applied to "
                            "changed data. Use center(), scale(), poly() or bs(), or add it as a column."
                        )

    def variable(self, name: str) -> "Variable":
        return Variable(self, name)


@dataclass(frozen=True, eq=False)
class Variable:
    among: Variables
    name: str

    def _is_in(self, factor: Factor) -> bool:
        return self.name in self.among.read_by(factor)

    @functools.cached_property
    def _designs(self) -> dict[int, Design]:
        """Of each design, the terms that it enters."""
        designs = {
            part: replace(
                whole, products=tuple(p for p in whole.products if any(self._is_in(c.factor) for c in p))
            )
            for part, whole in enumerate(self.among.encoder.designs)
        }
        return {part: design for part, design in designs.items() if design.products}

    @functools.cached_property
    def _bases(self) -> dict[int, Array]:
        encoder = self.among.encoder
        return {
            part: encoder.standardisers[part].basis[
                pd.Index(encoder.designs[part].names).get_indexer(design.names)
            ]
            for part, design in self._designs.items()
        }

    @functools.cached_property
    def _offset(self) -> Factor | None:
        factor = self.among.encoder.expressions.get("offset")
        return factor if factor is not None and self._is_in(factor) else None

    @functools.cached_property
    def _expressions(self) -> list[str]:
        """The factors that do more than look it up."""
        is_code = (factor for factor in self.among.factors if factor.eval_method is Factor.EvalMethod.PYTHON)
        return [factor.expr for factor in is_code if self._is_in(factor)]

    @property
    def levels(self) -> list[Any] | None:
        """If the formula treats it as a category, its levels, with the reference first."""
        own = re.compile(rf"C\(\s*`?{re.escape(self.name)}`?\s*[,)]")
        for coding in (coding for design in self._designs.values() for coding in design.codings):
            is_own = coding.factor.expr == self.name or own.match(coding.factor.expr)
            if is_own and coding.levels is not None and coding.contrasts is not None:
                return coding.levels[np.argsort(coding.contrasts.any(axis=0), kind="stable")].tolist()
        return None

    @property
    def has_jumps(self) -> bool:
        """Whether a term may be a step function of it, whose slope would miss the steps."""
        return any(_JUMPS.search(re.sub(r"`[^`]*`", "_", text)) for text in self._expressions)

    def _terms(self, columns: Columns, values: Column, positions: Array) -> Array:
        """The raw columns that it enters, and then the offset if it enters that."""
        columns, state = {**columns, self.name: values}, self.among.encoder.state
        terms = [design.matrix(columns, positions) for design in self._designs.values()]
        if self._offset is not None:
            terms.append(evaluate_column(self._offset, columns, positions, state)[:, None])
        return terms[0] if len(terms) == 1 else np.hstack([np.empty((len(positions), 0)), *terms])

    def _as_change(self, terms: Array) -> Change:
        *pieces, offset = np.hsplit(terms, np.cumsum([len(basis) for basis in self._bases.values()]))
        return Change(dict(zip(self._bases, pieces, strict=True)), self._bases, offset.sum(axis=1))

    def changes(self, columns: Columns, positions: Array) -> Callable[[Column], Change]:
        """A function from new values of the variable to the change that they make."""
        before = self._terms(columns, columns[self.name], positions)
        return lambda values: self._as_change(self._terms(columns, values, positions) - before)

    def rate(self, columns: Columns, positions: Array, spread: float) -> Change:
        """The derivative of the terms in the variable, whose values cover about `spread`."""
        x = columns[self.name].astype(float)

        def terms(move: Array | float) -> Array:
            return self._terms(columns, x + move, positions)

        if not self._expressions:  # the terms are linear in it
            step = (x + np.maximum(np.abs(x), spread)) - x
            return self._as_change((terms(step) - terms(0.0)) / step[:, None])

        least = spread * (1e-8 if x.min() > 0 else 1e-4)  # a log needs steps in proportion to x
        step = STEP * np.where(x == 0, spread, np.clip(np.abs(x), least, spread))
        step = (x + np.maximum(step, 4 * np.spacing(np.abs(x)))) - x

        def central(h: Array) -> Array:
            return (terms(h) - terms(-h)) / (2 * h[:, None])

        def one_sided(h: Array) -> Array:
            return (4 * terms(h) - terms(2 * h) - 3 * terms(0.0)) / (2 * h[:, None])

        inward = np.where(x > (x.min() + x.max()) / 2, -step, step)
        for rule, h in ((central, step), (one_sided, inward), (one_sided, -inward)):
            try:
                near, far = rule(h), rule(2 * h)
            except MisspecError:  # at the end of a spline's range, or of a function's
                continue
            if (
                np.abs(near - far).sum(axis=0)
                <= ROUGH * np.abs(near).sum(axis=0) + self._noise(terms(0.0), h)
            ).all():
                return self._as_change(near)
            break
        raise SpecificationError(
            f"{' and '.join(self._expressions)} has no slope at some values of {self.name}. Ask for a change "
            f"instead, as in variables={{{self.name!r}: 1}}."
        )

    @staticmethod
    def _noise(terms: Array, step: Array) -> Array:
        return 1e-14 * np.abs(terms / step[:, None]).sum(axis=0) + 1e-9 * np.abs(terms).max(axis=0)


def constant(like: Column | None, value: Any, length: int) -> Column:
    """A column that holds one value, of the same kind as `like` where it can be."""
    if not pd.api.types.is_scalar(value) or pd.isna(value):
        raise SpecificationError(f"A variable can be set to one number or one label, not to {value!r}.")
    if isinstance(like, pd.Categorical) and value in like.categories:
        return pd.Categorical.from_codes(np.full(length, like.categories.get_loc(value)), dtype=like.dtype)
    if isinstance(value, str) or isinstance(like, pd.Categorical):
        return pd.Categorical.from_codes(np.zeros(length, dtype=int), [value])
    return np.full(
        length, value, dtype=bool if like is not None and like.dtype == bool and value in (0, 1) else None
    )
