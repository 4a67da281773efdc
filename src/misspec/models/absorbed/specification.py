"""From a formula and `absorb` to a model with absorbed effects, and its sample."""

from dataclasses import dataclass, replace
from typing import Any

from misspec.errors import SpecificationError, spelt
from misspec.io.data import as_table
from misspec.io.rows import SamplingColumns
from misspec.models.absorbed.factors import columns_of, parse_factors, with_levels
from misspec.models.absorbed.model import Absorbed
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
        table = as_table(data)
        factors = parse_factors(self.absorb, table.names)
        is_id = columns_of(factors)
        bound = self.formula.bind(table, sampling, ids=list(is_id))
        assert isinstance(bound.model, Regression)
        _require_one_predictor(bound.model)

        as_labels = [name for name in is_id if is_id[name]]
        sample = bound.sample.with_sources(list(is_id), lambda: table.read(list(is_id), as_labels)[0])
        labels = []
        for j, factor in enumerate(factors):
            sample, own = with_levels(sample, j, factor)
            labels.append(own)
        model = Absorbed(bound.model, factors, tuple(labels), self.corrects_bias)
        # A subset of clustered rows is no survey's domain here. That jackknife knows nothing of the effects.
        return replace(bound, model=model, sample=sample.with_sampling(strata=None))


def _require_one_predictor(regression: Regression) -> None:
    family, design = regression.family, regression.encoder.designs[0]
    if family.cutpoint:
        raise SpecificationError(
            f"Effects cannot be absorbed in the {family.name} family: they would take the place of the first "
            "cutpoint, and the bias that they leave in the others is not corrected. Use a random effect, as "
            "in y ~ x + (1 | g), or split the response at one level and absorb the effects in a logit. "
            "With few levels, write the factors into the formula with C()."
        )
    if len(family.parts) > 1 or family.levels:
        raise SpecificationError(
            f"Effects can be absorbed where there is one linear predictor with one intercept, and "
            f"{regression.description} has more. {_USE_DUMMIES}"
        )
    if len(design.names) == design.has_intercept:
        raise SpecificationError(
            "The absorbed effects take the intercept's place. Add a term to the formula."
        )
