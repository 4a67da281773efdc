"""The incidental-parameter problem: an effect for every few rows biases the other estimates."""

from collections import Counter
from collections.abc import Iterator

from misspec.errors import spelt
from misspec.formula.design import Design
from misspec.models.families.family import Family

FEWEST_LEVELS = 10
"""A factor with fewer adds no more bias than any few terms do."""


def is_normal(family: Family) -> bool:
    """Whether it is a normal regression of the response or its log, with no censoring or delayed entry."""
    return family.name in ("gaussian", "lognormal") and not (family.columns or family.traits.uses_jax)


def has_unbiased_slopes(family: Family) -> bool:
    """In these families, the slopes are consistent however few rows each effect has."""
    return is_normal(family) or (family.name == "poisson" and not family.traits.uses_jax)


def dummy_notes(family: Family, design: Design, nobs: int) -> Iterator[str]:
    """With L levels of T rows, the bias is of the order of sqrt(L / T) standard errors."""
    widths = Counter(
        recipe.term for recipe in design.recipes if all(each.levels is not None for each in recipe.codings)
    )
    for term, width in widths.most_common(1):
        if not has_unbiased_slopes(family) and width >= FEWEST_LEVELS and 4 * width**2 > nobs:
            name = ":".join(factor.expr for factor in term)
            yield (
                f"{name} has a coefficient for every {nobs / width:.1f} rows. In the {family.name} family "
                "that biases the other estimates, which the intervals ignore. To correct it, move the factor "
                f"to {spelt('absorb')}, or use a random effect, as in y ~ x + (1 | g)."
            )
