"""From a formula and `absorb` to a model with absorbed effects, and its sample."""

from dataclasses import dataclass, replace
from typing import Any

from misspec.errors import SpecificationError, spelt
from misspec.io.data import as_table
from misspec.io.rows import SamplingColumns
from misspec.io.table import Table
from misspec.models.absorbed.factors import columns_of, parse_factors
from misspec.models.absorbed.model import Absorbed, with_groupings
from misspec.models.regression.model import Regression
from misspec.models.regression.specification import FormulaModel
from misspec.models.specification import Bound, Specification

_USE_DUMMIES = "Write the factors into the formula with C()."


@dataclass(frozen=True, eq=False)
class AbsorbingModel:
    """The arguments of `fit` that specify it."""

    formula: Specification
    absorb: Any
    corrects_bias: bool

    def bind(self, data: Any, sampling: SamplingColumns) -> Bound:
        if not isinstance(self.formula, FormulaModel):
            raise SpecificationError(
                f"{spelt('absorb')} is for a formula with no random effects, as its effects must enter "
                f"each row's likelihood by itself. {_USE_DUMMIES}"
            )
        if sampling.strata is not None or sampling.fpc is not None:
            raise SpecificationError(
                f"A survey's strata and fpc cannot go with {spelt('absorb')}. {_USE_DUMMIES}"
            )
        source = as_table(data)
        table = Table(source.names, source.fetch, source.index)  # the effects tie all the rows together
        factors = parse_factors(self.absorb, table.names)
        is_id = columns_of(factors)
        bound = self.formula.bind(table, sampling, ids=list(is_id))
        assert isinstance(bound.model, Regression)
        _require_one_predictor(bound.model)

        positions = bound.sample.table.rows
        read = table.read(list(is_id), [name for name in is_id if is_id[name]])[0]
        columns = {name: values[positions] for name, values in read.items()}
        groupings = [factor.grouping(columns, positions) for factor in factors]
        labels = tuple(factor.labels(columns, own) for factor, own in zip(factors, groupings, strict=True))
        model = Absorbed(bound.model, factors, labels, self.corrects_bias)
        sample = bound.sample.map(lambda rows: with_groupings(rows, groupings))
        # A subset of clustered rows is no survey's domain here. That jackknife knows nothing of the effects.
        return replace(bound, model=model, sample=sample.with_sampling(strata=None))


def _require_one_predictor(regression: Regression) -> None:
    family, design = regression.family, regression.encoder.designs[0]
    if len(family.parts) > 1 or family.levels:
        raise SpecificationError(
            f"Effects can be absorbed where there is one linear predictor with one intercept, and "
            f"{regression.description} has more. {_USE_DUMMIES}"
        )
    if len(design.names) == design.has_intercept:
        raise SpecificationError(
            "The absorbed effects take the intercept's place. Add a term to the formula."
        )
