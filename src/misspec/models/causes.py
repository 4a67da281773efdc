"""What it usually means when the scores vary more, or less, than a regression predicts in one direction."""

from typing import NamedTuple

from misspec.models.base import Model
from misspec.models.families import BINARY
from misspec.models.regression import Regression


class Cause(NamedTuple):
    name: str
    remedy: str


_OVERDISPERSED = {
    "poisson": "the negbin family, or zip if there are many zeros",
    "zip": "the zinb family",
    "hurdle_poisson": "the hurdle_negbin family",
    "binomial": "more covariates, or a beta-binomial likelihood",
}
_UNDERDISPERSED = "a hurdle family, or the binomial if the count has a ceiling"


def axis_names(model: Model) -> tuple[str, ...]:
    """The name of each entry of theta. An ordered model holds its first cutpoint as an intercept."""
    if not isinstance(model, Regression) or not model.family.cutpoint:
        return model.names
    return (*model.encoder.designs[0].names, *model.family.auxiliary)


def likely_cause(model: Model, first: int, second: int, is_excess: bool) -> Cause | None:
    """The usual reason why B is above A (or below it) for two parameters, with `first` <= `second`."""
    if not isinstance(model, Regression):
        return None
    family, names, end = model.family, axis_names(model), model.slices[0].stop
    terms = list(dict.fromkeys(names[j] for j in (first, second) if j < end and names[j] != "Intercept"))
    if second >= end and family.cutpoint:
        return Cause("effects that differ from one cutpoint to the next", "the multinomial family")
    if second >= end:
        return _shape(family.name, first >= end, is_excess) if names[second] in family.auxiliary else None
    if family in BINARY:
        return _mean(terms) if terms else Cause("a wrong link or mislabelled outcomes", "another link")
    if family.name in _OVERDISPERSED and not terms:
        if is_excess:
            return Cause("overdispersion", _OVERDISPERSED[family.name])
        return Cause("underdispersion", _UNDERDISPERSED)
    if not terms or family.parts[0][0]:
        return None
    if len(terms) == 2 or family.cutpoint:
        return _mean(terms)
    remedy = (
        "a logged response or the gamma family"
        if family.name == "gaussian"
        else "a Likelihood with such a spread"
    )
    return Cause(
        f"variance that changes with {terms[0]}, or a missing curve in it",
        f"{remedy}, or a square or spline in {terms[0]}",
    )


def _mean(terms: list[str]) -> Cause:
    if len(terms) == 2:
        return Cause(f"a missing interaction of {terms[0]} and {terms[1]}", "adding their product")
    return Cause(
        f"a missing curve in {terms[0]}, or an interaction with it",
        f"a square or spline in {terms[0]}, or its product with another term",
    )


def _shape(family: str, is_auxiliary_alone: bool, is_excess: bool) -> Cause | None:
    if family in ("gaussian", "tobit"):
        if not is_auxiliary_alone:
            return Cause("skewness of the errors", "a transformed response, or the gamma family")
        if is_excess:
            return Cause(
                "heavy tails or outliers", "a Student t likelihood, after a look at the largest residuals"
            )
        return Cause("light tails", "the beta family if the response is bounded, or a missing grouping")
    if family == "negbin":
        return Cause("the shape of the counts, such as extra zeros or a long tail", "zinb or hurdle_negbin")
    return Cause("the shape of the distribution", "another family for this kind of response")
